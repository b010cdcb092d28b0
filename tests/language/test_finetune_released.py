"""What releases stored while fine-tuning still opens. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import zogx
from tests.helpers import ROOT, assert_bits
from tests.tiny import transformers
from zogx.cli import main

load_file = pytest.importorskip("safetensors.torch").load_file
FIRST, SECOND = (ROOT / f"tests/fixtures/{release}/finetune" for release in ("0.1.0", "0.2.0"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current one, since the stored runs name their model and data by relative paths."""
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def finetune(*arguments):
    return main(["finetune", "--device", "cpu", *arguments])


def vector(path):
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def test_a_run_that_0_2_stopped_midway_ends_where_0_2_did(tmp_path):
    """Up to the rounding of the forward pass, which differs between processors."""
    shutil.copytree(SECOND / "stopped", "run")
    start = vector("run/checkpoint-5/model.safetensors")
    assert finetune("--out", "run", "--resume") == 0
    found, expected = vector("run/model/model.safetensors"), vector(SECOND / "resumed.safetensors")
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()
    found, expected = (
        json.loads(path.read_text())
        for path in (tmp_path / "run/metrics.json", SECOND / "resumed.json")
    )
    assert found["curve"] == [pytest.approx(point, rel=1e-5) for point in expected["curve"]]
    assert found["best_step"] == expected["best_step"] == 10


# The changelog's upgrade step for a checkpoint of examples/finetune.py.
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
(CONVERSION,) = (block.partition("```")[0] for block in CHANGELOG.split("```py\n")[1:])


def convert(checkpoint):
    Path("out/finetune").mkdir(parents=True)
    shutil.copy(checkpoint, "out/finetune/checkpoint.pt")
    exec(CONVERSION, {})


def parameters(folder):
    return list(transformers.AutoModelForCausalLM.from_pretrained(folder).parameters())


@pytest.mark.parametrize("checkpoint", ["step-2/checkpoint.pt", "step-4.pt"])
def test_a_checkpoint_of_the_example_converts_and_trains_on(checkpoint, capsys):
    convert(checkpoint)
    assert_bits(parameters("converted"), list(torch.load(checkpoint)["weights"].values()))
    assert finetune("--resume") == 1 and "there is no run" in capsys.readouterr().err
    options = "--model", "converted", "--data", "data.jsonl", "--lr", "1e-4", "--steps", "1"
    assert finetune(*options, "--out", "more") == 0


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_examples_adapters_convert_to_the_model_that_it_saved():
    convert(SECOND / "example-lora/checkpoint.pt")
    found = vector("converted/model.safetensors")
    expected = vector(SECOND / "example-lora/merged.safetensors")
    assert (found - expected).norm() < 1e-3 * (expected - vector("base/model.safetensors")).norm()


def test_the_examples_log_replays():
    params = parameters("base")
    assert zogx.replay(params, "step-2/steps.log") == 2
    assert_bits(params, list(torch.load("step-2/checkpoint.pt")["weights"].values()))
