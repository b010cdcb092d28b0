"""Many members' noise as tensors, with the members on axis 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils.torch_private import pytree
from zogx.directions import Directions, Group, LowRankDirections

CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}  # for noise that is drawn, used and dropped
Empty = Callable[..., Tensor]  # torch.empty, or a `Lease` of scratch memory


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


def in_chunks(compute: Callable[[slice], Any], count: int, size: int) -> Any:
    """Calls `compute` for `size` members at a time, and joins its output pytrees along axis 0."""
    if size >= count:
        return compute(slice(0, count))
    outputs: list[Tensor] = []
    for start in range(0, count, size):
        part = slice(start, min(start + size, count))
        tensors, spec = pytree.tree_flatten(compute(part))
        outputs = outputs or [t.new_empty((count, *t.shape[1:])) for t in tensors]
        for output, tensor in zip(outputs, tensors):
            output[part] = tensor
    return spec.unflatten(outputs)


def values(
    directions: Directions,
    groups: Sequence[Group],
    members: Sequence[int],
    empty: Empty = torch.empty,
) -> dict[int, Tensor]:
    """The members' values of each parameter, by leaf."""
    if not isinstance(members, range):
        drawn = values(directions, groups, range(max(members) + 1))
        return {leaf: stack[list(members)] for leaf, stack in drawn.items()}
    stacked: dict[int, Tensor] = {}
    for group in groups:
        out = [
            empty((len(members), *p.shape), dtype=p.dtype, device=p.device) for p in group.params
        ]
        if members:
            directions.write(out, group, members.start)
        stacked.update(zip(group.leaves, out))
    return stacked


def factors(
    directions: Directions,
    groups: Sequence[Group],
    members: Sequence[int],
    empty: Empty = torch.empty,
) -> dict[int, tuple[Tensor, Tensor]]:
    """The members' left and right factors of each matrix, by leaf, as [member, rank, length]."""
    if not isinstance(members, range):
        drawn, at = factors(directions, groups, range(max(members) + 1)), list(members)
        return {leaf: (left[at], right[at]) for leaf, (left, right) in drawn.items()}
    found = {}
    for group in groups:
        assert isinstance(directions, LowRankDirections)
        outer = len(members), directions.low_rank
        lefts, rights = (
            [
                empty((*outer, p.shape[axis]), dtype=torch.float32, device=p.device)
                for p in group.params
            ]
            for axis in (0, 1)
        )
        directions.write_member_factors(lefts, rights, group, members.start)
        for matrix, leaf, left, right in zip(group.params, group.leaves, lefts, rights):
            same = matrix.dtype == torch.float32
            found[leaf] = (left, right) if same else (left.to(matrix.dtype), right.to(matrix.dtype))
    return found
