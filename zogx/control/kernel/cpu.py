"""Compiles an episode kernel for this processor, and runs it on torch's threads."""

from __future__ import annotations

import array
import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

import torch

from zogx import kernels
from zogx.control.kernel import cache
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.printer import Printer

_AVX2 = ["-mavx2", "-mfma"]
# For each instruction set: its lanes, and the compiler's flags.
TARGETS = {
    "avx512": (16, [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]),
    "avx2": (8, _AVX2),
    "neon": (4, []),
    "scalar": (4, []),
}
# Nothing is fused but by name, so that the step's arithmetic rounds as torch's does.
FLAGS = [
    *("-std=c++17", "-O2", "-w", "-pipe", "-fPIC", "-shared", "-fno-exceptions"),
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-tree-vectorize", "-fno-tree-loop-distribute-patterns"),
]
_STACK_BYTES = 1_500_000  # a thread may have as little as 2 MB
# For the first two levels of cache: sysconf's number for its size, a usual size, and about how many
# nanoseconds a vector of weights takes to come from there. From further away it takes 1.2.
_CACHES = (188, 32 << 10, 0.22), (191, 512 << 10, 0.55)


def _seconds_per_load(size: int) -> float:
    fitting = (time for name, usual, time in _CACHES if size < 0.85 * max(os.sysconf(name), usual))
    return next(fitting, 1.2) * 1e-9


def layout(printer: Printer, episodes: int, lanes: int) -> tuple[int, int]:
    """Returns the pack and the split, which csrc/episode/job.h explains.

    A greater split repeats more work, but keeps fewer members' weights in a nearer cache.
    """
    # A pack takes about as long as its episodes, and half of one more.
    pack = min(range(4, 0, -1), key=lambda size: -(-episodes // size) * (size + 0.5))

    def seconds(split: int) -> float:
        products = printer.products(split)
        each = max(pack * 0.17e-9, _seconds_per_load(4 * products * lanes // split))
        return products * each + split * pack * (printer.singles * 0.25e-9 + 30e-9)

    splits = (split for split in (1, 2, 4, 8, 16) if split <= lanes)
    fitting = [s for s in splits if printer.array_bytes(pack) * lanes <= _STACK_BYTES * s]
    if not fitting:
        raise UnsupportedError(f"a row's tensors take {printer.array_bytes(1):,} bytes in a step")
    return pack, min(fitting, key=seconds)


def compiled(source: str, command: list[str]) -> bytes:
    """Returns the shared library that a compiler's command makes of the source."""
    if not (compiler := shutil.which(command[0])):
        raise UnsupportedError(f"there is no {command[0]}; install it, or name a compiler in CXX")

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "kernel.so")
            arguments = [command[0], "-x", "c++", "-", *command[1:]]
            arguments += f"-I{cache.INCLUDE}", "-o", str(out)
            done = subprocess.run(arguments, input=source, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise UnsupportedError(f"{command[0]} failed: {(errors or [done.stderr])[0][:300]}")
            return out.read_bytes()

    status = os.stat(compiler)
    toolchain = platform.machine(), platform.libc_ver(), command, status.st_size, status.st_mtime
    return cache.cached(source, repr(toolchain), build)


class Kernel:
    """A loaded kernel. `launch` takes the words of a `Job`, and how many packs it has."""

    weight_bytes = 16 << 20  # of the members that are drawn at once; the allocator reuses so much

    def __init__(self, printer: Printer, episodes: int, device: torch.device) -> None:
        lanes, flags = TARGETS[kernels.library.instruction_set()]
        self.pack, split = layout(printer, episodes, lanes)
        self._group = lanes // split
        self.source = printer.source(self.pack, split)
        libraries = ["-Wl,--no-as-needed", "-lmvec"] if platform.machine() == "x86_64" else []
        command = [*shlex.split(os.environ.get("CXX") or "g++"), *FLAGS, *flags, *libraries, "-lm"]
        try:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                Path(file.name).write_bytes(compiled(self.source, command))
                library = ctypes.CDLL(file.name)
        except OSError as error:
            raise UnsupportedError(f"the kernel cannot be loaded: {error}") from None
        self._address = ctypes.cast(library.zogx_episodes, ctypes.c_void_p).value or 0
        handle = ctypes.c_void_p(vars(library)["_handle"])
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False

    @property
    def least_members(self) -> int:
        """So many keep all threads busy."""
        return 4 * self._group * torch.get_num_threads()

    @property
    def work(self) -> float:
        """So many operations take some tenths of a second, after which Python sees Ctrl-C."""
        return 2e8 * self._group * torch.get_num_threads()

    def launch(self, job: array.array[int], packs: int) -> None:
        kernels.library.run_episodes(self._address, job.buffer_info()[0], -(-packs // self._group))
