"""`zogx control`, and the example over it."""

import json
import shutil
import sys

import pytest
import torch

from tests.helpers import ROOT, assert_bits, python, torchrun
from tests.released import FOLDER
from zogx._cli.main import main
from zogx.integrations.gymnasium import Rollouts

pytest.importorskip("gymnasium")
SMALL = "Pendulum-v1", "--hidden", 4, "--pairs", 2


def control(*arguments):
    return main(["control", "--device", "cpu", *map(str, arguments)])


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize("algorithm", ["ars", "openes", "pgpe", "snes"])
def test_a_resumed_run_ends_as_a_whole_one(tmp_path, algorithm):
    options = *SMALL, "--algorithm", algorithm, "--halve-at", 1000
    assert control(*options, "--steps", 2400, "--out", tmp_path / "whole") == 0
    assert control(*options, "--steps", 800, "--out", tmp_path / "parts") == 0
    assert control(SMALL[0], "--steps", 2400, "--out", tmp_path / "parts", "--resume") == 0
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert_bits(saved(parts)["policy"], saved(whole)["policy"])
    assert saved(parts)["curve"] == saved(whole)["curve"] and metrics(parts) == metrics(whole)
    assert metrics(whole)["evaluations"] == 2400 and (whole / "curve.png").exists()
    assert metrics(whole)["before"]["return"] != metrics(whole)["after"]["return"]


def test_a_saved_policy_plays_and_is_filmed(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    control("CartPole-v1", "--steps", 500, "--out", tmp_path)
    capsys.readouterr()
    assert control("CartPole-v1", "--out", tmp_path, "--play", "--video", tmp_path / "a.mp4") == 0
    assert f"return: {metrics(tmp_path)['after']['return']:.1f}" in capsys.readouterr().out
    assert (tmp_path / "a.mp4").read_bytes()[4:8] == b"ftyp"
    code = "import sys, torch; sys.modules['zogx'] = None\n"
    code += "print(torch.load('policy.pt', weights_only=False)(torch.eye(4)).tolist())"
    printed = python("-c", code, cwd=tmp_path).stdout
    assert json.loads(printed) == saved(tmp_path)["policy"][0].tolist()


def test_a_new_run_keeps_the_earlier_checkpoint(tmp_path):
    for seed in (1, 2):
        control(*SMALL, "--steps", 1, "--seed", seed, "--out", tmp_path)
    assert torch.load(tmp_path / "checkpoint-1.pt")["settings"]["seed"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Nothing-v0"], "`Nothing` doesn't exist"),
        (["not an id"], "not an id"),
        (["Pendulum-v1", "--resume", "--out", "empty"], "there is no checkpoint in empty"),
        (["Pendulum-v1", "--resume", "--out", "torn"], "is damaged"),
        (["Pendulum-v1", "--resume", "--hidden", 9], "has hidden [8], not [9]"),
        (["CartPole-v1", "--play"], "another environment"),
        (["Pendulum-v1", "--video", "a.mp4"], "add --play"),
        (["Pendulum-v1", "--hidden", 0], "--hidden is [0]"),
        (["Pendulum-v1", "--sigma", -1], "sigma is -1"),
        (["Pendulum-v1", "--algorithm", "snes", "--top", 2], "takes no top"),
        (["Pendulum-v1", "--device", "abacus"], "--device abacus"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/checkpoint.pt").write_bytes(b"PK")
    shutil.copy(FOLDER / "control-checkpoint.pt", "checkpoint.pt")
    before = sorted(tmp_path.rglob("*"))
    assert control("--out", ".", *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and sorted(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert control("CartPole-v1") == 1
    assert "pip install 'zogx[control]'" in capsys.readouterr().err


def test_the_example_resumes_its_released_checkpoint(tmp_path):
    shutil.copy(FOLDER / "control-checkpoint.pt", tmp_path / "checkpoint.pt")
    before = saved(tmp_path)
    options = "--hidden", 8, "--normalize", "--pairs", 4, "--top", 3, "--seed", 5, "--steps", 4800
    python(ROOT / "examples/control.py", "Pendulum-v1", *options, "--resume", "--out", tmp_path)
    after = saved(tmp_path)
    assert after["curve"][:2] == before["curve"] and after["optimizer"]["zogx"]["step"] == 3
    assert after["curve"][2] == pytest.approx(
        (4800, -1168.7334110738716)
    )  # as release 0.1 goes on from there


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ars", "snes"])
def test_cartpole_is_solved_with_the_same_bits_under_torchrun(tmp_path, algorithm):
    arguments = "examples/control.py", "CartPole-v1", "--algorithm", algorithm, "--out"
    python(*arguments, tmp_path / "1")
    assert metrics(tmp_path / "1")["after"]["return"] == 500
    torchrun(2, *arguments, tmp_path / "2")
    assert_bits(*([*saved(tmp_path / n)["policy"], saved(tmp_path / n)["sums"]] for n in "12"))


def test_the_example_plays_a_normalised_policy(tmp_path):
    shutil.copy(FOLDER / "control-checkpoint.pt", tmp_path / "checkpoint.pt")
    played = python(ROOT / "examples/control.py", "Pendulum-v1", "--play", "--out", tmp_path)
    assert "held-out return" in played.stdout


def test_ctrl_c_names_resume_which_ends_as_a_whole_run(tmp_path, monkeypatch, capsys):
    def interrupted(self, population, play=Rollouts.__call__):
        returns = play(self, population)
        if self.steps > 800:
            raise KeyboardInterrupt
        return returns

    options = *SMALL, "--steps", 1600, "--out"
    with monkeypatch.context() as patch:
        patch.setattr("zogx._cli.control._SECONDS_BETWEEN_CHECKPOINTS", -1)
        patch.setattr(Rollouts, "__call__", interrupted)
        assert control(*options, tmp_path / "parts") == 130
    assert "add --resume" in capsys.readouterr().err
    assert control("CartPole-v1", "--out", tmp_path / "parts", "--resume") == 1
    assert "is for Pendulum-v1" in capsys.readouterr().err
    control(*options, tmp_path / "parts", "--resume"), control(*options, tmp_path / "whole")
    assert_bits(*(saved(tmp_path / name)["policy"] for name in ("parts", "whole")))


def test_an_earlier_runs_folder_that_cannot_be_written_is_one_line(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError("read-only")

    (tmp_path / "checkpoint.pt").touch()
    monkeypatch.setattr("pathlib.Path.rename", refuse)
    assert control(*SMALL, "--out", tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "change --out" in line
