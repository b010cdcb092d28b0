"""Several threads at once, and child processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zogx
from tests.helpers import assert_bits
from tests.optim.common import parameters, train, twins


def work(seed, device="cpu"):
    """Large enough for the thread pool. It leaves all of the work to zogx's kernels."""
    x = zogx.noise(torch.empty(300_000, device=device), seed)
    zogx.accumulate(zogx.perturb(x, seed, 0.5, sample=1, out=x), seed, [1.0, 2.0])
    return x[::30_000].tolist()


def test_threads_do_not_disturb_each_other(device):
    initial = parameters(device, shapes=[(300, 200)])

    def both(seed):
        params = twins(initial)
        train(zogx.optim.Adam(params, 0.1, sigma=0.1, seed=seed), range(3))
        return [torch.tensor(work(seed, device)), *params]

    with ThreadPoolExecutor(6) as pool:
        assert_bits(list(pool.map(both, range(24))), [both(seed) for seed in range(24)])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_a_process_that_has_used_its_threads(method):
    torch.set_num_threads(2)
    expected = work(1)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(work, [1]).get(timeout=120) == expected
