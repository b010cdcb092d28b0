"""The least cost after 200 evaluations from a bad start: the default, CMA-ES and random points."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import zogx

BUDGET, STARTS = 200, 10
Cost = Callable[[np.ndarray], float]


def clip(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))


def drone(gains: np.ndarray) -> float:
    """A planar drone with slow, limited motors flies to (2, 1) under three PD loops."""
    px, dx, pz, dz, pa, da = gains.tolist()
    x = z = angle = vx = vz = spin = torque = cost = 0.0
    thrust, dt = 9.8, 0.02
    for _ in range(300):
        tilt = clip((px * (2 - x) - dx * vx) / 9.8, 0.6)
        thrust += 0.3 * (9.8 + clip(pz * (1 - z) - dz * vz, 8) - thrust)
        torque += 0.3 * (clip(pa * (tilt - angle) - da * spin, 30) - torque)
        vx += dt * thrust * math.sin(angle)
        vz += dt * (thrust * math.cos(angle) - 9.8)
        spin += dt * torque
        x, z, angle = x + dt * vx, z + dt * vz, angle + dt * spin
        cost += dt * ((x - 2) ** 2 + (z - 1) ** 2 + 0.01 * torque**2)
    return cost


def heater(gains: np.ndarray) -> float:
    """The absolute error of a PID loop around two lags and a delay, with a load half way."""
    p, i, d = gains.tolist()
    inner = output = total = speed = cost = 0.0
    inputs, dt = [0.0] * 8, 0.1
    for step in range(400):
        total += dt * (1 - output)
        inputs.append(clip(p * (1 - output) + i * total - d * speed, 4))
        inner += dt * (inputs[step] - 0.5 * (step > 200) - inner) / 3
        speed = inner - output
        output += dt * speed
        cost += dt * abs(1 - output)
    return cost


def cart_pole(gains: np.ndarray) -> float:
    """State feedback balances a pole. After a fall, each step that is left costs the same."""
    px, dx, pa, da = gains.tolist()
    x, v, angle, spin, cost, dt = 1.0, 0.0, 0.2, 0.0, 0.0, 0.02
    for step in range(300):
        push = clip(px * x + dx * v + pa * angle + da * spin, 15)
        v += dt * push
        spin += dt * (9.8 * math.sin(angle) - push * math.cos(angle)) / 0.7
        x, angle = x + dt * v, angle + dt * spin
        if abs(angle) > 1 or abs(x) > 4:
            return cost + 20 * dt * (300 - step)
        cost += dt * (x**2 + 5 * angle**2 + 0.01 * push**2)
    return cost


def populations(rates: list[float]) -> np.ndarray:
    """Returns the logarithms of the numbers of prey and predators, by Lotka and Volterra."""
    birth, eaten, death, fed = rates
    prey, predators, path = 1.0, 0.0, []
    for _ in range(200):
        prey = clip(prey + 0.05 * (birth - eaten * math.exp(predators)), 10)
        predators = clip(predators + 0.05 * (fed * math.exp(prey) - death), 10)
        path.append((prey, predators))
    return np.array(path[::5])


COUNTS = populations([1.1, 0.4, 0.9, 0.2]) + np.random.default_rng(0).normal(0, 0.1, (40, 2))


def predator_prey(rates: np.ndarray) -> float:
    return float(np.square(populations(rates.tolist()) - COUNTS).mean())


INPUTS = np.random.default_rng(1).uniform(-1, 1, (100, 5))
LABELS = np.sin(4 * INPUTS[:, 0]) + INPUTS[:, 1] * INPUTS[:, 2]
LABELS += np.random.default_rng(2).normal(0, 0.1, 100)
DISTANCES = np.square(INPUTS[:, None] - INPUTS[:60])


def kernel_ridge(settings: np.ndarray) -> float:
    """The held-out error of a regression with five length scales and a penalty."""
    kernel = np.exp(-DISTANCES @ settings[:5] ** -2)
    weights = np.linalg.solve(kernel[:60] + settings[5] * np.eye(60), LABELS[:60])
    return float(np.square(kernel[60:] @ weights - LABELS[60:]).mean())


# Each has its cost, and the bounds of its variables, which are all logarithmic.
PROBLEMS: dict[str, tuple[Cost, list[tuple[float, float]]]] = {
    "drone": (drone, [(1e-2, 1e3)] * 6),
    "heater": (heater, [(1e-3, 1e2)] * 3),
    "cart-pole": (cart_pole, [(1e-1, 1e3)] * 4),
    "predator and prey": (predator_prey, [(1e-2, 1e1)] * 4),
    "kernel ridge": (kernel_ridge, [(1e-2, 1e2)] * 5 + [(1e-6, 1e2)]),
}


def compare(name: str, seed: int, budget: int = BUDGET) -> dict[str, float]:
    """The start is the worst of five random points."""
    cost, bounds = PROBLEMS[name]
    low, high = np.log(bounds).T
    points = np.exp(np.random.default_rng(seed).uniform(low, high, (5 + budget, len(bounds))))
    start = max(points[:5], key=cost)
    options: dict[str, Any] = {"bounds": bounds, "log_scale": range(len(bounds)), "seed": seed}
    found = {
        method: zogx.minimize(cost, start, method=method, max_evaluations=budget, **options).fun
        for method in ("auto", "cma")
    }
    return {"start": cost(start), **found, "random": min(map(cost, points[5:]))}


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    """Each seed stands for ten starts."""
    for name in PROBLEMS:
        for start in (STARTS * seed + number for seed in seeds for number in range(STARTS)):
            yield {
                "problem": name,
                "seed": start,
                **compare(name, start, max(int(scale * BUDGET), 2)),
            }
