"""The draws as random variables. Every tolerance is a multiple of a standard error."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import zogx
from tests import reference
from tests.helpers import SIGMAS, each_distribution

MOMENTS = {
    "normal": lambda p: math.prod(range(p - 1, 0, -2)),
    "rademacher": lambda p: 1,
    "uniform": lambda p: 3 ** (p / 2) / (p + 1),
}


def moment(distribution, power):
    return 0 if power % 2 else MOMENTS[distribution](power)


def chunks(device, distribution, count):
    like = torch.empty(10**6, device=device)
    for i in range(count):
        yield zogx.noise(like, 2026, distribution=distribution, offsets=[i * 10**6]).double()


@each_distribution
def test_moments_of_1e8_draws(device, distribution):
    sums = torch.zeros(6, dtype=torch.float64, device=device)
    for z in chunks(device, distribution, 100):
        z2 = z * z
        z3 = z2 * z
        sums += torch.stack([z.sum(), z2.sum(), z3.sum(), z2 @ z2, z2 @ z3, z3 @ z3])
    for power, total in enumerate(sums.tolist(), 1):
        mean = moment(distribution, power)
        error = math.sqrt((moment(distribution, 2 * power) - mean**2) / 1e8)
        assert abs(total / 1e8 - mean) <= SIGMAS * error


def test_kolmogorov_smirnov_and_tails_of_1e8_normals(device):
    bins, edges = 2**20, torch.tensor([3.0, 4.0, 4.5, 5.0], device=device)
    counts, beyond = torch.zeros(bins, device=device).long(), 0
    for z in chunks(device, "normal", 100):
        counts += torch.bincount((torch.special.ndtr(z) * bins).long(), minlength=bins)
        far = z[z.abs() > 3]
        beyond = beyond + torch.stack([(side[:, None] > edges).sum(0) for side in (far, -far)])
    gaps = counts.cumsum(0).cpu().numpy() / 1e8 - np.arange(1, bins + 1) / bins
    distance = np.abs(gaps).max() + int(counts.max()) / 1e8  # a bound, whatever is inside a bin
    assert stats.kstwobign.sf(distance * 1e4) > 1e-3
    for side in beyond.tolist():
        for edge, count in zip(edges.tolist(), side):
            expected = 1e8 * stats.norm.sf(edge)
            assert abs(count - expected) <= SIGMAS * math.sqrt(expected)


def test_the_normals_variance_by_quadrature():
    # Sampling would need 5e9 draws to see 1e-4. Evenly spaced words need few.
    z = reference.normal_pairs(np.arange(0, 2**32, 1021).astype(np.uint32)).astype(np.float64)
    assert abs(np.mean(z**2) - 1) < 2e-5


def test_the_uniforms_variance_over_all_its_values():
    z = zogx.noise(torch.empty(2 * 10**6), 1, distribution="uniform").unique().double()
    assert len(z) == 2**16 and torch.equal(z, -z.flip(0))
    assert abs(float((z**2).mean()) - 1) < 1e-7


NEIGHBOURS = {
    "seed": {"seed": 8},
    "upper seed": {"seed": 7 + 2**32},
    "sample": {"sample": 1},
    "leaf": {"leaves": [1]},
    **{f"element + {n}": {"offsets": [n]} for n in (1, 2, 8, 32, 128, 2**35)},
}


def assert_uncorrelated(a, b):
    bound = SIGMAS / math.sqrt(a.numel())
    for x, y in ((a, b), (a * a, b * b), (a * a, b)):
        if x.std() > 0 and y.std() > 0:  # a sign's square is constant
            assert abs(torch.corrcoef(torch.stack([x, y]).double())[0, 1]) < bound


@each_distribution
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_neighbours_and_their_squares_are_uncorrelated(device, distribution, neighbour):
    like = torch.empty(2 * 10**6, device=device)
    a = zogx.noise(like, 7, distribution=distribution)
    b = zogx.noise(like, **{"seed": 7, **NEIGHBOURS[neighbour]}, distribution=distribution)
    assert_uncorrelated(a[::2], b[::2])  # for "element + 1", the two halves of one word
    assert_uncorrelated(a[1::2], b[1::2])


def test_layers_do_not_share_noise(device):
    a, b = zogx.noise([torch.empty(256, 256, device=device)] * 2, 0)
    assert_uncorrelated(a.view(-1), b.view(-1))  # the bound is 0.0195
