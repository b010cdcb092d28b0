"""The examples and the benchmark, run as users run them."""

import json
import re

import pytest

from tests.helpers import ROOT, python


def example(name, *arguments, **keywords):
    return python(ROOT / "examples" / name, *arguments, **keywords)


def number(pattern, result):
    return float(re.search(pattern.replace("#", r"(-?[\d.]+)"), result.stdout)[1])


@pytest.mark.slow
def test_digits(device, tmp_path):
    result = example("digits.py", "--device", device, "--plot", tmp_path / "curve.png")
    assert number("zero_order: #%", result) >= 93 > number("backpropagation: #%", result)
    assert (tmp_path / "curve.png").exists()


@pytest.mark.slow
def test_black_box_layer(device, tmp_path):
    result = example("black_box_layer.py", "--device", device, "--plot", tmp_path / "plot.png")
    assert number("# m after", result) < number("# m before", result) / 20
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_swingup_learns(device, tmp_path):
    result = example("swingup.py", "--device", device, "--plot", tmp_path / "out/swingup.png")
    assert (tmp_path / "out/swingup.png").exists()
    assert "eagerly" not in result.stderr
    assert number("#% of episodes", result) > 90


@pytest.mark.slow
def test_the_legged_robot_gets_going(tmp_path):
    result = example("legged.py", "--generations", 25, "--plot", tmp_path / "legged.png")
    assert number("# m in 5 s", result) > 1 and number("# of 100 fall", result) < 50
    assert (tmp_path / "legged.png").exists()


@pytest.mark.slow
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


@pytest.mark.slow
def test_map_elites_fills_the_room(tmp_path):
    result = example("map_elites.py", "--generations", 100, "--plot", tmp_path / "room.png")
    assert (tmp_path / "room.png").exists() and "eagerly" not in result.stderr
    assert number("#% of the cells", result) > 70
