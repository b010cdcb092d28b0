"""Refuses a user's noise that is plainly not symmetric about 0, as the formulas need it to be."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ENOUGH_DRAWS = 2000
# By Hoeffding's inequality, symmetric noise passes this with a chance below 1e-9.
_STANDARD_ERRORS = 6.6


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"the noise is not symmetric about 0, since {what}, so the gradient would be wrong. Centre"
        " and symmetrise it, or for Gumbel noise pass distribution='gumbel'."
    )


def check_mean(distribution: Any) -> None:
    """Checks one of torch's scalar distributions, which may know its mean without a draw."""
    if isinstance(distribution, torch.distributions.Distribution) and not distribution.event_shape:
        with contextlib.suppress(NotImplementedError):
            if ((mean := distribution.mean).abs() > 0.01 * distribution.stddev).any():
                raise _refusal(f"{type(distribution).__name__} has the mean {mean.mean():.3g}")


class SymmetryCheck:
    """Judges a sampler by its first draws, over as many calls as that takes. It draws none itself.

    The sum of a symmetric draw's elements is as likely to have either sign, however they depend on
    each other, and so is the sum of their cubes. Draws with the same two sums count once, since a
    sampler may go through the coordinates or through a fixed set of directions.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[float, ...]] = set()
        self._draws = 0

    def note(self, draws: Sequence[Tensor], noted: list[Tensor]) -> None:
        """Adds the statistics of a direction, with a draw for each tensor, to those of its call."""
        if self._draws + len(noted) < _ENOUGH_DRAWS:
            own = max(draws, key=Tensor.numel).flatten()[:4096].double()
            noted.append(torch.stack([own.sum(), own.pow(3).sum()]))

    def judge(self, noted: list[Tensor]) -> None:
        if not noted:
            return
        seen = self._seen.union(map(tuple, torch.stack(noted).tolist()))
        for name, values in zip(("mean", "third moment"), zip(*seen)):
            if abs(total := sum(values)) > _STANDARD_ERRORS * math.hypot(*values):
                raise _refusal(f"its draws' {name} is far {'above' if total > 0 else 'below'} 0")
        self._seen, self._draws = seen, self._draws + len(noted)
