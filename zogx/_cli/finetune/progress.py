"""What a run keeps beside the Trainer's checkpoints: its record, and its best model."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from zogx._cli import runs
from zogx._cli.runs import UsageError

Metrics = dict[str, float]
RECORD, MODEL = "run.json", "model"
_FORMAT = 1
_FIELDS = {"format", "settings", "rows", "curve", "best"}


def read(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        is_newer, is_whole = record["format"] > _FORMAT, set(record) == _FIELDS
    except FileNotFoundError:
        if (folder / "checkpoint.pt").exists():
            raise UsageError(
                f"{folder / 'checkpoint.pt'} is not from `zogx finetune`. If examples/finetune.py"
                " wrote it, convert it as the changelog shows, and give the result as --model."
            ) from None
        raise UsageError(
            f"there is no run in {folder}; leave out --resume, or give --out"
        ) from None
    except (OSError, ValueError, KeyError, TypeError):
        is_newer = is_whole = False
    if is_newer:
        raise UsageError(f"a newer release wrote the run in {folder}; upgrade zogx")
    if not is_whole:
        raise UsageError(f"{folder / RECORD} is damaged, or not from `zogx finetune`")
    return record


def _save_model(folder: Path, model: Any, tokenizer: Any, writes: bool) -> None:
    """Replaces the best model once the new one is written. With FSDP, all ranks take part."""
    from zogx.integrations import _sharding

    new, old, best = (folder / f"{MODEL}{end}" for end in (".partial", ".old", ""))
    try:
        if writes:
            shutil.rmtree(new, ignore_errors=True)
            tokenizer.save_pretrained(new)
        if _sharding.is_sharded(model):
            _sharding.save_pretrained(model, new)
        elif writes:
            model.save_pretrained(new)
        if writes:
            if best.exists():
                shutil.rmtree(old, ignore_errors=True)
                best.rename(old)
            new.rename(best)
            shutil.rmtree(old, ignore_errors=True)
    except Exception as error:  # safetensors has an error of its own for a full disk
        raise UsageError(f"cannot write {new} ({error}); make room, or change --out") from None


def described(metrics: Metrics) -> str:
    if "reward" in metrics:
        return f"reward {metrics['reward']:.4g}"
    accuracy = f", accuracy {metrics['accuracy']:.1%}" if "accuracy" in metrics else ""
    return f"loss {metrics['loss']:.4g}{accuracy}"


def _badness(metrics: Metrics) -> float:
    return -metrics["reward"] if "reward" in metrics else metrics["loss"]


class Progress:
    """The held-out figures so far. Each has its `step`, and the `evaluations` that it took."""

    def __init__(self, folder: Path, record: dict[str, Any], writes: bool) -> None:
        self._folder, self._writes = folder, writes
        self._record = {"format": _FORMAT, "curve": [], "best": None, **record}

    @property
    def curve(self) -> list[Metrics]:
        return self._record["curve"]

    @property
    def best(self) -> Metrics:
        return self._record["best"]

    def go_back_to(self, step: int) -> None:
        self.curve[:] = [point for point in self.curve if point["step"] <= step]

    def add(self, point: Metrics, model: Any, tokenizer: Any) -> None:
        """Saves the model if it is the best so far."""
        badness = _badness(point)
        self.curve.append(point)
        if not self.best or badness < _badness(self.best):
            self._record["best"] = point
            _save_model(self._folder, model, tokenizer, self._writes)
        if self._writes:
            runs.write_json(self._folder / RECORD, self._record)
