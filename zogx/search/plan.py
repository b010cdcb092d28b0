"""Chooses a search's next run: its method, its population, and what it takes from the last one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from zogx.kernels import step_seeds
from zogx.optim import cma
from zogx.optim.strategy import default_members
from zogx.search.evolution import STRATEGIES, Evolution
from zogx.search.quasi_newton import QuasiNewton
from zogx.search.space import Space

METHODS = "auto", *STRATEGIES
_LARGEST_FULL = 200  # the size up to which "auto" learns a full covariance
_LARGEST_SURVEY = 64  # points
_HANDED_SIGMA = 0.1  # a fraction of the first sigma, for a run that follows a long descent
_SURVEY_REACH = 4  # in sigmas, which covers the bounds if sigma comes from them


class Survey:
    """Tries random points around the start, for a search too short to recover from a bad one.

    They form a Latin hypercube, and then wider ones while the best value ties with the start's.
    """

    def __init__(self, space: Space, value: float, size: int, seed: int) -> None:
        self._space, self.size, self._seed = space, size, seed
        self.state: dict[str, Any] = {"x": space.start, "value": value, "batch": 1, "ended": None}

    @property
    def centre(self) -> Tensor:
        """The best point so far."""
        return self.state["x"]

    def ask(self) -> Tensor:
        space, batch = self._space, self.state["batch"]
        generator = torch.Generator().manual_seed(step_seeds(self._seed, batch, 0)[0])
        shape = 2, self.size, len(space.start)
        order, offsets = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        shares = (order.argsort(0) + offsets).to(space.start.device) / self.size
        reach = _SURVEY_REACH * batch * space.sigma
        low, high = space.low.maximum(space.start - reach), space.high.minimum(space.start + reach)
        return low.lerp(high, shares)

    def tell(self, values: list[float]) -> None:
        state, least = self.state, min(values)
        state["ended"] = None if least == state["value"] else "surveyed"
        if least < state["value"]:
            state["x"], state["value"] = self.ask()[values.index(least)].clone(), least
        state["batch"] += 1


Run = Survey | QuasiNewton | Evolution


class Plan:
    """Makes a search's runs. Each has a `recipe` of plain values, to make it again on loading."""

    def __init__(self, space: Space, method: str, population: int | None, budget: int) -> None:
        self._space, self._method = space, method
        self._population, self._budget = population, budget
        self._size = len(space.start)
        if method == "cma":
            cma.check_size(self._size, "method='lm-ma'")

    def make_run(self, recipe: dict[str, Any], seed: int, start: Tensor, sigma: Tensor) -> Run:
        method = recipe["method"]
        seed = (seed + (recipe["restarts"] << 40)) % (1 << 64)
        if method == "survey":
            return Survey(self._space, recipe["value"], recipe["members"], seed)
        if method == "quasi-newton":
            budget = max(150 * self._size, self._budget / 4)
            # It leaves a share to the strategy, unless the size is too large for that to help.
            most = max(0.4 * self._budget, self._size**3 / 2)
            return QuasiNewton(self._space, start, recipe["value"], min(budget, most))
        return Evolution(self._space, start, sigma, recipe["members"], seed, method)

    @property
    def _is_long(self) -> bool:
        return self._budget >= 500 * self._size

    def first(self, value: float, is_noisy: bool, seed: int) -> tuple[dict[str, Any], Run]:
        """Begins with a survey if the budget leaves little room for restarts."""
        members = self._in_whole_rounds(min(self._budget // 5, _LARGEST_SURVEY), is_noisy)
        if self._method == "auto" and members and not self._is_long:
            recipe = {"method": "survey", "restarts": -1, "value": value, "members": members}
        else:
            recipe = self._descent(value, is_noisy) or self._recipe(None, 0, is_noisy)
        return recipe, self.make_run(recipe, seed, self._space.start, self._space.sigma)

    def _in_whole_rounds(self, members: int, is_noisy: bool) -> int:
        """Fits a batch, which also has a noisy function's centre, to the user's population."""
        if not self._population:
            return members
        return max(max(round(members / self._population), 1) * self._population - is_noisy, 2)

    def _descent(self, value: float, is_noisy: bool) -> dict[str, Any] | None:
        """Returns quasi-Newton steps if differences can work, and there is room for some."""
        space = self._space
        has_differences = not (is_noisy or space.has_integers or space.dtype.itemsize < 4)
        has_room = self._budget >= 3 * self._size
        if self._method == "auto" and has_differences and has_room and math.isfinite(value):
            return {"method": "quasi-newton", "restarts": -1, "value": value}
        return None

    def _strategy(self, last: Run | None, restarts: int, is_noisy: bool) -> str:
        if self._method != "auto":
            return self._method
        if self._size <= _LARGEST_FULL:
            return "cma"
        # LM-MA adapts its step size sooner. A scale for each element pays off in a longer run.
        is_rotated = isinstance(last, QuasiNewton) and last.is_rotated()
        alternates = restarts % 2 and not is_noisy
        return "lm-ma" if is_rotated or alternates or self._budget < 300 * self._size else "sep-cma"

    def _recipe(self, last: Run | None, restarts: int, is_noisy: bool) -> dict[str, Any]:
        method = self._strategy(last, restarts, is_noisy)
        # Twice the published population finds more in the end, and its generations cost less.
        first = self._population or default_members(self._size) * (2 if self._is_long else 1)
        # Without a full covariance, doubling leaves room for too few restarts.
        growth = 2 if method == "cma" or is_noisy else 1.25
        grown = math.ceil(first * growth ** min(restarts, 40))
        members = self._in_whole_rounds(min(grown, max(first, self._budget // 20)), is_noisy)
        return {"method": method, "restarts": restarts, "members": members}

    def after(
        self, last: Run, restarts: int, is_noisy: bool, seed: int
    ) -> tuple[dict[str, Any], Run]:
        """Returns the run that follows `last`, with its recipe."""
        space, recipe = self._space, self._recipe(last, restarts + 1, is_noisy)
        if isinstance(last, Survey):
            recipe = self._descent(last.state["value"], is_noisy) or recipe
        if isinstance(last, Survey) or (isinstance(last, QuasiNewton) and not self._is_long):
            return recipe, self.make_run(recipe, seed, last.centre, space.sigma / 2)
        if isinstance(last, QuasiNewton):
            # A brief descent has found a local minimum, or a rough function. A long one has
            # followed a valley, whose shape is worth keeping.
            if last.state["ended"] == "slow" or last.state["iterations"] >= 4 * self._size:
                run = self.make_run(recipe, seed, last.centre, _HANDED_SIGMA * space.sigma)
                if isinstance(run, Evolution) and recipe["method"] == "cma":
                    run.set_covariance(_inverse_hessian(last))
                return recipe, run
        elif is_noisy:  # it goes on, and averages over more members
            sigma = (last.sigma * space.sigma).sqrt().maximum(last.sigma)
            run = self.make_run(recipe, seed, last.centre, sigma)
            if isinstance(run, Evolution) and recipe["method"] == "cma":  # as the last one was
                root = last.state["strategy"]["root"]
                run.set_covariance(root @ root)
            return recipe, run
        return recipe, self.make_run(recipe, seed, space.start, space.sigma)


def _inverse_hessian(descent: QuasiNewton) -> Tensor:
    """Returns the descent's inverse Hessian, scaled to a mean eigenvalue of 1."""
    eye = torch.ones_like(descent.centre).diag()
    inverse = descent.times_inverse_hessian(eye)
    if not inverse.isfinite().all():
        return eye
    values, vectors = torch.linalg.eigh(inverse)
    values = (values / values[-1]).clamp(min=1e-10)
    return (vectors * (values / values.mean())) @ vectors.T
