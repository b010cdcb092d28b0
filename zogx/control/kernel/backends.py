"""Compiles an episode kernel, keeps the result on disk, and launches it.

On the CPU, a C++ compiler makes a shared library that runs on torch's threads. On a GPU, NVRTC
makes a kernel that runs on torch's stream. torch's CUDA builds bring NVRTC and its bindings.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import hashlib
import importlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from zogx import kernels
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.printer import Printer

INCLUDE = Path(__file__).parents[2] / "include"  # the build copies headers of csrc/ there


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ZOGX_CACHE") or Path(home, "zogx"))


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(INCLUDE.glob("*/*.h")))


def cached(source: str, toolchain: str, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns, from the disk if it can. A damaged file is made again."""
    name = hashlib.sha256(_headers() + f"{toolchain}\n{source}".encode()).hexdigest()
    path = cache_folder() / f"{name[:40]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = build()
    with contextlib.suppress(OSError):  # without a usable folder, each process compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, name).write_bytes(hashlib.sha256(code).digest() + code)
            Path(scratch, name).replace(path)
    return code


_AVX2 = ["-mavx2", "-mfma"]
# For each instruction set: its lanes, and the compiler's flags.
CPU_TARGETS = {
    "avx512": (16, [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]),
    "avx2": (8, _AVX2),
    "neon": (4, []),
    "scalar": (4, []),
}
# Nothing is fused but by name, so that the step's arithmetic rounds as torch's does.
CPU_FLAGS = [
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


def cpu_layout(printer: Printer, episodes: int, lanes: int) -> tuple[int, int]:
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


def compile_for_cpu(source: str, command: list[str]) -> bytes:
    """Returns the shared library that a compiler's command makes of the source."""
    if not (compiler := shutil.which(command[0])):
        raise UnsupportedError(f"there is no {command[0]}; install it, or name a compiler in CXX")

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "kernel.so")
            arguments = [command[0], "-x", "c++", "-", *command[1:]]
            arguments += f"-I{INCLUDE}", "-o", str(out)
            done = subprocess.run(arguments, input=source, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise UnsupportedError(f"{command[0]} failed: {(errors or [done.stderr])[0][:300]}")
            return out.read_bytes()

    status = os.stat(compiler)
    toolchain = platform.machine(), platform.libc_ver(), command, status.st_size, status.st_mtime
    return cached(source, repr(toolchain), build)


class CpuKernel:
    """A kernel that is loaded on the CPU. `launch` takes a job's words, and its number of packs."""

    weight_bytes = 16 << 20  # the limit for members drawn at once; the allocator reuses this much

    def __init__(self, printer: Printer, episodes: int, device: torch.device) -> None:
        lanes, flags = CPU_TARGETS[kernels.library.instruction_set()]
        self.pack, split = cpu_layout(printer, episodes, lanes)
        self._group = lanes // split
        self.source = printer.source(self.pack, split)
        libraries = ["-Wl,--no-as-needed", "-lmvec"] if platform.machine() == "x86_64" else []
        command = [
            *shlex.split(os.environ.get("CXX") or "g++"),
            *CPU_FLAGS,
            *flags,
            *libraries,
            "-lm",
        ]
        try:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                Path(file.name).write_bytes(compile_for_cpu(self.source, command))
                library = ctypes.CDLL(file.name)
        except OSError as error:
            raise UnsupportedError(f"the kernel cannot be loaded: {error}") from None
        self._address = ctypes.cast(library.zogx_episodes, ctypes.c_void_p).value or 0
        handle = ctypes.c_void_p(vars(library)["_handle"])
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False

    @property
    def least_members(self) -> int:
        """The number of members that a launch needs to keep all threads busy."""
        return 4 * self._group * torch.get_num_threads()

    @property
    def work(self) -> float:
        """The operations allowed in a launch: tenths of a second's worth, so Ctrl-C is seen."""
        return 2e8 * self._group * torch.get_num_threads()

    def launch(self, job: array.array[int], packs: int) -> None:
        kernels.library.run_episodes(self._address, job.buffer_info()[0], -(-packs // self._group))


THREADS = 64  # per block; its warps share nothing, and small blocks spread over more of the card
_WARP = 32
# Of a thread's matrices and arrays, out of the 1,020 that it can have. Beside a long step, ptxas
# spills a little, which takes fewer instructions than repeating the step in twice the threads.
_REGISTER_BYTES = 640
_LOCAL_BYTES = 16 << 10  # the driver sets this much aside for each thread that the card can hold
_MOST_BUFFERS = 250  # a kernel's arguments have 4 KB


def cuda_layout(printer: Printer) -> int:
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
    """Returns the value from a call of the bindings, and raises if its status is an error."""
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
    """Returns NVRTC's target. A card that is newer than NVRTC gets PTX, for its driver."""
    major, minor = torch.cuda.get_device_capability(device)
    card = 10 * major + minor
    known = _checked(_nvrtc()[0].nvrtcGetSupportedArchs())
    if card < min(known):
        raise UnsupportedError(f"NVRTC does not compile for compute capability {major}.{minor}")
    return f"sm_{card}" if card in known else f"compute_{max(x for x in known if x < card)}"


def compile_for_cuda(source: str, architecture: str) -> bytes:
    """Returns a card's code for an architecture such as "sm_90", and PTX for "compute_90"."""
    nvrtc, version = _nvrtc()
    flags = "-std=c++17", "-fmad=false", "-default-device", "-w", f"-arch={architecture}"

    def build() -> bytes:
        options = [os.fsencode(flag) for flag in (*flags, f"-I{INCLUDE}")]
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"episodes.cu", 0, [], []))
        try:
            failed = int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0])
            output = "ProgramLog" if failed else "CUBIN" if architecture.startswith("sm") else "PTX"
            out = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{output}Size")(program)))
            _checked(getattr(nvrtc, f"nvrtcGet{output}")(program, out))
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise UnsupportedError(f"NVRTC failed: {out[:-1].decode(errors='replace')[:600]}")
        return bytes(out)  # PTX ends with the zero that the driver looks for

    return cached(source, repr((version, flags)), build)


class CudaKernel:
    """A kernel that is loaded on a GPU. It has the attributes of `CpuKernel`."""

    pack = 1
    weight_bytes = 1 << 28  # the limit for members drawn at once
    work = 4e11  # operations in one launch

    def __init__(self, printer: Printer, episodes: int, device: torch.device) -> None:
        self._split, self._device = cuda_layout(printer), device
        driver = self._driver = _bindings("driver")
        self.source = printer.source(self.pack, self._split)
        code = compile_for_cuda(self.source, architecture_of(device))
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # this also makes the device's context current
            self._context = _checked(driver.cuCtxGetCurrent())
            module = _checked(driver.cuModuleLoadData(code))
            weakref.finalize(self, _unload, driver, self._context, module).atexit = False
            self._function = _checked(driver.cuModuleGetFunction(module, b"zogx_episodes"))

    @property
    def least_members(self) -> int:
        """The number of members that gives a launch several times the largest cards' threads."""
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
    """Makes a CUDA context current in the block. The thread may have another one, or none yet."""
    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _unload(driver: Any, context: Any, module: Any) -> None:
    with contextlib.suppress(UnsupportedError), _current(driver, context):  # a fork has no context
        driver.cuCtxSynchronize()  # the last launch may still be running
        driver.cuModuleUnload(module)


KERNELS: dict[str, Any] = {"cpu": CpuKernel, "cuda": CudaKernel}
