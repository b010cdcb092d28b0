"""Sphere and 1e6 ellipsoid, d = 1,000, 100,000 evaluations from all ones: the least value seen."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import zogx
from bench.peers import minimizers

DIMENSION, BUDGET, SIGMA = 1000, 100_000, 0.5
SCALES = {"sphere": np.ones(DIMENSION), "ellipsoid": np.logspace(0, 6, DIMENSION)}

# PGPE has no defaults, so both get EvoTorch's rule of thumb.
SPEED, PAIRS = SIGMA * math.sqrt(DIMENSION) / 15, 50
PGPE: dict[str, Any] = {"lr": 0.75 * SPEED, "max_speed": SPEED, "num_samples": PAIRS}
THEIR_PGPE: dict[str, Any] = {
    "popsize": 2 * PAIRS,
    "center_learning_rate": 0.75 * SPEED,
    "stdev_learning_rate": 0.1,
    "optimizer_config": {"max_speed": SPEED},
}
NO_STOP: dict[str, Any] = dict.fromkeys(("tolfun", "tolfunhist", "tolx"), 0)


def ours(
    kind: Any, fn: Any, x0: np.ndarray, sigma: float, budget: int, _: float, seed: int, **more: Any
) -> None:
    optimizer = kind([torch.tensor(x0, requires_grad=True)], sigma=sigma, seed=seed, **more)
    for _ in range(math.ceil(budget / len(optimizer.ask()))):
        optimizer.tell([fn(point) for point in optimizer.ask().stack()[0].numpy()])


PAIRINGS: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    "SepCMA, pycma": (partial(ours, zogx.optim.SepCMA), partial(minimizers.pycma, **NO_STOP)),
    "SepCMA, pycma with CSA and no negative weights": (
        partial(ours, zogx.optim.SepCMA),
        partial(minimizers.pycma, AdaptSigma="CSA", CMA_active=False, **NO_STOP),
    ),
    "SNES, EvoTorch": (partial(ours, zogx.optim.SNES), partial(minimizers.evotorch, "SNES")),
    "PGPE, EvoTorch": (
        partial(ours, zogx.optim.PGPE, **PGPE),
        partial(minimizers.evotorch, "PGPE", **THEIR_PGPE),
    ),
}


def least(minimize: Callable[..., None], scales: np.ndarray, seed: int, budget: int) -> float:
    values = []

    def fn(x: np.ndarray) -> float:
        values.append(float(x**2 @ scales))
        return values[-1]

    minimize(fn, np.ones(DIMENSION), SIGMA, budget, -math.inf, seed)
    return min(values[:budget])


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for problem, scales in SCALES.items():
        for name, pairing in PAIRINGS.items():
            for seed in seeds:
                own, peer = (least(one, scales, seed, int(scale * BUDGET)) for one in pairing)
                yield {"problem": problem, "who": name, "seed": seed, "zogx": own, "peer": peer}
