"""Writes perturbed parameters and weighted sums of directions, from the noise's seed.

These methods raise no version counter: call `mark_written` after writing to a user's tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import shards
from zogx._kernels import operators
from zogx._search.bounds import Bounds, run_of
from zogx._search.methods import Method


class Group(NamedTuple):
    """Trained parameters that share a sigma, with their leaf numbers, which select their noise."""

    params: list[Tensor]
    leaves: list[int]
    sigma: float


@dataclass
class Directions:
    """One step's random directions. It stores their seed, and draws them again when needed."""

    method: Method
    seed: int
    distribution: str
    # By leaf. Each element's own sigma, if there are such, replaces its group's.
    sigmas: Mapping[int, Tensor] = field(default_factory=dict, kw_only=True)
    bounds: Mapping[int, Bounds] = field(default_factory=dict, kw_only=True)
    low_rank = 0

    @property
    def largest_draw(self) -> int:
        """An upper bound on the size of any element of a direction."""
        return 7

    def has_factors(self, tensor: Tensor) -> bool:
        return False

    def factors(self, tensor: Tensor, leaf: int, start: int, count: int) -> list[Tensor]:
        """Returns the low-rank factors that `write_part` needs for `count` members from `start`."""
        return []

    def write(self, out: Sequence[Tensor], group: Group, start: int) -> None:
        """Fills the rows of each of `out` with the members from `start` on."""
        if start < self.method.baseline:
            self.write_one([rows[0] for rows in out], group, 0)
            out, start = [rows[1:] for rows in out], 1
        if out and (rows := out[0].shape[0]):
            self._write(out, group, start, rows)

    def write_one(
        self, out: Sequence[Tensor], group: Group, member: int, offsets: Sequence[int] = ()
    ) -> None:
        """Writes one member's values of the group's parameters into `out`.

        `offsets` counts only for the unperturbed baseline; for other members, use `write_part`.
        """
        if member < self.method.baseline:
            with torch.no_grad():
                for target, source in zip(out, group.params):
                    shards.local(target).copy_(shards.local(source))
            self.clip(out, group, offsets)
        elif out:
            self._write(out, group, member, 0)

    def maker(self, member: int) -> Callable[[Tensor, int, float], Tensor]:
        """Returns a function of (param, leaf, sigma) that gives this member's value of it."""
        is_plain = member >= self.method.baseline and not (self.sigmas or self.bounds)
        sample, sign = self.method.locate(member)
        seed, distribution = operators.signed(self.seed), operators.DISTRIBUTIONS[self.distribution]

        def make(param: Tensor, leaf: int, sigma: float) -> Tensor:
            out = torch.empty_like(param)
            if not is_plain or self.has_factors(param):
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
        """Writes `rows` members from `member` on. With `rows` = 0, one without an axis for it.

        With `offsets`, the group holds contiguous slices of parameters that begin at those
        elements.
        """
        sigmas = [self.sigmas[leaf] for leaf in group.leaves] if self.sigmas else ()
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
            sigmas=list(map(run_of, sigmas, group.params, offsets)) if offsets else sigmas,
        )
        self.clip(out, group, offsets)

    def clip(self, out: Sequence[Tensor], group: Group, offsets: Sequence[int] = ()) -> None:
        for i, leaf in enumerate(group.leaves if self.bounds else ()):
            if leaf in self.bounds:
                self.bounds[leaf].clip(out[i], *((group.params[i], offsets[i]) if offsets else ()))

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        self.write_part(out, group, start, rows=rows)

    def write_noise(self, out: Tensor, leaf: int, start: int) -> None:
        """Fills the rows of `out` with the full-rank directions from `start` on."""
        source: dict[str, Any] = {"seed": self.seed, "distribution": self.distribution}
        operators.points(
            [out],
            [],
            leaves=[leaf],
            scale=1.0,
            first=start,
            rows=len(out),
            mirrored=False,
            **source,
        )

    def write_sum(self, out: Sequence[Tensor], leaves: Sequence[int], coefficients: Tensor) -> None:
        """Writes the sum of the full-rank directions, each times its coefficient."""
        operators.sums(
            out, coefficients, seed=self.seed, distribution=self.distribution, leaves=leaves
        )

    def write_both_sums(
        self,
        out: tuple[Sequence[Tensor], Sequence[Tensor]],
        leaves: Sequence[int],
        coefficients: tuple[list[float], list[float]],
    ) -> None:
        """Writes weighted sums of the directions and of their squares, in one pass."""
        operators.both_sums(
            *out, coefficients, seed=self.seed, distribution=self.distribution, leaves=leaves
        )

    def update(
        self,
        group: Group,
        originals: Sequence[Tensor],
        moments: Sequence[Tensor],
        kernel: operators.Kernel,
        slopes: Tensor,
        enabled: Tensor | None,
    ) -> None:
        """Applies the update rule `kernel` to the parameters, with the estimate from `slopes`.

        It starts from `originals` if they are given. If `enabled` holds 0, the step is skipped.
        """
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
