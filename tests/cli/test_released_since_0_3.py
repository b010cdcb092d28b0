"""The run folders of release 0.3.0 and later open, and go on as they did. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.helpers import ROOT
from tests.language.common import assert_one_line, metrics, zogx


@pytest.fixture(params=["0.3.0", "0.4.0"])
def copy_of(request, tmp_path, monkeypatch):
    """Copies a command's folders here, and returns what one of their runs went on to give."""

    def copy(command, name):
        shutil.copytree(
            ROOT / "tests/fixtures" / request.param / command, tmp_path, dirs_exist_ok=True
        )
        return json.loads((tmp_path / f"{name}-resumed.json").read_text())

    monkeypatch.chdir(tmp_path)
    return copy


@pytest.mark.parametrize(
    "name", ["pendulum", "cartpole", pytest.param("swingup", marks=pytest.mark.slow)]
)
def test_a_policy_acts_plays_and_trains_on(copy_of, tmp_path, capsys, name):
    pytest.importorskip("gymnasium")
    expected, kind = copy_of("control", name), torch.tensor if name == "swingup" else np.float32
    action = torch.load(f"{name}/policy.pt", weights_only=False).act(kind(expected["observation"]))
    np.testing.assert_allclose(action, expected["action"], rtol=1e-5)

    assert zogx("control", "--out", name, "--play") == 0
    played = float(capsys.readouterr().out.split()[2])
    assert played == pytest.approx(metrics(tmp_path / name)["after"]["return"], rel=0.02, abs=0.1)

    assert zogx("control", "--out", name, "--resume", "--steps", expected["steps"]) == 0
    saved = torch.load(f"{name}/checkpoint.pt")
    np.testing.assert_allclose(saved["curve"], expected["curve"], rtol=1e-3)
    for weight, released in zip(saved["policy"], expected["policy"], strict=True):
        np.testing.assert_allclose(weight, released, atol=1e-3)


@pytest.mark.parametrize("name", ["stopped", "lora"])
def test_a_stopped_guided_run_is_used_and_ends_as_a_whole_one(copy_of, tmp_path, capsys, name):
    """Up to the rounding of the forward pass, which differs between processors."""
    expected = copy_of("finetune", name)
    shutil.copytree(ROOT / "tests/fixtures/0.1.0/finetune", tmp_path, dirs_exist_ok=True)
    moved = ("--model", "base") if name == "lora" else ()
    assert zogx("evaluate", name, "--data", expected["data"], *moved) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected["evaluated"], rel=1e-5)

    assert zogx("finetune", "--out", name, "--resume") == 0
    found = metrics(tmp_path / name)
    assert found["curve"] == [pytest.approx(point, rel=1e-3) for point in expected["curve"]]
    assert found["best_step"] == expected["best_step"]


def test_a_stopped_run_on_rewards_keeps_its_recipe_and_its_prompts(copy_of, tmp_path, capsys):
    """In 0.3, members completed greedily, and read the column `context`. 0.4's has an anchor."""
    expected = copy_of("finetune", "rewarded")
    shutil.copytree(ROOT / "tests/fixtures/0.1.0/finetune", tmp_path, dirs_exist_ok=True)
    (tmp_path / "score.py").write_text(
        "def f(completion_ids): return [sum(ids) % 7 for ids in completion_ids]"
    )
    reward = "--reward", "score.py:f"
    assert zogx("evaluate", "rewarded", "--data", "prompts.jsonl", *reward) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected["evaluated"])

    assert zogx("finetune", "--out", "rewarded", "--resume", *reward) == 0
    found = metrics(tmp_path / "rewarded")
    assert found["curve"] == [pytest.approx(point) for point in expected["curve"]]
    weights = pytest.importorskip("safetensors.torch").load_file(
        "rewarded/checkpoint-10/model.safetensors"
    )
    found = weights["transformer.h.0.mlp.c_fc.weight"].flatten()
    np.testing.assert_allclose(found, expected["weights"], atol=1e-5)


def test_an_anchored_run_whose_base_has_changed_is_refused_in_one_line(
    tmp_path, monkeypatch, capsys
):
    files = pytest.importorskip("safetensors.torch")
    for version in ("0.1.0", "0.4.0"):
        shutil.copytree(
            ROOT / "tests/fixtures" / version / "finetune", tmp_path, dirs_exist_ok=True
        )
    monkeypatch.chdir(tmp_path)
    weights = files.load_file(path := "base/model.safetensors")
    files.save_file({name: 2 * x for name, x in weights.items()}, path, {"format": "pt"})
    (tmp_path / "score.py").write_text(
        "def f(completion_ids): return [sum(ids) % 7 for ids in completion_ids]"
    )
    status = zogx("finetune", "--out", "rewarded", "--resume", "--reward", "score.py:f")
    assert_one_line(status, capsys, "began from other weights")
