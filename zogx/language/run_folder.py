"""Reads, checks and writes the folder of a fine-tuning run. It reads those of all releases.

    run.json         the record: the settings, checksums of the rows, and the held-out figures
    model/           the best model, with its card: how it is to be used, and its figures
    checkpoint-N/    the Trainer's checkpoint

Format 2 seals the last two with checksums, and adds the card and the task. Format 3 adds the
fingerprint of the adapters' base, and the space between a template and its completion.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import shutil
from pathlib import Path
from typing import Any

from zogx.cli import folders, runs
from zogx.cli.runs import UsageError
from zogx.language.settings import Settings
from zogx.language.task import Task, with_columns

RECORD, MODEL, CARD, FORMAT = "run.json", "model", "zogx.json", 3
_FIELDS = {"format", "settings", "rows", "curve", "best"}


def _json(path: Path, fields: set[str]) -> dict[str, Any]:
    """Reads a record or a card. Its settings come whole, with those that a release lacked."""
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise UsageError(f"a newer release wrote {path}; upgrade zogx")
        if found["format"] == 1:
            is_tsv = str(found["settings"]["data"]).lower().endswith(".tsv")
            found["settings"] |= {"method": "noise", "no_quoting": is_tsv}
            found["task"] = "labels" if "accuracy" in found["curve"][0] else None
        if found["format"] < 3:
            found |= {"base": None, "space": ""}
        found["settings"] = dataclasses.asdict(Settings(**found["settings"]))
        if set(found) == {*fields, "task", "base", "space"}:
            return found
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise UsageError(f"{path} is damaged, or not from `zogx finetune`")


def record(folder: Path) -> dict[str, Any]:
    if (folder / RECORD).exists():
        return _json(folder / RECORD, _FIELDS)
    if (folder / "checkpoint.pt").exists():
        raise UsageError(
            f"{folder / 'checkpoint.pt'} is not from `zogx finetune`. If examples/finetune.py wrote"
            " it, convert it as the changelog shows, and give the result as --model."
        )
    raise UsageError(f"there is no run in {folder}; leave out --resume, or give --out")


def card(model: Path) -> dict[str, Any]:
    return _json(model / CARD, {"format", "settings", "labels", "figures"})


def best_model(folder: Path) -> Path:
    """Returns the best model's folder. A kill may have come while it was being replaced."""
    places = (folder / f"{MODEL}{end}" for end in ("", ".replaced", ".old"))  # the last is 0.2's
    return next(filter(Path.exists, places), folder / MODEL)


def check_model(model: Path) -> None:
    if folders.is_sealed(model):
        return folders.check(model)
    return _check_unsealed(model, ())


def _check_unsealed(folder: Path, needed: tuple[str, ...]) -> None:
    """Checks all that can be checked of a folder from release 0.2, which has no checksums."""
    from safetensors import safe_open

    weights = list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]
    for path in [*([] if (folder / "shards").is_dir() else weights), *map(folder.joinpath, needed)]:
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            else:
                folders.check_archive(path)
        except Exception:  # damaged bytes raise nearly anything
            raise folders.damaged(path) from None


def last_checkpoint(folder: Path, is_sealed: bool) -> tuple[int, Path | None]:
    """Returns the step and the folder of the last complete checkpoint, which it checks."""
    from zogx.language.trainer import last_whole

    if not is_sealed:
        step, path = last_whole(folder)
        if path:
            states = [state.name for state in path.glob("rng_state*.pth")] or ["rng_state.pth"]
            _check_unsealed(path, ("optimizer.pt", "scheduler.pt", *states))
        return step, path
    found = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    whole = [(int(n), path) for path, n in found.items() if n.isdigit() and folders.is_sealed(path)]
    if whole:
        folders.check(max(whole)[1])
    return max(whole, default=(0, None))


def has_finished(folder: Path, steps: int) -> bool:
    """The report comes last, so a run is over once that is newer than its final checkpoint."""
    last, report = folder / f"checkpoint-{steps}" / folders.CHECKSUMS, folder / "curve.png"
    return last.exists() and report.exists() and report.stat().st_mtime >= last.stat().st_mtime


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
        check_model(model := best_model(self._folder))
        is_old = saved["format"] == 1
        # The card is written with the weights, so it is right even if the record was not reached.
        self.best = card(model)["figures"] if (model / CARD).exists() else saved["best"]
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
