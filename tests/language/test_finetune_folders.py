"""A folder of `zogx finetune` that has moved, that another person sent, or whose disk is full."""

import errno
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.language.common import assert_one_line, finetune, metrics, write, zogx
from zogx.cli import runs

ROWS = [{"prompt": f"{i}:", "completion": "aaa"} for i in range(30)]
MARKS = "open('ran', 'w').close()\n"
DATA = "--data", "data.jsonl"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path / "base", layers=1)
    write(tmp_path / "data.jsonl", ROWS)


def train(*more):
    assert finetune("base", "run", *DATA, "--steps", 2, *more) == 0


def resume(*more):
    return zogx("finetune", "--out", "run", "--resume", "--steps", 4, *more)


def edit(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def evaluated(capsys, *more):
    capsys.readouterr()
    assert zogx("evaluate", "run", *DATA, "--max-new-tokens", 2, *more) == 0
    return json.loads(capsys.readouterr().out)


class Marks:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_reward_runs_only_if_the_command_line_names_it(capsys):
    write(Path("my score.py"), MARKS + "def f(completions): return [1] * len(completions)")
    train("--reward", "my score.py:f", "--max-new-tokens", 2, "--pairs", 1, "--lr", 1e-4)
    Path("ran").unlink()
    assert_one_line(zogx("evaluate", "run", *DATA), capsys, "add --reward 'my score.py:f'")
    assert_one_line(resume(), capsys, "add --reward 'my score.py:f'")
    assert zogx("predict", "run", *DATA) == 0
    write(Path("other.py"), "def g(completions): return [5] * len(completions)")
    assert evaluated(capsys, "--reward", "other.py:g")["reward"] == 5
    assert not Path("ran").exists()


def test_options_that_do_not_suit_the_run_are_refused(capsys):
    train()
    assert_one_line(resume("--reward", "a.py:f"), capsys, "--reward is a.py:f")
    assert_one_line(zogx("evaluate", "run", *DATA, "--reward", "a.py:f"), capsys, "--reward is")
    assert_one_line(zogx("predict", "run", *DATA, "--model", "base"), capsys, "only a --lora run")


def test_a_models_own_python_is_not_offered(capsys, monkeypatch):
    train()
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    write(Path("run/model/own.py"), MARKS)
    edit("run/model/config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert_one_line(zogx("predict", "run", *DATA), capsys, "brings its own Python")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "name",
    ["optimizer.pt", "scheduler.pt", "rng_state.pth", "shards/.metadata", "training_args.bin"],
)
def test_no_pickle_in_a_checkpoint_runs(capsys, name):
    train()
    (path := Path("run/checkpoint-2", name)).parent.mkdir(exist_ok=True)
    if name.startswith("shards"):
        path.write_bytes(pickle.dumps(Marks()))
    else:
        torch.save(Marks(), path)
    runs.seal(Path("run/checkpoint-2"))
    if name == "training_args.bin":  # which is never read
        assert resume() == 0
    else:
        assert_one_line(resume(), capsys, "checkpoint-2 holds a pickle that could run code")
    assert not Path("ran").exists()


def test_a_stored_configuration_of_adapters_imports_nothing(capsys, monkeypatch):
    train("--lora", 2)
    expected = evaluated(capsys)
    Path("megatron").mkdir()
    write(Path("megatron/sent.py"), MARKS)
    monkeypatch.syspath_prepend(".")
    edit("run/model/adapter_config.json", megatron_config={"a": 1}, megatron_core="megatron.sent")
    assert evaluated(capsys) == expected
    shutil.copytree("run/model", "run/checkpoint-2/more")
    assert_one_line(resume(), capsys, "checkpoint-2/more is no part")
    assert not Path("ran").exists()


@pytest.mark.parametrize("more", [[], ["--bf16"]])
def test_adapters_refuse_another_base_and_follow_their_own(capsys, more):
    train("--lora", 2, *more)
    expected = evaluated(capsys)
    Path("base").rename("moved")
    assert_one_line(zogx("predict", "run", *DATA), capsys, "give its place as --model")
    model = tiny.model(layers=1)
    model.model.norm.weight.data[0] += 0.5
    model.save_pretrained(tiny.folder(Path("base"), layers=1))
    record = Path("run/run.json").read_bytes()
    for command in ("evaluate", "predict"):
        assert_one_line(zogx(command, "run", *DATA), capsys, "base has other weights")
    assert_one_line(resume(), capsys, "base has other weights")
    assert Path("run/run.json").read_bytes() == record
    assert evaluated(capsys, "--model", "moved") == expected
    assert resume("--model", "moved", "--steps", 2) == 0 and evaluated(capsys) == expected
    assert resume("--model", "moved") == 0 and metrics(Path("run"))["curve"][-1]["step"] == 4


def as_format_2(**settings):
    for path in (Path("run/run.json"), Path("run/model/zogx.json")):
        stored = json.loads(path.read_text())
        del stored["base"], stored["space"]
        stored["settings"] |= settings
        path.write_text(json.dumps(stored | {"format": 2}))


def test_adapters_without_a_fingerprint_follow_their_base_too():
    train("--lora", 2)
    as_format_2()
    Path("base").rename("moved")
    assert resume("--model", "moved") == zogx("predict", "run", *DATA, "--max-new-tokens", 1) == 0


@pytest.mark.parametrize("change", ["a missing weight", "quantised"])
def test_an_unusual_base_is_recognised_again(capsys, change):
    model = tiny.model(layers=1)
    if change == "quantised":
        config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
        config = tiny.transformers.TorchAoConfig(config)
        model = type(model).from_pretrained("base", quantization_config=config, device_map="cpu")
    else:
        del model.model.layers[0].mlp.up_proj
    model.save_pretrained("base")
    train("--lora", 2)
    assert evaluated(capsys) == evaluated(capsys)


def test_a_run_of_format_2_keeps_the_spaces_of_its_table(capsys):
    write(Path("data.jsonl"), [{**row, "completion": " aaa"} for row in ROWS])
    write(Path("data.csv"), "prompt, completion\n" + "".join(f"{i}:, aaa\n" for i in range(30)))
    train()
    as_format_2(data="data.csv")
    assert evaluated(capsys, "--data", "data.csv") == evaluated(capsys)
    assert resume() == 0


def test_a_full_disk_leaves_the_best_model_and_its_figures(capsys, monkeypatch):
    def full(self, folder, **_):
        write(Path(folder, "model.safetensors"), "half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train()
    expected, figures = evaluated(capsys), metrics(Path("run"))["after"]
    with monkeypatch.context() as patch:
        patch.setattr(tiny.transformers.PreTrainedModel, "save_pretrained", full)
        assert_one_line(finetune("base", "run", *DATA), capsys, "holds a run already")
        assert_one_line(resume("--steps", 10), capsys, "No space left")
    assert evaluated(capsys) == expected and metrics(Path("run"))["after"] == figures
    assert resume("--steps", 10) == 0 and metrics(Path("run"))["after"]["loss"] < figures["loss"]


def test_a_run_of_format_2_keeps_its_completions_next_to_the_template(capsys):
    """That format put no space between the two, so its rows are those of a run with no template."""
    train()
    expected = evaluated(capsys)
    as_format_2(template="{prompt}")
    assert evaluated(capsys) == expected
    assert resume() == resume("--steps", 6) == 0


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_resume_to_the_same_weights(kind):
    tiny.folder(Path(kind), kind, layers=1)
    options = *DATA, "--lr", 1e-3, "--sigma", 1e-2
    assert finetune(kind, "whole", *options, "--steps", 4) == 0
    assert finetune(kind, "run", *options, "--steps", 2) == resume() == 0
    found, expected = (Path(n, "checkpoint-4/model.safetensors") for n in ("run", "whole"))
    assert found.read_bytes() == expected.read_bytes()
