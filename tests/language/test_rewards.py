"""`zogx finetune --reward`, and reward functions as TRL calls them."""

import json
import threading

import pytest
import torch

from tests import tiny
from tests.language.common import assert_one_line, finetune, metrics, turns, write, zogx
from zogx.language import rewards
from zogx.language.rewards import Rewards

ROWS = [{"prompt": f"{i}</s>", "even": i % 2 == 0, "value": 2.5} for i in range(40)]
QUICK = (
    "--max-new-tokens",
    3,
    "--steps",
    3,
    "--pairs",
    2,
    "--batch",
    3,
    "--lr",
    1e-4,
    "--sigma",
    0.05,
)


@pytest.fixture
def rewarded(tmp_path):
    def run(code, *more, kind="llama", chat=False, out="out"):
        base = tiny.folder(tmp_path / "base", kind, chat, layers=1)
        file, data = write(tmp_path / "score.py", code), write(tmp_path / "data.jsonl", ROWS)
        return finetune(
            base, tmp_path / out, "--data", data, "--reward", f"{file}:f", *QUICK, *more
        )

    return run


def test_each_function_gets_the_keywords_that_it_takes_and_async_ones_are_awaited():
    async def first(completions, completion_ids, trainer_state, log_metric, log_extra, **others):
        log_metric("length", len(completion_ids[0]))
        log_extra("unused", completions)
        assert (completions, trainer_state) == (
            ["", [{"role": "assistant", "content": "!"}], ""],
            "state",
        )
        assert set(others) == {"prompts", "answer"}
        return [1, None, None]

    rewards = Rewards([first, lambda answer: answer], tiny.tokenizer())
    rows = [{"prompt": p, "answer": a} for p, a in (("q", 0.5), (turns("q"), 2), ("q", None))]
    found = rewards(rows, [[2, 1], [3], [1]], "state")
    torch.testing.assert_close(found, torch.tensor([1.5, 2, torch.nan]).double(), equal_nan=True)
    assert rewards.take_metrics() == {"length": 2} and not rewards.take_metrics()


def test_a_function_that_edits_its_arguments_changes_no_other_score_and_no_row():
    def last(numbers, prompts, completions, completion_ids):
        for one in (*prompts, *completions, *completion_ids):
            one.pop()
        return [row.pop() for row in numbers]

    row = {"prompt": turns("q"), "numbers": [1, 2, 3]}
    found = Rewards([last, last], tiny.tokenizer())([row, row], [[3], [3]], None)
    assert found.tolist() == [6, 6] and row == {"prompt": turns("q"), "numbers": [1, 2, 3]}


def test_a_column_that_cannot_be_copied_is_refused_only_if_a_function_takes_it():
    rows = [{"prompt": "q", "lock": threading.Lock()}]
    assert Rewards(lambda prompts: [1], tiny.tokenizer())(rows, [[3]], None).tolist() == [1]
    with pytest.raises(TypeError, match=r"'lock' cannot be copied.*closure"):
        Rewards(lambda lock: [1], tiny.tokenizer())(rows, [[3]], None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_evaluation_knows_the_number_of_steps(rewarded, tmp_path, capsys):
    code = "def f(prompts, trainer_state): return [trainer_state.max_steps] * len(prompts)"
    assert rewarded(code) == 0
    assert metrics(tmp_path / "out")["before"]["reward"] == 3
    capsys.readouterr()
    options = "--data", tmp_path / "data.jsonl", "--reward", f"{tmp_path / 'score.py'}:f"
    assert zogx("evaluate", tmp_path / "out", *options) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 3


def test_a_completion_ends_with_its_end_token_and_has_no_padding():
    model, cpu = tiny.model(), torch.device("cpu")
    alone = [model.generate(torch.tensor([[t]]), max_new_tokens=3)[0, 1:].tolist() for t in (5, 6)]
    model.generation_config.repetition_penalty = 0.01  # which greedy completions ignore
    generator = rewards.Generator(model, tiny.tokenizer(), 3, ends=alone[0][:1])
    assert generator.all(model, [[5], [6]], cpu) == [alone[0][:1], alone[1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_none_is_left_out_and_a_chat_model_gets_its_template(rewarded, tmp_path, capsys):
    code = """
def f(prompts, completions, even, value, **others):
    assert all(p.endswith("</s>") for p in prompts) and type(value[0]) is float
    assert all(isinstance(completion, str) for completion in completions)
    return [1 if own else None for own in even]
"""
    assert rewarded(code, chat=True) == 0
    assert metrics(tmp_path / "out")["before"]["reward"] == 1
    assert metrics(tmp_path / "out")["evaluations"] == 3 * 4
    assert "  | <s>user\n  | 0</s></s>\n  | <s>assistant\n" in capsys.readouterr().out
    options = "--data", tmp_path / "data.jsonl", "--reward", tmp_path / "score.py:f"
    assert zogx("evaluate", tmp_path / "out", *options) == 0
    assert json.loads(capsys.readouterr().out) == {"rows": 20, "loss": -1, "reward": 1}


@pytest.mark.parametrize("value", ["0", "None"])
def test_rewards_that_teach_nothing_are_named_early(rewarded, capsys, value):
    with pytest.warns(RuntimeWarning, match="same reward in each of the first 3 batches"):
        assert (
            rewarded(f"def f(completions): return [{value}] * len(completions)", "--steps", 4) == 0
        )
    assert "give partial credit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "def f(completions):\n  return [int(c + 'x') for c in completions]",
            "score.py, line 2: ValueError",
        ),
        ("async def f(**columns):\n\n  return columns['no']", "score.py, line 3: KeyError"),
        ("\nimport no_such_module", "score.py, line 2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError: invalid syntax (score.py, line 1)"),
        ("def f(completions): return [float('nan')] * len(completions)", "f returned [nan"),
        ("def f(completions): return ['good'] * len(completions)", "f returned ['good'"),
        ("def f(completions, answer): pass", "f is missing a required argument: 'answer'"),
    ],
)
def test_an_error_in_the_function_is_one_line_with_its_place(
    rewarded, tmp_path, capsys, code, words
):
    assert_one_line(rewarded(code), capsys, words)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_edited_function_gets_a_baseline_of_its_own(rewarded, tmp_path):
    code = "def f(completions, trainer_state): return [{}] * len(completions)"
    assert rewarded(code.format("100 / (trainer_state.global_step - 1)")) == 1
    assert rewarded(code.format("None if not trainer_state.global_step else -1")) == 0
    assert metrics(tmp_path / "out")["after"]["reward"] == -1
    assert rewarded(code.format("-5"), "--resume", "--steps", 4) == 0
    assert metrics(tmp_path / "out")["after"]["reward"] == -5
    assert (tmp_path / "out/model-earlier-1/model.safetensors").exists()


