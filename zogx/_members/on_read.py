"""memory="inference": each operator that reads a parameter gets the member's value instead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zogx._base import interrupts, torch_private
from zogx._base.torch_private import pytree
from zogx._members.evaluator import Draw, Evaluator
from zogx._members.tiles import TILED
from zogx._members.weights import MemberWeights

# These read a tensor's memory without an operator.
_DIRECT_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__),
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor),
}


def _holds_a_weight(weights: MemberWeights, value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(weights.find(value))
    return isinstance(value, (list, tuple)) and any(_holds_a_weight(weights, v) for v in value)


class _Operators(torch_private.DispatchMode):
    def __init__(self, weights: MemberWeights) -> None:
        super().__init__()
        self.weights = weights

    @interrupts.shelter
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interrupts.exposed()
        weights, kwargs = self.weights, kwargs or {}
        if not _holds_a_weight(weights, (*args, *kwargs.values())):
            return func(*args, **kwargs)
        # Under torch.inference_mode, operators such as linear and reshape arrive whole.
        if decomposed := torch_private.decomposition(func):
            with self:
                return decomposed(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)  # it reads no element
        self._refuse_writes(func, args, kwargs)
        with torch_private.without_torch_function():
            if func in TILED and (result := TILED[func](weights, *args, **kwargs)) is not None:
                return result
            args, kwargs = pytree.tree_map_only(Tensor, weights.value, (args, kwargs))
        return func(*args, **kwargs)

    def _refuse_writes(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for at, name in torch_private.written_arguments(func):
            if _holds_a_weight(self.weights, args[at] if at < len(args) else kwargs.get(name)):
                raise RuntimeError(
                    f"{func} would write to a parameter inside a member, which memory='inference'"
                    " could not undo; use memory='copy'"
                )


class _DirectReads(TorchFunctionMode):
    def __init__(self, weights: MemberWeights) -> None:
        super().__init__()
        self.weights = weights

    @interrupts.shelter
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIRECT_READS and _holds_a_weight(self.weights, args):
            with torch_private.without_dispatch_modes():
                args = pytree.tree_map_only(Tensor, self.weights.value, args)
        return func(*args, **(kwargs or {}))


class OnReadEvaluator(Evaluator):
    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        if member < draw.directions.method.baseline:
            yield
            return
        weights = MemberWeights(draw.directions, draw.groups, member)
        caching = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # its cache would be a copy of the weights
            with _DirectReads(weights), _Operators(weights):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
        if not weights.reads:
            raise RuntimeError(
                f"member {member} ended, and no torch operator on this thread read a parameter, so"
                " its loss is not the member's. CUDA graphs, other threads and copies of the"
                " weights need memory='copy'."
            )
