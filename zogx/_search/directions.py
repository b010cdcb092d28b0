"""The directions of one estimate, and the points along them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zogx._kernels import native
from zogx._kernels.noise import DISTRIBUTIONS, signed
from zogx._search.methods import Method

_NOISE, _LEFT, _RIGHT = range(3)  # the purposes in csrc/core/stream.h


@dataclass(frozen=True)
class Directions:
    """Direction k is sample k of the stream, or for a matrix, with `rank`, a product of factors.

    `write` and `write_one` leave it to the caller to mark what they wrote.
    """

    method: Method
    seed: int
    distribution: str
    rank: int | None = None

    def is_low_rank(self, tensor: Tensor) -> bool:
        return self.rank is not None and tensor.ndim == 2

    def factors(self, matrix: Tensor, leaf: int, start: int, stop: int) -> list[Tensor]:
        """A and B transposed, each as [direction, rank, length]."""
        shapes = [(stop - start, self.rank or 0, length) for length in matrix.shape]
        pair = [matrix.new_empty(shape, dtype=torch.float32) for shape in shapes]
        for factor, purpose in zip(pair, (_LEFT, _RIGHT)):
            self._draw_factor(factor, purpose, leaf, start)
        return pair

    def write_member_factors(
        self, pair: Sequence[Tensor], leaf: int, scale: float, start: int
    ) -> None:
        """Likewise for the members from `start` on, with A times `scale` and the member's sign."""
        (left, right), first, sides = pair, start - self.method.baseline, self.method.sides
        if first < 0:
            left[0], right[0] = 0, 0
            left, right, first = left[1:], right[1:], 0
        self._draw_factor(left, _LEFT, leaf, first, scale, mirrored=sides == 2)
        self._draw_factor(right[::sides], _RIGHT, leaf, first // sides)
        if sides == 2 and first % 2:
            self._draw_factor(right[1::2], _RIGHT, leaf, first // 2 + 1)
        elif sides == 2:
            right[1::2] = right[:-1:2]

    def _draw_factor(
        self,
        out: Tensor,
        purpose: int,
        leaf: int,
        first: int,
        scale: float = 1.0,
        mirrored: bool = False,
    ) -> None:
        if rows := out.shape[0]:
            native.stack(
                [out], [], signed(self.seed), scale, first, rows, mirrored,
                DISTRIBUTIONS[self.distribution], purpose, [leaf], [], [],
            )  # fmt: skip

    def batches(
        self, tensors: Sequence[Tensor], leaves: Sequence[int], start: int, stop: int
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        """Which tensors can share a kernel call, with their factors for those directions."""
        full = []
        for i, tensor in enumerate(tensors):
            if self.is_low_rank(tensor):
                yield [i], self.factors(tensor, leaves[i], start, stop)
            else:
                full.append(i)
        if full:
            yield full, []

    def write(
        self,
        out: Sequence[Tensor],
        x: Sequence[Tensor],
        leaves: Sequence[int],
        sigma: float,
        start: int,
    ) -> None:
        """Fills the rows of each of `out` with the members from `start` on."""
        if start < self.method.baseline:
            self.write_one([rows[0] for rows in out], x, leaves, sigma, 0)
            out, start = [rows[1:] for rows in out], 1
        if out and len(out[0]):
            self._write(out, x, leaves, sigma, start, len(out[0]))

    def write_one(
        self,
        out: Sequence[Tensor],
        x: Sequence[Tensor],
        leaves: Sequence[int],
        sigma: float,
        member: int,
    ) -> None:
        if member >= self.method.baseline:
            self._write(out, x, leaves, sigma, member, 0)
            return
        with torch.no_grad():
            for target, source in zip(out, x):
                target.copy_(source)

    def write_part(
        self,
        out: Sequence[Tensor],
        x: Sequence[Tensor],
        leaves: Sequence[int],
        sigma: float,
        member: int,
        offsets: Sequence[int] = (),
        factors: Sequence[Tensor] = (),
        rows: int = 0,
    ) -> None:
        """The kernel itself. `x` may be runs of elements, from `offsets` on, of larger tensors."""
        native.stack(
            out, x, signed(self.seed), sigma, member - self.method.baseline, rows,
            self.method.sides == 2, DISTRIBUTIONS[self.distribution], _NOISE, leaves, offsets,
            factors,
        )  # fmt: skip

    def _write(
        self,
        out: Sequence[Tensor],
        x: Sequence[Tensor],
        leaves: Sequence[int],
        sigma: float,
        start: int,
        rows: int,
    ) -> None:
        if self.rank is None and out:
            return self.write_part(out, x, leaves, sigma, start, rows=rows)
        first, _ = self.method.locate(start)
        last, _ = self.method.locate(start + max(rows, 1) - 1)
        for chosen, factors in self.batches(x, leaves, first, last + 1):
            targets, sources = [out[i] for i in chosen], [x[i] for i in chosen]
            numbers = [leaves[i] for i in chosen]
            self.write_part(targets, sources, numbers, sigma, start, (), factors, rows)
