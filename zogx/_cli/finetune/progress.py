"""What a run keeps in its folder beside the Trainer's checkpoints: its record, and its best model."""

from __future__ import annotations

import json
import math
import shutil
from pathlib import Path
from typing import Any

from zogx._cli import runs
from zogx._cli.runs import UsageError

Metrics = dict[str, float]
RECORD, MODEL = "run.json", "model"
_FORMAT = 1
_FIELDS = {"format", "settings", "rows", "curve", "best"}


class DivergedError(Exception):
    """Its text says how it showed."""


def read(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        is_newer, is_whole = record["format"] > _FORMAT, set(record) == _FIELDS
    except FileNotFoundError:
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


def last_checkpoint(folder: Path) -> tuple[int, Path | None]:
    """Its step and its folder. The Trainer writes its own state last, so that shows a whole one."""
    found: list[tuple[int, Path | None]] = [(0, None)]
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            found.append((json.loads(state.read_bytes())["global_step"], state.parent))
        except ValueError:
            continue
    return max(found, key=lambda pair: pair[0])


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

    def add(self, point: Metrics, *savable: Any) -> None:
        """Saves the model if it is the best so far, and raises if the run has diverged."""
        if not math.isfinite(badness := _badness(point)):
            raise DivergedError(f"a held-out figure is {badness} at step {point['step']}")
        self.curve.append(point)
        if not self.best or badness < _badness(self.best):
            self._record["best"] = point
            if self._writes:
                self._save(savable)
        if self._writes:
            runs.write_json(self._folder / RECORD, self._record)
        if "reward" not in point and badness > 1.5 * (first := self.curve[0]["loss"]) + 0.5:
            raise DivergedError(
                f"the held-out loss went from {first:.3g} to {badness:.3g} by step {point['step']}"
            )

    def _save(self, savable: tuple[Any, ...]) -> None:
        new, old, best = (self._folder / f"{MODEL}{end}" for end in (".partial", ".old", ""))
        try:
            shutil.rmtree(new, ignore_errors=True)
            for part in savable:
                part.save_pretrained(new)
            if best.exists():
                shutil.rmtree(old, ignore_errors=True)
                best.rename(old)
            new.rename(best)
            shutil.rmtree(old, ignore_errors=True)
        except Exception as error:  # safetensors has an error of its own for a full disk
            raise UsageError(f"cannot write {new} ({error}); make room, or change --out") from None
