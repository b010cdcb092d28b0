"""The back ends that this machine cannot run as they are, emulated, and all under sanitizers."""

import platform
import re
import subprocess

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.native import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86"),
]

BUILDS = {
    "plain": [],
    "sanitized": [
        "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ],
    "simde": [f"-DZOGX_AVX512_EMULATION={ROOT}/tests/native/simde.h"],
    "aarch64": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}


def run(build, backend, emulator=()):
    """Holds every job to the reference, and returns the back end's report."""
    folder = ROOT / "build/native" / build
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *BUILDS[build]]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    todo = jobs.all_jobs()
    result = subprocess.run(
        [*emulator, folder / "tests/native/run_jobs", backend],
        input=jobs.pack(len(todo)) + b"".join(job.message for job in todo),
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    at = 0
    for job in todo:
        for expected in job.after:
            bits = expected.ravel().view(f"u{expected.itemsize}")
            actual = np.frombuffer(result.stdout, bits.dtype, bits.size, at)
            np.testing.assert_array_equal(actual, bits, job.name)
            at += bits.nbytes
    assert at == len(result.stdout)
    return result.stderr.decode().split()


def test_cuda_launch_plans_on_the_host_under_sanitizers():
    _, *launches = run("sanitized", "cuda")
    assert set(launches) == {"kernel0", "kernel1", "kernel2"}
    assert len(jobs.all_jobs()) < len(launches) < len(jobs.all_jobs()) + 20  # few, even for MANY


@pytest.mark.parametrize("backend", ["scalar", "avx2", "best"])
def test_cpu_kernels_under_sanitizers(backend):
    assert run("sanitized", backend)[0] in (backend, "avx2", "avx512")


def test_avx512_by_emulation():
    assert run("simde", "avx512") == ["avx512"]


def test_neon_under_qemu():
    assert run("aarch64", "best", ["qemu-aarch64"]) == ["neon"]


def test_a_processor_without_avx_gets_the_scalar_code():
    assert run("plain", "best", ["qemu-x86_64", "-cpu", "Nehalem"]) == ["scalar"]


def test_a_processor_without_avx512_gets_avx2():
    assert run("plain", "best", ["qemu-x86_64", "-cpu", "Haswell"])[-1] == "avx2"


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_the_cuda_kernels_compile_without_spills(architecture, tmp_path):
    command = ["nvcc", "-std=c++17", "-O3", "-fmad=false", f"-arch=sm_{architecture}", "-cubin"]
    command += ["-Xptxas", "-v", "-Werror", "all-warnings", "-Icsrc", "csrc/cuda/launch.cu"]
    report = subprocess.run(
        [*command, "-o", tmp_path / "kernels.cubin"], cwd=ROOT, capture_output=True, text=True
    )
    assert report.returncode == 0, report.stderr
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report.stderr)
    assert report.stderr.count("Compiling entry function") == 48
    assert set(usage) == {"0"}
