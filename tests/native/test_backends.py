"""The back ends that this machine cannot run as they are, emulated, and all under sanitizers."""

import platform
import re
import subprocess

import pytest

from tests.helpers import ROOT
from tests.native.runner import check_jobs, program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86"),
]


def run(build, backend, emulator=()):
    return check_jobs([*emulator, program(build), backend]).split()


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


@pytest.mark.parametrize("source", sorted(path.name for path in ROOT.glob("csrc/cuda/*.cu")))
@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_the_cuda_kernels_compile_without_spills(architecture, source, tmp_path):
    command = ["nvcc", "-std=c++17", "-O3", "-fmad=false", f"-arch=sm_{architecture}", "-cubin"]
    command += ["-Xptxas", "-v", "-Werror", "all-warnings", "-Icsrc", f"csrc/cuda/{source}"]
    report = subprocess.run(
        [*command, "-o", tmp_path / "kernels.cubin"], cwd=ROOT, capture_output=True, text=True
    )
    assert report.returncode == 0, report.stderr
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report.stderr)
    assert len(usage) >= 3 * report.stderr.count("Compiling entry function")
    assert set(usage) <= {"0"}
