"""Real training, from the optimizer through the operators' CUDA path to the translated PTX."""

import collections
import re

import pytest
import torch

from tests.helpers import assert_bits, python
from tests.native import as_cuda, test_ptx
from tests.native.training import RUNS, STEPS, layers, train

pytestmark = test_ptx.pytestmark

# The launches of a step. For a member, or for all members of a `call`, each of the three low-rank
# matrices takes two for its factors and one for their product. All other parameters share one.
LAUNCHES = {
    "bf16": {"points": 16, "weighing": 1, "large_sums": 1},
    "bf16 at low rank": {"points": 16 * 10, "weighing": 1, "small_sums": 1, "low_rank_sums": 1},
    "fp32 at low rank, batched": {"points": 10, "weighing": 1, "small_sums": 1, "low_rank_sums": 1},
    "SNES in bf16": {"points_by_element": 8, "weighing": 1, "both_sums": 1},
}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return as_cuda.compile_library(tmp_path_factory.mktemp("as_cuda"))


@pytest.fixture(scope="module")
def through_ptx(libraries, tmp_path_factory):
    out = tmp_path_factory.mktemp("training") / "runs.pt"
    # The model fills a card this small, and so gets the kernel that a large model would.
    python("-m", "tests.native.training", out, *libraries, ZOGX_PTX_MULTIPROCESSORS="1")
    return torch.load(out)


@pytest.mark.parametrize("name", RUNS)
def test_training_ends_with_the_weights_and_moments_of_the_cpu(through_ptx, name):
    (results, _), expected = through_ptx[name], train(*RUNS[name])
    assert expected["loss after"] < expected["loss before"] - 0.1
    assert list(results) == list(expected)
    assert_bits(list(results.values()), list(expected.values()))


def launches_of(report):
    launches = collections.Counter()
    for kernel, count in report.items():
        launches[re.search(r"\d([a-z_]+)_kernel", kernel)[1]] += count
    return +launches


@pytest.mark.parametrize("name", RUNS)
def test_each_step_launches_the_cuda_kernels(through_ptx, name):
    expected = {kernel: count * STEPS for kernel, count in LAUNCHES[name].items()}
    assert launches_of(through_ptx[name][1]) == expected


def test_members_and_a_black_boxs_gradient_agree_with_the_cpus(through_ptx):
    results, report = through_ptx["layers"]
    torch.testing.assert_close(results, layers())
    assert {"layer", "norm", "low_rank_layer", "slopes", "row_sums"} <= set(launches_of(report))


def test_a_card_with_no_code_is_an_error_of_the_first_call(libraries):
    code = f"""
import torch
from tests.native import as_cuda
as_cuda.load{libraries}
import zogx
zogx.perturb(torch.zeros(3), 0, 1.0)
"""
    settings = {"ZOGX_PTX_ATTRIBUTES_ERROR": str(test_ptx.NO_KERNEL_IMAGE)}
    last = python("-c", code, check=False, **settings).stderr.splitlines()[-1]
    assert last.startswith("RuntimeError") and "set ZOGX_CUDA_ARCHITECTURES=90" in last
