"""The CUDA kernels as nvcc compiles them, through their real launch code, on the host."""

import ctypes
import platform
import shutil
import struct

import numpy as np
import pytest

from tests import reference
from tests.helpers import ROOT
from tests.native.ptx import build
from tests.native.ptx.device import Device, count_launches
from tests.native.runner import check_jobs, program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the fibres are written for x86"),
]

# In the order of their enums in csrc/core/weighing.h.
NONFINITE = ["raise", "skip", "worst"]
SHAPINGS = [None, "rank", "std"]

# A file under csrc/, a text in it that only the device's compiler sees, and what replaces it.
MUTATION = ("cuda/group.h", "const uint4*>(from)[i]", "const uint4*>(from)[0]")


def run_jobs(library, multiprocessors):
    """Holds every job to the reference, and returns how often each kernel ran."""
    setting = f"ZOGX_PTX_MULTIPROCESSORS={multiprocessors}"
    return count_launches(check_jobs(["env", setting, program("plain"), "cuda", library]))


def addresses(device, *arrays):
    device.allow(*((array.ctypes.data, array.nbytes) for array in arrays))
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


def upload(device, values):
    copy = np.zeros_like(values)
    source, count = ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(len(values))
    assert (
        device.enter("zogx_cuda_upload", *addresses(device, copy), source, count, 0, None) is None
    )
    return copy


def weigh(device, losses, method, nonfinite, top, shaping):
    baseline, sides = reference.METHODS[method]
    directions, padded = len(losses[baseline:]) // sides, 1 << (len(losses) - 1).bit_length()
    slopes, kept, mean, scratch = (
        np.full(n, np.nan) for n in (directions, 1, 1, len(losses) + padded)
    )
    pointers = [at.value for at in addresses(device, losses, slopes, kept, mean, scratch)]
    choices = NONFINITE.index(nonfinite), top, SHAPINGS.index(shaping)
    job = struct.pack("qii?iqid5P", directions, baseline, sides, False, *choices, np.inf, *pointers)
    assert device.enter("zogx_cuda_weigh", job, 0, None) is None
    return slopes, kept[0], mean[0]


@pytest.fixture(scope="module")
def device():
    return Device(build.library())


def test_every_kernel_runs_and_the_jobs_give_the_bits_of_the_reference(device):
    upload(device, np.ones(1))
    weigh(device, np.arange(3.0), next(iter(reference.METHODS)), "skip", 0, None)
    reports = [device.launches(), *(run_jobs(build.library(), count) for count in (1, 132))]
    kernels = {name for file in ROOT.glob("csrc/cuda/*.cu") for name in build.kernel_names(file)}
    assert {name for report in reports for name in report if report[name]} == kernels != set()


@pytest.mark.parametrize("count", [1, 256, 700])
def test_an_upload_copies_its_numbers(device, count):
    values = np.arange(count) + 0.5
    np.testing.assert_array_equal(upload(device, values), values)


@pytest.mark.parametrize("shaping", SHAPINGS)
@pytest.mark.parametrize("method", reference.METHODS)
@pytest.mark.parametrize(("directions", "top"), [(7, 0), (45, 20), (1100, 300)])
def test_weighing_gives_the_bits_of_the_reference(device, directions, top, method, shaping):
    baseline, sides = reference.METHODS[method]
    losses = np.random.default_rng(directions).normal(size=baseline + sides * directions).round(1)
    losses[3::17] = np.nan
    for nonfinite in ("skip", "worst"):
        case = losses, method, nonfinite, top, shaping
        assert (
            np.hstack(weigh(device, *case)).tobytes() == np.hstack(reference.weigh(*case)).tobytes()
        )


def test_a_fault_in_the_device_code_alone_fails_the_jobs(tmp_path):
    file, right, wrong = MUTATION
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    text = (tmp_path / "csrc" / file).read_text()
    assert text.count(right) == 1
    (tmp_path / "csrc" / file).write_text(text.replace(right, wrong))
    library = build.library(tmp_path / "csrc/cuda")
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run_jobs(library, 132)
