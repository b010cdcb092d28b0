"""memory="inference": each function that reads a parameter gets the member's value instead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._utils import torch_private
from zogx.population import operators, stand_ins, tiles
from zogx.population.addresses import Source
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import DIRECT_READS, Interceptor, read_directly
from zogx.population.stand_ins import Args, Keywords, Reader, StandIn, Weight
from zogx.population.weights import MemberWeights, bundles_of

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _MemberWeight(Weight):
    reader: _MemberReader

    def __init__(self, reader: _MemberReader, base: Tensor, source: Source | None = None) -> None:
        """`source` is given if this is the whole of a parameter."""
        self.reader, self.base, self.source = reader, base, source
        self.is_large = tiles.is_large(base)

    def value(self) -> Tensor:
        weights = self.reader.weights
        if weights is None:  # a view has outlived its member
            return self.base
        return weights.whole(self.source) if self.source else weights.value(self.base)

    def address(self) -> int:
        weights, base = self.reader.weights, self.base
        if weights is None:
            return base.data_ptr()
        key = base.data_ptr(), base.dtype, base.shape, base.stride()
        if key not in weights.pinned:
            weights.pinned[key] = self.value()
        return weights.pinned[key].data_ptr()

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor | None:
        if not (self.is_large and self.reader.weights):
            return None
        bias = bias.value() if isinstance(bias, Weight) else bias
        return tiles.linear(self.reader.weights, x, self.base, bias)

    def lookup(self, indices: Tensor) -> Tensor | None:
        weights = self.reader.weights
        return tiles.lookup(weights, self.base, indices) if weights else None

    def transposed(self) -> Weight:
        return _MemberWeight(self.reader, self.base.t())

    def stand_in(self) -> Tensor:
        tensor = self.base.as_subclass(StandIn)
        tensor.zogx_weight = self
        return tensor


class _MemberReader(Reader):
    def __init__(self, interceptor: Interceptor) -> None:
        self.interceptor = interceptor
        self.weights: MemberWeights | None = None

    def alias(self, tensor: Tensor) -> Weight:
        return _MemberWeight(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        # With gradients, autograd has to see the stand-ins, so that it keeps no member's values.
        only_reads = func in operators.ONLY_READ and not (kwargs and operators.writes(kwargs))
        if only_reads and not torch.is_grad_enabled():
            if func is not F.embedding and (values := self._small(args)):
                return func(*values, **kwargs)
            return self.interceptor.answer(self, _read, func, args, kwargs)
        if func in DIRECT_READS:
            return self.interceptor.answer(self, read_directly, func, args, kwargs)
        if func == _SET_DATA and isinstance(args[0], StandIn) and self.weights:
            if args[1] is args[0]:  # as in a model.to() that changes nothing
                return None
            raise _written("an assignment to .data, as in model.double(),")
        return stand_ins.through_operators(func, args, kwargs)

    def _small(self, args: Args) -> Args | None:
        """The arguments with the member's values, if all that they need is a small weight's value.

        That is so for most reads, and the general way takes twice as long.
        """
        weights, values = self.weights, None
        if weights is None or self.interceptor.checks_every_operator:
            return None
        for i, x in enumerate(args):
            if issubclass(type(x), StandIn):
                weight = x.zogx_weight
                if weight.reader is not self or weight.is_large or not weight.source:
                    return None
                values = values or list(args)
                values[i] = weights.whole(weight.source)
        return values

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.weights is None or stand_ins.reads_no_element(func):
            return stand_ins.on_bases(func, args, kwargs)
        if func.is_view:
            views = stand_ins.on_bases(func, args, kwargs)
            return torch_private.pytree.tree_map_only(Tensor, self._stand_in, views)
        # cuDNN's recurrent layers read their weights from a tensor that they make of the storage.
        args = [self.alias(x) if self._is_alias(x) else x for x in args]
        for at, name in torch_private.written_arguments(func):
            if stand_ins.first_of(Weight, [args[at] if at < len(args) else kwargs.get(name)]):
                raise _written(func)
        return _read(func, args, kwargs)

    def _is_alias(self, x: Any) -> bool:
        return type(x) is Tensor and bool(self.interceptor.addresses.find(x))

    def _stand_in(self, view: Tensor) -> Tensor:
        return self.alias(view).stand_in()


def _read(func: Any, args: Args, kwargs: Keywords) -> Any:
    result = operators.thin(func, args, kwargs)
    return stand_ins.on_values(func, args, kwargs) if result is None else result


def _written(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} would write to a parameter inside a member, which memory='inference' could not"
        " undo; use memory='copy'"
    )


class OnReadEvaluator(Evaluator):
    _reader: _MemberReader | None = None

    def prepare(self, draw: Draw) -> None:
        interceptor = Interceptor(draw.params, draw.groups)
        reader = self._reader = _MemberReader(interceptor)
        self._bundles = bundles_of(draw.directions, interceptor.groups)
        interceptor.assign(
            [_MemberWeight(reader, source.base, source) for source in interceptor.sources]
        )

    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        reader = self._reader
        assert reader is not None
        weights = reader.weights = MemberWeights(
            draw.directions, reader.interceptor, self._bundles, member
        )
        try:
            with reader.interceptor.eagerly(reader, reader.alias, self.warn_once):
                yield
        finally:
            reader.weights = None
        if not weights.reads and not weights.is_baseline:
            raise RuntimeError(
                f"member {member} ended, and no torch operator read a parameter, so its loss is not"
                " the member's. CUDA graphs and copies of the weights need memory='copy'."
            )

    def restore(self) -> None:
        if self._reader:
            self._reader.interceptor.close()
        self._reader, self._bundles = None, {}
