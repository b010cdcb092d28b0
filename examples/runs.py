"""What the training examples share: their options, checkpoints and learning curves."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import zogx


def parser(
    description: str | None, device: str = str(zogx.get_device())
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", type=torch.device, default=device)
    result.add_argument("--seed", type=int, default=0)
    result.add_argument("--out", type=Path, help="the folder for checkpoints and the plot")
    result.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    return result


def save(folder: Path, **state: Any) -> None:
    """Atomically: a run that is killed leaves the old checkpoint or the new one."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "checkpoint.partial", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(folder / "checkpoint.partial", folder / "checkpoint.pt")


def load(folder: Path) -> dict[str, Any]:
    if not (folder / "checkpoint.pt").exists():
        sys.exit(f"there is no checkpoint in {folder}; leave out --resume, or give --out")
    return torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)


def plot(folder: Path, curve: list[tuple[float, float]], **labels: str) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve])
    axes.set(**labels)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "curve.png")
    print(f"learning curve: {folder / 'curve.png'}")
