import math

import numpy as np
import pytest
import torch

import zogx

pytestmark = pytest.mark.filterwarnings("error")


def recording(function):
    def record(x):
        record.points.append(np.array(x.tolist()))
        record.values.append(function(x))
        return record.values[-1]

    record.points, record.values = [], []
    return record


def sphere(x):
    return ((x - 1) ** 2).sum()


@pytest.mark.parametrize("method", ["sep-cma", "snes", "pgpe"])
def test_each_method_solves_a_separable_ellipsoid(method):
    scales = np.logspace(0, 6, 5)
    result = zogx.minimize(
        lambda x: (x - 1) ** 2 @ scales, [0] * 5, 1, method=method, target=1e-8, seed=1,
        vectorized=True, max_evaluations=100_000,
    )  # fmt: skip
    assert result.fun <= 1e-8 and result.message == "the target was reached"
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


@pytest.mark.parametrize(
    ("x0", "kind", "dtype"),
    [
        ([0, 0], np.ndarray, np.float64),
        (np.zeros((2, 3), np.float32)[::-1], np.ndarray, np.float32),
        (np.zeros(2, int), np.ndarray, np.float64),
        (torch.zeros(2, 1, requires_grad=True), torch.Tensor, torch.float32),
    ],
)
def test_points_are_like_the_start(x0, kind, dtype):
    def check(x):
        assert (type(x), x.dtype, tuple(x.shape)) == (kind, dtype, shape)
        return sphere(x)

    shape = (2,) if isinstance(x0, list) else tuple(x0.shape)
    assert check(zogx.minimize(check, x0, 1.0, target=1e-4).x) <= 1e-4
    assert not any(x0) if isinstance(x0, list) else not x0.any()


@pytest.mark.parametrize("budget", [1, 2, 5, 8, 100, 3000])
def test_the_result_is_the_best_of_exactly_the_budget(budget):
    def scribbling(x):
        value = sphere(x)
        x[:] = 77
        return value

    function = recording(scribbling)
    result = zogx.minimize(function, np.zeros(2), 0.5, max_evaluations=budget, seed=1)
    assert result.nfev == len(function.values) == budget
    assert result.fun == min(function.values) == sphere(result.x)
    assert not function.points[0].any() and result.message == "max_evaluations was reached"


def test_a_seed_repeats_and_vectorising_changes_nothing():
    keywords = {"sigma": [1, 2], "max_evaluations": 200, "seed": 3}
    alone = zogx.minimize(sphere, [0, 0], **keywords)
    together = zogx.minimize(lambda x: ((x - 1) ** 2).sum(1), [0, 0], vectorized=True, **keywords)
    assert (alone.x.tolist(), alone.nit) == (together.x.tolist(), together.nit)


def test_restarts_enlarge_the_population_and_leave_local_minima():
    sizes = []

    def rastrigin(x):
        sizes.append(len(x))
        return (x**2 + 10 * (1 - np.cos(2 * np.pi * x))).sum(1)

    keywords = {"vectorized": True, "target": 1e-8, "max_evaluations": 100_000, "seed": 1}
    assert zogx.minimize(rastrigin, [3.0] * 5, 2.0, **keywords).fun <= 1e-8
    assert sorted(set(sizes))[:4] == [1, 16, 20, 25]


def test_no_point_lies_outside_the_bounds():
    function = recording(sphere)
    result = zogx.minimize(function, [5.0, 0, 0], 1.0, bounds=(-1, [0.5, 0, 2]), seed=1)
    assert (np.array(function.points) <= [0.5, 0, 2]).all() and np.min(function.points) >= -1
    np.testing.assert_allclose(result.x, [0.5, 0, 1], atol=1e-5)


@pytest.mark.parametrize("failure", [math.nan, None, -math.inf])
def test_failures_count_as_the_worst(failure):
    result = zogx.minimize(lambda x: failure if x[0] < 0.5 else sphere(x), [0, 0], 1, target=1e-9)
    assert 0 <= result.fun <= 1e-9
    assert "none of them was finite" in zogx.minimize(lambda x: failure, [0], 1).message


def test_a_callback_sees_each_generation_and_may_stop(capsys):
    seen = []
    callback = lambda result: seen.append(result.nit) or result.nit == 3  # noqa: E731
    result = zogx.minimize(sphere, [0, 0], 1, callback=callback, progress=True)
    assert seen == [1, 2, 3] and "callback" in result.message and "best" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "cma"}, "choose one of 'sep-cma'"),
        ({"x0": []}, "at least one"),
        ({"x0": [math.nan]}, "finite numbers"),
        ({"x0": "start"}, "give real numbers"),
        ({"sigma": 0}, "sigma is 0"),
        ({"sigma": [1, 2, 3]}, "does not broadcast"),
        ({"max_evaluations": 0}, "max_evaluations is 0"),
        ({"fn": lambda x: x}, "fn's value"),
        ({"vectorized": True}, "one value for each"),
    ],
)
def test_errors(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zogx.minimize(**{"fn": sphere, "x0": [0, 0], "sigma": 1, **keywords})


@pytest.mark.parametrize("pairs", [[(-5, 0), (1, 5)], [[-5, 5]] * 2, [(-5, 5)] * 3])
def test_a_pair_for_each_element_is_not_taken_for_low_and_high(pairs):
    with pytest.raises(ValueError, match=r"zip\(\*bounds\)"):
        zogx.minimize(sphere, [0] * len(pairs), 1, bounds=pairs)
    zogx.minimize(sphere, [0] * len(pairs), 1, bounds=tuple(zip(*pairs)), max_evaluations=20)


def test_vectorized_values_may_be_a_column():
    result = zogx.minimize(lambda x: (x - 1) ** 2, [0], 1, vectorized=True, target=1e-3, seed=0)
    assert result.fun <= 1e-3
