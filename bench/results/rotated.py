"""A rotated cigar and Rosenbrock, d = 256, 100,000 evaluations: the least value seen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import zogx
from bench.peers import minimizers
from bench.results.convergence import ours

DIMENSION, BUDGET, SIGMA = 256, 100_000, 1.0
AXIS = np.random.default_rng(0).normal(size=DIMENSION)
AXIS /= np.linalg.norm(AXIS)


def cigar(x: np.ndarray) -> float:
    along = x @ AXIS
    return along**2 + 1e6 * np.square(x - along * AXIS).sum()


def rosenbrock(x: np.ndarray) -> float:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


CONTENDERS: dict[str, Any] = {
    "LMMA": partial(ours, zogx.optim.LMMA),
    "PyPop7's LMMAES": minimizers.pypop_lmma,
    "SepCMA": partial(ours, zogx.optim.SepCMA),
}


def least(minimize: Any, function: Any, seed: int, budget: int) -> float:
    values = []

    def fn(x: np.ndarray) -> float:
        values.append(float(function(x)))
        return values[-1]

    minimize(
        fn, np.random.default_rng(seed).uniform(-2, 2, DIMENSION), SIGMA, budget, -math.inf, seed
    )
    return min(values[:budget])


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for function in (cigar, rosenbrock):
        for seed in seeds:
            budget = int(scale * BUDGET)
            found = {name: least(one, function, seed, budget) for name, one in CONTENDERS.items()}
            yield {"problem": function.__name__, "seed": seed, **found}
