"""`zogx finetune`, on tiny models."""

import json

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests import tiny
from tests.helpers import assert_bits, torchrun
from tests.language.common import finetune, metrics, write
from tests.tiny import transformers
from zogx.language import examples, run_folder
from zogx.language.finetune import DivergedError, DivergenceCheck
from zogx.language.losses import Scorer

load = transformers.AutoModelForCausalLM.from_pretrained
GIVEN = "--lr", 1e-3, "--sigma", 1e-2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def data(tmp_path):
    rows = ({"prompt": f"{i}:", "completion": "aaa"} for i in range(40))
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def passes(monkeypatch):
    """The dispatch modes that were on in each pass of training."""

    def loss(self, *args, plain=Scorer.loss, **keywords):
        modes.append(_get_current_dispatch_mode_stack())
        return plain(self, *args, **keywords)

    modes = []
    monkeypatch.setattr(Scorer, "loss", loss)
    return modes


def weights(folder):
    return list(load(folder).parameters())


@pytest.mark.parametrize("method", ["auto", "noise"])
@pytest.mark.parametrize("options", [[], ["--bf16"], ["--lora", 2]])
def test_with_no_settings_it_learns_and_saves_what_it_reports(
    base, data, tmp_path, options, method, capsys, passes
):
    import peft

    out = tmp_path / "out"
    assert finetune(base, out, "--data", data, "--steps", 40, "--method", method, *options) == 0
    assert ("the guided method" in capsys.readouterr().out) == (method == "auto")
    found = metrics(out)
    assert found["after"]["loss"] < found["before"]["loss"] - 0.3 and (out / "curve.png").exists()
    by_noise = 2 * 40 + 3 * (14 if "--lora" in options else 12) + 29
    assert found["evaluations"] == len(passes)
    assert len(passes) == by_noise if method == "noise" else len(passes) < 1.6 * 40
    assert len(list(out.glob("checkpoint-*"))) == 1
    reader = peft.AutoPeftModelForCausalLM.from_pretrained if "--lora" in options else load
    model, tokenizer = (
        reader(out / "model"),
        transformers.AutoTokenizer.from_pretrained(out / "model"),
    )
    held_out = examples.split([f"{i}:" for i in range(40)])
    rows = [torch.tensor([tokenizer.encode(f"{prompt}aaa</s>")]) for prompt in held_out]
    losses = [
        model(x, labels=x.where(torch.arange(x.shape[1]) >= x.shape[1] - 4, -100)).loss
        for x in rows
    ]
    assert torch.stack(losses).mean().item() == pytest.approx(found["after"]["loss"], abs=0.02)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_labels_are_learnt_on_causal_and_masked_models(tmp_path, kind):
    rows = (f"{i}{'xxxx' if i % 2 else 'oooo'},{i % 2}" for i in range(200))
    (tmp_path / "data.csv").write_text("\n".join(["Sentence,Y", *rows]))
    options = "--data", tmp_path / "data.csv", "--label-column", "y", "--labels", "no,yes"
    model = tiny.folder(tmp_path / kind, kind)
    assert finetune(model, tmp_path / "out", *options, "--template", "{text}", "--steps", 150) == 0
    found = metrics(tmp_path / "out")
    assert found["after"]["accuracy"] >= 0.9 > found["before"]["accuracy"]
    assert found["evaluations"] < 1.25 * 150


@pytest.mark.parametrize("more", [[], ["--lora", 2], ["--bf16"], ["--method", "noise"]])
def test_a_stopped_run_resumes_to_the_same_bits(base, data, tmp_path, monkeypatch, capsys, more):
    def stopped(self, point, *savable, add=run_folder.Progress.add):
        add(self, point, *savable)
        if point["step"] == 10:
            raise KeyboardInterrupt

    whole, parts, options = (
        tmp_path / "whole",
        tmp_path / "parts",
        ("--data", data, "--steps", 15, *more),
    )
    assert finetune(base, whole, *options) == 0
    with monkeypatch.context() as patch:
        patch.setattr(run_folder.Progress, "add", stopped)
        assert finetune(base, parts, *options) == 130
    assert "add --resume" in capsys.readouterr().err
    (parts / "checkpoint-10").mkdir()  # as if it was killed while it wrote one
    (parts / "checkpoint-10/trainer_state.json").write_text("{")
    assert finetune(base, parts, "--resume") == 0
    assert metrics(parts) == metrics(whole)
    found, expected = (next(run.glob("checkpoint-15/*.safetensors")) for run in (parts, whole))
    assert found.read_bytes() == expected.read_bytes()


