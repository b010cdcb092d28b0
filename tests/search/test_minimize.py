import math

import numpy as np
import pytest
import scipy.optimize
import torch

import zogx
from tests.helpers import SIGMAS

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


@pytest.mark.parametrize("method", ["auto", "cma", "sep-cma", "snes", "pgpe"])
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


@pytest.mark.parametrize(("method", "populations"), [("sep-cma", [16, 20, 25]), ("auto", [16, 32])])
def test_restarts_enlarge_the_population_and_leave_local_minima(method, populations):
    sizes = []

    def rastrigin(x):
        sizes.append(len(x))
        return (x**2 + 10 * (1 - np.cos(2 * np.pi * x))).sum(1)

    keywords = {"vectorized": True, "target": 1e-8, "max_evaluations": 100_000, "seed": 1}
    assert zogx.minimize(rastrigin, [3.0, -2, 1, 4, 2], 2.0, method=method, **keywords).fun <= 1e-8
    assert sorted(size for size in set(sizes) if size > 10)[: len(populations)] == populations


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
        ({"method": "bfgs"}, "choose one of 'auto'"),
        ({"x0": []}, "at least one"),
        ({"x0": [math.nan]}, "finite numbers"),
        ({"x0": "start"}, "give real numbers"),
        ({"sigma": 0}, "sigma is 0"),
        ({"sigma": [1, 2, 3]}, "give a number, or one for each"),
        ({"max_evaluations": 0}, "max_evaluations is 0"),
        ({"fn": lambda x: x}, "fn's value"),
        ({"method": "cma", "x0": np.zeros(5000)}, "use method='lm-ma'"),
        ({"population": 1}, "population is 1"),
        ({"xtol": 0}, "xtol is 0"),
        ({"bounds": [(0, 1), (3, 2), (0, 1)], "x0": [0] * 3}, "element 1 has the bounds 3 and 2"),
        ({"bounds": ((0, 1), (2, 3))}, "two arrays or tensors, or scipy.optimize.Bounds"),
        ({"bounds": [[0, 1], [2, 3]]}, "a pair for each element or"),
        ({"bounds": (1, 1)}, "leave room"),
        ({"bounds": 3}, "give a pair for each of the 2"),
        ({"bounds": (0.2, 0.8), "integer": [1]}, "element 1 is an integer, and there is none"),
        ({"log_scale": [1], "x0": [1, 0]}, "element 1 is logarithmic.* starts at 0"),
        ({"log_scale": [0], "x0": [1, 0], "bounds": (-1, 2)}, "element 0 is logarithmic.* -1"),
        ({"integer": [2]}, "integer has the index 2"),
        ({"integer": [True, False]}, "each of integer"),
        ({"vectorized": True}, "one value for each"),
    ],
)
def test_errors(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zogx.minimize(**{"fn": sphere, "x0": [0, 0], "sigma": 1, **keywords})


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([(0, 1), (2, 3), (None, None)], [1, 3, 5]),
        (np.array([[0, 1], [2, 3], [4, 4]]), [1, 3, 4]),
        (scipy.optimize.Bounds([0, 2], [1, 3]), [1, 3]),
        ((np.array([0, 1]), np.array([2, 3])), [2, 3]),
        ([(0, None), (None, 3)], [5, 3]),
        (((0, None, 6), (None, 3, None)), [5, 3, 6]),
        ([(-5, 4), (-5, 4)], [4, 4]),
    ],
)
@pytest.mark.parametrize("method", ["auto", "cma"])
def test_each_form_of_bounds(bounds, expected, method):
    function = recording(lambda x: ((x - 5) ** 2).sum())
    keywords = {"method": method, "max_evaluations": 1500, "seed": 0}
    result = zogx.minimize(function, [0.5, 2.5, 7][: len(expected)], bounds=bounds, **keywords)
    np.testing.assert_allclose(result.x, expected, atol=1e-5)
    assert all((np.max(function.points, 0) <= expected)[np.array(expected) < 5])


@pytest.mark.parametrize("centre", [[0.5, 2], [2]])
def test_a_minimum_on_the_bounds_is_found_in_many_dimensions(centre):
    centre = np.resize(centre, 1000)
    result = zogx.minimize(
        lambda x: ((x - centre) ** 2).sum(1), np.zeros(1000), 0.5, bounds=(-1, 1), vectorized=True,
        max_evaluations=5000, seed=0,
    )  # fmt: skip
    np.testing.assert_allclose(result.x, centre.clip(-1, 1), atol=1e-6)


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]


