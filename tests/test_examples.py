"""The examples and the benchmark, run as users run them."""

import json
import re
import shutil

import pytest
import torch

import zogx
from tests.helpers import ROOT, assert_bits, python
from tests.released import FOLDER


def example(name, *arguments, **keywords):
    return python(ROOT / "examples" / name, *arguments, **keywords)


def number(pattern, result):
    return float(re.search(pattern.replace("#", r"(-?[\d.]+)"), result.stdout)[1])


def test_digits(device, tmp_path):
    result = example("digits.py", "--device", device, "--plot", tmp_path / "curve.png")
    assert number("zero_order: #%", result) >= 93 > number("backpropagation: #%", result)
    assert (tmp_path / "curve.png").exists()


def test_black_box_layer(device, tmp_path):
    result = example("black_box_layer.py", "--device", device, "--plot", tmp_path / "plot.png")
    assert number("# m after", result) < number("# m before", result) / 20
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_swingup_learns(device):
    result = example("swingup.py", "--device", device)
    assert "eagerly" not in result.stderr
    assert number("#% of episodes", result) > 90


RELEASED = FOLDER / "finetune"


def finetune(folder, *arguments, **keywords):
    """The model's name is part of a checkpoint, so it is the same relative one everywhere."""
    shared = "--device", "cpu", "--model", "base", "--data", "data.jsonl", "--batch", 3
    return example("finetune.py", *shared, *arguments, cwd=folder, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--lora", 2, "--bf16"]])
def test_finetune_resumes_saves_and_replays(tmp_path, options):
    from transformers import AutoModelForCausalLM

    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    finetune(tmp_path, *options, "--out", "whole", "--steps", 4)
    finetune(tmp_path, *options, "--out", "parts", "--steps", 2)
    assert "--resume" in finetune(tmp_path, *options, "--out", "parts", check=False).stderr
    finetune(tmp_path, *options, "--out", "parts", "--steps", 4, "--resume")
    whole, parts, initial = (
        list(AutoModelForCausalLM.from_pretrained(tmp_path / name).parameters())
        for name in ("whole/model", "parts/model", "base")
    )
    assert_bits(parts, whole)
    assert not all(map(torch.equal, whole, initial))
    if not options:
        assert zogx.replay(initial, tmp_path / "parts/steps.log") == 4
        assert_bits(initial, whole)
        result = finetune(
            tmp_path, "--out", "parts", "--steps", 9, "--resume", "--lr", 9, check=False
        )
        assert result.returncode and "the run diverged" in result.stderr
        assert len(torch.load(tmp_path / "parts/checkpoint.pt")["curve"]) == 4


def test_finetune_resumes_a_released_checkpoint(tmp_path):
    """It ends where the release did, up to the rounding of batches that are padded otherwise."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    finetune(tmp_path, "--out", "step-2", "--steps", 4, "--resume")
    paths = (
        tmp_path / "step-2/checkpoint.pt",
        RELEASED / "step-4.pt",
        RELEASED / "step-2/checkpoint.pt",
    )
    found, expected, start = (zogx.flatten(list(torch.load(p)["weights"].values())) for p in paths)
    assert (found - expected).norm() < 0.01 * (expected - start).norm()


def test_the_benchmark_reports_and_names_a_missing_peer(tmp_path):
    (tmp_path / "torchopt.py").write_text("raise ImportError('No module named torchopt')")
    arguments = "--quick", "--out", tmp_path, "zero_order, 10M|tensor of 100$"
    table = python("-m", "bench", *arguments, PYTHONPATH=str(tmp_path)).stdout
    assert re.search("TorchOpt +missing", table) and "zogx is" in table
    cases = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert [list(case["contenders"]["zogx"]) for case in cases] == [
        ["first", "seconds"],
        ["first", "seconds", "bytes"],
    ]
    assert (tmp_path / "bench.png").exists()