def test_a_resume_may_go_on_for_longer_and_refuses_other_changes(base, data, tmp_path, capsys):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert finetune(base, whole, "--data", data, "--steps", 10, *GIVEN) == 0
    assert finetune(base, parts, "--data", data, "--steps", 5, *GIVEN) == 0
    (other := tmp_path / "other.jsonl").write_text(data.read_text().replace("aaa", "b"))
    for options, message in (
        (["--data", data], "holds a run already"),
        (["--resume", "--lr", 1e-6], "--lr is 1e-06, but this run began with 0.001"),
        (["--resume", "--data", other], "the data has changed"),
        (["--resume", "--steps", 4], "has taken 5 already"),
    ):
        assert finetune(base, parts, *options) == 1 and message in capsys.readouterr().err
    assert finetune(base, parts, "--resume", "--steps", 10) == 0
    assert_bits(weights(parts / "model"), weights(whole / "model"))
    assert finetune(base, parts, "--resume") == 0 and metrics(parts) == metrics(whole)
    record = json.loads((parts / "run.json").read_text())
    for text, message in (
        ("[", "is damaged"),
        (json.dumps(record | {"format": 4}), "newer release"),
    ):
        (parts / "run.json").write_text(text)
        assert finetune(base, parts, "--resume") == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("rate", [1, 1e30])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_run_that_diverges_says_so_and_keeps_the_best_model(base, data, tmp_path, capsys, rate):
    assert finetune(base, tmp_path / "out", "--data", data, "--steps", 50, "--lr", rate) == 1
    assert "the run diverged" in capsys.readouterr().err
    found = metrics(tmp_path / "out")
    assert found["after"] == found["before"] and found["evaluations"] < 100
    assert_bits(weights(tmp_path / "out/model"), weights(base))


def test_a_rise_of_the_loss_is_divergence_only_if_the_training_rows_show_it_too():
    losses = iter([2.0, 1.0, 3.0])
    check = DivergenceCheck(torch.nn.Linear(1, 1), lambda: next(losses))
    check({"loss": 2.0}, {"loss": 9.0})
    with pytest.raises(DivergedError, match="from 2 to 9"):
        check({"loss": 2.0}, {"loss": 9.0})


@pytest.mark.parametrize("options", [GIVEN, ["--method", "noise"]])
def test_no_member_runs_under_the_slow_mode_for_kept_views(base, data, tmp_path, passes, options):
    assert finetune(base, tmp_path / "out", "--data", data, "--steps", 6, *options) == 0
    assert len(passes) >= 12 and not any(passes)


def test_a_rate_is_the_noises_unless_the_method_is_guided(base, data, tmp_path, capsys):
    for name, more in (("noise in the weights", []), ("guided", ["--method", "guided"])):
        options = "--data", data, "--steps", 1, "--lr", 1e-3, *more
        assert finetune(base, tmp_path / name, *options) == 0 and name in capsys.readouterr().out
        saved = torch.load(tmp_path / name / "checkpoint-1/optimizer.pt")
        assert saved["zogx"]["optimizer"] == ("Guided" if more else "SGD")
        assert saved["param_groups"][0]["lr"] == 1e-3


def test_a_hundred_classes_with_words_of_several_tokens_are_learnt(base, tmp_path):
    rows = (f"{n}{'.' * k}{n},n{n}" for n in (f"{i:02}" for i in range(100)) for k in range(6))
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    options = "--data", tmp_path / "data.csv", "--template", "{text}", "--steps", 100, "--batch", 32
    assert finetune(base, tmp_path / "out", *options) == 0
    found = metrics(tmp_path / "out")
    assert found["after"]["accuracy"] > 0.3 and found["before"]["accuracy"] < 0.05


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe"])
@pytest.mark.parametrize("shape", ["text", "messages"])
def test_text_and_chats_are_learnt_on_other_architectures(tmp_path, kind, shape):
    def row(i):
        chat = [{"role": "user", "content": str(i)}, {"role": "assistant", "content": "yes yes"}]
        return {shape: chat if shape == "messages" else f"{i} yes yes"}

    (tmp_path / "data.json").write_text(json.dumps(list(map(row, range(40)))))
    model, options = tiny.folder(tmp_path / kind, kind, True), ("--method", "guided", "--steps", 15)
    assert finetune(model, tmp_path / "out", "--data", tmp_path / "data.json", *options) == 0
    found = metrics(tmp_path / "out")
    assert found["after"]["loss"] < found["before"]["loss"] - 0.3


