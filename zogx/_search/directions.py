"""The directions of one estimate: they write the members, and reduce weighted sums.

Writers leave it to the caller to mark what they wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zogx._kernels import operators
from zogx._search.methods import Method


class Group(NamedTuple):
    """Parameters that share a sigma, with their numbers in the stream."""

    params: list[Tensor]
    leaves: list[int]
    sigma: float


@dataclass
class Directions:
    """Direction k is sample k of the stream."""

    method: Method
    seed: int
    distribution: str
    low_rank = 0

    @property
    def largest_draw(self) -> int:
        """No element of a direction is larger."""
        return 7

    def has_factors(self, tensor: Tensor) -> bool:
        return False

    def factors(self, tensor: Tensor, leaf: int, start: int, count: int) -> list[Tensor]:
        """What `write_part` needs for `count` members from `start` on."""
        return []

    def write(self, out: Sequence[Tensor], group: Group, start: int) -> None:
        """Fills the rows of each of `out` with the members from `start` on."""
        if start < self.method.baseline:
            self.write_one([rows[0] for rows in out], group, 0)
            out, start = [rows[1:] for rows in out], 1
        if out and (rows := out[0].shape[0]):
            self._write(out, group, start, rows)

    def write_one(self, out: Sequence[Tensor], group: Group, member: int) -> None:
        if member < self.method.baseline:
            with torch.no_grad():
                for target, source in zip(out, group.params):
                    target.copy_(source)
        elif out:
            self._write(out, group, member, 0)

    def maker(self, member: int) -> Callable[[Tensor, int, float], Tensor]:
        """What makes a member's value from a parameter, its leaf and its sigma, in few steps."""
        if member < self.method.baseline:
            return lambda param, leaf, sigma: param.clone()
        sample, sign = self.method.locate(member)
        seed, distribution = operators.signed(self.seed), operators.DISTRIBUTIONS[self.distribution]

        def make(param: Tensor, leaf: int, sigma: float) -> Tensor:
            out = torch.empty_like(param)
            if self.has_factors(param):
                self.write_one([out], Group([param], [leaf], sigma), member)
            else:
                operators.perturb_one(out, param, seed, sign * sigma, sample, distribution, leaf)
            return out

        return make

    def write_part(
        self,
        out: Sequence[Tensor],
        group: Group,
        member: int,
        *,
        rows: int = 0,
        offsets: Sequence[int] = (),
        factors: Sequence[Tensor] = (),
    ) -> None:
        """One kernel call. The group may hold runs of larger tensors, from `offsets` on."""
        operators.points(
            out,
            group.params,
            seed=self.seed,
            distribution=self.distribution,
            leaves=group.leaves,
            scale=group.sigma,
            first=member - self.method.baseline,
            rows=rows,
            mirrored=self.method.sides == 2,
            offsets=offsets,
            factors=factors,
        )

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        self.write_part(out, group, start, rows=rows)

    def write_sum(self, out: Sequence[Tensor], leaves: Sequence[int], coefficients: Tensor) -> None:
        """Of the full-rank directions, each times its coefficient."""
        operators.sums(
            out, coefficients, seed=self.seed, distribution=self.distribution, leaves=leaves
        )

    def update(
        self,
        group: Group,
        originals: Sequence[Tensor],
        moments: Sequence[Tensor],
        kernel: operators.Kernel,
        slopes: Tensor,
        enabled: Tensor,
    ) -> None:
        """Passes the estimate through a rule. It reads `originals` for the parameters, if given."""
        operators.update(
            group.params,
            originals,
            moments,
            kernel,
            seed=self.seed,
            distribution=self.distribution,
            low_rank=self.low_rank,
            leaves=group.leaves,
            slopes=slopes,
            scale=1 / group.sigma,
            enabled=enabled,
        )
