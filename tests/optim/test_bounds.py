"""Members and weights stay within their bounds, and stored runs keep them."""

import math

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, each_dtype, each_method, randn, snapshot
from tests.population.common import one_by_one
from zogx.optim import SGD, SNES, Adam, SepCMA, ZeroOrder

HIGH = torch.tensor([0.25, 0.5, math.inf])


@each_method
@each_dtype
@pytest.mark.parametrize("memory", ["copy", "inference"])
@pytest.mark.parametrize("bounds", [(-0.5, 0.25), (-0.5, HIGH), (None, 1e9)])
def test_they_clip_what_an_unbounded_optimizer_gives(device, method, dtype, memory, bounds):
    start, found = randn((4, 3), dtype, device), []
    for own in (None, bounds):
        x, free = nn.Parameter(start.clone()), nn.Parameter(start.clone())
        groups = [{"params": [x], "bounds": own}, {"params": [free]}]
        optimizer = Adam(
            groups, 0.5, sigma=0.5, num_samples=2, method=method, seed=1, memory=memory
        )
        population = optimizer.ask()
        stacks = population.stack()
        assert_bits(one_by_one(population, lambda _: x * 1, population.local), stacks[0])  # noqa: B023
        optimizer.tell(torch.arange(len(population)))
        found.append([stacks[0], x.detach(), stacks[1], free])
    low, high = (torch.as_tensor(-math.inf if x is None else x).to(start) for x in bounds)
    assert_bits(found[1], [*(x.clamp(low, high) for x in found[0][:2]), *found[0][2:]])


@pytest.mark.parametrize("kind", [SNES, SepCMA])
def test_a_minimum_on_the_boundary_is_found(kind):
    x = nn.Parameter(torch.zeros(6, dtype=torch.float64))
    aim = x.new_tensor([3, -3, 3, 0.5, 0, -0.5])
    optimizer = kind([x], sigma=0.5, bounds=(-1, 1), seed=1)
    for _ in range(600):
        optimizer.tell((optimizer.ask().stack()[0] - aim).square().sum(1))
    torch.testing.assert_close(x.detach(), aim.clamp(-1, 1), rtol=0, atol=1e-3)


def test_a_torch_optimizers_step_is_clipped_too(device):
    x = nn.Parameter(torch.zeros(3, device=device))
    ZeroOrder(torch.optim.Adam([x], 5.0), sigma=0.1, bounds=(-1, 1)).step(x.sum)
    assert x.abs().tolist() == [1, 1, 1]


def test_a_log_records_them_and_their_changes(device, tmp_path):
    x = nn.Parameter(randn((4, 3), "bfloat16", device))
    initial, path = snapshot([x]), tmp_path / "log"
    optimizer = SGD([x], 0.5, sigma=0.1, bounds=(-0.3, HIGH), log=path)
    for bounds in (None, (-0.1, None), None):
        optimizer.step(x.sum), optimizer.step(x.sum)
        optimizer.param_groups[0]["bounds"] = bounds
    assert path.read_bytes()[8:12] == bytes([2, 0, 0, 0])
    assert zogx.replay(initial, path) == 6
    assert_bits(initial, [x])


def test_loading_keeps_the_bounds_of_either_side():
    x = nn.Parameter(torch.zeros(3))
    plain, bounded = SGD([x], 0.5, sigma=0.1), SGD([x], 0.5, sigma=0.1, bounds=([0, 0, 1], 2))
    saved = [optimizer.state_dict() for optimizer in (plain, bounded)]
    assert "bounds" not in saved[0]["param_groups"][0]
    for optimizer, state in zip((bounded, plain), saved):
        optimizer.load_state_dict(state)
        assert optimizer.ask().stack()[0][:, 2].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bounds": 1}, "must be a pair"),
        ({"bounds": (1, 0)}, "low must be at most its high"),
        ({"bounds": (0, math.nan)}, "low must be at most its high"),
        ({"bounds": (0.3, HIGH)}, "low must be at most its high"),
        ({"bounds": (0, torch.ones(2))}, "does not broadcast"),
        ({"bounds": ("0", 1)}, "must be a real number"),
        ({"bounds": (0, 1), "low_rank": 1}, "cannot be combined with low_rank=1"),
    ],
)
def test_bad_ones_are_refused_at_once(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SGD([nn.Parameter(torch.zeros(3))], 0.5, sigma=0.1, **keywords)
