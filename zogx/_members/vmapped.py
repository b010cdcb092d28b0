"""call(): many members at once, through a model under vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._base import checks, interrupts, trees, vmap
from zogx._base.torch_private import pytree
from zogx._members import stacks
from zogx._members.evaluator import Draw
from zogx._members.low_rank import Matrix, VmappedReader
from zogx._members.scratch import Scratch
from zogx._members.watch import Watch
from zogx._search.directions import Directions

_ADVICE = (
    "call() runs the model under torch.vmap, which caches, branches on data, sampling and recurrent"
    " layers do not suit. For those, use population.members(), which runs it on an ordinary batch."
    " population.member() suits every model."
)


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


class _ChunkTooLargeError(BaseException):
    """Passes through a model that catches its own errors."""


class _Chunks:
    """How many members go at once: the user's number, or as many as fit the budget."""

    def __init__(
        self, given: int | None, directions: Directions, params: list[Tensor], vectors: int
    ) -> None:
        self._given, self._budget = given, stacks.CHUNK_BYTES[params[0].device.type]
        self._member_bytes = sum(stacks.member_bytes(directions, param) for param in params)
        # A guess at the widest layer's output, which grows with the members as the noise does.
        self._member_bytes += 4 * vectors * max(max(p.shape, default=1) for p in params)
        self._built = self._running = 0
        self._size = given or self._fitting()

    def _fitting(self) -> int:
        size = self._member_bytes + self._built
        return max(self._budget // max(2 * size, 1) * 2, 1)  # whole pairs

    def on_build(self, size: int) -> None:
        """A low-rank matrix is needed whole after all, at `size` bytes for each member."""
        self._built = max(self._built, size)
        if not self._given and self._fitting() < self._running:
            self._size = self._fitting()
            raise _ChunkTooLargeError

    def joined(self, evaluate: Callable[[int, int], Any], count: int) -> Any:
        outputs: list[Tensor] = []
        start = 0
        while start < count:
            interrupts.exposed()
            self._running = min(self._size, count - start)
            try:
                result = evaluate(start, start + self._running)
            except _ChunkTooLargeError:
                continue
            if self._running == count:
                return result
            tensors, spec = pytree.tree_flatten(result)
            outputs = outputs or [t.new_empty((count, *t.shape[1:])) for t in tensors]
            for output, tensor in zip(outputs, tensors):
                output[start : start + self._running] = tensor
            start += self._running
        return spec.unflatten(outputs)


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
    named: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    trained = (leaf for group in draw.groups for leaf in group.leaves)
    names = {leaf: named[draw.params[leaf]] for leaf in trained if draw.params[leaf] in named}
    if not names:
        raise ValueError(
            f"this {type(model).__name__} has none of the parameters that the optimizer trains;"
            " pass the model that it was made for, not a copy"
        )
    if not members:
        raise ValueError(f"start and stop are both {members.start}; call() needs a member")
    watch, directions = Watch(draw.params, draw.groups), draw.directions
    bases = {source.leaf: source.base for source in watch.sources if source.leaf in names}
    groups = stacks.select(watch.groups, set(bases.values()).__contains__)
    full = stacks.select(groups, lambda param: not directions.has_factors(param))
    thin = stacks.select(groups, directions.has_factors)
    chunks = _Chunks(chunk_size, directions, list(bases.values()), inputs.vectors())
    reader = VmappedReader(watch, chunks.on_build)

    def run(rows: dict[int, Tensor], factors: dict[int, Any], own: list[Tensor]) -> Any:
        weights = {names[leaf]: row for leaf, row in rows.items()}
        for leaf, pair in factors.items():
            weights[names[leaf]] = Matrix(reader, bases[leaf], *pair).stand_in()
        reader.kept_bytes = 0
        with watch.watching(reader, reader.alias):
            return torch.func.functional_call(model, weights, *inputs.with_own(own))

    def evaluate(start: int, stop: int) -> Any:
        # Seeded anew for each chunk, so that all members share their dropout masks.
        with scratch.lease() as lease, draw.seeded():
            rows = stacks.values(directions, full, members[start:stop], lease)
            factors = stacks.factors(directions, thin, members[start:stop], lease)
            return vmap.over_members(run, rows, factors, inputs.part(start, stop))

    try:
        watch.assign([reader.alias(source.base) for source in watch.sources])
        return chunks.joined(evaluate, len(members))
    except (RuntimeError, ValueError, AssertionError) as error:
        if len(error.args) == 1 and not isinstance(error, torch.OutOfMemoryError):
            error.args = (f"{error}\n{_ADVICE}",)
        raise
    finally:
        watch.close()
