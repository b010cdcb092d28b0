"""Keeps compiled kernels on disk, by their source, their headers, the compiler and the target."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"  # the build copies headers of csrc/ there


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ZOGX_CACHE") or Path(home, "zogx"))


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(INCLUDE.glob("*/*.h")))


def cached(source: str, toolchain: str, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns, or once returned. A file that is damaged is made again."""
    name = hashlib.sha256(_headers() + f"{toolchain}\n{source}".encode()).hexdigest()
    path = folder() / f"{name[:40]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = build()
    with contextlib.suppress(OSError):  # without a usable folder, each process compiles its own
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, name).write_bytes(hashlib.sha256(code).digest() + code)
            Path(scratch, name).replace(path)
    return code
