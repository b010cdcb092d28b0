"""`zogx.minimize` beside pycma on large, bounded and noisy functions, and on hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import zogx
from bench.peers import minimizers
from bench.results.convergence import NO_STOP
from bench.results.rotated import rosenbrock

SIGMA = 0.5
Row = dict[str, Any]


def both(fn: Callable[[Any], float], x0: np.ndarray, budget: int, seed: int, **more: Any) -> Row:
    """The least value that each finds. Above 100 dimensions pycma has a diagonal covariance."""
    values: list[float] = []

    def recorded(x: np.ndarray) -> float:
        values.append(fn(x))
        return values[-1]

    options = {**NO_STOP, "CMA_diagonal": len(x0) > 100, **{k: list(v) for k, v in more.items()}}
    minimizers.pycma(recorded, x0, SIGMA, budget, -math.inf, seed, **options)
    result = zogx.minimize(fn, x0, SIGMA, max_evaluations=budget, seed=seed, **more)
    return {"zogx": result.fun, "pycma": float(min(values[:budget]))}


def rotated(seed: int, scale: float) -> Iterator[Row]:
    """The rotation is a sign for each element and a cosine transform, which is quick."""
    from scipy.fft import dct

    signs, scales = np.random.default_rng(seed).choice([-1, 1], 1000), np.logspace(0, 6, 1000)
    functions = {
        "cigar": lambda y: y[0] ** 2 + 1e6 * (y[1:] @ y[1:]),
        "ellipsoid": lambda y: y**2 @ scales,
        "Rosenbrock": rosenbrock,
    }
    for name, function in functions.items():
        fn = lambda x: float(function(dct(x * signs, norm="ortho")))  # noqa: B023, E731
        yield {"problem": f"rotated {name}", **both(fn, np.ones(1000), int(scale * 50_000), seed)}


def bounded(seed: int, scale: float) -> Iterator[Row]:
    for n, budget in ((20, 2000), (1000, 20_000)):
        centre = np.resize([0.5, 2], n)
        fn = lambda x: float(np.square(x - centre).sum()) - n / 2  # noqa: B023, E731
        found = both(fn, np.zeros(n), int(scale * budget), seed, bounds=(-1, 1))
        yield {"problem": f"on the bounds, n = {n}", **found}


def noisy(seed: int, scale: float) -> Iterator[Row]:
    noise = np.random.default_rng(seed)
    for name, function in (("sphere", lambda x: x @ x), ("Rosenbrock", rosenbrock)):
        fn = lambda x: function(x) + noise.normal()  # noqa: B023, E731
        result = zogx.minimize(
            fn, -np.ones(10), SIGMA, max_evaluations=int(scale * 20_000), seed=seed
        )
        figures = {"fun": result.fun, "stderr": result.stderr, "true": float(function(result.x))}
        yield {"problem": f"noisy {name}", **figures}


def hyperparameters(seed: int, scale: float) -> Iterator[Row]:
    """The error of PCA and an SVM on scikit-learn's digits, beside as many random points."""
    from sklearn import datasets, decomposition, model_selection, pipeline, svm

    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(x, y, train_size=600, random_state=seed)

    def model(point: np.ndarray) -> Any:
        reduce = decomposition.PCA(int(point[0]), svd_solver="covariance_eigh")
        return pipeline.make_pipeline(reduce, svm.SVC(C=point[1], gamma=point[2]))

    def error(point: np.ndarray) -> float:
        return 1 - model_selection.cross_val_score(model(point), x, y, cv=3).mean()

    bounds, budget = np.array([(2, 60), (1e-2, 1e4), (1e-6, 1)]), max(int(scale * 60), 3)
    options: Row = {"integer": [0], "log_scale": [1, 2], "max_evaluations": budget, "seed": seed}
    found = zogx.minimize(error, start := np.array([10, 1, 0.1]), bounds=bounds, **options).x
    chooser = np.random.default_rng(seed)
    low, high = np.log(bounds).T
    points = np.exp(chooser.uniform(low, high, (budget, 3)))
    points[:, 0] = chooser.integers(2, 61, budget)
    best = {"start": start, "zogx": found, "random": min(points, key=error)}
    errors = {name: 1 - model(p).fit(x, y).score(x_test, y_test) for name, p in best.items()}
    yield {"problem": "test error on digits", **errors}


def run(seeds: list[int], scale: float) -> Iterator[Row]:
    for part in (noisy, hyperparameters, bounded, rotated):
        yield from ({"seed": seed, **row} for seed in seeds for row in part(seed, scale))
