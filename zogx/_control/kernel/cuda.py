"""Compiles an episode kernel with NVRTC, and launches it on torch's stream.

torch's CUDA builds bring NVRTC and its Python bindings.
"""

from __future__ import annotations

import array
import ctypes
import importlib
import weakref
from typing import Any

import torch

from zogx._control.kernel import cache
from zogx._control.kernel.graph import UnsupportedError
from zogx._control.kernel.printer import Printer

THREADS = 64  # in a block. Its warps share nothing, and small blocks spread over more of the card.
_WARP = 32
_REGISTER_BYTES = 384  # of a thread's matrices and arrays, out of the 1,020 that it can have
_LOCAL_BYTES = 16 << 10  # the driver sets so much aside for each thread that the card can hold
_MOST_BUFFERS = 250  # a kernel's arguments have 4 KB


def layout(printer: Printer) -> int:
    """Returns the split, which csrc/episode/job.h explains."""
    size, split = printer.matrix_bytes + printer.array_bytes, 1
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


def compiled(source: str, architecture: str) -> bytes:
    """Returns a card's code for an architecture such as "sm_90", and PTX for "compute_90"."""
    nvrtc = _bindings("nvrtc")
    flags = "-std=c++17", "-fmad=false", "-default-device", f"-arch={architecture}"

    def build() -> bytes:
        options = [flag.encode() for flag in (*flags, f"-I{cache.INCLUDE}")]
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"episodes.cu", 0, [], []))
        try:
            failed = int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0])
            kind = "ProgramLog" if failed else "CUBIN" if architecture.startswith("sm") else "PTX"
            out = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
            _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, out))
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise UnsupportedError(f"NVRTC failed: {out.decode(errors='replace')[:600]}")
        return out

    return cache.cached(source, repr((nvrtc.nvrtcVersion()[1:], flags)), build)


class Kernel:
    """A loaded kernel. It has the attributes that the CPU's has."""

    pack = 1
    weight_bytes = 1 << 30
    least_members = 1 << 18
    work = 4e11

    def __init__(self, printer: Printer, episodes: int, device: torch.device) -> None:
        self._split, self._device, self._driver = layout(printer), device, _bindings("driver")
        self.source = printer.source(self.pack, self._split)
        code = compiled(self.source, "sm_{}{}".format(*torch.cuda.get_device_capability(device)))
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # which also makes the device's context this thread's
            module = _checked(self._driver.cuModuleLoadData(code))
            self._function = _checked(self._driver.cuModuleGetFunction(module, b"zogx_episodes"))
        weakref.finalize(self, _unload, self._driver, module, device).atexit = False

    def launch(self, job: array.array[int], packs: int) -> None:
        arguments = ctypes.c_void_p(job.buffer_info()[0])
        shape = -(-packs * self._split // THREADS), 1, 1, THREADS, 1, 1
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream().cuda_stream
            launch = self._driver.cuLaunchKernel
            _checked(launch(self._function, *shape, 0, stream, ctypes.addressof(arguments), 0))


def _unload(driver: Any, module: Any, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # its last launch may still be running
        driver.cuModuleUnload(module)
