"""What `zogx control` trusts in a run's folder, and which policy it keeps there."""

import errno
import os
import sys

import numpy as np
import pytest
import torch

from tests.control.test_command import control, folder, gym, saved  # noqa: F401
from tests.language.common import assert_one_line, metrics

pytestmark = pytest.mark.usefixtures("folder")

TARGET = """
import torch
from zogx.control import Simulator

def step(x, action):
    reward = {scale} * (-(action[:, 0] - {best}).square()).exp()
    return x, x, reward, reward < 0

target = Simulator(lambda n: (torch.rand(n, 1),) * 2, step, actions=1, max_steps=1)
"""
QUICK = "--no-compile", "--hidden", "--pairs", 8, "--lr", 0.1, "--sigma", 0.3


def write_target(path, scale, best):
    with open(path, "w") as file:
        file.write(TARGET.format(scale=scale, best=best))


def played(capsys, *arguments):
    capsys.readouterr()
    assert control(*arguments, "--play") == 0
    return float(capsys.readouterr().out.split()[2])


@pytest.mark.parametrize("flag", ["--play", "--resume"])
@pytest.mark.parametrize("name", ["note.py:make", "note.py", "NOTE.PY", "note:CartPole-v1"])
def test_code_that_only_the_checkpoint_names_does_not_run(tmp_path, capsys, flag, name):
    control("CartPole-v1", "--steps", 1, "--out", "sent")
    checkpoint = saved(tmp_path / "sent")
    checkpoint["settings"]["env"] = name
    torch.save(checkpoint, "sent/checkpoint.pt")
    for file in ("note.py", "NOTE.PY"):
        (tmp_path / file).write_text("open('ran', 'w').close()")
    assert_one_line(control("--out", "sent", flag), capsys, repr(name), "give that name again")
    assert not (tmp_path / "ran").exists() and "note" not in sys.modules


def test_a_copy_of_a_project_plays_the_saved_policy_in_its_own_file(capsys):
    os.mkdir("copy")
    write_target("task.py", 1, 1), write_target("copy/task.py", 100, 1)
    control("task.py:target", *QUICK, "--steps", 500, "--out", "run")
    original = played(capsys, "task.py:target", "--no-compile", "--out", "run")
    copy = played(capsys, "copy/task.py:target", "--no-compile", "--out", "run")
    assert original > 0.9 and copy == pytest.approx(100 * original, rel=1e-2)


def test_a_resumed_run_scores_its_best_policy_in_the_edited_environment(tmp_path):
    write_target("task.py", 100, 1)
    control("task.py:target", *QUICK, "--steps", 500, "--out", ".")
    write_target("task.py", 1, -0.5)
    assert control("task.py:target", "--no-compile", "--steps", 2000, "--out", ".", "--resume") == 0
    policy = torch.load("policy.pt", weights_only=False)
    assert policy(torch.rand(100, 1)).mean().item() == pytest.approx(-0.5, abs=0.2)
    assert metrics(tmp_path)["before"]["return"] == pytest.approx(np.exp(-0.25))


@pytest.mark.parametrize("is_released", [False, True])
def test_a_last_policy_that_was_the_best_survives_a_resume(tmp_path, is_released):
    write_target("task.py", 1, 1)
    control("task.py:target", *QUICK, "--lr", 0.001, "--steps", 2400, "--out", ".")
    first, checkpoint = metrics(tmp_path), saved(tmp_path)
    assert first["best_at"] == first["evaluations"] == 2400  # which is between two comparisons
    if is_released:  # its "best" is from before the last generations
        untrained = [0 * x for x in checkpoint["policy"]]
        best = {**checkpoint["best"], "policy": untrained, "rank": [1.0, 0.37]}
        torch.save({**checkpoint, "format": 3, "best": best}, "checkpoint.pt")
    flags = "--no-compile", "--lr", 1000, "--steps", 2416, "--out", ".", "--resume"
    assert control("task.py:target", *flags) == 0
    assert metrics(tmp_path) == {**first, "evaluations": 2416}


def test_a_stopped_run_plays_its_latest_policy_if_that_is_better(tmp_path, capsys):
    write_target("task.py", 1, 1)
    control("task.py:target", *QUICK, "--steps", 500, "--out", ".")
    checkpoint = saved(tmp_path)
    checkpoint["best"]["policy"] = [0 * x for x in checkpoint["policy"]]
    checkpoint["settings"]["steps"] = 1000
    torch.save(checkpoint, "checkpoint.pt")
    assert played(capsys, "task.py:target", "--no-compile", "--out", ".") > 0.9


def test_a_new_run_on_a_full_disk_leaves_the_earlier_one_as_it_was(tmp_path, capsys, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}

    control("CartPole-v1", "--steps", 1, "--out", "run")
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    status = control("CartPole-v1", "--steps", 1, "--seed", 1, "--out", "run")
    assert_one_line(status, capsys, "make room")
    assert files() == before and played(capsys, "--out", "run") > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1", "swingup"])
def test_a_runs_onnx_file_acts_as_its_policy(name):
    import onnxruntime

    control(name, "--no-compile", "--steps", 1000, "--lr", 1, "--out", ".")
    assert control("--out", ".", "--no-compile", "--play", "--onnx", "policy.onnx") == 0
    if name == "swingup":
        batch = torch.randn(50, 5)
    else:
        batch = gym.vector.utils.batch_space(gym.make(name).observation_space, 50).sample()
    session = onnxruntime.InferenceSession("policy.onnx")
    arrays = map(np.asarray, batch if isinstance(batch, tuple) else [batch])
    (action,) = session.run(["action"], dict(zip((x.name for x in session.get_inputs()), arrays)))
    expected = torch.load("policy.pt", weights_only=False).act(batch)
    assert np.any(action)
    np.testing.assert_allclose(action, expected, rtol=1e-4, atol=1e-4)
