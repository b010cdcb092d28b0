"""Many members' noise as tensors, with the members on axis 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zogx._members.scratch import Lease
from zogx._search.directions import Directions, Group
from zogx._search.low_rank import LowRankDirections

CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}  # for noise that is drawn, used and dropped


def select(groups: Sequence[Group], wanted: Callable[[Tensor], bool]) -> list[Group]:
    chosen = []
    for params, leaves, sigma in groups:
        at = [i for i, param in enumerate(params) if wanted(param)]
        if at:
            chosen.append(Group([params[i] for i in at], [leaves[i] for i in at], sigma))
    return chosen


def member_bytes(directions: Directions, param: Tensor) -> int:
    thin = directions.has_factors(param)
    return 4 * directions.low_rank * sum(param.shape) if thin else param.nbytes


def values(
    directions: Directions, groups: Sequence[Group], members: range, lease: Lease
) -> dict[int, Tensor]:
    """By leaf."""
    stacked: dict[int, Tensor] = {}
    for group in groups:
        out = [lease.empty((len(members), *p.shape), p.dtype, p.device) for p in group.params]
        if members:
            directions.write(out, group, members.start)
        stacked.update(zip(group.leaves, out))
    return stacked


def factors(
    directions: Directions, groups: Sequence[Group], members: range, lease: Lease
) -> dict[int, tuple[Tensor, Tensor]]:
    """By leaf, as [member, low_rank, length]. A member's change is left.T @ right."""
    found = {}
    for group in groups:
        assert isinstance(directions, LowRankDirections)
        outer = len(members), directions.low_rank
        lefts, rights = (
            [lease.empty((*outer, p.shape[axis]), torch.float32, p.device) for p in group.params]
            for axis in (0, 1)
        )
        directions.write_member_factors(lefts, rights, group, members.start)
        for matrix, leaf, left, right in zip(group.params, group.leaves, lefts, rights):
            same = matrix.dtype == torch.float32
            found[leaf] = (left, right) if same else (left.to(matrix.dtype), right.to(matrix.dtype))
    return found
