"""Other libraries' searches at their own defaults. Each calls a function of one NumPy vector."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Function = Callable[[np.ndarray], float]


def pycma(
    fn: Function, x0: np.ndarray, sigma: float, budget: int, target: float, seed: int, **more: Any
) -> None:
    """With a diagonal covariance unless told otherwise, and restarts that double the population."""
    import cma

    options = {"CMA_diagonal": True, "maxfevals": budget, "ftarget": target, "seed": seed + 1}
    if more.get("AdaptSigma") == "CSA":  # from 300 dimensions on, its default is another rule
        more["AdaptSigma"] = cma.sigma_adaptation.CMAAdaptSigmaCSA
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cma.fmin2(fn, x0, sigma, options | {"verbose": -9} | more, restarts=9)


def pypop_lmma(
    fn: Function, x0: np.ndarray, sigma: float, budget: int, _: float, seed: int
) -> None:
    from pypop7.optimizers.es.lmmaes import LMMAES

    problem = {"fitness_function": fn, "ndim_problem": len(x0)}
    options = {"mean": x0, "sigma": sigma, "max_function_evaluations": budget, "seed_rng": seed}
    LMMAES(problem, options | {"is_restart": False, "verbose": 0}).optimize()


def evotorch(
    name: str,
    fn: Function,
    x0: np.ndarray,
    sigma: float,
    budget: int,
    target: float,
    seed: int,
    **more: Any,
) -> None:
    import evotorch

    seen: list[float] = []

    def evaluate(points: torch.Tensor) -> torch.Tensor:
        seen.extend(values := [fn(point) for point in np.array(points.numpy())])
        return torch.tensor(values, dtype=torch.float64)

    problem = evotorch.Problem(
        "min", evaluate, solution_length=len(x0), initial_bounds=(-1, 1), vectorized=True,
        dtype=torch.float64, seed=seed, store_solution_stats=False,
    )  # fmt: skip
    kind = getattr(evotorch.algorithms, name)
    searcher = kind(problem, stdev_init=sigma, center_init=torch.tensor(x0), **more)
    checked = 0
    while checked < budget:
        searcher.step()
        if min(seen[checked:]) <= target:
            break
        checked = len(seen)


def lbfgsb(
    fn: Function, x0: np.ndarray, sigma: float, budget: int, target: float, seed: int
) -> None:
    """SciPy's, with tolerances of 0, and restarts from random points within sigma of the first."""
    import scipy.optimize

    noise, start, left, least = np.random.default_rng(seed), x0, budget, np.inf
    while left > 0 and least > target:
        options = {"maxfun": left, "ftol": 0, "gtol": 0}
        result = scipy.optimize.minimize(fn, start, method="L-BFGS-B", options=options)
        left, least = left - result.nfev, min(least, result.fun)
        start = x0 + sigma * noise.normal(size=len(x0))


def nevergrad(
    fn: Function, x0: np.ndarray, sigma: float, budget: int, target: float, seed: int
) -> None:
    import nevergrad as ng

    space = ng.p.Array(init=x0).set_mutation(sigma=sigma)
    space.random_state.seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = ng.optimizers.NGOpt(space, budget)
        for _ in range(budget):
            candidate = optimizer.ask()
            optimizer.tell(candidate, value := fn(candidate.value))
            if value <= target:
                break
