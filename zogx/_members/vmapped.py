"""Many members at once: as stacked tensors, and through a model under vmap."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from zogx._base import checks, trees, vmap
from zogx._members import low_rank
from zogx._members.scratch import Lease, Scratch
from zogx._search.directions import Directions
from zogx._update.fused import Group

_CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


def stack(
    directions: Directions, groups: Sequence[Group], members: range, lease: Lease
) -> dict[int, Tensor]:
    """By leaf."""
    stacked: dict[int, Tensor] = {}
    for params, leaves, sigma in groups:
        out = [lease.empty((len(members), *p.shape), p.dtype, p.device) for p in params]
        if members:
            directions.write(out, params, leaves, sigma, members.start)
        stacked.update(zip(leaves, out))
    return stacked


class Inputs:
    def __init__(self, args: Any, kwargs: dict[str, Any] | None, count: int, shared: bool) -> None:
        self._kwargs = kwargs is not None
        self._leaves, self._rebuild = trees.flatten((args, kwargs) if self._kwargs else args)
        own = [] if shared else enumerate(self._leaves)
        self._own = {i: leaf for i, leaf in own if isinstance(leaf, Tensor)}
        for tensor in self._own.values():
            if tensor.shape[:1] != (count,):
                raise ValueError(
                    f"an input has shape {list(tensor.shape)}, but there are {count} members; give"
                    " each its own entry on axis 0, or pass shared=True"
                )

    def part(self, start: int, stop: int) -> list[Tensor]:
        return [tensor[start:stop] for tensor in self._own.values()]

    def with_own(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        own = dict(zip(self._own, tensors))
        tree = self._rebuild([own.get(i, leaf) for i, leaf in enumerate(self._leaves)])
        return tree if self._kwargs else (tree, {})


def _select(groups: Sequence[Group], wanted: Callable[[Tensor], bool]) -> list[Group]:
    chosen = []
    for params, leaves, sigma in groups:
        at = [i for i, param in enumerate(params) if wanted(param)]
        if at:
            chosen.append(Group([params[i] for i in at], [leaves[i] for i in at], sigma))
    return chosen


def _default_chunk(directions: Directions, groups: Sequence[Group]) -> int:
    params = [param for group in groups for param in group.params]
    size = sum(
        4 * (directions.rank or 0) * sum(param.shape)
        if directions.is_low_rank(param)
        else param.numel() * param.element_size()
        for param in params
    )
    return max(_CHUNK_BYTES[params[0].device.type] // max(2 * size, 1) * 2, 1)  # whole pairs


def call(
    model: nn.Module,
    inputs: Inputs,
    directions: Directions,
    groups: Sequence[Group],
    members: range,
    chunk_size: int | None,
    scratch: Scratch,
    seeded: Callable[[], contextlib.AbstractContextManager[None]],
) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {checks.describe(model)}")
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    groups = _select(groups, names.__contains__)
    if not groups:
        raise ValueError(
            f"this {type(model).__name__} has none of the parameters that the optimizer trains;"
            " pass the model that it was made for, not a copy"
        )
    if not members:
        raise ValueError(f"start and stop are both {members.start}; call() needs a member")
    full = _select(groups, lambda param: not directions.is_low_rank(param))
    thin = _select(groups, directions.is_low_rank)
    full_names = [names[param] for group in full for param in group.params]
    matrices = [param for group in thin for param in group.params]

    def run(rows: list[Tensor], factors: list[Tensor], own: list[Tensor]) -> Any:
        weights = dict(zip(full_names, rows))
        for matrix, left, right in zip(matrices, factors[::2], factors[1::2]):
            weights[names[matrix]] = low_rank.Matrix(matrix.detach(), left, right)
        return torch.func.functional_call(model, weights, *inputs.with_own(own))

    chunk_size = chunk_size or _default_chunk(directions, groups)
    outputs: list[Tensor] = []
    for at in range(0, len(members), chunk_size):
        part = members[at : at + chunk_size]
        # Seeded anew for each chunk, so that all members share their dropout masks.
        with scratch.lease() as lease, seeded():
            result = vmap.over_members(
                run,
                list(stack(directions, full, part, lease).values()),
                low_rank.member_factors(directions, thin, part, lease),
                inputs.part(at, at + len(part)),
            )
        if len(part) == len(members):
            return result
        tensors, spec = _pytree.tree_flatten(result)
        outputs = outputs or [t.new_empty((len(members), *t.shape[1:])) for t in tensors]
        for output, tensor in zip(outputs, tensors):
            output[at : at + len(part)] = tensor
    return spec.unflatten(outputs)
