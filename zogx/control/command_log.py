"""--report-to: logs the progress of `zogx control` for TensorBoard."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zogx.cli import runs
from zogx.control import Summary

FOLDER = "tensorboard"


def means_of(last: Summary) -> dict[str, float]:
    """Returns the mean length of the finite episodes, and of each extra that is one number."""
    values = {"train/length": last.lengths}
    values |= {f"sums/{key}": x for key, x in last.sums.items()}
    values |= {f"final/{key}": x for key, x in last.final.items()}
    is_finite = last.returns.isfinite()
    numbers = {name: x for name, x in values.items() if x.numel() == is_finite.numel()}
    return {name: x[is_finite].double().mean().item() for name, x in numbers.items()}


class Log:
    """Holds figures back until their checkpoint is saved, so that a resumed run repeats none."""

    def __init__(self, out: Path) -> None:
        self._folder = out / FOLDER
        self._pending: list[tuple[str, float, int, float]] = []
        self._writer: Any = None
        self._steps: dict[str, int] = {}  # of each name's latest entry

    def add(self, steps: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            if self._steps.get(name) != steps:
                self._pending.append((name, value, steps, time.time()))
            self._steps[name] = steps

    def write(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with runs.writing(self._folder):
            self._writer = self._writer or SummaryWriter(str(self._folder))
            for entry in self._pending:
                self._writer.add_scalar(*entry)
            self._writer.flush()
        self._pending = []

    def close(self) -> None:
        if self._writer:
            self._writer.close()
