"""What the commands share: their options, processes, errors and lines of progress."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import zogx

_SECONDS_BETWEEN_LINES = 10
_ticked = time.monotonic()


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


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="by default a GPU, if there is one and it helps")


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--seed", type=int, help="0 by default")
    parser.add_argument("--out", type=Path, help="the folder for checkpoints and results")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def given_flags(options: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """Returns the fields of the dataclass `settings` that the command line gives a value."""
    names = (field.name for field in dataclasses.fields(settings))
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def refuse_changes(
    flags: Mapping[str, Any], saved: Mapping[str, Any], may_change: Collection[str]
) -> None:
    """Raises if a flag differs from the saved setting of a resumed run, and may not."""
    for name, value in flags.items():
        if name not in may_change and saved.get(name, value) != value:
            raise UsageError(
                f"{flag(name)} is {value}, but this run began with {saved[name]}; leave it out,"
                " or start a new run with another --out"
            )


def device_named(name: str | None) -> torch.device:
    """Returns the device, by default a GPU. Under torchrun, each process takes one of its own."""
    name = str(zogx.get_device()) if name is None else name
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


def prefer_own_gpu() -> None:
    """Under torchrun, makes "cuda" mean this process's GPU, if there is one for it."""
    if 0 < (rank := int(os.environ.get("LOCAL_RANK", 0))) < torch.cuda.device_count():
        torch.cuda.set_device(rank)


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


@contextlib.contextmanager
def naming_lines_of(file: str) -> Iterator[None]:
    """A block in which an error in the user's file becomes one line, with its place."""
    try:
        yield
    except Exception as error:
        path, frames = Path(file).resolve(), traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).resolve() == path]
        if not (own or isinstance(error, SyntaxError)):
            raise
        where = f"{path.name}, line {own[-1].lineno}: " if own else ""
        raise UsageError(f"{where}{type(error).__name__}: {error}") from None


def load_from_file(file: str, name: str) -> Any:
    """Runs a Python file that the command line names, and returns what it defines as `name`.

    The file can import those beside it. They come first on the path only while it loads, so that
    a user's datasets.py does not hide a library that zogx imports later.
    """
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"users_{path.stem}", file)
    if not (spec and spec.loader and path.is_file()):
        raise UsageError(f"there is no file {file!r}; give a file that exists, as in FILE.py:NAME")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    sys.path[:] = [folder, *sys.path, folder]
    with naming_lines_of(file):
        try:
            spec.loader.exec_module(module)
        finally:
            sys.path.remove(folder)
    if not hasattr(module, name):
        raise UsageError(f"{file} defines no {name!r}; give {file}:NAME, with a name that it does")
    return getattr(module, name)


def tick(what: str, done: float, total: float | None = None) -> None:
    """Prints how far some work has got, if the last such line was long ago."""
    global _ticked
    if time.monotonic() > _ticked + _SECONDS_BETWEEN_LINES:
        print(f"{what}: {done:,}" + (f" of {total:,}" if total else ""))
        _ticked = time.monotonic()


def leads() -> bool:
    """Returns whether this is the process that writes: the only one, or torchrun's first."""
    return (
        not dist.is_available() or not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"
    )
