"""The examples and the benchmark, run as users run them."""

import json
import re

import pytest
import torch

from examples import prompts
from tests.helpers import ROOT, assert_bits, python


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
def test_swingup_resumes_to_the_same_bits(device, tmp_path):
    for name, generations, more in (("a", 6, []), ("b", 3, []), ("b", 6, ["--resume"])):
        options = "--device", device, "--members", 32, "--generations", generations
        example("swingup.py", *options, "--out", tmp_path / name, *more)
    assert_bits(*(torch.load(tmp_path / name / "checkpoint.pt")["policy"] for name in "ab"))


@pytest.mark.slow
def test_swingup_learns(device, tmp_path):
    result = example("swingup.py", "--device", device, "--out", tmp_path)
    assert number("#% of episodes", result) > 90


PAIRS = [("Größe:", " 大\u2028きい"), ("two\nlines", " b")]
LINES = [json.dumps({"prompt": p, "completion": c}, ensure_ascii=False) for p, c in PAIRS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_files_as_people_save_them(tmp_path, encoding, end):
    (tmp_path / "data").write_bytes(end.join(LINES).encode(encoding))
    assert prompts.read(tmp_path / "data") == PAIRS


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"prompt": "a"}', b'{"prompt": 1}', b'"\xe9"'])
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    (tmp_path / "data").write_bytes(LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(ValueError, match="line 3:"):
        prompts.read(tmp_path / "data")


@pytest.mark.download
@pytest.mark.parametrize("options", [[], ["--lora", 2, "--bf16"]])
def test_finetune_resumes_saves_and_replays(tmp_path, options):
    import transformers

    import zogx

    (tmp_path / "data").write_text("\n".join(LINES * 2), encoding="utf-8")
    arguments = "finetune.py", "--device", "cpu", "--data", tmp_path / "data", *options
    example(*arguments, "--out", tmp_path / "whole", "--steps", 4)
    example(*arguments, "--out", tmp_path / "parts", "--steps", 2)
    assert "--resume" in example(*arguments, "--out", tmp_path / "parts", check=False).stderr
    example(*arguments, "--out", tmp_path / "parts", "--steps", 4, "--resume")
    load = transformers.AutoModelForCausalLM.from_pretrained
    whole, parts = (
        list(load(tmp_path / name / "model").parameters()) for name in ("whole", "parts")
    )
    assert all(map(torch.equal, whole, parts))
    initial = list(load("distilbert/distilgpt2", dtype=whole[0].dtype).parameters())
    assert not all(map(torch.equal, whole, initial))
    if not options:
        assert zogx.replay(initial, tmp_path / "parts/steps.log") == 4
        assert all(map(torch.equal, whole, initial))


def test_the_benchmark_reports_and_names_a_missing_peer(tmp_path):
    (tmp_path / "torchopt.py").write_text("raise ImportError('No module named torchopt')")
    arguments = "--quick", "--out", tmp_path, "zero_order, 10M|tensor of 100$"
    table = python("-m", "bench", *arguments, PYTHONPATH=str(tmp_path)).stdout
    assert re.search("TorchOpt +missing", table) and "zogx is" in table
    cases = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert [list(case["contenders"]["zogx"]) for case in cases] == [
        ["seconds"],
        ["seconds", "bytes"],
    ]
    assert (tmp_path / "bench.png").exists()
