"""What training commands share: their options, processes, checkpoints and reports."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist

import zogx


class UsageError(Exception):
    """It is shown as one line."""


def require(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(
                f"this needs {module} ({error}): pip install 'zogx[{extra}]'"
            ) from None


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default=str(zogx.get_device()), help="by default a GPU, if any")
    parser.add_argument("--seed", type=int, help="0 by default")
    parser.add_argument("--out", type=Path, help="the folder for checkpoints and results")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")


def device_named(name: str) -> torch.device:
    """Under torchrun, each process takes its own GPU."""
    try:
        device = torch.device(name)
        if device.type == "cuda":
            _check_one_gpu_each()
            index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
            torch.cuda.set_device(device := torch.device("cuda", index))
        zogx.noise(torch.empty(1, device=device), 0)
    except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
        raise UsageError(f"--device {name} cannot be used ({error}); try --device cpu") from None
    return device


def _check_one_gpu_each() -> None:
    """NCCL refuses two ranks on one GPU."""
    count, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if count > gpus > 0:
        raise UsageError(
            f"torchrun started {count} processes, and this machine has {gpus} GPU(s); start at most"
            f" {gpus}, or add --device cpu"
        )


@contextlib.contextmanager
def processes(device: torch.device) -> Iterator[Any]:
    """The group of torchrun's processes, or None."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield None
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def write(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """Atomically: a run that is killed leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise UsageError(f"cannot write {path} ({error}); make room, or change --out") from None


def save(path: Path, value: Any) -> None:
    write(path, lambda file: torch.save(value, file))


def write_json(path: Path, value: Any) -> None:
    write(path, lambda file: file.write(json.dumps(value, indent=2).encode()))


def report(folder: Path, metrics: dict[str, Any], curve: list[Any], **labels: str) -> None:
    from matplotlib.figure import Figure

    write_json(folder / "metrics.json", metrics)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve])
    axes.set(**labels)
    write(folder / "curve.png", lambda file: figure.savefig(file, format="png"))
    print(f"learning curve: {folder / 'curve.png'}")
