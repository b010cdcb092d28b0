"""Directions in which each matrix moves by A @ B.T / sqrt(low_rank), and the rest as usual."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zogx._kernels import operators
from zogx._kernels.operators import Purpose
from zogx._search.directions import Directions, Group
from zogx._search.methods import Method


@dataclass
class LowRankDirections(Directions):
    """Factors are held transposed, as [direction or member, low_rank, length]."""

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
        left, right = (tensor.new_empty(shape, dtype=torch.float32) for shape in shapes)
        self._draw(left, Purpose.LEFT_FACTOR, leaf, first)
        self._draw(right, Purpose.RIGHT_FACTOR, leaf, first)
        return [left, right]

    def write_member_factors(
        self, left: Tensor, right: Tensor, leaf: int, sigma: float, start: int
    ) -> None:
        """For the members from `start` on, such that left.T @ right is a member's change."""
        first, sides = start - self.method.baseline, self.method.sides
        if first < 0:
            left[0], right[0] = 0, 0
            left, right, first = left[1:], right[1:], 0
        scale = sigma / math.sqrt(self.low_rank)
        self._draw(left, Purpose.LEFT_FACTOR, leaf, first, scale, mirrored=sides == 2)
        self._draw(right[::sides], Purpose.RIGHT_FACTOR, leaf, first // sides)
        if sides == 2 and first % 2:
            self._draw(right[1::2], Purpose.RIGHT_FACTOR, leaf, first // 2 + 1)
        elif sides == 2:
            right[1::2] = right[:-1:2]

    def _draw(
        self,
        out: Tensor,
        purpose: Purpose,
        leaf: int,
        first: int,
        scale: float = 1.0,
        mirrored: bool = False,
    ) -> None:
        if rows := out.shape[0]:
            operators.points(
                [out],
                [],
                seed=self.seed,
                distribution=self.distribution,
                leaves=[leaf],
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
    method: Method, seed: int, distribution: str, low_rank: int | None
) -> Directions:
    if low_rank is None:
        return Directions(method, seed, distribution)
    return LowRankDirections(method, seed, distribution, low_rank)
