"""vmap over members, each of which computes what it would alone, dropout masks included.

Torch's own rules fall short of that for two operators on a GPU. Its fused dropout becomes a
`bernoulli_`, which draws another mask. Its fused attention mishandles masks and refuses dropout.
Other operators call these two from C++, so their rules are registered with the dispatcher. That
costs the remaining operators nothing, and outside of `over_members` the rules defer to torch's.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._utils import random_state, torch_private

_MAX_BATCH = 65535  # fused attention puts the batch on an axis of CUDA's grid

# The level of the vmap that `over_members` is running on this thread, or 0.
_level = contextvars.ContextVar("level", default=0)
_libraries: list[torch.library.Library] = []
_registering = threading.Lock()


def over_members(function: Callable[..., Any], *inputs: Any) -> Any:
    """Maps the function over axis 0 of the inputs. All members share their random draws."""
    if not _gpu_in_use():
        return torch.vmap(function, randomness="same")(*inputs)
    _register_rules()

    def with_rules(*member: Any) -> Any:
        token = _level.set(torch_private.functorch.current_level())
        try:
            return function(*member)
        finally:
            _level.reset(token)

    return torch.vmap(with_rules, randomness="same")(*inputs)


def _gpu_in_use() -> bool:
    return torch.cuda.is_initialized()


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _register_rules() -> None:
    with _registering:
        if not _libraries:
            library = torch.library.Library("aten", "IMPL")
            _register(library, torch.ops.aten.native_dropout.default, _dropout)
            _register(library, torch.ops.aten.scaled_dot_product_attention.default, _attention)
            _libraries.append(library)


def _register(library: torch.library.Library, operator: Any, rule: Callable[..., Any]) -> None:
    """Registers a vmap rule. It runs outside of the vmap, where torch picks its eager kernels."""
    original = torch.library.get_kernel(operator, torch_private.TRANSFORM_ENTRY_KEY)

    @torch_private.uncompiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        level = _level.get()
        if level != torch_private.functorch.maybe_current_level() or not _on_gpu(args[0]):
            return original.call_boxed(keys, *args, **kwargs)
        with torch_private.outside_innermost_transform():
            return rule(level, *args, **kwargs)

    library.impl(operator, kernel, torch_private.TRANSFORM_ENTRY_KEY, with_keyset=True)


def _members_of(tensor: Tensor, level: int) -> Tensor | None:
    """Returns every member's value along axis 0, or None if they share one."""
    plain, axis = torch_private.unwrap_batched(tensor, level)
    return None if axis is None else plain.movedim(axis, 0)


def _dropout(level: int, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    members = _members_of(input, level)
    if members is None:
        return torch.native_dropout(input, p, train)
    # The kernel's mask depends on the input's layout. Gaps that only hold the other members, as
    # after a convolution, are not there when a member runs alone, and a clone closes them.
    dense = torch.empty_like(members, device="meta").stride() == members.stride()
    _, mask = torch.native_dropout(members[0].clone() if dense else members[0], p, train)
    scale = 1.0 if train is False or p == 1 else 1 / (1 - p)
    return torch_private.add_batch_axis((members * mask).mul_(scale), 0, level), mask


def _attention(
    level: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    attend = functools.partial(
        F.scaled_dot_product_attention, dropout_p=dropout_p, is_causal=is_causal, **options
    )
    operands: list[Any] = [query, key, value] if mask is None else [query, key, value, mask]
    own = [_members_of(operand, level) for operand in operands]
    count = next((len(members) for members in own if members is not None), None)
    if count is None:
        return attend(*operands)
    stacks = [
        operand.expand(count, *operand.shape) if members is None else members
        for operand, members in zip(operands, own)
    ]
    output = _one_by_one(attend, stacks) if dropout_p else _as_one_batch(attend, stacks)
    return torch_private.add_batch_axis(output, 0, level)


def _one_by_one(attend: Callable[..., Tensor], stacks: list[Tensor]) -> Tensor:
    """Runs attention for one member after another, so that each draws the same dropout mask."""
    random = random_state.RandomState(random_state.generators_for(stacks))
    outputs = []
    for operands in zip(*stacks):
        random.restore()
        outputs.append(attend(*operands))
    # Each keeps its order in memory, on which the mask of a later dropout depends.
    first = outputs[0]
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    stacked = torch.stack([output.permute(order) for output in outputs])
    return stacked.movedim(list(range(1, stacked.ndim)), [axis + 1 for axis in order])


def _as_one_batch(attend: Callable[..., Tensor], stacks: list[Tensor]) -> Tensor:
    """Runs attention for all members at once, by folding their axis into its batch axis."""
    count, ndim = len(stacks[0]), max(stack.ndim for stack in stacks[:3])
    # As [member, batch, head, row, column], where an operand has fewer axes.
    stacks = [stack[(slice(None), *[None] * (max(ndim, 5) - stack.ndim))] for stack in stacks]
    (batch,) = torch.broadcast_shapes(*(stack.shape[1:2] for stack in stacks[:3]))
    stacks = [stack.expand(count, batch, *stack.shape[2:]) for stack in stacks]
    step = max(_MAX_BATCH // max(batch, 1), 1)
    parts = [
        attend(*(stack[start : start + step].flatten(0, 1) for stack in stacks))
        for start in range(0, count, step)
    ]
    output = (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, (count, batch))
    return output.flatten(0, output.ndim - ndim)
