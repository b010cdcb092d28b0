"""The run's folder: its checkpoint in each format, and an earlier run's files."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zogx.cli import folders
from zogx.cli.runs import UsageError
from zogx.control import Rollouts

CHECKPOINT, POLICY = "checkpoint.pt", "policy.pt"
FORMAT = 4  # the first has no number
_FILES = CHECKPOINT, POLICY, "metrics.json", "curve.png"


def load(folder: Path) -> dict[str, Any]:
    """In the present format. "format" still says which one it was written in."""
    path = folder / CHECKPOINT
    if not path.exists():
        raise UsageError(
            f"there is no checkpoint in {folder}; this needs the run's {CHECKPOINT}, so train"
            " first, or give its --out"
        )
    try:
        folders.check_archive(path)
        saved = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # damaged bytes raise nearly anything
        saved = {}
    if (number := saved.setdefault("format", 1)) > FORMAT:
        raise UsageError(f"a newer release wrote the checkpoint in {folder}; upgrade zogx")
    own = ("rollouts", "best", "settings") if number >= 3 else ("sums", "normalize")
    if not {"policy", "optimizer", "curve", *own} <= set(saved):
        raise UsageError(f"{path} is damaged, or no checkpoint of `zogx control`")
    if number == 1:
        saved["settings"] = _settings_of_format_1(saved)
    if number < 3:
        saved["rollouts"] = {name: saved.pop(name) for name in ("sums", "normalize")}
        saved["settings"] |= {"affine": False, "vectorize": False}
        saved["settings"]["shared_starts"] = saved["settings"]["algorithm"] != "ars"
    # The policies that may be the best. Before format 4, "best" left the last one out.
    saved["candidates"] = [saved["best"]] if saved.get("best") else []
    if number < 4 or not saved["candidates"]:
        saved["candidates"].append({name: saved[name] for name in ("policy", "rollouts")})
    return saved


def _settings_of_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    header, group = saved["optimizer"]["zogx"], saved["optimizer"]["param_groups"][0]
    return {
        "algorithm": "ars",
        "hidden": [weight.shape[1] for weight in saved["policy"][:-1:2]],
        "normalize": saved["normalize"],
        "seed": header["seed"],
        "alive_bonus": 0.0,
        "episodes": 1,
        "pairs": header["options"]["num_samples"],
        "top": header["options"]["top"],
        "sigma": group["sigma"],
    }


def restore(saved: dict[str, Any], policy: nn.Module, rollouts: Rollouts) -> None:
    """From a checkpoint, or from one of its candidates."""
    rollouts.load_state_dict(saved["rollouts"])
    params = list(policy.parameters())
    if [param.shape for param in params] != [weight.shape for weight in saved["policy"]]:
        raise UsageError("the checkpoint's policy is for another environment; check --out")
    for param, weight in zip(params, saved["policy"]):
        param.detach().copy_(weight)


def set_aside(folder: Path) -> None:
    """Gives an earlier run's files one number, so that none stays beside the new run's.

    The checkpoint goes last. Until then a run that is killed can still be resumed.
    """
    present = [folder / name for name in reversed(_FILES) if (folder / name).exists()]

    def numbered(path: Path, number: int) -> Path:
        return path.with_stem(f"{path.stem}-{number}")

    taken = (
        any(numbered(folder / name, n).exists() for name in _FILES) for n in itertools.count(1)
    )
    number = next(n for n, is_taken in enumerate(taken, 1) if not is_taken)
    for path in present:
        try:
            path.rename(numbered(path, number))
        except OSError as error:
            raise UsageError(f"cannot rename {path} ({error}); change --out") from None
    if present:
        names = ", ".join(numbered(path, number).name for path in reversed(present))
        print(f"an earlier run's files in {folder} are now {names}")
