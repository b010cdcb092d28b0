"""The CUDA kernels as nvcc compiles them, through their real launch code, on the host."""

import platform
import shutil

import pytest

from tests.helpers import ROOT
from tests.native.ptx import build
from tests.native.ptx.device import count_launches
from tests.native.runner import check_jobs, program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the fibres are written for x86"),
]

# A file under csrc/, a text in it that only the device's compiler sees, and what replaces it.
MUTATION = ("cuda/group.h", "const uint4*>(from)[i]", "const uint4*>(from)[0]")


def run_jobs(library, multiprocessors):
    """Holds every job to the reference, and returns how often each kernel ran."""
    setting = f"ZOGX_PTX_MULTIPROCESSORS={multiprocessors}"
    return count_launches(check_jobs(["env", setting, program("plain"), "cuda", library]))


def test_every_kernel_runs_and_gives_the_bits_of_the_reference():
    library = build.library()
    small, large = run_jobs(library, 1), run_jobs(library, 132)
    kernels = {name for file in ROOT.glob("csrc/cuda/*.cu") for name in build.kernel_names(file)}
    assert {name for name in small if small[name] or large[name]} == kernels != set()


def test_a_fault_in_the_device_code_alone_fails_the_jobs(tmp_path):
    file, right, wrong = MUTATION
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    text = (tmp_path / "csrc" / file).read_text()
    assert text.count(right) == 1
    (tmp_path / "csrc" / file).write_text(text.replace(right, wrong))
    library = build.library(tmp_path / "csrc/cuda")
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run_jobs(library, 132)
