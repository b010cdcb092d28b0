"""Directions in which each matrix moves by A @ B.T / sqrt(low_rank), and the rest as usual."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zogx._kernels import operators
from zogx._kernels.operators import Purpose
from zogx._search.bounds import Bounds
from zogx._search.directions import Directions, Group
from zogx._search.methods import Method


@dataclass
class LowRankDirections(Directions):
    """Directions that are products of two factors, each held as [direction, rank, length]."""

    low_rank: int = 1

    @property
    def largest_draw(self) -> int:
        return super().largest_draw ** 2 * self.low_rank

    def has_factors(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2

    def factors(self, tensor: Tensor, leaf: int, start: int, count: int) -> list[Tensor]:
        if not self.has_factors(tensor):
            return []
        (first, _), (last, _) = self.method.locate(start), self.method.locate(start + count - 1)
        shapes = [(last + 1 - first, self.low_rank, length) for length in tensor.shape]
        left, right = (torch.empty(s, dtype=torch.float32, device=tensor.device) for s in shapes)
        self._draw([left], Purpose.LEFT_FACTOR, [leaf], first)
        self._draw([right], Purpose.RIGHT_FACTOR, [leaf], first)
        return [left, right]

    def write_member_factors(
        self, lefts: list[Tensor], rights: list[Tensor], group: Group, start: int
    ) -> None:
        """Writes the factors of the members from `start` on.

        left.T @ right is a member's change.
        """
        first, sides, leaves = start - self.method.baseline, self.method.sides, group.leaves
        if first < 0:
            for factor in (*lefts, *rights):
                factor[0] = 0
            lefts, rights, first = [f[1:] for f in lefts], [f[1:] for f in rights], 0
        scale = group.sigma / math.sqrt(self.low_rank)
        self._draw(lefts, Purpose.LEFT_FACTOR, leaves, first, scale, mirrored=sides == 2)
        self._draw([f[::sides] for f in rights], Purpose.RIGHT_FACTOR, leaves, first // sides)
        if sides == 2:  # both members of a pair have the same right factor
            self._draw([f[1::2] for f in rights], Purpose.RIGHT_FACTOR, leaves, (first + 1) // 2)

    def _draw(
        self,
        out: list[Tensor],
        purpose: Purpose,
        leaves: list[int],
        first: int,
        scale: float = 1.0,
        mirrored: bool = False,
    ) -> None:
        if rows := out[0].shape[0]:
            operators.points(
                out,
                [],
                seed=self.seed,
                distribution=self.distribution,
                leaves=leaves,
                scale=scale,
                first=first,
                rows=rows,
                mirrored=mirrored,
                purpose=purpose,
            )

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        full, full_out = Group([], [], group.sigma), []
        for target, param, leaf in zip(out, group.params, group.leaves):
            if factors := self.factors(param, leaf, start, max(rows, 1)):
                matrix = Group([param], [leaf], group.sigma)
                self.write_part([target], matrix, start, rows=rows, factors=factors)
            else:
                full.params.append(param)
                full.leaves.append(leaf)
                full_out.append(target)
        if full_out:
            self.write_part(full_out, full, start, rows=rows)


def directions_for(
    method: Method,
    seed: int,
    distribution: str,
    low_rank: int | None,
    bounds: Mapping[int, Bounds],
) -> Directions:
    if low_rank is None:
        return Directions(method, seed, distribution, bounds=bounds)
    if bounds:
        refuse_bounds(low_rank)
    return LowRankDirections(method, seed, distribution, low_rank)


def refuse_bounds(low_rank: int | None) -> None:
    if low_rank is not None:
        raise ValueError(
            f"bounds cannot be combined with low_rank={low_rank}, since a clipped matrix is no"
            " product of factors; leave out one of them"
        )