VARIED = "def f(completion_ids): return [sum(ids) % 7 for ids in completion_ids]"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("more", [[], ["--lora", 2]])
@pytest.mark.parametrize("steps", [3, 4])
def test_the_best_model_is_scored_again_whatever_was_edited(
    rewarded, tmp_path, capsys, steps, more
):
    """The reward's own file stays the same, and with 3 steps the run has none left."""
    code = """
from pathlib import Path
def f(completion_ids, trainer_state):
    shift = float(Path(__file__).with_name("shift").read_text())
    return [sum(ids) % 7 + shift + 9 * (trainer_state.global_step == 3) for ids in completion_ids]
"""
    write(tmp_path / "shift", "100")
    assert rewarded(code, *more) == 0
    first = metrics(tmp_path / "out")
    (path,) = (tmp_path / "out/model").glob("*.safetensors")
    weights = path.read_bytes()
    write(tmp_path / "shift", "0")
    assert rewarded(code, "--resume", "--steps", steps) == 0
    found = metrics(tmp_path / "out")
    for name in ("before", "after"):
        assert found[name]["reward"] == pytest.approx(first[name]["reward"] - 100)
    assert found["best_step"] == 3 and path.read_bytes() == weights
    card = json.loads((tmp_path / "out/model/zogx.json").read_text())
    assert card["figures"]["reward"] == found["after"]["reward"]


def test_a_resumed_run_with_the_same_reward_ends_as_a_whole_one(rewarded, tmp_path):
    assert rewarded(VARIED, "--steps", 10, out="whole") == rewarded(VARIED, "--steps", 5) == 0
    moved = write(tmp_path / "moved.py", VARIED)
    assert rewarded("", "--resume", "--steps", 10, "--reward", f"{moved}:f") == 0
    assert metrics(tmp_path / "out") == metrics(tmp_path / "whole")
    found, expected = (tmp_path / f"{n}/checkpoint-10/model.safetensors" for n in ("out", "whole"))
    assert found.read_bytes() == expected.read_bytes()
    assert not list(tmp_path.glob("out/model-*"))


def trained(folder):
    from safetensors.torch import load_file

    return torch.cat(
        [w.flatten() for w in load_file(folder / "checkpoint-3/model.safetensors").values()]
    )


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_experts_train_one_member_at_a_time(rewarded, tmp_path, capsys, kind):
    assert rewarded(VARIED, kind=kind) == 0
    assert "one member at a time" in capsys.readouterr().out
    assert rewarded(VARIED, "--lr", 1e-30, kind=kind, out="still") == 0
    assert (trained(tmp_path / "out") - trained(tmp_path / "still")).abs().mean() > 1e-4


def test_generation_is_bounded_by_tokens_and_gives_the_same_steps(rewarded, tmp_path, monkeypatch):
    def tokens(self, model, batch, copies=1, plain=rewards.Generator.tokens):
        rows, length = batch["input_ids"].shape
        sizes.append(rows * copies * (length + 3))
        return plain(self, model, batch, copies)

    sizes = []
    assert rewarded(VARIED) == 0
    monkeypatch.setitem(rewards.TOKENS_AT_ONCE, "cpu", 20)
    monkeypatch.setattr(rewards.Generator, "tokens", tokens)
    assert rewarded(VARIED, out="bounded") == 0 and max(sizes) <= 20
    torch.testing.assert_close(trained(tmp_path / "bounded"), trained(tmp_path / "out"))
