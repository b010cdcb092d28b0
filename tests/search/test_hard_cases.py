"""Noise that hides, extreme scales, and bounds that a dtype cannot hold."""

import copy
import math
import random
import sys

import numpy as np
import pytest
import torch

import zogx


def sphere(x):
    return float(((x - 1) ** 2).sum())


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_found_although_the_start_fails(seed):
    noise = random.Random(seed)

    def fn(x):
        return None if x[0] <= 0 else sphere(x) + noise.gauss(0, 1)

    result = zogx.minimize(fn, [0.0] * 5, max_evaluations=600, seed=seed)
    assert result.stderr > 0 and abs(result.fun - sphere(result.x)) < 4 * result.stderr


@pytest.mark.parametrize("target", [None, -0.5])
def test_noise_is_found_although_the_start_repeats_its_value(target):
    noise = random.Random(0)

    def fn(x):
        return sphere(x) + (noise.gauss(0, 1) if sphere(x) < 3 else 0)

    options = {"max_evaluations": 400, "target": target, "method": "cma", "seed": 0}
    result = zogx.minimize(fn, [3.0] * 3, **options)
    assert result.message == "max_evaluations was reached"
    assert result.stderr > 0 and abs(result.fun - sphere(result.x)) < 4 * result.stderr


def test_rounding_is_not_noise():
    noise = random.Random(0)

    def fn(x):
        return sphere(x) * (1 + 1e-11 * noise.gauss(0, 1))

    assert zogx.minimize(fn, [0.0] * 10, bounds=(-10, 10), max_evaluations=200, seed=0).fun < 1e-8


def test_a_noisy_result_is_not_plainly_worse_than_the_start():
    noise = random.Random(0)

    def fn(x):
        return sphere(x) + 1e-3 * noise.gauss(0, 1)

    result = zogx.minimize(fn, [0.9] * 5, 5.0, max_evaluations=30, seed=0)
    assert result.x.tolist() == [0.9] * 5


def test_a_noisy_search_that_goes_on_and_on_has_finite_points():
    noise = random.Random(0)

    def fn(points):
        assert np.isfinite(points).all()
        return [abs(x[0]) * (1 + 0.1 * noise.gauss(0, 1)) for x in points]

    options = {"bounds": (-2, 2), "max_evaluations": 15_000, "vectorized": True, "seed": 0}
    assert abs(zogx.minimize(fn, [1e-100], 1e-100, **options).x[0]) < 1e-200


def test_a_noisy_function_without_a_minimum_ends_the_search():
    noise = random.Random(0)
    options = {"max_evaluations": 20_000, "noisy": True, "seed": 0}
    result = zogx.minimize(lambda x: x[0] + noise.gauss(0, 1), [1e140], **options)
    assert result.message == "the function seems to have no minimum"


def test_extreme_values_do_not_overflow():
    noise = random.Random(0)

    def fn(x):
        return sys.float_info.max if x[0] < 3 else x[0] + noise.gauss(0, 1)

    assert zogx.minimize(fn, [0.0], noisy=True, max_evaluations=200, seed=0).nfev == 200
    tiny = zogx.minimize(lambda x: 1e-158 * sphere(x), [3.0] * 3, max_evaluations=600, seed=0)
    assert sphere(tiny.x) < 1e-4


@pytest.mark.parametrize(
    ("start", "bounds"),
    [
        (torch.linspace(-1, 1, 11), None),
        ([1e-17, 2, 3], None),
        ([3.0] * 3, (-1e20, 1e20)),
        ([3.0] * 3, (0, 1e20)),
    ],
)
def test_neither_a_rounded_zero_nor_a_huge_bound_sets_the_scale(start, bounds):
    assert zogx.minimize(sphere, start, bounds=bounds, max_evaluations=400, seed=0).fun < 1e-6


def test_a_small_first_sigma_does_not_meet_xtol():
    options = {"bounds": (1e-8, None), "xtol": 1e-6, "method": "cma", "seed": 0}
    result = zogx.minimize(sphere, [0.0] * 3, **options)
    assert result.message == "xtol was reached" and result.fun < 1e-9


