"""stack() and call(): many members' weights as tensors, and a model under vmap over them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import trees
from zogx._utils.torch_private import pytree
from zogx.directions import Directions, Group
from zogx.kernels import empty_stacks
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import Args, Interceptor, Keywords, Reader, Weight

# For noise that is drawn, used and dropped. Up to 32 MB, glibc's malloc reuses the last chunk's
# memory. Beyond that it maps new pages, whose faults cost more than the noise.
CHUNK_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}

# On the CPU, a convolution's output size is multiplied by this, so that a chunk stays in cache.
_CONVOLUTION_WEIGHT = 4

_ADVICE = (
    "call() runs the model under torch.vmap, which caches, branches on data, sampling and recurrent"
    " layers do not suit. For those, use population.members(), which runs it on an ordinary batch."
    " population.member() suits every model. On a GPU, attention with a mask or dropout needs"
    " sdpa_kernel(SDPBackend.MATH)."
)


def select(groups: Sequence[Group], wanted: Callable[[Tensor], bool]) -> list[Group]:
    """Returns the groups with only the wanted parameters, and without those left empty."""
    chosen = []
    for params, leaves, sigma in groups:
        at = [i for i, param in enumerate(params) if wanted(param)]
        if at:
            chosen.append(Group([params[i] for i in at], [leaves[i] for i in at], sigma))
    return chosen


def values(directions: Directions, groups: Sequence[Group], members: range) -> dict[int, Tensor]:
    """Returns the members' values of each parameter along a new axis 0, by leaf."""
    stacked: dict[int, Tensor] = {}
    for group in groups:
        out = empty_stacks(group.params, len(members))
        if members:
            directions.write(out, group, members.start)
        stacked.update(zip(group.leaves, out))
    return stacked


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


def call(
    model: nn.Module,
    inputs: tuple[Args, Keywords],
    shared: bool,
    members: range,
    chunk_size: int | None,
    draw: Draw,
    evaluator: Evaluator,
) -> Any:
    """Maps `functional_call` over chunks of the members' values. It needs Ctrl-C deferred."""
    leaves, rebuild = trees.flatten(inputs)
    batched = {} if shared else {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    for x in batched.values():
        if x.shape[:1] != (len(members),):
            raise ValueError(
                f"an input has shape {list(x.shape)}, but there are {len(members)} members; give"
                " each its own entry on axis 0, or pass shared=True"
            )
    wrapper = _Interruptible(model)
    names: dict[Tensor, str] = {param: name for name, param in wrapper.named_parameters()}
    groups = select(draw.groups, names.__contains__)
    chunk_size = chunk_size or _fitting_chunk_size(groups, leaves, shared)

    def run_member(weights: dict[int, Tensor], entries: dict[int, Tensor]) -> Any:
        named = {names[draw.params[leaf]]: weight for leaf, weight in weights.items()}
        args, kwargs = rebuild([entries.get(i, x) for i, x in enumerate(leaves)])
        return torch.func.functional_call(wrapper, named, (args, kwargs))

    def run_chunk(part: slice) -> Any:
        weights = values(draw.directions, groups, members[part])
        entries = {i: x[part] for i, x in batched.items()}
        # Seeded again for each chunk, so that all members share their dropout masks.
        with evaluator.restoring_buffers(draw), draw.seeded(), interceptor.intercepting(reader):
            return torch.vmap(run_member, randomness="same")(weights, entries)

    evaluator.buffers.add(model)
    interceptor = Interceptor(draw.params, draw.groups)
    reader = _RefusingReader(interceptor)
    try:
        interceptor.assign([reader.alias(source.base) for source in interceptor.sources])
        return in_chunks(run_chunk, len(members), chunk_size)
    except (RuntimeError, ValueError, AssertionError) as error:
        if len(error.args) == 1 and not isinstance(error, torch.OutOfMemoryError):
            error.args = (f"{error}\n{_ADVICE}",)
        raise
    finally:
        interceptor.close()


def _fitting_chunk_size(groups: list[Group], inputs: list[Any], shared: bool) -> int:
    """Returns how many members fit `CHUNK_BYTES`, from a guess at their widest layer's output."""
    params = [param for group in groups for param in group.params]
    width = max(max(param.shape, default=1) for param in params)
    channels = max((len(param) for param in params if param.ndim > 2), default=0)
    outputs = [width]
    for x in inputs:
        if isinstance(x, Tensor) and not x.is_nested:
            shape = x.shape if shared else x.shape[1:]
            outputs.append(width * (shape[:-1] if x.is_floating_point() else shape).numel())
            if x.is_cpu and x.is_floating_point():
                outputs.append(_CONVOLUTION_WEIGHT * channels * shape.numel())
    member_bytes = sum(param.nbytes for param in params) + 4 * max(outputs)
    pairs = CHUNK_BYTES[params[0].device.type] // max(2 * member_bytes, 1)
    return max(2 * pairs, 1)


class _Interruptible(nn.Module):
    """Allows Ctrl-C in the model, but not while `functional_call` swaps its parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: Args, kwargs: Keywords) -> Any:
        with guards.signals_allowed():
            return self.model(*args, **kwargs)


class _RefusingReader(Reader):
    """Refuses the reads that `functional_call` misses, which would see unperturbed weights."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__(interceptor)
        self.thread = threading.get_ident()

    def alias(self, tensor: Tensor) -> Weight:
        return _Unreachable(self, tensor)


class _Unreachable(Weight):
    reader: _RefusingReader

    def value(self) -> Tensor:
        if threading.get_ident() != self.reader.thread:  # which is no part of the call
            return self.base
        raise RuntimeError(
            f"a parameter of shape {list(self.base.shape)} was read other than as an attribute of"
            " the model, as through a list or a kept view, where call() cannot replace it"
        )
