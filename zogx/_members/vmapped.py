"""Many members at once: as stacked tensors, and through a model under vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._base import checks, interrupts, trees, vmap
from zogx._base.torch_private import pytree
from zogx._members import low_rank
from zogx._members.evaluator import Draw
from zogx._members.scratch import Lease, Scratch
from zogx._search.directions import Directions, Group

_CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


def stack(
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

    def vectors(self) -> int:
        """About how many vectors, or indices, one member's layers will work on."""
        counts = [1]
        for i, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                shape = leaf.shape[i in self._own :]
                counts.append((shape[:-1] if leaf.is_floating_point() else shape).numel())
        return max(counts)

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


class _ChunkTooLargeError(BaseException):
    """Passes through a model that catches its own errors."""


class _Chunks:
    """How many members go at once: the user's number, or as many as fit the budget."""

    def __init__(
        self, given: int | None, directions: Directions, params: list[Tensor], vectors: int
    ) -> None:
        self._given, self._budget = given, _CHUNK_BYTES[params[0].device.type]
        self._member_bytes = sum(
            4 * directions.low_rank * sum(p.shape) if directions.has_factors(p) else p.nbytes
            for p in params
        )
        # A guess at the widest layer's output, which grows with the members as the noise does.
        self._member_bytes += 4 * vectors * max(max(p.shape, default=1) for p in params)
        self._built = 0
        self.size = given or self._fitting()

    def _fitting(self) -> int:
        size = self._member_bytes + self._built
        return max(self._budget // max(2 * size, 1) * 2, 1)  # whole pairs

    def on_build(self, size: int, members: int) -> None:
        """A low-rank matrix is needed whole after all, at `size` bytes for each member."""
        self._built = max(self._built, size)
        if not self._given and self._fitting() < members:
            self.size = self._fitting()
            raise _ChunkTooLargeError


def call(
    model: nn.Module,
    inputs: Inputs,
    draw: Draw,
    members: range,
    chunk_size: int | None,
    scratch: Scratch,
) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {checks.describe(model)}")
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    groups, directions = _select(draw.groups, names.__contains__), draw.directions
    if not groups:
        raise ValueError(
            f"this {type(model).__name__} has none of the parameters that the optimizer trains;"
            " pass the model that it was made for, not a copy"
        )
    if not members:
        raise ValueError(f"start and stop are both {members.start}; call() needs a member")
    full = _select(groups, lambda param: not directions.has_factors(param))
    thin = _select(groups, directions.has_factors)
    vectors = [param for group in full for param in group.params]
    matrices = [param for group in thin for param in group.params]
    chunks = _Chunks(chunk_size, directions, vectors + matrices, inputs.vectors())

    def run(rows: list[Tensor], factors: list[Tensor], own: list[Tensor]) -> Any:
        weights = {names[param]: row for param, row in zip(vectors, rows)}
        for matrix, left, right in zip(matrices, factors[::2], factors[1::2]):
            weights[names[matrix]] = low_rank.Matrix(
                matrix.detach(), left, right, lambda size: chunks.on_build(size, len(part))
            )
        return torch.func.functional_call(model, weights, *inputs.with_own(own))

    outputs: list[Tensor] = []
    at = 0
    while part := members[at : at + chunks.size]:
        interrupts.exposed()
        try:
            # Seeded anew for each chunk, so that all members share their dropout masks.
            with scratch.lease() as lease, draw.seeded():
                result = vmap.over_members(
                    run,
                    list(stack(directions, full, part, lease).values()),
                    low_rank.member_factors(directions, thin, part, lease),
                    inputs.part(at, at + len(part)),
                )
        except _ChunkTooLargeError:
            continue
        if len(part) == len(members):
            return result
        tensors, spec = pytree.tree_flatten(result)
        outputs = outputs or [t.new_empty((len(members), *t.shape[1:])) for t in tensors]
        for output, tensor in zip(outputs, tensors):
            output[at : at + len(part)] = tensor
        at += len(part)
    return spec.unflatten(outputs)
