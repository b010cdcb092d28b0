"""The CUDA kernels as nvcc compiles them, through their real launch code, on the host."""

import ctypes
import platform
import re
import shutil
import struct

import numpy as np
import pytest

from tests import reference
from tests.helpers import ROOT
from tests.native.jobs import all_jobs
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

# The runtime's errors, by their numbers in driver_types.h.
OLD_DRIVER, NO_FUNCTION, NO_DEVICE, NO_KERNEL_IMAGE, NEW_PTX = 35, 98, 100, 209, 222
REBUILD = "`pip install --force-reinstall --no-deps .` in zogx's source folder."

# A file under csrc/, a text in a kernel, and what replaces it: a sum in the other order.
MUTATION = ("cuda/small_sums.cu", "s = 0; s < present; ++s", "s = present - 1; s >= 0; --s")


def run_jobs(library, multiprocessors, todo):
    """Holds the jobs to the reference, and returns how often each kernel ran."""
    setting = f"ZOGX_PTX_MULTIPROCESSORS={multiprocessors}"
    return count_launches(check_jobs(["env", setting, program("plain"), "cuda", library], todo))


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
    sizes = len(losses), directions, 4, 1, len(losses) + padded
    copy, slopes, summary, mean, _ = outputs = [np.full(size, np.nan) for size in sizes]
    pointers = [at.value for at in addresses(device, losses, *outputs)]
    settings = NONFINITE.index(nonfinite), top, SHAPINGS.index(shaping), np.inf
    dtype = reference.DTYPES.index(losses.dtype.name)
    job = struct.pack(
        "qii?iqidh6P", directions, baseline, sides, False, *settings, dtype, *pointers
    )
    assert device.enter("zogx_cuda_weigh", job, 0, None) is None
    np.testing.assert_array_equal(copy, losses)
    largest, ties = np.abs(losses[np.isfinite(losses)]).max(), (losses[1:] == losses[:-1]).mean()
    assert summary[1:].tolist() == [mean[0], largest, ties]
    return slopes, summary[0], mean[0]


@pytest.fixture(scope="module")
def device():
    return Device(build.library())


def test_every_kernel_runs_and_the_jobs_give_the_bits_of_the_reference(device):
    upload(device, np.ones(1))
    weigh(device, np.arange(3.0), next(iter(reference.METHODS)), "skip", 0, None)
    # The size of the card matters only to full-rank sums, where it chooses the kernel.
    sums = [job for job in all_jobs() if job.rule and not (job.rank or job.row_size)]
    library = build.library()
    reports = [device.launches(), run_jobs(library, 132, all_jobs()), run_jobs(library, 1, sums)]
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
    narrow, settings = losses.astype(np.float32), (method, "skip", top, shaping)
    np.testing.assert_array_equal(
        weigh(device, narrow, *settings)[0], reference.weigh(np.float64(narrow), *settings)[0]
    )
    for nonfinite in ("skip", "worst"):
        case = losses, method, nonfinite, top, shaping
        assert (
            np.hstack(weigh(device, *case)).tobytes() == np.hstack(reference.weigh(*case)).tobytes()
        )


def check(device, monkeypatch, **settings):
    """What the check of cuda:2 says under these settings of the stand-in. Nothing lingers."""
    with monkeypatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"ZOGX_PTX_{name.upper()}", str(value))
        problem = device.enter("zogx_cuda_check", 2)
    assert device.enter("zogx_cuda_check", 2) is None
    return problem


@pytest.mark.parametrize("error", [{"set_device_error": OLD_DRIVER}, {"attributes_error": NEW_PTX}])
def test_an_old_driver_is_named_with_both_remedies(device, monkeypatch, error):
    built = re.search(r"release (\d+\.\d+)", build.tool_versions())[1]
    problem = check(device, monkeypatch, driver_version=11040, **error)
    assert f"built with CUDA {built}, and the NVIDIA driver supports only 11.4." in problem
    assert "Update the driver, or set CUDACXX to an nvcc of CUDA 11.4 or older" in problem
    assert problem.endswith(REBUILD)


def test_a_missing_driver_is_not_taken_for_an_old_one(device, monkeypatch):
    problem = check(device, monkeypatch, driver_version=0, set_device_error=OLD_DRIVER)
    assert "there is no NVIDIA driver. Install one" in problem and "CUDACXX" not in problem


@pytest.mark.parametrize(("error", "card"), [(NO_KERNEL_IMAGE, 61), (NO_FUNCTION, 121)])
def test_a_card_with_no_code_is_named_with_its_setting(device, monkeypatch, error, card):
    problem = check(device, monkeypatch, attributes_error=error, compute_capability=card)
    assert f"no code for cuda:2, which is an sm_{card}." in problem
    assert problem.endswith(f"set ZOGX_CUDA_ARCHITECTURES={card} and run {REBUILD}")


def test_any_other_error_keeps_the_words_of_the_runtime(device, monkeypatch):
    problem = check(device, monkeypatch, set_device_error=NO_DEVICE)
    assert problem.endswith("no CUDA-capable device is detected")


def test_a_fault_in_the_device_code_alone_fails_the_jobs(tmp_path):
    file, right, wrong = MUTATION
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    text = (tmp_path / "csrc" / file).read_text()
    assert text.count(right) == 1
    (tmp_path / "csrc" / file).write_text(text.replace(right, wrong))
    library = build.library(tmp_path / "csrc/cuda")
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run_jobs(library, 132, [job for job in all_jobs() if job.samples > 64])
