"""Compiles an episode kernel with NVRTC, and launches it on torch's stream.

torch's CUDA builds bring NVRTC and its Python bindings.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import importlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from zogx.control.kernel import cache
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.printer import Printer

THREADS = 64  # in a block. Its warps share nothing, and small blocks spread over more of the card.
_WARP = 32
# Of a thread's matrices and arrays, out of the 1,020 that it can have. Beside a long step, ptxas
# spills a little, which takes fewer instructions than repeating the step in twice the threads.
_REGISTER_BYTES = 640
_LOCAL_BYTES = 16 << 10  # the driver sets so much aside for each thread that the card can hold
_MOST_BUFFERS = 250  # a kernel's arguments have 4 KB


def layout(printer: Printer) -> int:
    """Returns the split, which csrc/episode/job.h explains."""
    size, split = printer.matrix_bytes + printer.array_bytes(1), 1
    while split < _WARP and size > _REGISTER_BYTES * split:
        split *= 2
    if size > _LOCAL_BYTES * split:
        raise UnsupportedError(f"a row's weights and tensors take {size:,} bytes")
    if printer.buffers > _MOST_BUFFERS:
        raise UnsupportedError(f"the step reads and writes more than {_MOST_BUFFERS} tensors")
    return split


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise UnsupportedError("NVRTC's bindings are missing; pip install cuda-bindings") from None


def _checked(result: tuple[Any, ...]) -> Any:
    """Takes what a function of the bindings returns: a status, and perhaps a value."""
    if int(result[0]):
        raise UnsupportedError(f"CUDA reports {result[0].name}")
    return result[-1]


def _nvrtc() -> tuple[Any, tuple[int, int]]:
    """Returns NVRTC's bindings, and its version."""
    nvrtc = _bindings("nvrtc")
    try:
        return nvrtc, nvrtc.nvrtcVersion()[1:]
    except RuntimeError as error:  # the first call loads the library
        raise UnsupportedError(f"NVRTC cannot be loaded: {str(error)[:300]}") from None


def architecture_of(device: torch.device) -> str:
    """A card that is newer than NVRTC gets PTX, which its driver compiles."""
    major, minor = torch.cuda.get_device_capability(device)
    own, known = 10 * major + minor, _checked(_nvrtc()[0].nvrtcGetSupportedArchs())
    if own < min(known):
        raise UnsupportedError(f"NVRTC does not compile for compute capability {major}.{minor}")
    return f"sm_{own}" if own in known else f"compute_{max(x for x in known if x < own)}"


def compiled(source: str, architecture: str) -> bytes:
    """Returns a card's code for an architecture such as "sm_90", and PTX for "compute_90"."""
    nvrtc, version = _nvrtc()
    flags = "-std=c++17", "-fmad=false", "-default-device", "-w", f"-arch={architecture}"

    def build() -> bytes:
        options = [os.fsencode(flag) for flag in (*flags, f"-I{cache.INCLUDE}")]
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"episodes.cu", 0, [], []))
        try:
            failed = int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0])
            kind = "ProgramLog" if failed else "CUBIN" if architecture.startswith("sm") else "PTX"
            out = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
            _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, out))
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise UnsupportedError(f"NVRTC failed: {out[:-1].decode(errors='replace')[:600]}")
        return bytes(out)  # PTX ends with the zero that the driver looks for

    return cache.cached(source, repr((version, flags)), build)


class Kernel:
    """A loaded kernel. It has the attributes that the CPU's has."""

    pack = 1
    weight_bytes = 1 << 28  # of the members that are drawn at once
    work = 4e11  # operations in one launch

    def __init__(self, printer: Printer, episodes: int, device: torch.device) -> None:
        self._split, self._device, self._driver = layout(printer), device, _bindings("driver")
        self.source = printer.source(self.pack, self._split)
        code, driver = compiled(self.source, architecture_of(device)), self._driver
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # which also makes the device's context this thread's
            self._context = _checked(driver.cuCtxGetCurrent())
            module = _checked(driver.cuModuleLoadData(code))
            weakref.finalize(self, _unload, driver, self._context, module).atexit = False
            self._function = _checked(driver.cuModuleGetFunction(module, b"zogx_episodes"))

    @property
    def least_members(self) -> int:
        """So many have several times the threads that the largest cards run at once."""
        return (1 << 17) // self._split

    def launch(self, job: array.array[int], packs: int) -> None:
        arguments = ctypes.c_void_p(job.buffer_info()[0])  # the driver copies the job at once
        shape = -(-packs * self._split // THREADS), 1, 1, THREADS, 1, 1
        stream = torch.cuda.current_stream(self._device).cuda_stream
        with _current(self._driver, self._context):
            launch = self._driver.cuLaunchKernel
            _checked(launch(self._function, *shape, 0, stream, ctypes.addressof(arguments), 0))


@contextlib.contextmanager
def _current(driver: Any, context: Any) -> Iterator[None]:
    """The calling thread may have another device's context, or none yet."""
    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _unload(driver: Any, context: Any, module: Any) -> None:
    with contextlib.suppress(UnsupportedError), _current(driver, context):  # a fork has no context
        driver.cuCtxSynchronize()  # the last launch may still be running
        driver.cuModuleUnload(module)
