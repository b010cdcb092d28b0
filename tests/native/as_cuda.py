"""Sends the kernel calls of the installed zogx to the translated PTX, in a process of its own."""

import ctypes
import sys
from pathlib import Path

import torch

from tests.native.ptx import build
from tests.native.ptx.device import Device


def compile_library(folder):
    """Builds as_cuda.cpp for this torch, and returns the arguments of `load`."""
    home, kernels, library = Path(torch.__file__).parent, build.library(), folder / "as_cuda.so"
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    flags += ["-isystem", home / "include", Path(__file__).with_suffix(".cpp"), "-o", library]
    build.run("g++", *flags, kernels, f"-L{home}/lib", "-ltorch_cpu")
    return str(library), str(kernels)


def load(library, kernels):
    """After this, zogx's operators run nothing on the CPU."""
    assert "zogx" not in sys.modules, "it would keep torch's own functions"
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    from zogx import _C

    problem = _C.load_cuda(kernels)
    assert not problem, problem
    return Device(kernels)
