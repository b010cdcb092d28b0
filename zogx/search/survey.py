"""Random points around the start, for a search that is too short to recover from a bad one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zogx.kernels import step_seeds
from zogx.search.space import Space

_REACH = 4  # in sigmas, which covers the bounds if sigma comes from them


class Survey:
    """Tries a Latin hypercube, and wider ones while the best value ties with the start's."""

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
        reach = _REACH * batch * space.sigma
        low, high = space.low.maximum(space.start - reach), space.high.minimum(space.start + reach)
        return low.lerp(high, shares)

    def tell(self, values: list[float]) -> None:
        state, least = self.state, min(values)
        state["ended"] = None if least == state["value"] else "surveyed"
        if least < state["value"]:
            state["x"], state["value"] = self.ask()[values.index(least)].clone(), least
        state["batch"] += 1
