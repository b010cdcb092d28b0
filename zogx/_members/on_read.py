"""memory="inference": each operator that reads a parameter gets the member's value instead."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree

from zogx._members.tiles import TILED
from zogx._members.weights import MemberWeights
from zogx._search.directions import Directions
from zogx._update.fused import Group

# These read a tensor's memory without an operator.
_DIRECT_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__),
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor),
}


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _is_composite(func: Any) -> bool:
    """In C++. Torch's decompositions in Python are for tracing, and do not count."""
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    )


def _holds_a_weight(weights: MemberWeights, value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(weights.find(value))
    return isinstance(value, (list, tuple)) and any(_holds_a_weight(weights, v) for v in value)


class _Operators(_python_dispatch.TorchDispatchMode):
    def __init__(self, weights: MemberWeights) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weights, kwargs = self.weights, kwargs or {}
        if not _holds_a_weight(weights, (*args, *kwargs.values())):
            return func(*args, **kwargs)
        # Under torch.inference_mode, operators such as linear and reshape arrive whole.
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)  # it reads no element
        if func._schema.is_mutable:
            self._refuse_writes(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            if func in TILED and (result := TILED[func](weights, *args, **kwargs)) is not None:
                return result
            args, kwargs = _pytree.tree_map_only(Tensor, weights.value, (args, kwargs))
        return func(*args, **kwargs)

    def _refuse_writes(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for argument, value in itertools.zip_longest(func._schema.arguments, args):
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written and _holds_a_weight(self.weights, kwargs.get(argument.name, value)):
                raise RuntimeError(
                    f"{func} would write to a parameter inside a member, which memory='inference'"
                    " could not undo; use memory='copy'"
                )


class _DirectReads(TorchFunctionMode):
    def __init__(self, weights: MemberWeights) -> None:
        super().__init__()
        self.weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIRECT_READS and _holds_a_weight(self.weights, args):
            with _python_dispatch._disable_current_modes():
                args = _pytree.tree_map_only(Tensor, self.weights.value, args)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def perturbing_reads(
    directions: Directions, groups: Sequence[Group], member: int
) -> Iterator[None]:
    weights = MemberWeights(directions, groups, member)
    caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # its cache would be a copy of the weights
        with _DirectReads(weights), _Operators(weights):
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
    if not weights.reads:
        raise RuntimeError(
            f"member {member} ended, and no torch operator on this thread read a parameter, so its"
            " loss is not the member's. CUDA graphs, other threads and copies of the weights need"
            " memory='copy'."
        )
