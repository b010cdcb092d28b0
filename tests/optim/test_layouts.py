"""Transposed and channels-last parameters take another path, and give the same bits."""

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, each_dtype, randn


@each_dtype
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((301, 1100), (1, 0)),  # several blocks each way
        ((700, 512), (1, 0)),
        ((3, 2), (1, 0)),
        ((40, 301, 3, 3), (0, 2, 3, 1)),
        ((5, 3, 40, 30), (0, 2, 3, 1)),
        ((4, 5, 6, 7), (3, 2, 1, 0)),
    ],
)
def test_a_step_and_a_stack(device, dtype, rank, threads, shape, order):
    torch.set_num_threads(threads)
    values, results = randn(shape, dtype, device), []
    for layout in (sorted(order), order):
        x = nn.Parameter(torch.empty_permuted(shape, layout).to(values).copy_(values))
        optimizer = zogx.optim.Adam([x], 0.1, sigma=0.1, num_samples=2, seed=1, low_rank=rank)
        population = optimizer.ask()
        results.append(population.stack(1, 4))
        with population.member(1):
            results[-1].append(x.detach().clone())
        optimizer.tell([1.0, 2.0, 4.0, 3.0])
        results[-1] += [x, optimizer.state[x]["exp_avg"], zogx.noise(x, 5)]
    assert not x.is_contiguous()
    assert_bits(*results)
