"""Lists how to compute torch functions on `Weight`s, for memory="inference" and members()."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx.population import by_rows
from zogx.population.by_rows import Operand
from zogx.population.interception import Args, Keywords, Weight, on_bases

aten = torch.ops.aten


class Handlers(NamedTuple):
    """Holds the ways to compute one torch function on weights. Each returns None if it cannot."""

    lazy: Callable[..., Any] | None = None  # without building the full perturbed weight
    by_rows: Callable[..., Any] | None = None  # for a batch whose rows belong to many members
    only_reads: bool = True  # it neither writes to an argument nor returns a view of one


def lazily(func: Any, args: Args, kwargs: Keywords) -> Any:
    """Computes a function without building the full perturbed weights, or returns None."""
    handlers = HANDLERS.get(func)
    if handlers is None or handlers.lazy is None or "out" in kwargs:
        return None
    result = handlers.lazy(func, *args, **kwargs)
    return result.stand_in() if isinstance(result, Weight) else result


def writes(kwargs: Keywords) -> bool:
    """Returns whether these keywords make a function of `ONLY_READ` write to an argument."""
    return "out" in kwargs or kwargs.get("max_norm") is not None


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Weight) and value.base.ndim == 2


def _ndim(value: Operand) -> int:
    return (value.base if isinstance(value, Weight) else value).ndim


def _add_bias(product: Tensor | None, bias: Operand | None) -> Tensor | None:
    if product is None or bias is None:
        return product
    return bias.add_to(product) if isinstance(bias, Weight) else product + bias.to(product.dtype)


def _linear(_: Any, input: Any, weight: Any, bias: Operand | None = None) -> Tensor | None:
    if not _is_matrix(weight) or isinstance(input, Weight):
        return None
    if bias is None or _ndim(bias) == 1:
        return weight.linear(input, bias)
    return _add_bias(weight.linear(input, None), bias)


def _matmul(_: Any, input: Any = None, other: Any = None, *rest: Any, **options: Any) -> Any:
    return None if rest or options else _product(input, other, None)


def _addmm(_: Any, input: Any, mat1: Any, mat2: Any, *rest: Any, **scales: Any) -> Tensor | None:
    if rest or any(scale != 1 for scale in scales.values()):
        return None
    return _product(mat1, mat2, input)


def _product(a: Any, b: Any, bias: Operand | None) -> Tensor | None:
    """Computes `a @ b + bias` as a linear layer, whichever of the two is the weight."""
    if _is_matrix(b):
        return _linear(None, a, b.transposed(), bias)
    if not isinstance(b, Tensor) or b.layout != torch.strided:
        return None
    product = _linear(None, b.mT if b.ndim > 1 else b, a)
    return _add_bias(product if product is None or b.ndim < 2 else product.mT.contiguous(), bias)


def _embedding(_: Any, input: Any, weight: Any, **options: Any) -> Tensor | None:
    return weight.lookup(input) if _is_matrix(weight) and options.get("max_norm") is None else None


def _aten_embedding(_: Any, weight: Any, indices: Any, *rest: Any, **options: Any) -> Tensor | None:
    return _embedding(None, indices, weight)


def _transpose(_: Any, input: Any, dim0: int = 0, dim1: int = 1) -> Weight | None:
    return input.transposed() if _is_matrix(input) and {dim0, dim1} in _BOTH_AXES else None


def _cast(func: Any, *args: Any, **kwargs: Any) -> Operand | None:
    """Computes a cast such as `to` or `type_as` without the full weight, or returns None."""
    if not isinstance(weight := args[0], Weight):
        return on_bases(func, args, kwargs)
    probe = weight.base.new_empty(0)
    result = on_bases(func, (probe, *args[1:]), kwargs)
    if result is probe:
        return weight if "memory_format" not in kwargs else None
    return weight.cast(result.dtype) if result.device == probe.device else None


def _contiguous(_: Any, weight: Weight, **options: Any) -> Weight | None:
    return weight if not options and weight.base.is_contiguous() else None


def _shaped_like(func: Any, input: Any, other: Any) -> Tensor | None:
    return None if isinstance(input, Weight) else func(input, other.base)


def _functions(names: str, *owners: Any) -> Iterator[Any]:
    for name in names.split():
        yield from (getattr(owner, name) for owner in owners if hasattr(owner, name))


def _for(handlers: Handlers, names: str, *owners: Any) -> dict[Any, Handlers]:
    """Maps the named functions of `owners`, by default torch and Tensor, to the same handlers."""
    return dict.fromkeys(_functions(names, *(owners or (torch, Tensor))), handlers)


def _getters(handlers: Handlers, names: str) -> dict[Any, Handlers]:
    return {prop.__get__: handlers for prop in _functions(names, Tensor)}


_BOTH_AXES = {0, 1}, {0, -1}, {-2, 1}, {-2, -1}
_ELEMENTWISE = """
    add sub subtract mul multiply div divide true_divide pow addcmul addcdiv lerp where maximum
    minimum clamp clip clamp_min clamp_max lt le gt ge neg abs exp expm1 log log1p sqrt rsqrt square
    reciprocal sin cos tanh sigmoid relu
    __rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __neg__ __abs__ __lt__ __le__ __gt__ __ge__
