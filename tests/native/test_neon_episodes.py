"""Episode kernels for AArch64, cross-compiled and run under qemu, against the eager loop."""

import array
import ctypes
import subprocess
from pathlib import Path

import pytest

from tests.native import episodes, test_backends
from zogx.control.kernel import backends

pytestmark = test_backends.pytestmark

COMPILER, QEMU = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
ADDRESS = 1 << 36  # of the emulated process's copy of the job and the tensors


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    path = tmp_path_factory.mktemp("neon") / "run_episodes"
    subprocess.run([COMPILER, Path(__file__).with_name("run_episodes.cpp"), "-o", path], check=True)
    return path


def neon_kernel(runner, memory, split):
    """Returns a class like `cpu.CpuKernel`. `memory` says where a launch's tensors are."""
    lanes, flags = backends.CPU_TARGETS["neon"]

    class Kernel(backends.CpuKernel):
        def __init__(self, printer, episodes, device):
            self.pack, self._group = (
                backends.cpu_layout(printer, episodes, lanes)[0],
                lanes // split,
            )
            self.source = printer.source(self.pack, split)
            self._code = backends.compile_for_cpu(
                self.source, [COMPILER, *backends.CPU_FLAGS, *flags, "-lm"]
            )

        def launch(self, job, packs):
            image, offsets = bytearray(job.tobytes()), {}
            for start, size in memory:
                image += bytes(-len(image) % 8)
                offsets[start, size] = len(image)
                image += ctypes.string_at(start, size)
            words = array.array("q", (moved(word, offsets) for word in job))
            image[: 8 * len(job)] = words.tobytes()

            library, file = runner.with_name("kernel.so"), runner.with_name("memory")
            library.write_bytes(self._code)
            file.write_bytes(image)
            groups = -(-packs // self._group)
            subprocess.run([*QEMU, runner, library, file, str(ADDRESS), str(groups)], check=True)
            after = file.read_bytes()
            for (start, size), offset in offsets.items():
                if (found := after[offset : offset + size]) != image[offset : offset + size]:
                    ctypes.memmove(start, found, size)

    return Kernel


def moved(word, offsets):
    """Returns a pointer into a tensor as one into its copy, and any other word as it is."""
    holders = [(start, size) for start, size in offsets if start <= word < start + size]
    if not holders:
        return word
    start, size = max(holders, key=sum)  # views overlap, and this one reaches furthest
    return ADDRESS + offsets[start, size] + word - start


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("swing-up", 1),
        ("recurrent", 2),
        ("wide", 4),
        ("market", 1),
        ("market", 2),
        ("market", 4),
        ("float32", 1),
        ("float64", 2),
    ],
)
def test_a_neon_kernel_gives_the_eager_loops_results(runner, monkeypatch, tmp_path, name, split):
    memory = []
    monkeypatch.setenv("ZOGX_CACHE", str(tmp_path))
    episodes.emulate(monkeypatch, neon_kernel(runner, memory, split), memory)
    episodes.compare(name)
