"""Reads a run folder of any release, and checks what it reads.

    run.json         the settings, a checksum of the rows, and the held-out figures so far
    model/           the best model, with its card: how it is to be used, and its figures
    checkpoint-N/    the Trainer's checkpoint

Format 2 seals the last two with checksums, and adds the card and the task. Format 3 adds the
fingerprint of the adapters' base, and the space between a template and its completion.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from zogx.cli import folders
from zogx.cli.runs import UsageError
from zogx.language.command.settings import Settings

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
    from zogx.language.checkpoints import last_whole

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