def ellipsoid(x):
    return ((x - 1) @ ROTATION) ** 2 @ np.logspace(0, 6, 10)


@pytest.mark.parametrize(
    ("function", "method", "most"),
    [
        (ellipsoid, "auto", 1000),
        (rosenbrock, "auto", 1500),
        (ellipsoid, "cma", 8000),
        (lambda x: sphere(x.astype(np.float32)), "auto", 300),  # which hides fine differences
        (lambda x: np.abs((x - 1) @ ROTATION).sum(), "auto", 12_000),
        (lambda x: np.floor(sphere(x)), "auto", 1000),
        (sphere, "lm-ma", 5000),
    ],
)
def test_smooth_functions_are_quick_and_others_are_solved_too(function, method, most):
    result = zogx.minimize(function, np.zeros(10), method=method, target=1e-6, seed=0)
    assert result.fun <= 1e-6 and result.nfev < most


def test_integer_and_logarithmic_variables_come_in_the_users_own_scale():
    def function(x):
        return (
            (x[0] - 7.3) ** 2 + np.log(x[1] / 3e-6) ** 2 + np.log(x[2] / 120) ** 2 + (x[3] - 9) ** 2
        )

    options = {"integer": [0, 2, -1], "log_scale": [1, 2], "max_evaluations": 1500, "seed": 0}
    bounds, function = [(1, 20), (1e-8, 1), (1, 1000), (0, 3.5)], recording(function)
    result = zogx.minimize(function, [2.2, 0.1, 10, 0], bounds=bounds, **options)
    np.testing.assert_allclose(result.x, [7, 3e-6, 120, 3], rtol=1e-3)
    points, (low, high) = np.array(function.points), np.transpose(bounds)
    assert points[0].tolist() == [2, 0.1, 10, 0] and (points[:, [0, 2, 3]] % 1 == 0).all()
    assert (low <= points).all() and (points <= high).all()


@pytest.mark.parametrize("name", ["xtol", "ftol"])
@pytest.mark.parametrize("integer", [None, [0, 1, 2]])
def test_each_tolerance_ends_the_search_with_its_message(name, integer):
    result = zogx.minimize(sphere, [4, 4, 4], integer=integer, seed=0, **{name: 1e-4})
    assert result.fun < 1e-4 and result.nfev < 4000 and result.message == f"{name} was reached"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [lambda x: ((x - 1) ** 2).sum(-1), rosenbrock])
def test_a_noisy_functions_result_estimates_the_value_at_its_point(function, seed):
    noise = np.random.default_rng(seed)
    result = zogx.minimize(
        lambda x: function(x) + noise.normal(size=len(x)), -np.ones(5), 0.5, vectorized=True,
        max_evaluations=4000, seed=seed,
    )  # fmt: skip
    assert result.stderr == pytest.approx(1 / math.sqrt(200), rel=0.3) and result.nfev == 4000
    assert abs(result.fun - function(result.x)) < SIGMAS * result.stderr
    assert function(result.x) < function(-np.ones(5)) / 50


@pytest.mark.parametrize("ending", [{"target": 0.3}, {"callback": lambda result: result.nit > 30}])
def test_a_noisy_search_that_ends_early_measures_its_centre_first(ending):
    noise = np.random.default_rng(0)
    function = recording(lambda x: sphere(x) + x.any() * noise.normal())  # exact at the start
    result = zogx.minimize(function, np.zeros(4), seed=0, **ending)
    assert result.nfev < 5000 and (np.array(function.points[-200:]) == result.x).all()
    assert result.fun == pytest.approx(np.mean(function.values[-200:]))


def test_a_function_with_no_floor_ends_with_a_finite_point():
    result = zogx.minimize(lambda x: x[0], [0, 0], max_evaluations=30_000, seed=0)
    assert result.fun < -1e20 and np.isfinite(result.x).all()


def test_vectorized_values_may_be_a_column():
    result = zogx.minimize(lambda x: (x - 1) ** 2, [0], 1, vectorized=True, target=1e-3, seed=0)
    assert result.fun <= 1e-3
