"""Refuses a user's noise that is plainly not symmetric about 0, as the formulas need it to be."""

from __future__ import annotations

import contextlib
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
    """Checks one of torch's distributions, which may know its mean without a draw."""
    if isinstance(distribution, torch.distributions.Distribution):
        with contextlib.suppress(NotImplementedError):
            if ((mean := distribution.mean).abs() > 0.01 * distribution.stddev).any():
                raise _refusal(f"{type(distribution).__name__} has the mean {mean.mean():.3g}")


class SymmetryCheck:
    """Judges a sampler by its first draws, over as many calls as that takes. It draws none itself.

    The sum of a symmetric draw's elements is as likely to have either sign, however they depend on
    each other, and so is the sum of their cubes.
    """

    def __init__(self) -> None:
        self._calls: set[int] = set()  # hashes, since a sampler that is seeded anew repeats itself
        # For each of the two statistics: its sum, and the sum of its squares.
        self._sums = [[0.0, 0.0], [0.0, 0.0]]
        self._draws = 0

    def note(self, draws: Sequence[Tensor], noted: list[Tensor]) -> None:
        """Adds the statistics of a direction, with a draw for each tensor, to those of its call."""
        if self._draws + len(noted) < _ENOUGH_DRAWS:
            own = max(draws, key=Tensor.numel).flatten()[:4096].double()
            noted.append(torch.stack([own.sum(), own.pow(3).sum()]))

    def judge(self, noted: list[Tensor]) -> None:
        rows = [tuple(row) for row in torch.stack(noted).tolist()] if noted else []
        sums = self._sums
        if rows and (key := hash(tuple(rows))) not in self._calls:
            columns = zip(sums, zip(*rows))
            sums = [[a + sum(own), b + sum(x * x for x in own)] for (a, b), own in columns]
            for name, (total, squares) in zip(("mean", "third moment"), sums):
                if total**2 > _STANDARD_ERRORS**2 * squares:
                    raise _refusal(
                        f"its draws' {name} is far {'above' if total > 0 else 'below'} 0"
                    )
            self._calls.add(key)
        self._sums, self._draws = sums, self._draws + len(rows)
