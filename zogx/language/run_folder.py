"""Reads, checks and writes the folder of a fine-tuning run. It reads every release's format.

    run.json         the record: the settings, checksums of the rows, and the held-out metrics
    model/           the best model, with its card (zogx.json): how to use it, and its metrics
    checkpoint-N/    the Trainer's checkpoint
    completions.jsonl  a few held-out completions from each evaluation of a reward

Format 2 seals the last two with checksums, and adds the card and the task. Format 3 adds the
fingerprint of the adapters' base model, the space between a template and its completion, several
rewards, and the figures on test rows. A run that began with an earlier format has no such space.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language import sharding
from zogx.language.settings import Settings
from zogx.language.task import Task
from zogx.language.trainer import last_complete_checkpoint

FORMAT = 3
RECORD, MODEL, CARD, COMPLETIONS = "run.json", "model", "zogx.json", "completions.jsonl"
_EDITABLE = ".json", ".jinja", ".md"  # a model's files with these suffixes get no checksum

Metrics = dict[str, Any]


def _read_json(path: Path, fields: set[str]) -> dict[str, Any]:
    """Reads a record or a card, and fills in what its release did not store."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"a newer release wrote {path}; upgrade zogx")
        if stored["format"] == 1:
            is_tsv = str(stored["settings"]["data"]).lower().endswith(".tsv")
            stored["settings"] |= {"method": "noise", "no_quoting": is_tsv}
            stored["task"] = "labels" if "accuracy" in stored["curve"][0] else None
        if stored["format"] < 3:
            stored |= {"base": None, "space": ""}
        if isinstance(reward := stored["settings"].get("reward"), str):
            stored["settings"]["reward"] = [reward]
        stored["settings"] = dataclasses.asdict(Settings(**stored["settings"]))
        if set(stored) == {*fields, "format", "settings", "task", "base", "space"}:
            return stored
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise UsageError(f"{path} is damaged, or not from `zogx finetune`")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        raise UsageError(f"there is no run in {folder}; leave out --resume, or give --out")
    return _read_json(folder / RECORD, {"rows", "curve", "best"})


def unfinished_record(folder: Path, settings: Settings) -> dict[str, Any]:
    """Returns the record of an unfinished run with these settings, or {} for an unused folder."""
    if not any(any(folder.glob(name)) for name in (RECORD, MODEL, "checkpoint*")):
        return {}
    if not (folder / RECORD).exists():
        raise UsageError(
            f"{folder} holds a model or a checkpoint, but no run.json; give another --out"
        )
    saved = read_record(folder)
    if saved["settings"] != dataclasses.asdict(settings) or _has_finished(folder, settings.steps):
        raise UsageError(f"{folder} holds a run already; pass --resume, or another --out")
    print(f"resuming the unfinished run in {folder}")
    return saved


def _has_finished(folder: Path, steps: int) -> bool:
    """Returns whether the last step has its checkpoint, and the metrics reach that step."""
    try:
        reported = json.loads((folder / "metrics.json").read_bytes())["curve"][-1]["step"]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return reported == steps and runs.is_sealed(folder / f"checkpoint-{steps}")


def best_model(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Checks the best model of a run, or a model's folder, and returns that folder and its card.

    A run that is killed while it replaces the model leaves model.replaced, or in release 0.2
    model.old. That release wrote no card, so the run's record stands in for it.
    """
    names = MODEL, f"{MODEL}.replaced", f"{MODEL}.old"
    model = next(filter(Path.exists, map(folder.joinpath, names)), folder / MODEL)
    model = folder if (folder / CARD).exists() else model
    if not ((model / CARD).exists() or (folder / RECORD).exists()):
        raise UsageError(f"there is no run of `zogx finetune` in {folder}; give that run's --out")
    if runs.is_sealed(model):
        runs.check(model)
    else:
        _check_unsealed(model)
    if (model / CARD).exists():
        return model, _read_json(model / CARD, {"labels", "figures"})
    record = read_record(folder)
    return model, {**record, "labels": None, "figures": record["best"]}


def _last_checkpoint(folder: Path) -> tuple[int, Path | None]:
    """Returns the step and the folder of the last sealed checkpoint, which it checks."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    sealed = [(int(n), path) for path, n in steps.items() if n.isdigit() and runs.is_sealed(path)]
    if sealed:
        runs.check(max(sealed)[1])
    return max(sealed, default=(0, None))


def _upgrade(folder: Path) -> None:
    """Checks the last checkpoint of a run of release 0.2, and seals it as later releases do."""
    checkpoint = last_complete_checkpoint(folder)
    if checkpoint and not runs.is_sealed(checkpoint):
        states = [state.name for state in checkpoint.glob("rng_state*.pth")] or ["rng_state.pth"]
        _check_unsealed(checkpoint, "optimizer.pt", "scheduler.pt", *states)
        if runs.leads():
            runs.seal(checkpoint)
    if dist.is_initialized():
        dist.barrier()


def _check_unsealed(folder: Path, *archives: str) -> None:
    """Checks an unsealed folder: its weights must open, and its archives must pass their CRCs."""
    weights = list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]
    for path in [
        *([] if sharding.has_shards(folder) else weights),
        *map(folder.joinpath, archives),
    ]:
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            else:
                runs.check_archive(path)
        except Exception:  # damaged bytes raise nearly anything
            raise runs.damaged(path) from None


