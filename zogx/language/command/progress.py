"""Writes what a run keeps: its record, its best model, and its last checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
import math
import shutil
from pathlib import Path
from typing import Any

from zogx.cli import folders, runs
from zogx.language.command import stored
from zogx.language.command.settings import Settings
from zogx.language.command.stored import CARD, FORMAT, MODEL, RECORD
from zogx.language.command.task import Task, with_columns

Metrics = dict[str, float]
_EDITED = ".json", ".jinja", ".md"


def described(metrics: Metrics) -> str:
    if metrics.get("unscored"):
        return "no completion was scored"
    if "reward" in metrics:
        return f"reward {metrics['reward']:.4g}"
    accuracy = f", accuracy {metrics['accuracy']:.1%}" if "accuracy" in metrics else ""
    return f"loss {metrics['loss']:.4g}{accuracy}"


def _badness(point: Metrics) -> float:
    """A point at which the reward function scored no completion is worse than any other."""
    return math.inf if point.get("unscored") else point["loss"]


def _card(settings: Settings, task: Task) -> dict[str, Any]:
    """Returns all that is needed to use the model, from any working directory."""
    own = dataclasses.asdict(with_columns(settings, task.layout))
    own["template"] = task.layout.template
    if Path(settings.model).is_dir():
        own["model"] = str(Path(settings.model).resolve())
    return {"settings": own, "labels": task.words}


class Progress:
    """The held-out figures so far. Each has its `step`, and the `evaluations` that it took."""

    def __init__(self, folder: Path, settings: Settings, task: Task, rows: list[int]) -> None:
        self._folder, self._task, self._card = folder, task, _card(settings, task)
        self.rows, self._settings = rows, dataclasses.asdict(settings)
        self.curve: list[Metrics] = []
        self.best: Metrics = {}

    def resume(self, saved: dict[str, Any], step: int, checkpoint: Path | None) -> None:
        """Goes back to a checkpoint that has been checked, and seals a folder of release 0.2."""
        self.curve = [point for point in saved["curve"] if point["step"] <= step]
        if not saved["best"]:
            return
        stored.check_model(model := stored.best_model(self._folder))
        is_old = saved["format"] == 1
        # The card is written with the weights, so it is right even if the record was not reached.
        self.best = stored.card(model)["figures"] if (model / CARD).exists() else saved["best"]
        if runs.leads():
            model = model.rename(self._folder / MODEL)
            if is_old:
                self._seal_model(model, self.best)
            if is_old and checkpoint:
                folders.seal(checkpoint)

    def start_anew(self, best: Metrics) -> Path:
        """Drops stale figures, gives the best model its new ones, and keeps a copy of it."""
        self.curve, self.best, partial = [], best, self._folder / f"{MODEL}.partial"
        names = (f"{MODEL}-earlier-{number}" for number in itertools.count(1))
        aside = next(path for name in names if not (path := self._folder / name).exists())
        if runs.leads():
            with folders.writing(aside):
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(self._folder / MODEL, partial).rename(aside)
            self._seal_model(self._folder / MODEL, best)
            self.write()
        return aside

    def _write_json(self, path: Path, fields: dict[str, Any]) -> None:
        layout, base = self._task.layout, self._task.model.base
        shared = {"format": FORMAT, "task": layout.task, "space": layout.space, "base": base}
        folders.write_json(path, shared | fields)

    def write(self) -> None:
        if runs.leads():
            record = {"rows": self.rows, "settings": self._settings, "curve": self.curve}
            self._write_json(self._folder / RECORD, {**record, "best": self.best or None})

    def add(self, point: Metrics, model: Any) -> None:
        """Saves the model if it is the best so far. The record exists before any model does."""
        if not self.curve:
            self.write()
        self.curve.append(point)
        if not self.best or _badness(point) < _badness(self.best):
            with folders.writing(self._folder / MODEL):
                self._save_model(model, point)
            self.best = point
        self.write()

    def _seal_model(self, model: Path, figures: Metrics) -> None:
        self._write_json(model / CARD, {**self._card, "figures": figures})
        folders.seal(model, _EDITED)

    def _save_model(self, model: Any, figures: Metrics) -> None:
        """Replaces the best model once the new one is written. With FSDP, all ranks take part."""
        from zogx.language import sharding

        new, old, best = (self._folder / f"{MODEL}{end}" for end in (".partial", ".replaced", ""))
        if runs.leads():
            shutil.rmtree(new, ignore_errors=True)
            self._task.model.encoder.tokenizer.save_pretrained(new)
        if sharding.is_sharded(model):
            sharding.save_pretrained(model, new)
        elif runs.leads():
            model.save_pretrained(new)
        if runs.leads():
            self._seal_model(new, figures)
            if best.exists():
                shutil.rmtree(old, ignore_errors=True)
                best.rename(old)
            new.rename(best)
            shutil.rmtree(old, ignore_errors=True)

    def keep_only(self, step: int) -> None:
        """Seals the checkpoint that all ranks have just written, and then deletes the others."""
        if runs.leads():
            folders.seal(new := self._folder / f"checkpoint-{step}")
            for path in self._folder.glob("checkpoint-*"):
                if path != new and path.name.removeprefix("checkpoint-").isdigit():
                    shutil.rmtree(path, ignore_errors=True)
