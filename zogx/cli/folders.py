"""A run's folder: its lock, writes that a kill cannot tear, and checks of what is read back."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from zogx.cli import runs
from zogx.cli.runs import UsageError

CHECKSUMS = "checksums.json"
Prepare = Callable[[Path], None] | None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, which it makes, and removes again if it stays empty.

    The lock is the system's own, on the folder itself, so it ends with the process.
    """
    if not runs.leads():
        yield
        return
    try:
        new = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--out {folder} cannot be a folder ({error}); give another") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            new = []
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
            for path in new:
                path.rmdir()
        os.close(handle)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A block in which a full disk is one line. torch and safetensors have errors of their own."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot write {path} ({error}); make room, or change --out") from None


def write(path: Path, fill: Callable[[IO[bytes]], object], prepare: Prepare = None) -> None:
    """Writes a file atomically: a run that is killed leaves the old one or the new one.

    `prepare` gets the folder when the file is whole, just before the file takes its name.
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
    """Raises if a file from torch.save is damaged. torch.load does not look at its checksums."""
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
    """Marks a folder that a library has written as whole, by a list of its files' checksums.

    Users may edit the files with the endings in `edited`. All files get the umask's permissions,
    which safetensors does not give its own.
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