def _checksum(rows: list[Any]) -> int:
    total = 0
    for row in rows:
        data = row.numpy().tobytes() if torch.is_tensor(row) else ascii(row).encode()
        total = zlib.crc32(data, total)
    return total


def described(metrics: Metrics) -> str:
    if metrics.get("unscored"):
        return "no completion was scored"

    def shown(name: str, form: str, error_form: str) -> str:
        error = metrics.get(f"{name}_error")
        return f"{name} {metrics[name]:{form}}" + (
            "" if error is None else f" ± {error:{error_form}}"
        )

    if "reward" in metrics:
        return shown("reward", ".4g", ".2g")
    accuracy = f", {shown('accuracy', '.1%', '.1%')}" if "accuracy" in metrics else ""
    return shown("loss", ".4g", ".2g") + accuracy


def _ranking_loss(point: Metrics) -> float:
    """Returns the loss, or infinity if the reward function scored no completion."""
    return math.inf if point.get("unscored") else point["loss"]


class Progress:
    """Keeps a run's held-out metrics so far, and writes its folder.

    Each point of the `curve` has its `step`, and the `evaluations` that it took to get there. The
    first, and each that was the best so far, also has its figures on the task's `test` rows.
    """

    def __init__(self, folder: Path, settings: Settings, task: Task) -> None:
        self._folder, self._settings, self._task = folder, settings, task
        parts = task.training, task.held_out + task.test, [task.words]
        self.checksums = [_checksum(rows) for rows in parts]
        self.curve: list[Metrics] = []
        self.best: Metrics = {}

    def resume(self, saved: dict[str, Any]) -> tuple[int, Path | None]:
        """Goes back to the last checkpoint of the run with this record.

        It returns that checkpoint's step and folder, or 0 and None.
        """
        if saved["format"] == 1:
            _upgrade(self._folder)
        step, checkpoint = _last_checkpoint(self._folder)
        if not (step or (saved["best"] or {}).get("step")):  # it has learnt nothing yet
            return 0, None
        if self._has_other_data(saved):
            raise UsageError(
                f"the data has changed since the run in {self._folder} began, or this release reads"
                " it in another way; use another --out"
            )
        if self._settings.steps < step:
            raise UsageError(
                f"--steps is {self._settings.steps}, but the run in {self._folder} has taken {step}"
                " already"
            )
        if checkpoint and (extra := next(checkpoint.glob("*/adapter_*"), None)):  # PEFT loads these
            raise UsageError(f"{extra.parent} is no part of a checkpoint of zogx's; delete it")
        self.curve = [point for point in saved["curve"] if point["step"] <= step]
        if saved["best"]:
            # The card is written with the weights, so it is right even if the record lags behind.
            model, card = best_model(self._folder)
            self.best = card["figures"]
            if runs.leads():
                model.rename(self._folder / MODEL)
        return step, checkpoint

    def _has_other_data(self, saved: dict[str, Any]) -> bool:
        if saved["format"] > 1:
            return saved["rows"][:3] != self.checksums
        # Release 0.2 encoded some rows in another way, so the same files may give other checksums.
        names = "data", "eval_data"
        has_moved = any(saved["settings"][name] != getattr(self._settings, name) for name in names)
        return has_moved and saved["rows"][:3] != self.checksums[:2]

    def renew_card(self) -> None:
        """Rewrites the best model's card, as its base may have moved or it may lack a card."""
        if runs.leads() and self.best:
            self._seal_model(self._folder / MODEL, self.best)

    def start_anew(self, best: Metrics) -> Path:
        """Clears the curve, gives the best model new metrics, and returns its backup's path."""
        self.curve, self.best = [], best
        partial = self._folder / f"{MODEL}.partial"
        names = (f"{MODEL}-earlier-{number}" for number in itertools.count(1))
        backup = next(path for name in names if not (path := self._folder / name).exists())
        if runs.leads():
            with runs.writing(backup):
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(self._folder / MODEL, partial).rename(backup)
            self._seal_model(self._folder / MODEL, best)
            self.write()
        return backup

    def _write_json(self, path: Path, fields: dict[str, Any]) -> None:
        layout, base = self._task.layout, self._task.model.base
        shared = {"format": FORMAT, "task": layout.task, "space": layout.space, "base": base}
        runs.write_json(path, shared | fields)

    def write(self) -> None:
        if runs.leads():
            settings = dataclasses.asdict(self._settings)
            record = {"rows": self.checksums, "settings": settings, "curve": self.curve}
            self._write_json(self._folder / RECORD, {**record, "best": self.best or None})

    def is_best(self, point: Metrics) -> bool:
        return not self.best or _ranking_loss(point) < _ranking_loss(self.best)

    def keep_completions(self, step: int, completions: list[dict[str, Any]]) -> None:
        """Adds completions to their file, after those of the steps that the curve has."""
        if not runs.leads():
            return
        path, steps = self._folder / COMPLETIONS, {point["step"] for point in self.curve}
        starts = tuple(f'{{"step": {earlier},'.encode() for earlier in steps - {step})
        lines = path.read_bytes().splitlines(True) if path.exists() else []
        kept = [line for line in lines if line.startswith(starts)]
        kept += [json.dumps({"step": step, **one}).encode() + b"\n" for one in completions]
        runs.write(path, lambda file: file.writelines(kept))

    def add(self, point: Metrics, model: Any) -> None:
        """Adds a point to the curve, and saves the model if it is the best so far."""
        if not self.curve:  # a model must never be on disk without a record
            self.write()
        self.curve.append(point)
        if self.is_best(point):
            with runs.writing(self._folder / MODEL):
                self._save_model(model, point)
            self.best = point
        self.write()

    def _seal_model(self, model: Path, figures: Metrics) -> None:
        """Writes the card, with all that is needed to use the model from any directory."""
        settings = dataclasses.asdict(self._task.layout.pinned_in(self._settings))
        if Path(self._settings.model).is_dir():
            settings["model"] = str(Path(self._settings.model).resolve())
        card = {"settings": settings, "labels": self._task.words, "figures": figures}
        self._write_json(model / CARD, card)
        runs.seal(model, _EDITABLE)

    def _save_model(self, model: Any, figures: Metrics) -> None:
        """Replaces the best model once the new one is written. With FSDP, all ranks take part."""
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
            runs.seal(new := self._folder / f"checkpoint-{step}")
            for path in self._folder.glob("checkpoint-*"):
                if path != new and path.name.removeprefix("checkpoint-").isdigit():
                    shutil.rmtree(path, ignore_errors=True)

    def summary(self) -> str:
        """Says what the run has gained, on rows that played no part in choosing the model."""
        if not self._task.test:
            return (
                "too few rows are unseen to test the model on others than those that chose it,"
                " so its figures may flatter it; measure it on new rows with `zogx evaluate`"
            )
        before, after = (described(point["test"]) for point in (self.curve[0], self.best))
        return f"on {len(self._task.test):,} test rows, before: {before}; after: {after}"

    def report(self, evaluations: float) -> None:
        """Writes the learning curve and the metrics."""

        def figures(point: Metrics) -> Metrics:
            usual = {name: point[name] for name in ("loss", "accuracy", "reward") if name in point}
            return point.get("test", usual)

        metrics = {
            "before": figures(self.curve[0]),
            "after": figures(self.best),
            "test_rows": len(self._task.test),
            **({} if self._task.test else {"note": self.summary()}),
            "evaluations": evaluations,
            "best_step": self.best["step"],
            "curve": self.curve,
            "held_out_rows_trained_on": self._task.trained_on,
        }
        shown = "reward" if "reward" in self.best else "loss"
        curve = [(point["step"], point[shown]) for point in self.curve]
        labels = {"xlabel": "step", "ylabel": f"held-out {shown}", "title": self._settings.model}
        runs.report(self._folder, metrics, curve, **labels)
