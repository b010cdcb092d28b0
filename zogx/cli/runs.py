"""Holds what the commands share: options, processes, errors, and the files of a run's folder.

A run locks its folder, writes each file atomically, and checks what it reads back by checksums.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fcntl
import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch
import torch.distributed as dist

import zogx

_SECONDS_BETWEEN_LINES = 10
_last_printed_at = time.monotonic()


class UsageError(Exception):
    """Reports a problem that the user can fix. The command prints it without a traceback."""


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
    """Raises if a flag differs from a resumed run's saved setting, unless it is in `may_change`."""
    for name, value in flags.items():
        if name not in may_change and saved.get(name, value) != value:
            raise UsageError(
                f"{flag(name)} is {value}, but this run began with {saved[name]}; leave it out,"
                " or start a new run with another --out"
            )


def device_named(name: str | None) -> torch.device:
    """Returns the device, by default a GPU. Under torchrun, each process gets a different one."""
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
    """Raises if torchrun started more processes than there are GPUs, which NCCL would refuse."""
    count, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if count > gpus > 0:
        raise UsageError(
            f"torchrun started {count} processes, and this machine has {gpus} GPU(s); start at most"
            f" {gpus}, or add --device cpu"
        )


@contextlib.contextmanager
def processes(device: torch.device) -> Iterator[Any]:
    """Sets up and yields the process group under torchrun, and yields None otherwise."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield None
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def naming_lines_of(*files: str) -> Iterator[None]:
    """Turns an error from the user's files into a `UsageError` that names the file and line."""
    try:
        yield
    except Exception as error:
        paths = {Path(file).resolve() for file in files}
        frames = traceback.extract_tb(error.__traceback__)
        found = [frame for frame in frames if Path(frame.filename).resolve() in paths]
        if not (found or isinstance(error, SyntaxError)):
            raise
        where = f"{Path(found[-1].filename).name}, line {found[-1].lineno}: " if found else ""
        raise UsageError(f"{where}{type(error).__name__}: {error}") from None


def run_file(file: str, as_script: bool = False) -> ModuleType:
    """Runs a Python file that the command line names, and returns its module.

    The file can import modules beside it. With `as_script`, those come first on the path, as if it
    were run. Otherwise they come last, so that a user's datasets.py hides no library. The module
    then has the file's name if that is free, since a spawned process imports it by its name.
    """
    path = Path(file)
    if not (path.is_file() and path.suffix == ".py"):
        raise UsageError(f"there is no file {file!r}; give a file that exists, as in FILE.py:NAME")
    sys.path.insert(0 if as_script else len(sys.path), str(path.resolve().parent))
    importlib.invalidate_caches()
    found = None if as_script or "." in path.stem else importlib.util.find_spec(path.stem)
    is_free = found and found.origin and Path(found.origin).resolve() == path.resolve()
    spec = importlib.util.spec_from_file_location(f"{'' if is_free else 'users_'}{path.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with naming_lines_of(file):
        spec.loader.exec_module(module)
    return module


def defined_in(module: ModuleType, file: str, name: str) -> Any:
    if not hasattr(module, name):
        raise UsageError(f"{file} defines no {name!r}; give {file}:NAME, with a name that it does")
    return getattr(module, name)


def print_progress(what: str, done: float, total: float | None = None) -> None:
    """Prints how far some work has got, at most once in `_SECONDS_BETWEEN_LINES`."""
    global _last_printed_at
    if time.monotonic() > _last_printed_at + _SECONDS_BETWEEN_LINES:
        print(f"{what}: {done:,}" + (f" of {total:,}" if total else ""))
        _last_printed_at = time.monotonic()


def leads() -> bool:
    """Returns whether this is the process that writes: the only one, or torchrun's first."""
    return (
        not dist.is_available() or not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"
    )


CHECKSUMS = "checksums.json"
Prepare = Callable[[Path], None] | None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, which it makes, and removes again if it stays empty.

    The lock is an flock on the folder itself, so it ends with the process.
    """
    if not leads():
        yield
        return
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--out {folder} cannot be a folder ({error}); give another") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            created = []
            raise UsageError(
                f"another run is using {folder}; wait, or give another --out"
            ) from None
        except OSError:  # some network file systems have no such locks
            pass
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write in {folder}; change its permissions, or --out")
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()
        os.close(handle)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns any error into a `UsageError`, since a full disk is not always an `OSError`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot write {path} ({error}); make room, or change --out") from None


def write(path: Path, fill: Callable[[IO[bytes]], object], prepare: Prepare = None) -> None:
    """Writes a file atomically: a run that is killed leaves the old one or the new one.

    `prepare` is called with the folder once the file is complete, just before it is renamed.
    """
    partial = path.with_suffix(".partial")
    with writing(path), contextlib.ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.callback(partial.unlink, missing_ok=True)
        with open(partial, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        if prepare:
            prepare(path.parent)
        os.replace(partial, path)


def save(path: Path, value: Any, prepare: Prepare = None) -> None:
    write(path, lambda file: torch.save(value, file), prepare)


def write_json(path: Path, value: Any) -> None:
    write(path, lambda file: file.write(json.dumps(value, indent=2).encode()))


def check_archive(path: Path) -> None:
    """Raises if a file from torch.save is damaged. torch.load does not check its checksums."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile(f"a checksum in {path} is wrong")


def _checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total


def seal(folder: Path, edited: tuple[str, ...] = ()) -> None:
    """Marks a folder as complete, by writing a list of its files' checksums into it.

    Files with a suffix in `edited` get no checksum, so users may edit them. All files get the
    umask's permissions, since safetensors ignores the umask.
    """
    os.umask(umask := os.umask(0))
    checksums = {}
    with writing(folder):
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.stem != Path(CHECKSUMS).stem:
                path.chmod(0o666 & ~umask)
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
                name = str(path.relative_to(folder))
                checksums[name] = None if path.suffix in edited else _checksum(path)
    write_json(folder / CHECKSUMS, checksums)


def is_sealed(folder: Path) -> bool:
    return (folder / CHECKSUMS).exists()


def damaged(path: Path) -> UsageError:
    what = "is damaged" if path.exists() else "is missing"
    return UsageError(f"{path} {what}; restore it from a copy, or start a run with another --out")


def check(folder: Path) -> None:
    """Raises unless a sealed folder's files are as they were written."""
    path = folder / CHECKSUMS
    try:
        for name, checksum in json.loads(path.read_bytes()).items():
            if not (path := folder / name).is_file() or checksum not in (None, _checksum(path)):
                raise damaged(path)
    except (OSError, ValueError, AttributeError):
        raise damaged(path) from None


def report(folder: Path, metrics: dict[str, Any], curve: list[Any], **labels: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve])
    axes.set(**labels)
    write(folder / "curve.png", lambda file: figure.savefig(file, format="png"))
    write_json(folder / "metrics.json", metrics)  # last, since it shows that a run has finished
    print(f"learning curve: {folder / 'curve.png'}")
