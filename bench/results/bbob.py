"""BBOB, 24 functions, d = 20, 20,000 evaluations: the share of the 51 targets that is reached."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import zogx
from bench.peers import minimizers

DIMENSION, BUDGET, SIGMA = 20, 20_000, 2.0
TARGETS = np.logspace(2, -8, 51)  # above the minimum


def ours(
    fn: Any, x0: np.ndarray, sigma: float, budget: int, target: float, seed: int, **more: Any
) -> None:
    zogx.minimize(fn, x0, sigma, max_evaluations=budget, target=target, seed=seed, **more)


CONTENDERS: dict[str, Callable[..., None]] = {
    "zogx": ours,
    "pycma diagonal": minimizers.pycma,
    "EvoTorch SNES": partial(minimizers.evotorch, "SNES"),
    "pycma full": partial(minimizers.pycma, CMA_diagonal=False),
}


def attempt(
    minimize: Callable[..., None], function: int, seed: int, budget: int
) -> tuple[float, float]:
    """The share of the targets, and the CPU's seconds. The seed also picks the instance."""
    import cocoex

    problem, values = cocoex.BareProblem("bbob", function, DIMENSION, seed + 1), []
    least = problem.best_value()

    def fn(x: np.ndarray) -> float:
        values.append(problem(x))
        return values[-1]

    start = time.process_time()
    minimize(fn, np.zeros(DIMENSION), SIGMA, budget, least + TARGETS[-1], seed)
    seconds = time.process_time() - start
    return float((min(values[:budget]) - least <= TARGETS).mean()), seconds


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for minimize in CONTENDERS.values():  # so that no import is timed
        attempt(minimize, 1, 0, 100)
    for seed in seeds:
        found = np.array(
            [
                [
                    attempt(minimize, function, seed, int(scale * BUDGET))
                    for minimize in CONTENDERS.values()
                ]
                for function in range(1, 25)
            ]
        )
        for name, (shares, seconds) in zip(CONTENDERS, found.transpose(1, 2, 0)):
            each = " ".join(f"{51 * share:.0f}" for share in shares)
            totals = {"share": float(shares.mean()), "CPU seconds": float(seconds.sum())}
            yield {"seed": seed, "who": name, **totals, "targets by function": each}
