"""Loose bounds, small budgets, a fixed number of workers, interruptions and failures."""

import math
import pickle

import numpy as np
import pytest
import torch

import zogx
from bench.results import tuning
from tests.helpers import SIGMAS
from tests.search.test_minimize import recording, rosenbrock, sphere
from zogx.search.plan import METHODS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("budget", [200, None])
def test_rosenbrock_is_solved_within_loose_bounds(budget, seed):
    options = {"max_evaluations": budget, "target": 1e-8, "seed": seed}
    assert zogx.minimize(rosenbrock, [-1.2, 1], bounds=(-1e6, 1e6), **options).fun <= 1e-8


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("loose", "opened", "more"),
    [
        ((-1e4, 1e4), None, {}),
        ((-1e6, 1e6), None, {"integer": [0]}),
        ((0, 1e6), (0, None), {}),
        ([(-1e9, 5), (0, 3), (-1e6, None)], [(None, 5), (0, 3), (None, None)], {}),
        ((1e-30, 1e30), None, {"log_scale": [0, 1, 2]}),
    ],
    ids=str,
)
def test_loose_bounds_give_the_points_of_open_ones(method, loose, opened, more):
    first, second = recording(sphere), recording(sphere)
    for function, bounds in ((first, loose), (second, opened)):
        options = {"method": method, "max_evaluations": 100, "seed": 0, **more}
        zogx.minimize(function, [2, 0.5, 3], bounds=bounds, **options)
    np.testing.assert_array_equal(first.points, second.points)


@pytest.mark.parametrize(
    ("start", "bounds", "more", "sigma"),
    [
        (0, (-500, 500), {}, 250),
        (1, (0, 1000), {"integer": [0]}, 1001 / 4),
        (2e4, (0, 1e6), {}, 2.5e5),
        (1, (1e-12, 1e3), {"log_scale": [0]}, math.log(1e15) / 4),
    ],
)
def test_sensible_bounds_set_sigma(start, bounds, more, sigma):
    settings = zogx.Search([start], bounds=bounds, **more).state_dict()["settings"]
    assert settings["sigma"].item() == pytest.approx(sigma)


def test_a_resumed_search_refuses_another_given_sigma():
    with pytest.raises(ValueError, match="another sigma"):
        zogx.Search([0], 2.0).load_state_dict(zogx.Search([0], 1.0).state_dict())


def test_a_short_search_from_a_bad_start_keeps_up_with_cma_and_random_points():
    rows = [tuning.compare("drone", seed) for seed in range(10)]
    for peer in ("cma", "random"):
        ratios = np.log([row["auto"] / row[peer] for row in rows])
        assert ratios.mean() < SIGMAS * ratios.std(ddof=1) / math.sqrt(len(rows))
    assert max(row["auto"] for row in rows) < max(row["random"] for row in rows)


@pytest.mark.parametrize("plateau", [9.0, None])
@pytest.mark.parametrize("bounds", [(-10, 10), None])
def test_a_short_search_leaves_a_flat_or_failing_start(plateau, bounds):
    def fn(x):
        return sphere(x) if sphere(x) < 9 else plateau

    assert zogx.minimize(fn, [-3.0, -3], 0.7, bounds=bounds, max_evaluations=400, seed=0).fun < 0.01


def test_a_descent_that_crawls_leaves_half_of_a_small_budget_to_the_strategy():
    search = zogx.Search([-1.2, 1, -1.2, 1], max_evaluations=300, seed=0)
    used = 0
    while not search.done:
        points = search.ask()
        recipe = search.state_dict()["state"]["recipe"]
        used += len(points) * bool(recipe and recipe["method"] == "quasi-newton")
        search.tell(1e6 + rosenbrock(points))
    assert 0 < used < 150


def rounds(search, fn):
    sizes = []
    while not search.done:
        sizes.append(len(points := search.ask()))
        search.tell([fn(x) for x in points])
    return sizes


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("population", [2, 8])
@pytest.mark.parametrize(("size", "deviation"), [(2, 0), (2, 1), (12, 0)])
def test_ask_never_gives_more_than_the_population(method, population, size, deviation):
    noise = np.random.default_rng(0)  # the rounded values are flat, so that runs restart
    search = zogx.Search(
        [3] * size, method=method, population=population, max_evaluations=500, seed=0
    )
    sizes = rounds(search, lambda x: round(sphere(x)) + deviation * noise.normal())
    assert max(sizes) == population and sum(sizes) == 500