"""
_VIEW = Handlers(by_rows=by_rows.derived, only_reads=False)

HANDLERS: dict[Any, Handlers] = {
    F.linear: Handlers(_linear, by_rows.linear),
    F.embedding: Handlers(_embedding),
    **_for(Handlers(_addmm, by_rows.addmm), "addmm"),
    **_for(Handlers(_matmul, by_rows.matmul), "matmul __matmul__ mm mv"),
    aten.addmm.default: Handlers(_addmm),
    aten.mm.default: Handlers(_matmul),
    aten.mv.default: Handlers(_matmul),
    aten.embedding.default: Handlers(_aten_embedding),
    **_for(_VIEW._replace(lazy=_transpose), "t transpose"),
    **_getters(_VIEW._replace(lazy=_transpose), "T mT"),
    **_for(_VIEW._replace(lazy=_cast), "to type_as float double half bfloat16", Tensor),
    **_for(_VIEW._replace(lazy=_contiguous), "contiguous", Tensor),
    **_for(_VIEW._replace(lazy=lambda _, weight: weight), "detach"),
    **_getters(_VIEW._replace(lazy=lambda _, weight: weight), "data"),
    **_for(_VIEW._replace(lazy=_shaped_like), "view_as reshape_as"),
    **_for(_VIEW, "view reshape flatten unflatten squeeze unsqueeze permute narrow"),
    **_for(_VIEW, "chunk split unbind __getitem__"),
    **_for(Handlers(by_rows=by_rows.expand, only_reads=False), "expand broadcast_to"),
    **_for(Handlers(_shaped_like, by_rows.expand_as, only_reads=False), "expand_as"),
    Tensor.repeat: Handlers(by_rows=by_rows.repeat),
    **_for(Handlers(by_rows=by_rows.elementwise), _ELEMENTWISE),
    **_for(Handlers(by_rows=by_rows.elementwise), "softplus", F),
    **_for(Handlers(by_rows=by_rows.elementwise, only_reads=False), "broadcast_tensors"),
    **_for(Handlers(by_rows=by_rows.in_place, only_reads=False), "add_ sub_ mul_ div_", Tensor),
    **_for(Handlers(by_rows=by_rows.layer_norm), "layer_norm", torch, F),
    **_for(Handlers(by_rows=by_rows.rms_norm), "rms_norm", torch, F),
    **_for(Handlers(by_rows=by_rows.channel_norm), "group_norm batch_norm instance_norm", F),
    **_for(Handlers(by_rows=by_rows.prelu), "prelu"),
    **_for(Handlers(by_rows=by_rows.convolution), "conv1d conv2d conv3d", torch),
    **_for(Handlers(by_rows=by_rows.convolution), "conv_transpose1d conv_transpose2d", torch),
    **_for(Handlers(by_rows=by_rows.convolution), "conv_transpose3d", torch),
    **_for(Handlers(by_rows=by_rows.cell), "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", torch),
    **_for(Handlers(by_rows=by_rows.recurrent), "lstm gru rnn_tanh rnn_relu", torch),
    F.multi_head_attention_forward: Handlers(by_rows=by_rows.attention),
}
ONLY_READ = {func for func, handlers in HANDLERS.items() if handlers.only_reads}
