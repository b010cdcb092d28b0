"""`zogx control` on other libraries' simulators, and --report-to."""

import sys

import pytest
import torch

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
    assert control(*options[:-2], "--steps", 48, "--resume") == 0
    log, steps = logged(tmp_path / "run/tensorboard"), [12, 24, 36, 48]
    curve = saved(tmp_path / "run")["curve"]
    assert log.pop("train/return") == [(step, pytest.approx(value)) for step, value in curve]
    assert [step for step, _ in log.pop("held_out/best_return")] == steps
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


ADAPTED = {
    "mujoco": """
import torch
from zogx.integrations import mujoco as zm

env = zm.simulator(
    '<mujoco><worldbody><body><joint name="x" type="slide"/><geom size="0.02"/></body>'
    '</worldbody><actuator><motor joint="x"/></actuator></mujoco>',
    observe=lambda data: data.qvel,
    reward=lambda data: -(data.ctrl[:, 0] - 0.5).square(),
    max_steps=3,
)
""",
    "gymnax": """
import gymnax

made = gymnax.make("Pendulum-v1")
env = made[0], made[1].replace(max_steps_in_episode=3)
""",
}


@pytest.mark.filterwarnings("error:.*run eagerly")
@pytest.mark.parametrize("library", ["mujoco", pytest.param("gymnax", marks=pytest.mark.slow)])
def test_it_trains_on_another_librarys_simulator(library, tmp_path, capsys, monkeypatch):
    (tmp_path / "task.py").write_text(ADAPTED[library])
    monkeypatch.setattr(torch, "set_num_threads", (threads := []).append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    options = "task.py:env", "--hidden", "--out", "run"
    assert control(*options, "--steps", 7680) == 0
    result = metrics(tmp_path / "run")
    assert result["evaluations"] == 7680 and result["after"] != result["before"]
    if library == "mujoco":
        assert result["after"]["return"] > result["before"]["return"] / 4
        assert threads[-1] == 2 and threads.count(1) == threads.count(2)
    capsys.readouterr()
    assert control(*options, "--play", "--onnx", "policy.onnx") == 0
    printed = capsys.readouterr().out.split("return: ")[1].split()[0]
    assert float(printed) == pytest.approx(result["after"]["return"], abs=0.05)
    assert (tmp_path / "policy.onnx").exists()
