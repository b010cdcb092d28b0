"""A group's `bounds`: the least and the greatest value of its parameters' elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, shards

Side = float | Tensor


def checked(bounds: Any, params: Sequence[Tensor]) -> tuple[Side, Side]:
    """Checks `bounds`, and returns both sides as floats or tensors. None becomes an infinity."""
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (low, high), but is {checks.describe(bounds)}")
    low, high = _side(bounds[0], -math.inf), _side(bounds[1], math.inf)
    for side in (low, high):
        if isinstance(side, Tensor):
            shards.refuse(params, "a tensor in bounds", "give numbers")
            for param in params:
                checks.broadcasts("bounds", side, param)
    if isinstance(low, Tensor) and isinstance(high, Tensor):
        high = high.to(low.device)
    if not torch.as_tensor((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise ValueError(f"bounds is {checks.describe(bounds)}; each low must be at most its high")
    return low, high


def _side(value: Any, missing: float) -> Side:
    if value is None:
        return missing
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return checks.real("each of bounds", value)


class Bounds:
    """One parameter's lower and upper bound, rounded to its dtype."""

    def __init__(self, sides: tuple[Side, Side], param: Tensor) -> None:
        self._sides: list[Any] = list(sides)
        self._flat: list[Tensor] = []
        largest = torch.finfo(param.dtype).max
        if any(isinstance(side, Tensor) for side in sides):
            wide = (torch.as_tensor(side, dtype=torch.float64) for side in sides)
            self._sides = [side.to(param.device, param.dtype).expand_as(param) for side in wide]
        else:  # clamp refuses a finite number that the dtype does not reach
            self._sides = [x if abs(x) <= largest else x * math.inf for x in self._sides]

    def clip(self, values: Tensor, run: Tensor | None = None, offset: int = 0) -> Tensor:
        """Clamps `values` to the bounds, in place.

        For only a contiguous slice of the parameter, `run` gives its shape and `offset` its start.
        """
        sides = self._sides
        if run is not None and isinstance(sides[0], Tensor):
            self._flat = self._flat or [side.reshape(-1) for side in sides]
            sides = [run_of(side, run, offset) for side in self._flat]
        with torch.inference_mode():  # which may write to any tensor
            shards.local(values).clamp_(*sides)
        return values


def run_of(whole: Tensor, run: Tensor, offset: int) -> Tensor:
    """Returns a view of `whole`'s row-major elements from `offset` on, in the shape of `run`."""
    return whole.view(-1)[offset : offset + run.numel()].view(run.shape)


def by_leaf(
    bounds: Sequence[Any], groups: Sequence[tuple[list[Tensor], list[int], float]]
) -> dict[int, Bounds]:
    """Maps each bounded parameter's leaf to its `Bounds`, given `checked` for each group."""
    return {
        leaf: Bounds(sides, param)
        for sides, (params, leaves, _) in zip(bounds, groups)
        if sides is not None
        for param, leaf in zip(params, leaves)
    }
