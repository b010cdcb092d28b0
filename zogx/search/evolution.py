"""One run of an evolution strategy, from its start until it has nothing more to find."""

from __future__ import annotations

import functools
import math
import statistics
from typing import Any

import torch
from torch import Tensor

from zogx.directions import METHODS
from zogx.kernels import step_seeds
from zogx.optim import CMA, LMMA, PGPE, SNES, SepCMA, cma
from zogx.optim.strategy import Flat, Generation, Strategy, limit_sigma, usable
from zogx.search.space import Fold, Space

STRATEGIES: dict[str, type[Strategy]]
STRATEGIES = {"cma": CMA, "lm-ma": LMMA, "sep-cma": SepCMA, "snes": SNES, "pgpe": PGPE}
_SIGMA_PER_SPEED = 15  # the length of PGPE's sigma, in its longest steps
_LEAST_SIGMA = 1e-290  # a floor for CMA's sigma, so that it never becomes 0


class Evolution:
    """Drives a strategy on its flat vector, with no optimizer. `state` has all that changes."""

    _generation: Generation | None = None  # between ask and tell; it can be drawn again

    def __init__(
        self, space: Space, start: Tensor, sigma: Tensor, members: int, seed: int, method: str
    ) -> None:
        self._space, self._seed = space, seed
        self._strategy = STRATEGIES[method]
        self._fold = Fold(space) if space.has_bounds else None
        self._window = 10 + math.ceil(30 * len(start) / members)  # generations, to judge progress
        self.size = members - members % 2 if method == "pgpe" else members
        self.state: dict[str, Any] = {
            "mean": self._fold.inverse(start) if self._fold else start.clone(),  # unfolded
            "strategy": self._strategy._flat_init(sigma.clone()),
            "bests": [],  # each generation's best value
            "medians": [],
            "spread": math.inf,  # the spread of the last generation's values
        }

    @property
    def sigma(self) -> Tensor:
        return self.state["strategy"]["sigma"]

    @property
    def centre(self) -> Tensor:
        """The mean, folded into the bounds."""
        return self._fold(self.state["mean"]) if self._fold else self.state["mean"].clone()

    def set_covariance(self, covariance: Tensor) -> None:
        """Makes CMA begin with this covariance, which is in units of sigma."""
        deviations, correlation = cma.decomposed(covariance)
        self.state["strategy"] |= {"sigma": deviations * self.sigma, **correlation}

    @functools.cached_property
    def _flat(self) -> Flat:
        return Flat([self.state["mean"]], [0])

    def _drawn(self) -> Generation:
        if self._generation is None:
            seed = step_seeds(self._seed, len(self.state["bests"]), 0)[0]
            source = METHODS[self._strategy._method], seed, "normal"
            plain = Generation(*source, self._flat, self.state["strategy"], self.size)
            self._generation = self._strategy._flat_ask(plain)
        return self._generation

    def ask(self) -> Tensor:
        members = self._drawn().stack()
        return self._fold(members) if self._fold else members

    def tell(self, values: list[float]) -> None:
        self._adapt(values)
        self._generation = None
        if self._fold:
            self.sigma.clamp_(max=self._fold.widest)
        if self._space.has_integers:  # without this, they would soon stick at one rounded value
            share = min(0.3, 0.8 / math.sqrt(len(self.sigma)))
            self.sigma.clamp_(min=share * self._space.unit(self.centre))
        ranked = sorted(values)
        self.state["bests"].append(ranked[0])
        self.state["medians"].append(ranked[len(ranked) // 2])
        # Some members always try another integer, so their values never come together.
        self.state["spread"] = 0.0 if self._space.has_integers else ranked[-1] - ranked[0]

    def _adapt(self, values: list[float]) -> None:
        """Updates the strategy. Failures rank last in CMA, and else tie with the worst value."""
        generation, settings = self._drawn(), {}
        if self._strategy is not CMA and not (values := usable(values, "worst", 1)[0]):
            return
        if self._strategy is PGPE:
            speed = math.hypot(*self.sigma.tolist()) / _SIGMA_PER_SPEED
            settings = {"lr": 0.75 * speed, "max_speed": max(speed, 1e-37)}
            settings |= {"momentum": 0.9, "sigma_lr": 0.5}
        shift, new = self._strategy._flat_tell(generation, values, settings)
        self.state["mean"].add_(shift)
        self.state["strategy"] = generation.state | new | {"step": generation.state["step"] + 1}
        if self._strategy is CMA:
            self.sigma.clamp_(min=_LEAST_SIGMA)
        else:
            limit_sigma(self.sigma, generation.flat)

    def _range_of(self, bests: list[float]) -> float:
        """Returns how far these best values lie apart, or the last generation's if that is more."""
        return max(max(bests) - min(bests), self.state["spread"])

    def is_within(self, xtol: float | None, ftol: float | None) -> str | None:
        """Returns the name of a tolerance that the run has met."""
        recent = self.state["bests"][-10:]
        if ftol and len(recent) == 10 and self._range_of(recent) < ftol:
            return "ftol"
        if not xtol:
            return None
        # A sigma that began below xtol has to shrink too. An integer's never gets small.
        is_small = self.sigma < (self._space.sigma / 10).clamp(max=xtol)
        real = is_small[self._space.unit(self.centre) == 0]
        is_settled = real.all() if len(real) else len(recent) == 10 == recent.count(recent[0])
        return "xtol" if is_settled else None

    def has_run_away(self) -> bool:
        """Returns whether it is so far out that the function can have no minimum."""
        return len(self.state["bests"]) % 10 == 0 and not (
            (self.state["mean"].abs() + self.sigma).max()
            < math.sqrt(torch.finfo(torch.float64).max)
        )

    def reason_to_end(self, record: float) -> str | None:
        """Returns why the run should end, or None. `record` is the least value of earlier runs."""
        window, bests = self._window, self.state["bests"]
        if len(bests) % 10:
            return None
        mean, dtype = self.state["mean"], self._space.dtype
        if torch.equal((mean + self.sigma / 4).to(dtype), mean.to(dtype)):
            return "flat"  # since the steps round away
        if self.has_run_away():
            return "no minimum"
        if len(bests) < window:
            return None
        recent = bests[-window:]
        if not self._range_of(recent) > 1e-12 * abs(min(recent)):
            return "flat" if min(recent) < math.inf else "failing"
        if max(recent) - min(recent) < 0.1 * (min(recent) - record):
            return "settling above the record"
        if len(bests) < 4 * window:
            return None
        before = statistics.median_high(bests[-3 * window : -2 * window])
        return None if statistics.median_high(recent) < before else "stalled"

    def is_lost_in_noise(self) -> bool:
        """Returns whether the typical member has stopped getting better."""
        medians, window = self.state["medians"], self._window
        if len(medians) < 2 * window or len(medians) % 5:
            return False
        before, now = medians[-2 * window : -window], medians[-window:]
        return not statistics.median_high(now) < statistics.median_high(before)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_flat", "_generation")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if optimizer := fields.pop("_optimizer", None):  # release 0.3 ran one, but for CMA
            mean = fields.pop("_x")
            fields["state"] |= {"mean": mean.detach(), "strategy": optimizer.state[mean]}
            fields |= {"_strategy": type(optimizer), "_seed": optimizer._run.header.seed}
        vars(self).update({"_strategy": CMA, **fields, "state": upgraded(fields["state"])})


FullCovariance = LinearMemory = Evolution  # the names in release 0.3's pickles


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's state in today's form. Release 0.3 had two others for a strategy's."""
    if "cma" in state:
        state["strategy"] = state.pop("cma") | {"step": len(state["bests"])}
        state["mean"] = state["mean"].clone()  # in a pickle, it may be the search's start
    elif "optimizer" in state:
        state["strategy"] = state.pop("optimizer")["state"][0]
    return state
