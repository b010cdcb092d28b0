"""`zogx control` on other libraries' simulators, and --report-to."""

import sys

import pytest

from tests.control.test_command import control, folder, metrics, saved  # noqa: F401
from tests.helpers import assert_bits

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(("name", "pairs"), [("Arena", 16), ("held", 64), ("with_extras", 64)])
def test_it_trains_resumes_and_plays(name, pairs, tmp_path, capsys):
    options = f"myenvs.py:{name}", "--hidden", "--no-compile", "--out"
    assert control(*options, "whole", "--steps", 240 * pairs) == 0
    result = metrics(tmp_path / "whole")
    assert result["after"]["return"] > result["before"]["return"] / 4
    assert saved(tmp_path / "whole")["settings"]["pairs"] == pairs
    for steps, flags in ((60, ()), (240, ("--resume",))):
        assert control(*options, "parts", "--steps", steps * pairs, *flags) == 0
    assert_bits(saved(tmp_path / "parts")["policy"], saved(tmp_path / "whole")["policy"])
    capsys.readouterr()
    assert control(*options, "whole", "--play") == 0
    assert f"return: {result['after']['return']:.3f}" in capsys.readouterr().out


def logged(folder):  # noqa: F811
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {
        name: [(event.step, event.value) for event in events.Scalars(name)]
        for name in events.Tags()["scalars"]
    }


def test_tensorboard_gets_each_generation_once(tmp_path):
    options = "myenvs.py:held", "--pairs", 2, "--out", "run", "--report-to", "tensorboard"
    assert control(*options, "--steps", 24) == 0
    assert control(*options, "--steps", 48, "--resume") == 0
    log, steps = logged(tmp_path / "run/tensorboard"), [12, 24, 36, 48]
    curve = saved(tmp_path / "run")["curve"]
    assert log.pop("train/return") == [(step, pytest.approx(value)) for step, value in curve]
    assert log.pop("held_out/best_return")[-1][0] == 48
    values = {"train/length": 3, "sums/two": 6, "final/two": 2}
    assert log == {name: [(step, value) for step in steps] for name, value in values.items()}

    assert control(*options, "--steps", 12) == 0
    assert len(logged(tmp_path / "run/tensorboard")["train/return"]) == 1
    assert len(logged(tmp_path / "run/tensorboard-1")["train/return"]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["myenvs.py:held", "--env-kwargs", '{"actions": null}'], "actions=1"),
        (["robot.xml"], "zogx.integrations.mujoco.simulator()"),
        (["swingup", "--report-to", "tensorboard"], "zogx[tensorboard]"),
    ],
)
def test_what_is_missing_is_named(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert control(*arguments) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
