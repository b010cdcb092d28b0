"""`zogx finetune` on each device. The rows come from memory, so it runs without `datasets`."""

import json

import pytest
import torch

from tests import tiny
from tests.tiny import transformers
from zogx.cli import main, runs
from zogx.language import tables
from zogx.language.finetune import Watcher


@pytest.fixture
def finetune(device, tmp_path, monkeypatch):
    """Trains on the rows, and returns the metrics and the saved model."""
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(runs, "require", lambda *_: None)
    devices = set()

    def evaluate(watcher, step, original=Watcher.evaluate):
        devices.update(param.device.type for param in watcher._trainer.model.parameters())
        original(watcher, step)

    def run(rows, *options):
        table = tables.Table("rows", list(rows[0]), rows, {})
        monkeypatch.setattr(tables, "read", lambda *_, **__: table)
        monkeypatch.setattr(Watcher, "evaluate", evaluate)
        base, out = tiny.folder(tmp_path / "base", layers=1), tmp_path / "out"
        options = "--device", device, "--model", base, "--data", "rows", "--out", out, *options
        assert main(["finetune", *map(str, options)]) == 0 and devices == {device.type}
        model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
        return json.loads((out / "metrics.json").read_text()), model

    return run


def test_completions_are_learnt_in_bf16(finetune):
    rows = [{"prompt": f"{i}:", "completion": "aaa"} for i in range(10, 50)]
    metrics, model = finetune(rows, "--steps", 30, "--bf16")
    assert metrics["after"]["loss"] < metrics["before"]["loss"] - 0.2
    ids = torch.tensor([tiny.tokenizer().encode(row["prompt"] + "aaa</s>") for row in rows])
    loss = model(ids, labels=ids.masked_fill(torch.arange(7) < 3, -100)).loss
    assert model.dtype == torch.bfloat16
    assert loss < metrics["before"]["loss"] - 0.2


def test_the_loss_of_labels_falls(finetune):
    rows = [{"text": f"{i}{'xxxx' if i % 2 else 'oooo'}", "label": "ny"[i % 2]} for i in range(200)]
    metrics, _ = finetune(rows, "--steps", 50, "--template", "{text}")
    assert metrics["after"]["loss"] < metrics["before"]["loss"] - 0.2
