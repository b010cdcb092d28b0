"""`zogx finetune --reward`, and reward functions as TRL calls them."""

import json
import random
import statistics
import threading

import pytest
import torch

from tests import tiny
from tests.language.common import assert_one_line, finetune, metrics, turns, write, zogx
from zogx.language import examples, generation, reward_files, task
from zogx.language.rewards import Rewards
from zogx.language.settings import Settings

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
    means = {"rewards/first/mean": 1, "rewards/<lambda>/mean": 1.25}
    assert rewards.take_metrics() == {"length": 2, **means} and not rewards.take_metrics()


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
    options = "--resume", "--steps", 10, "--reward", f"{moved}:f"
    assert zogx("finetune", "--out", tmp_path / "out", *options) == 0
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


def test_smaller_batches_give_the_same_steps(rewarded, tmp_path, monkeypatch):
    def batch(self, *args, plain=generation.Generator.batch, **kwargs):
        sizes.append(len(completions := plain(self, *args, **kwargs)))
        return completions

    sizes = []
    assert rewarded(VARIED) == 0
    monkeypatch.setitem(generation.SEQUENCES_AT_ONCE, "cpu", 2)
    monkeypatch.setattr(generation.Generator, "batch", batch)
    assert rewarded(VARIED, out="bounded") == 0 and max(sizes) == 2
    torch.testing.assert_close(trained(tmp_path / "bounded"), trained(tmp_path / "out"))


TWO = """
print("loaded")
def f(completions): return [1] * len(completions)
def g(completion_ids): return [len(ids) for ids in completion_ids]
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_several_rewards_are_weighed_and_added(rewarded, tmp_path, capsys):
    f, g = (("--reward", f"{tmp_path / 'score.py'}:{name}") for name in "fg")
    assert rewarded(TWO, *g, "--reward-weights", "2,0.5") == 0
    said = capsys.readouterr().out
    assert metrics(tmp_path / "out")["before"]["reward"] == 2 + 0.5 * 3
    assert said.count("loaded") == 1 and "f 1, g 3, 3 tokens on average, 100% cut off" in said
    assert "100% tied in training" in said
    evaluate = "evaluate", tmp_path / "out", "--data", tmp_path / "data.jsonl"
    assert zogx(*evaluate, *g, "--reward-weights", 0) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 0
    assert zogx(*evaluate, *f, *g) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == pytest.approx(3.5, abs=0.1)
    assert_one_line(zogx(*evaluate), capsys, "score.py:f --reward ")
    assert_one_line(zogx(*evaluate, *g, *f), capsys, "give --reward-weights too")
    assert_one_line(rewarded(TWO, "--reward-weights", "1,2", out="new"), capsys, "each of the 1")


def test_completions_are_printed_and_kept_once_for_each_evaluation(rewarded, tmp_path, capsys):
    code = "def f(completions): return [len(text.encode()) for text in completions]"
    assert rewarded(code, "--steps", 5) == rewarded(code, "--steps", 10, "--resume") == 0
    kept = list(map(json.loads, (tmp_path / "out/completions.jsonl").read_text().splitlines()))
    assert [one["step"] for one in kept] == [0] * 3 + [5] * 3 + [10] * 3
    assert all(one["reward"] == len(one["completion"].encode()) for one in kept)
    assert f"{kept[-1]['prompt']!r} -> {kept[-1]['completion']!r}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_stop_string_ends_completions_in_training_and_in_predictions(rewarded, tmp_path, capsys):
    stops = [f"--stop={chr(code)}" for code in range(33, 127)]
    code = """
def f(completions):
    assert not any("!" <= c <= "~" for text in completions for c in text[:-1])
    return [0] * len(completions)
"""
    assert rewarded(code, *stops) == 0
    capsys.readouterr()
    assert zogx("predict", tmp_path / "out", "--data", tmp_path / "data.jsonl") == 0
    texts = [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
    assert {sum("!" <= c <= "~" for c in text) for text in texts} <= {0, 1}
    assert any(len(text) == 1 for text in texts)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_reward_may_use_a_spawned_pool(tmp_path):
    code = """
import concurrent.futures, functools, multiprocessing
def one(text): return 1
@functools.cache
def pool(): return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
def f(completions): return list(pool().map(one, completions))
"""
    (reward,) = reward_files.load_rewards([f"{write(tmp_path / 'pooled_score.py', code)}:f"])
    with reward.__globals__["pool"]():
        assert reward(["a", "b"]) == [1, 1]


def prompts_of(tmp_path, rows, chat=True):
    base, data = tiny.folder(tmp_path / "base", chat=chat), write(tmp_path / "data.jsonl", rows)
    job = task.load_task(Settings(str(base), str(data), reward=["a.py:f"]))
    return {
        job.model.encoder.tokenizer.decode(row["prompt_ids"]): row
        for row in job.training + job.held_out
    }


@pytest.mark.parametrize("column", ["context", "input"])
def test_a_graders_column_goes_only_to_the_reward(tmp_path, column):
    found = prompts_of(tmp_path, [{"prompt": text, column: "secret"} for text in "ab"])
    row = found["<s>user\na</s>\n<s>assistant\n"]
    assert (row["prompt"], row[column]) == ("a", "secret")


def test_the_assistants_opening_is_continued_and_tools_are_never_dropped(tmp_path, capsys):
    rows = [{"prompt": turns(text, "<think>")} for text in "abc"]
    rows[2]["tools"] = [{"name": "add"}]
    expected = {f"<s>user\n{text}</s>\n<s>assistant\n<think>" for text in "ab"}
    assert set(prompts_of(tmp_path, rows)) == expected
    assert "skipped 1 of 3 rows: 1 with tools" in capsys.readouterr().out
    with_tools = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + tiny.CHAT
    assert "add<s>user\nc</s>\n<s>assistant\n<think>" in prompts_of(tmp_path, rows, with_tools)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_reported_gain_is_on_rows_that_did_not_choose_the_model(rewarded, tmp_path, capsys):
    """The reward is noise, so the best look at the rows that choose is bound to flatter."""
    code = """
import random
def f(prompts, trainer_state):
    return [random.Random(f"{p} {trainer_state.global_step}").random() for p in prompts]
"""
    rows = [{"prompt": f"{i}?"} for i in range(60)]
    assert rewarded(code, "--steps", 20, "--eval-data", write(tmp_path / "e.jsonl", rows)) == 0
    found, prompts = metrics(tmp_path / "out"), [row["prompt"] for row in rows]
    choosing = examples.for_choosing(prompts)
    for name, step in (("before", 0), ("after", found["best_step"])):
        values = {p: random.Random(f"{p} {step}").random() for p in prompts}
        tested = [value for p, value in values.items() if p not in choosing]
        assert found[name]["reward"] == pytest.approx(statistics.fmean(tested))
        assert found[name]["reward_error"] == pytest.approx(statistics.stdev(tested) / 30**0.5)
    best = max(point["reward"] for point in found["curve"])
    assert best == pytest.approx(statistics.fmean(values[p] for p in choosing))
    assert found["test_rows"] == 30 and found["best_step"] and "note" not in found
    assert rewarded(code, out="few") == 0
    assert metrics(tmp_path / "few")["note"] in capsys.readouterr().out