def test_a_reward_of_ones_own_rises(base, data, tmp_path):
    (tmp_path / "score.py").write_text(
        "def plain(prompts, completions, completion):\n"
        "    assert set(completion) == {'aaa'}\n"
        "    return [sum(c.isascii() and c.isprintable() for c in t) for t in completions]\n"
    )
    options = "--reward", f"{tmp_path}/score.py:plain", "--max-new-tokens", 3, "--steps", 30
    rows = (json.dumps({"prompt": f"{i}:", "completion": "aaa"}) for i in range(600))
    data.write_text("\n".join(rows))  # so that 60 are held out
    assert finetune(base, tmp_path / "out", "--data", data, *options) == 0
    found = metrics(tmp_path / "out")
    assert found["after"]["reward"] > found["before"]["reward"]
    assert found["evaluations"] == 128 * 30


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_built_in_task_needs_no_data(base, tmp_path):
    assert finetune(base, tmp_path, "--reward", "--steps", 1) == 0
    assert 0 <= metrics(tmp_path)["after"]["reward"] <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sigma", 0.1], "--sigma needs --lr"),
        (["--method", "guided", "--lr", 0.1, "--sigma", 0.1], "--sigma needs noise"),
        (["--reward"], "needs a FILE.py:FUNCTION"),
        (["--reward", "none.py:f"], "give a file that exists"),
        (["--max-length", 999], "the model takes 8 to 256"),
        (["--labels", "a,b"], "needs a text and a label"),
        (["--labels", "a,b", "--completion-column", "completion"], "does not go with"),
        (["--report-to", "nowhere"], "--report-to nowhere"),
        (["--text-column", "body"], "none is 'body'"),
        (["--template", "{txet}"], "has to name some of them"),
        (
            ["--template", "{mask}: {prompt}", "--label-column", "completion"],
            "end --template at {mask}",
        ),
        (["--eval-data", "none.csv"], "there is no file none.csv"),
        (["--fsdp"], "launch with torchrun"),
        (["--resume"], "there is no run in"),
        (["--seed", -1], "--seed is -1"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(base, data, tmp_path, capsys, options, message):
    assert finetune(base, tmp_path / "out", "--data", data, *options) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("more", [[], GIVEN])
def test_accumulated_batches_are_one_batch(base, tmp_path, more):
    rows = [{"prompt": f"{i}:", "completion": "a" * (1 + i % 5)} for i in range(40)]
    options = "--data", write(tmp_path / "data.jsonl", rows), "--steps", 3, *more
    assert finetune(base, tmp_path / "one", *options, "--batch", 6) == 0
    assert finetune(base, tmp_path / "three", *options, "--batch", 2, "--accumulate", 3) == 0
    start, one, three = (
        torch.nn.utils.parameters_to_vector(weights(folder))
        for folder in (base, tmp_path / "one/checkpoint-3", tmp_path / "three/checkpoint-3")
    )
    assert (three - one).norm() < 0.01 * (one - start).norm()


def test_a_logger_gets_the_training_and_the_held_out_losses(base, data, tmp_path, monkeypatch):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.extend(
                (state.global_step, name) for name in logs if name in ("loss", "eval_loss")
            )

    logged, known = [], transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK
    monkeypatch.setitem(known, "own", Logger)
    assert finetune(base, tmp_path / "out", "--data", data, "--steps", 2, "--report-to", "own") == 0
    assert sorted(logged) == [(0, "eval_loss"), (1, "loss"), (2, "eval_loss"), (2, "loss")]


def test_the_metrics_say_how_many_held_out_rows_were_trained_on(base, data, tmp_path):
    assert finetune(base, tmp_path / "out", "--data", data, "--eval-data", data, "--steps", 1) == 0
    assert metrics(tmp_path / "out")["held_out_rows_trained_on"] == 40


@pytest.mark.slow
def test_under_torchrun(base, data, tmp_path):
    options = "finetune", "--device", "cpu", "--model", base, "--data", data, "--steps", 30
    result = torchrun(2, "-m", "zogx", *options, "--batch", 2, "--out", tmp_path / "two")
    assert result.stdout.count("held out, step 30") == 1
    assert finetune(base, tmp_path / "one", "--data", data, "--steps", 1) == 0
    one, two = metrics(tmp_path / "one"), metrics(tmp_path / "two")
    assert two["before"] == pytest.approx(one["before"])
    assert two["after"]["loss"] < two["before"]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--lora", 2, "--bf16"]])
def test_fsdp_gives_the_model_of_a_run_without_shards(base, data, tmp_path, more):
    from safetensors.torch import load_file

    options = "-m", "zogx", "finetune", "--device", "cpu", "--model", base, "--data", data, *more
    options += ("--batch", 3, *GIVEN) if more else ("--batch", 8, "--template", "{text}")
    if not more:  # labels, with calibration
        rows = (
            {"text": f"{i}{'xxx' if i % 2 else 'ooo'}", "label": "ny"[i % 2]} for i in range(99)
        )
        data.write_text("\n".join(map(json.dumps, rows)))
    for out, first in (("whole", ["--method", "noise"]), ("shards", ["--fsdp"])):
        torchrun(2, *options, "--steps", 5, "--out", tmp_path / out, *first)
        torchrun(2, *options, "--steps", 10, "--out", tmp_path / out, "--resume")
    assert metrics(tmp_path / "shards") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "whole")["best_step"] > 0
    read = (
        (lambda f: list(load_file(f / "adapter_model.safetensors").values())) if more else weights
    )
    assert_bits(read(tmp_path / "shards/model"), read(tmp_path / "whole/model"))
