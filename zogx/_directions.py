"""The directions of one estimate, and the points along them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zogx import _native
from zogx._estimators import Method
from zogx._noise import DISTRIBUTIONS, signed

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
        assert self.rank is not None
        pair = []
        for purpose, length in zip((_LEFT, _RIGHT), matrix.shape):
            shape = (stop - start, self.rank, length)
            pair.append(torch.empty(shape, dtype=torch.float32, device=matrix.device))
            _native.stack(
                pair[-1:], [], signed(self.seed), 1.0, start, stop - start, False,
                DISTRIBUTIONS[self.distribution], purpose, [leaf], [], [],
            )  # fmt: skip
        return pair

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
        _native.stack(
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
        if self.rank is not None:
            first, _ = self.method.locate(start)
            last, _ = self.method.locate(start + max(rows, 1) - 1)
            full = []
            for i, tensor in enumerate(x):
                if self.is_low_rank(tensor):
                    pair = self.factors(tensor, leaves[i], first, last + 1)
                    self.write_part([out[i]], [tensor], [leaves[i]], sigma, start, (), pair, rows)
                else:
                    full.append(i)
            out, x, leaves = [out[i] for i in full], [x[i] for i in full], [leaves[i] for i in full]
        if out:
            self.write_part(out, x, leaves, sigma, start, rows=rows)