def test_a_tolerance_ends_a_search_with_an_unused_variable():
    result = zogx.minimize(lambda x: sphere(x[:2]) + 100, [3.0] * 3, xtol=1e-8, seed=0)
    assert result.message == "the values stopped changing" and result.nfev < 3000


@pytest.mark.parametrize(
    ("dtype", "high", "integer"),
    [(torch.float32, 0.1, None), (torch.bfloat16, 0.999, None), (torch.bfloat16, 999, [0])],
)
def test_points_stay_within_bounds_that_their_dtype_cannot_hold(dtype, high, integer):
    options = {"bounds": (0, high), "integer": integer, "max_evaluations": 200, "seed": 0}
    result = zogx.minimize(
        lambda x: math.sqrt(high - float(x[0])), torch.zeros(1, dtype=dtype), **options
    )
    assert high * (1 - 2 * torch.finfo(dtype).eps) <= float(result.x) <= high


def test_open_bounds_end_at_the_largest_number():
    start = torch.ones(1, dtype=torch.float16)
    assert zogx.minimize(lambda x: float(x), start, max_evaluations=600, seed=0).fun == -65504


@pytest.mark.parametrize("bounds", [((2, None), (2, None)), [(2, 3), (2, 4)], [(2, 2.5), (-9, 3)]])
def test_scipys_usual_pairs_for_two_elements(bounds):
    result = zogx.minimize(sphere, [2.2, 2.2], bounds=bounds, max_evaluations=100, seed=0)
    np.testing.assert_allclose(result.x, [max(low, 1) for low, _ in bounds], atol=1e-6)


def finished(search):
    while not search.done:
        search.tell([sphere(x) for x in search.ask()])
    return search


def test_a_resumed_search_takes_a_tighter_tolerance():
    first = finished(zogx.Search([3.0] * 3, method="cma", xtol=0.1, seed=0))
    (second := zogx.Search([3.0] * 3, method="cma", xtol=1e-6)).load_state_dict(first.state_dict())
    assert finished(second).result.fun < 1e-10 < first.result.fun
    with pytest.raises(ValueError, match="another shape of x0"):
        zogx.Search([[3.0] * 3], method="cma").load_state_dict(first.state_dict())


@pytest.mark.parametrize("method", ["cma", "lm-ma", "sep-cma", "pgpe"])
def test_a_copy_between_ask_and_tell(method):
    search = zogx.Search([3.0] * 3, method=method, noisy=False, max_evaluations=60, seed=0)
    search.tell([sphere(x) for x in search.ask()])
    search.ask()
    twin = copy.deepcopy(search)
    assert finished(twin).result.fun == finished(search).result.fun


@pytest.mark.parametrize("bounds", [(-1, 0.7), (-1, torch.tensor([0.7, 2, 2]))])
def test_cma_stays_at_a_minimum_on_its_bounds(bounds):
    x = torch.zeros(3, requires_grad=True)
    groups = [{"params": [x], "bounds": bounds}, {"params": [torch.zeros(0, requires_grad=True)]}]
    optimizer = zogx.optim.CMA(groups, sigma=1.0, bounds=(-1, 1), seed=0)
    for _ in range(250):
        optimizer.tell((optimizer.ask().stack()[0] - 1).square().sum(1))
    torch.testing.assert_close(x.detach(), torch.ones(3).clamp(max=bounds[1]), atol=2e-3, rtol=0)


def test_cma_forgets_the_correlation_of_other_parameters():
    first, second = torch.zeros(2, requires_grad=True), torch.zeros(2)
    optimizer = zogx.optim.CMA([first, second], sigma=1.0, seed=0)
    for _ in range(30):
        optimizer.step(lambda: first.sum() ** 2)
    assert optimizer.param_groups[0]["correlation"]["root"][0, 1] < -0.1
    first.requires_grad_(False), second.requires_grad_()
    optimizer.ask()
    assert optimizer.param_groups[0]["correlation"]["root"][0, 1] == 0
