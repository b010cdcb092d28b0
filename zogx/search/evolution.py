"""One run of an evolution strategy, from its start until it has nothing more to find."""

from __future__ import annotations

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from zogx.directions import METHODS, Directions
from zogx.kernels import step_seeds
from zogx.optim import cma
from zogx.optim.lmma import LMMA
from zogx.optim.optimizer import Optimizer
from zogx.optim.separable import PGPE, SNES, SepCMA
from zogx.search.space import Fold, Space

_SIGMA_PER_SPEED = 15  # the length of PGPE's sigma, in its longest steps
_LEAST_SIGMA = 1e-290  # so that it never becomes 0
_OPTIMIZERS: dict[str, Any] = {"sep-cma": SepCMA, "snes": SNES, "lm-ma": LMMA}


class Evolution:
    """The part of a run that all strategies share. Its `state` has all that changes."""

    size: int  # the number of points that `ask` gives

    def __init__(self, space: Space, start: Tensor, members: int) -> None:
        self._space, self._fold = space, Fold(space) if space.has_bounds else None
        self._start = self._fold.inverse(start) if self._fold else start
        self._window = 10 + math.ceil(30 * len(start) / members)
        self.state: dict[str, Any] = {"bests": [], "medians": [], "spread": math.inf}

    @property
    def mean(self) -> Tensor:
        """The centre, before it is folded into the bounds."""
        raise NotImplementedError

    @property
    def sigma(self) -> Tensor:
        raise NotImplementedError

    def _members(self) -> Tensor:
        raise NotImplementedError

    def _update(self, values: list[float]) -> None:
        raise NotImplementedError

    @property
    def centre(self) -> Tensor:
        return self._fold(self.mean) if self._fold else self.mean.clone()

    def ask(self) -> Tensor:
        return self._fold(self._members()) if self._fold else self._members()

    def tell(self, values: list[float]) -> None:
        self._update(values)
        if self._fold:
            self.sigma.clamp_(max=self._fold.widest)
        if self._space.has_integers:  # or they would soon all round to one value, and stay there
            share = min(0.3, 0.8 / math.sqrt(len(self.mean)))
            self.sigma.clamp_(min=share * self._space.unit(self.centre))
        ranked = sorted(values)
        self.state["bests"].append(ranked[0])
        self.state["medians"].append(ranked[len(ranked) // 2])
        # Some members always try another integer, so their values never come together.
        self.state["spread"] = 0.0 if self._space.has_integers else ranked[-1] - ranked[0]

    def is_within(self, xtol: float | None, ftol: float | None) -> str | None:
        """Returns the name of a tolerance that the run has met."""
        recent = self.state["bests"][-10:]
        if (
            ftol
            and len(recent) == 10
            and max(max(recent) - min(recent), self.state["spread"]) < ftol
        ):
            return "ftol"
        if not xtol:
            return None
        # A sigma that began below xtol has to shrink too. An integer's never gets small.
        is_small = self.sigma < (self._space.sigma / 10).clamp(max=xtol)
        real = is_small[self._space.unit(self.centre) == 0]
        is_settled = real.all() if len(real) else len(recent) == 10 == recent.count(recent[0])
        return "xtol" if is_settled else None

    def has_run_away(self) -> bool:
        """Returns whether it is so far out that the function can have no floor."""
        return len(self.state["bests"]) % 10 == 0 and not (
            (self.mean.abs() + self.sigma).max() < math.sqrt(torch.finfo(torch.float64).max)
        )

    def reason_to_end(self, record: float) -> str | None:
        """`record` is the least value of the runs before."""
        window, bests = self._window, self.state["bests"]
        if len(bests) % 10:
            return None
        centre, dtype = self.mean, self._space.dtype
        if torch.equal((centre + self.sigma / 4).to(dtype), centre.to(dtype)):
            return "flat"  # since the steps round away
        if self.has_run_away():
            return "no floor"
        if len(bests) < window:
            return None
        recent = bests[-window:]
        if not max(max(recent) - min(recent), self.state["spread"]) > 1e-12 * abs(min(recent)):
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

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


class FullCovariance(Evolution):
    """CMA-ES on `zogx.optim.CMA`'s own update. An optimizer's checks would double its time."""

    def __init__(self, space: Space, start: Tensor, sigma: Tensor, members: int, seed: int) -> None:
        super().__init__(space, start, members)
        self.size, self._seed = members, seed
        paths = {name: torch.zeros_like(start) for name in cma.PATHS}
        own = {"sigma": sigma.clone(), **paths, **cma.identity(len(start), start.device)}
        self.state |= {"mean": self._start, "cma": own}

    @property
    def mean(self) -> Tensor:
        return self.state["mean"]

    @property
    def sigma(self) -> Tensor:
        return self.state["cma"]["sigma"]

    def take_shape(self, covariance: Tensor) -> None:
        """Begins with this covariance, which is in units of sigma."""
        deviations, correlation = cma.decomposed(covariance)
        self.state["cma"] |= {"sigma": deviations * self.sigma, **correlation}

    def correlation(self) -> Tensor:
        return self.state["cma"]["root"] @ self.state["cma"]["root"]

    def _members(self) -> Tensor:
        seed = step_seeds(self._seed, len(self.state["bests"]), 0)[0]
        self._z = self.mean.new_empty(self.size, len(self.mean))
        Directions(METHODS["naive"], seed, "normal").write_noise(self._z, 0, 0)
        return torch.addcmul(self.mean, self._z @ self.state["cma"]["root"], self.sigma)

    def _update(self, values: list[float]) -> None:
        weights = cma.weights_for(values, len(self.mean))
        move, self.state["cma"] = cma.adapted(self.state["cma"], self._z, weights, self.size)
        self.state["mean"] = self.mean + move
        self.sigma.clamp_(min=_LEAST_SIGMA)


class LinearMemory(Evolution):
    """A run of one of zogx's other strategies."""

    def __init__(
        self, space: Space, start: Tensor, sigma: Tensor, members: int, seed: int, method: str
    ) -> None:
        super().__init__(space, start, members)
        self._x = self._start.clone().requires_grad_()
        own: dict[str, Any] = {"sigma": sigma, "seed": seed, "nonfinite": "worst"}
        self._optimizer: Optimizer
        if method == "pgpe":
            self._optimizer = PGPE([self._x], 0.0, sigma_lr=0.5, num_samples=members // 2, **own)
        else:
            self._optimizer = _OPTIMIZERS[method]([self._x], num_samples=members, **own)
        self.size = members - (method == "pgpe") * (members % 2)
        self._optimizer._run.diagnostics.silence()

    @property
    def mean(self) -> Tensor:
        return self._x.detach()

    @property
    def sigma(self) -> Tensor:
        return self._optimizer.state[self._x]["sigma"]

    def _members(self) -> Tensor:
        return self._optimizer.ask().stack()[0]

    def _update(self, values: list[float]) -> None:
        if isinstance(self._optimizer, PGPE):
            speed = math.hypot(*self.sigma.tolist()) / _SIGMA_PER_SPEED
            self._optimizer.param_groups[0].update(lr=0.75 * speed, max_speed=max(speed, 1e-37))
        self._optimizer.ask()  # which a copy of the optimizer has forgotten
        self._optimizer.tell(values)

    def state_dict(self) -> dict[str, Any]:
        return {**self.state, "mean": self.mean, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state.pop("optimizer"))
        self.mean.copy_(state.pop("mean"))
        self.state = state