@pytest.mark.parametrize("method", ["auto", "cma", "sep-cma"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_noisy_search_keeps_its_workers_busy(method, hidden):
    noise = np.random.default_rng(0)
    search = zogx.Search([0] * 4, method=method, population=8, max_evaluations=200, seed=0)
    sizes = rounds(search, lambda x: sphere(x) + (x.any() or not hidden) * noise.normal())
    assert sum(size < 8 for size in sizes) <= 4 and search.result.stderr > 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError, StopIteration])
@pytest.mark.parametrize("method", ["auto", "cma", "lm-ma"])
@pytest.mark.parametrize("count", [0, 1, 7, 60])
def test_an_exception_carries_the_best_of_all_finished_calls(kind, method, count):
    def fn(x):
        if len(function.values) == count:
            raise kind
        return sphere(x)

    function = recording(fn)
    with pytest.raises(kind) as caught:
        zogx.minimize(function, [3, 4, 5], method=method, max_evaluations=200, seed=0)
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert (result.nfev, result.fun) == (count, min(function.values, default=math.inf))
    assert result.message == f"{kind.__name__} stopped the search"
    assert not count or (sphere(result.x) == result.fun and "fun=" in caught.value.__notes__[0])


@pytest.mark.parametrize("where", ["fn", "callback"])
def test_a_vectorized_search_and_a_callback_carry_the_result_too(where):
    values = []

    def interrupt(place):
        if place == where and len(values) > 30:
            raise KeyboardInterrupt

    def fn(points):
        interrupt("fn")
        values.extend(rosenbrock(points))
        return values[-len(points) :]

    with pytest.raises(KeyboardInterrupt) as caught:
        zogx.minimize(fn, [3, 4], vectorized=True, callback=lambda _: interrupt("callback"), seed=0)
    assert (caught.value.result.nfev, caught.value.result.fun) == (len(values), min(values))


def test_an_exception_keeps_a_result_of_the_users_and_loses_an_inner_searchs():
    error = RuntimeError()

    def fail(x):
        raise error

    with pytest.raises(RuntimeError):
        zogx.minimize(lambda x: zogx.minimize(fail, [0]).fun, [1, 2])
    assert error.result.x.tolist() == [1, 2]
    error.result = "the user's"
    with pytest.raises(RuntimeError):
        zogx.minimize(fail, [0])
    assert error.result == "the user's"


def unreliable(seed, deviation, radius=1.0):
    noise = np.random.default_rng(seed)

    def fn(x):
        fails = x @ x < radius**2 and noise.random() < 0.85
        return None if fails else x @ x + deviation * noise.normal()

    return recording(fn)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("method", "budget", "deviation"), [("auto", 300, 0.1), ("sep-cma", 600, 0.1), ("cma", 600, 0)]
)
def test_a_point_that_mostly_fails_is_avoided(method, budget, deviation, seed):
    function = unreliable(seed, deviation)
    result = zogx.minimize(function, [3.0] * 5, method=method, max_evaluations=budget, seed=seed)
    assert 1 <= result.x @ result.x < 3 and result.failures == function.values.count(None) > 0


def test_the_message_says_so_if_every_point_mostly_fails():
    result = zogx.minimize(unreliable(0, 0.1, math.inf), [3.0] * 2, max_evaluations=600, seed=0)
    assert result.message == "max_evaluations was reached, but most evaluations at x failed"


def test_rare_failures_do_not_make_an_exact_function_noisy():
    noise = np.random.default_rng(0)
    function = recording(lambda x: None if noise.random() < 0.1 else sphere(x))
    result = zogx.minimize(function, torch.zeros(3).double(), max_evaluations=1500, seed=0)
    assert result.fun < 1e-12 and result.failures == function.values.count(None)
