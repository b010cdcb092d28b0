"""BBOB's 24 functions in n dimensions: the share of the targets after 100 n and 1,000 n values."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import zogx
from bench.peers import minimizers

DIMENSIONS, BUDGET, SIGMA = (5, 20, 40), 1000, 2.0  # the budget is for each dimension
INSTANCES = 5  # for each seed
TARGETS = np.logspace(2, -8, 51)  # above the minimum
MARKS = np.logspace(0, 3, 31)  # of the curve, in evaluations for each dimension
Minimize = Callable[..., None]


def ours(fn: Any, x0: np.ndarray, sigma: float, budget: int, target: float, seed: int) -> None:
    zogx.minimize(fn, x0, sigma, max_evaluations=budget, target=target, seed=seed)


# Each with its share of the budget. Nevergrad takes milliseconds for an evaluation, so it
# also runs only the first instance.
CONTENDERS: dict[str, tuple[Minimize, float]] = {
    "zogx": (ours, 1),
    "pycma": (partial(minimizers.pycma, CMA_diagonal=False), 1),
    "L-BFGS-B": (minimizers.lbfgsb, 1),
    "Nevergrad": (minimizers.nevergrad, 0.1),
}


def attempt(minimize: Minimize, function: int, n: int, seed: int, budget: int) -> list[float]:
    """Returns the seconds outside the function, the evaluations, and the share at each mark.

    The seed also picks the instance.
    """
    import cocoex

    problem, values = cocoex.BareProblem("bbob", function, n, seed + 1), []
    least = problem.best_value()

    def fn(x: np.ndarray) -> float:
        values.append(problem(x))
        return values[-1]

    start = time.process_time()
    minimize(fn, np.zeros(n), SIGMA, budget, least + TARGETS[-1], seed)
    middle = time.process_time()
    count, point = len(values), np.ones(n)
    for _ in range(200):
        fn(point)
    inside = (time.process_time() - middle) / 200 * count
    best = np.fmin.accumulate(values[:count]) - least
    at = np.minimum(np.round(MARKS * n).astype(int), min(count, budget)) - 1
    return [middle - start - inside, count, *(best[at, None] <= TARGETS).mean(1)]


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    """ZOGX_RUNS may name contenders and dimensions, by commas."""
    seeds = [INSTANCES * seed + number for seed in seeds for number in range(INSTANCES)]
    named = set(os.environ.get("ZOGX_RUNS", "").split(","))
    contenders = [name for name in CONTENDERS if name in named] or list(CONTENDERS)
    for name in contenders:  # so that no import is timed
        attempt(CONTENDERS[name][0], 1, 2, 0, 100)
    for n in [n for n in DIMENSIONS if str(n) in named] or DIMENSIONS:
        for seed, name in ((seed, name) for seed in seeds for name in contenders):
            minimize, share = CONTENDERS[name]
            if share < 1 and seed:
                continue
            budget = max(int(scale * share * BUDGET * n), 2)
            seconds, count, *curve = np.mean(
                [attempt(minimize, function, n, seed, budget) for function in range(1, 25)], 0
            ).tolist()
            curve = curve[: int((budget * 1.001 >= MARKS * n).sum())]
            shares = {f"{MARKS[i]:.0f} n": curve[i] for i in (20, 30) if i < len(curve)}
            overhead = {"microseconds outside the function": 1e6 * seconds / count}
            yield {"n": n, "seed": seed, "who": name, **shares, **overhead, "curve": curve}
