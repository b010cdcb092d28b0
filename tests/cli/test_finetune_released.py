"""What releases stored while fine-tuning still opens. Never regenerate these fixtures."""

import json
import shutil

import pytest
import torch

from tests.helpers import ROOT
from zogx._cli.main import main

pytest.importorskip("datasets")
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
