"""call(): many members at once, through a model under vmap."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import checks, signals, trees
from zogx.directions import Directions
from zogx.population import stacks
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import Interceptor
from zogx.population.low_rank import Matrix, VmappedReader

_ADVICE = (
    "call() runs the model under torch.vmap, which caches, branches on data, sampling and recurrent"
    " layers do not suit. For those, use population.members(), which runs it on an ordinary batch."
    " population.member() suits every model."
)

# On the CPU, a convolution's output size is multiplied by this, so that a chunk stays in cache.
_CONVOLUTION_WEIGHT = 8


class Inputs:
    """A model's arguments, whose tensors are shared or have an entry for each member."""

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

    def widest_output(self, params: list[Tensor]) -> int:
        """A guess at the number of elements in one member's largest layer output."""
        width = max(max(param.shape, default=1) for param in params)
        channels = max((len(param) for param in params if param.ndim > 2), default=0)
        counts = [width]
        for i, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                shape = leaf.shape[i in self._own :]
                counts.append(width * (shape[:-1] if leaf.is_floating_point() else shape).numel())
                if leaf.is_cpu and leaf.is_floating_point():
                    counts.append(_CONVOLUTION_WEIGHT * channels * shape.numel())
        return max(counts)

    def part(self, members: slice) -> list[Tensor]:
        return [tensor[members] for tensor in self._own.values()]

    def with_own(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        own = dict(zip(self._own, tensors))
        tree = self._rebuild([own.get(i, leaf) for i, leaf in enumerate(self._leaves)])
        return tree if self._kwargs else (tree, {})


class _ChunkTooLargeError(BaseException):
    """Asks for smaller chunks. It is no Exception, so that the model does not catch it."""


class _Chunks:
    """Chooses how many members run at once: `chunk_size`, or as many as fit the memory budget."""

    def __init__(
        self, given: int | None, directions: Directions, params: list[Tensor], inputs: Inputs
    ) -> None:
        self._given, self._budget = given, stacks.CHUNK_BYTES[params[0].device.type]
        self._member_bytes = sum(stacks.member_bytes(directions, param) for param in params)
        self._member_bytes += 4 * inputs.widest_output(params)
        self._built = self._size = 0

    def _fitting(self) -> int:
        size = self._member_bytes + self._built
        return max(self._budget // max(2 * size, 1) * 2, 1)  # whole pairs

    def on_build(self, size: int) -> None:
        """Notes that a member needs `size` more bytes, and raises if the chunk no longer fits."""
        self._built = max(self._built, size)
        if not self._given and self._fitting() < self._size:
            raise _ChunkTooLargeError

    def joined(self, evaluate: Callable[[slice], Any], count: int) -> Any:
        while True:
            self._size = min(self._given or self._fitting(), count)
            with contextlib.suppress(_ChunkTooLargeError):
                return stacks.in_chunks(evaluate, count, self._size)


def call(
    model: nn.Module,
    inputs: Inputs,
    draw: Draw,
    members: range,
    chunk_size: int | None,
    evaluator: Evaluator,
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
    evaluator.buffers.add(model)
    interceptor, directions = Interceptor(draw.params, draw.groups), draw.directions
    bases = {source.leaf: source.base for source in interceptor.sources if source.leaf in names}
    groups = stacks.select(interceptor.groups, set(bases.values()).__contains__)
    full = stacks.select(groups, lambda param: not directions.has_factors(param))
    thin = stacks.select(groups, directions.has_factors)
    chunks = _Chunks(chunk_size, directions, list(bases.values()), inputs)
    reader = VmappedReader(interceptor, chunks.on_build)

    def run(rows: dict[int, Tensor], factors: dict[int, Any], own: list[Tensor]) -> Any:
        weights = {names[leaf]: row for leaf, row in rows.items()}
        for leaf, pair in factors.items():
            weights[names[leaf]] = Matrix(reader, bases[leaf], *pair).stand_in()
        reader.kept_bytes = 0
        with interceptor.intercepting(reader, reader.alias):
            return torch.func.functional_call(model, weights, *inputs.with_own(own))

    def evaluate(part: slice) -> Any:
        signals.allow_interrupts()
        # Seeded anew for each chunk, so that all members share their dropout masks.
        with evaluator.scratch.lease() as lease, evaluator.restoring_buffers(draw), draw.seeded():
            rows = stacks.values(directions, full, members[part], lease.empty)
            factors = stacks.factors(directions, thin, members[part], lease.empty)
            return torch.vmap(run, randomness="same")(rows, factors, inputs.part(part))

    try:
        interceptor.assign([reader.alias(source.base) for source in interceptor.sources])
        return chunks.joined(evaluate, len(members))
    except (RuntimeError, ValueError, AssertionError) as error:
        if len(error.args) == 1 and not isinstance(error, torch.OutOfMemoryError):
            error.args = (f"{error}\n{_ADVICE}",)
        raise
    finally:
        interceptor.close()
