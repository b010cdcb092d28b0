"""Torch's operators in terms of JAX's. Torch decomposes most others into these.

A rule gets the shape and dtype of torch's result, `out`, and then the operator's arguments under
torch's names. Its result is cast to that dtype. The keys are aten's names, or an overload's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

Rule = Callable[..., Any]
_MOST_UNROLLED_ROWS, _MOST_UNROLLED_PRODUCTS = 8, 64


class Checked(NamedTuple):
    """The result of an operator that raises in torch unless `is_valid`."""

    value: Any
    is_valid: Any


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int) and factor == 1 else x * jnp.asarray(factor, x.dtype)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    quotient = lax.div(*jnp.broadcast_arrays(a, b))  # which truncates integers
    return jnp.trunc(quotient) if rounding_mode else quotient


_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    cos cosh exp exp2 expm1 floor floor_divide fmod hypot isinf isnan log log10 log1p log2
    logical_and logical_not logical_or logical_xor maximum minimum reciprocal remainder round
    signbit sin sinh sqrt tan tanh trunc
"""
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAMES.split()},
    **{name: getattr(lax, name) for name in ("erf", "erfc", "neg", "rsqrt")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "mul": jnp.multiply,
    "div": _divide,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "clamp": jnp.clip,
    "relu": lambda x: jnp.maximum(x, 0),
    "sigmoid": lax.logistic,
    "sign": lambda x: (x > 0).astype(int) - (x < 0),
    "where": lambda condition, a, b: jnp.where(condition != 0, a, b),
    "pow": jnp.power,
}


def _pointwise(function: Callable[..., Any]) -> Rule:
    """Computes in the result's dtype, as torch does, unless that is bool."""

    def rule(out: Any, *args: Any, **kwargs: Any) -> Any:
        if out.dtype == bool:  # a number, or a tensor with no axes, does not widen real numbers
            reals = [x.dtype for x in args if jnp.ndim(x) and jnp.issubdtype(x.dtype, jnp.floating)]
            dtype = jnp.result_type(*reals or args)
        else:
            dtype = out.dtype
        return function(*(x if x is None else jnp.asarray(x, dtype) for x in args), **kwargs)

    return rule


def _power(out: Any, x: Any, exponent: Any) -> Any:
    is_whole = isinstance(exponent, (int, float)) and float(exponent).is_integer()
    return x.astype(out.dtype) ** (int(exponent) if is_whole else jnp.asarray(exponent, out.dtype))


def _axes(x: Any, dim: Any) -> Any:
    """Converts torch's `dim`, where an empty list means all axes."""
    if dim is None or not x.ndim:
        return None
    return dim if isinstance(dim, int) else tuple(dim) or None


def _reduction(function: Callable[..., Any], casts: bool = True) -> Rule:
    def rule(out: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return function(x.astype(out.dtype) if casts else x, _axes(x, dim)).reshape(out.shape)

    return rule


def _position(extreme: Callable[..., Any], x: Any, axis: int | None) -> Any:
    """Finds the first NaN, or else the first extreme. JAX's argmax fails on 64 bits without x64."""
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    is_found = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return jnp.where(is_found, lax.broadcasted_iota(np.int32, x.shape, axis), x.shape[axis]).min(
        axis
    )


def _with_indices(name: str) -> Rule:
    return lambda out, *args: (RULES[f"a{name}"](out[0], *args), RULES[f"arg{name}"](out[1], *args))


def _variance(out: Any, x: Any, dim: Any = None, correction: Any = 1, keepdim: bool = False) -> Any:
    return x.var(_axes(x, dim), ddof=1 if correction is None else correction).reshape(out.shape)


def _sort(_: Any, x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(out: Any, x: Any, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return [lax.slice_in_dim(part, 0, k, axis=dim) for part in _sort(out, x, dim, largest)]


def _on_axis(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _on_axis(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


def _split(out: Any, x: Any, _: Any, dim: int = 0) -> Any:
    return jnp.split(x, np.cumsum([part.shape[dim] for part in out[:-1]], dtype=int), dim)


def _join(out: Any, tensors: Any, dim: int = 0) -> Any:
    return jnp.concatenate([x.astype(out.dtype) for x in tensors if x.ndim == out.ndim], dim)


def _reach(sizes: Any, strides: Any, offset: int | None = None) -> Any:
    """Returns the position in memory of a strided view's last element."""
    return (offset or 0) + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def _strided(out: Any, x: Any, sizes: Any, strides: Any, offset: int | None = None) -> Any:
    counts = [axis + 1 for axis in np.indices(sizes, sparse=True)]
    return x.reshape(-1)[np.broadcast_to(_reach(counts, strides, offset), out.shape)]


def _pad(_: Any, x: Any, pad: Any, value: Any = 0) -> Any:
    sides = [(*pad[i : i + 2], 0) for i in range(0, len(pad), 2)]
    return lax.pad(
        x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(sides)) + sides[::-1]
    )


def _is_within(index: Any, low: int, high: int) -> Any:
    return ((index >= low) & (index < high)).all()


def _take(_: Any, x: Any, dim: int, index: Any) -> Checked:
    return Checked(jnp.take(x, index, dim, mode="clip"), _is_within(index, 0, x.shape[dim]))


def _index(_: Any, x: Any, indices: Any) -> Checked:
    flags = [_is_within(i, -size, size) for i, size in zip(indices, x.shape) if i is not None]
    value = x[tuple(slice(None) if index is None else index for index in indices)]
    return Checked(value, jnp.stack(flags).all())


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """Returns the elements that `gather` and `scatter` address."""
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def _gather(_: Any, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Checked:
    return Checked(x[_along(x, dim, index)], _is_within(index, 0, x.shape[dim]))


def _scatter(out: Any, x: Any, dim: int, index: Any, source: Any) -> Checked:
    source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
    value = x.at[_along(x, dim, index)].set(jnp.asarray(source, out.dtype))
    return Checked(value, _is_within(index, 0, x.shape[dim]))


def _put(out: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    first = indices[0]
    if len(indices) == 1 and first.dtype == bool and values.size == 1 and not accumulate:
        return jnp.where(first[(..., *[None] * (x.ndim - first.ndim))], values.reshape(()), x)
    place = x.at[tuple(slice(None) if index is None else index for index in indices)]
    value = (place.add if accumulate else place.set)(values)
    return Checked(value, _index(out, x, indices).is_valid)


def _product(_: Any, a: Any, b: Any) -> Any:
    # On the CPU, XLA's product of many small matrices is slower than a sum of their rows.
    is_plain = jax.default_backend() == "cpu" and a.ndim == b.ndim == 2 and a.dtype == np.float32
    is_small = len(b) <= _MOST_UNROLLED_ROWS or b.size * len(a) <= _MOST_UNROLLED_PRODUCTS
    if is_plain and is_small and b.size:
        return functools.reduce(jnp.add, (a[:, k, None] * b[k] for k in range(len(b))))
    return jnp.matmul(a, b, precision="highest")  # a GPU would round to TF32, and torch does not


def _affine(out: Any, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled(bias, beta) + _scaled(_product(out, a, b), alpha)


def _for_axes(values: Any, count: int) -> list[int]:
    values = np.atleast_1d(values).tolist()
    return values * (count // len(values))


def _convolution(out: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, _, _, groups = settings
    stride, padding, dilation = (_for_axes(v, x.ndim - 2) for v in (stride, padding, dilation))
    options = {"rhs_dilation": dilation, "feature_group_count": groups, "precision": "highest"}
    y = lax.conv_general_dilated(x, weight, stride, [(p, p) for p in padding], **options)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _windows(
    out: Any, x: Any, fill: Any, size: Any, stride: Any, padding: Any, dilation: Any
) -> Any:
    """Returns the elements of a 2-d pooling's windows, on a new first axis."""
    settings = (_for_axes(v, 2) for v in (size, stride or size, padding, dilation))
    for axis, size, stride, padding, dilation in zip((-2, -1), *settings):
        sides = [(0, 0)] * x.ndim
        sides[axis] = padding, padding + stride  # which leaves room for ceil_mode
        x, length = jnp.pad(x, sides, constant_values=fill), (out.shape[axis] - 1) * stride + 1
        firsts = range(0, size * dilation, dilation)
        x = jnp.stack([x[_slice(x, axis, i, i + length, stride)] for i in firsts])
    return x.reshape(-1, *out.shape)


def _max_pool(
    out: Any, x: Any, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> Any:
    return _windows(out[0], x, -math.inf, size, stride, padding, dilation).max(0), None


def _average_pool(
    out: Any,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    rounds_up: bool = False,  # which the output's shape shows
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    total = _windows(out, x, 0, size, stride, padding, 1).sum(0)
    ones = jnp.ones_like(x)
    if counts_padding:
        sides = np.repeat(_for_axes(padding, 2)[::-1], 2).tolist()
        ones, padding = _pad(out, ones, sides, 1), 0
    return total / (divisor or _windows(out, ones, 0, size, stride, padding, 1).sum(0))


def _filled(out: Any, value: Any) -> Any:
    return jnp.broadcast_to(jnp.asarray(value, out.dtype), out.shape)


_RULES: dict[str, Rule] = {
    **{name: _pointwise(function) for name, function in POINTWISE.items()},
    "pow.Tensor_Scalar": _power,
    "getitem": lambda _, results, index: results[index],
    # These change the shape, the dtype or nothing.
    """alias clone detach lift_fresh_copy _to_copy view _unsafe_view squeeze
    unsqueeze""": lambda out, x, *_: x.reshape(out.shape),
    "expand": lambda out, x, *_, implicit=False: _filled(out, x),
    "prims.broadcast_in_dim": lambda out, x, _, axes: lax.broadcast_in_dim(x, out.shape, axes),
    "permute": lambda _, x, axes: x.transpose(axes),
    "flip": lambda _, x, axes: jnp.flip(x, tuple(axes)),
    "repeat": lambda _, x, counts: jnp.tile(x, counts),
    "as_strided": _strided,
    "cat": _join,
    "constant_pad_nd": _pad,
    "split unsafe_split split_with_sizes unsafe_split_with_sizes": _split,
    "slice": lambda _, x, *args: x[_slice(x, *args)],
    "select": lambda _, x, dim, index: x[_on_axis(x, dim, index)],
    "slice_scatter": lambda _, x, new, *args: x.at[_slice(x, *args)].set(new),
    "select_scatter": lambda _, x, new, dim, index: x.at[_on_axis(x, dim, index)].set(new),
    "index _unsafe_index": _index,
    "index_put": _put,
    "index_select": lambda out, x, dim, index: _take(out, x, dim, index.reshape(-1)),
    "embedding": lambda out, table, index, *_: _take(out, table, 0, index),
    "gather": _gather,
    "scatter.src scatter.value": _scatter,
    # These make new tensors.
    """empty empty_like new_empty zeros zeros_like
    new_zeros""": lambda out, *_: _filled(out, 0),
    "ones ones_like new_ones": lambda out, *_: _filled(out, 1),
    "full full_like new_full fill scalar_tensor": lambda out, *args: _filled(out, args[-1]),
    "copy": lambda out, _, source, *__: _filled(out, source),
    "prims.iota": lambda out, length, start, step, **_: start + step * jnp.arange(length),
    # These reduce.
    "sum prims.sum": _reduction(jnp.sum),
    "mean": _reduction(jnp.mean),
    "prod": _reduction(jnp.prod),
    "any": _reduction(jnp.any),
    "all": _reduction(jnp.all),
    "amax max.default": _reduction(jnp.max),
    "amin min.default": _reduction(jnp.min),
    "argmax": _reduction(functools.partial(_position, jnp.max), casts=False),
    "argmin": _reduction(functools.partial(_position, jnp.min), casts=False),
    "max.dim": _with_indices("max"),
    "min.dim": _with_indices("min"),
    "prims.var": _variance,
    "cumsum": lambda out, x, dim: x.astype(out.dtype).cumsum(dim),
    "sort": _sort,
    "topk": _top,
    # These are layers.
    "mm bmm mv dot": _product,
    "addmm": _affine,
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}


def is_beyond_its_rule(node: Any) -> bool:
    """Returns whether a call in an fx graph does something that the rule of its name does not."""
    aten = torch.ops.aten
    if node.target is aten.max_pool2d_with_indices.default:
        return any(user.args[1] == 1 and user.users for user in node.users)  # reads the indices
    if node.target is aten.as_strided.default:
        x = node.all_input_nodes[0].meta["val"]
        return (
            not x.is_contiguous() or x.storage_offset() > 0 or _reach(*node.args[1:]) >= x.numel()
        )
    is_transposed = node.target is aten.convolution.default and node.args[6]
    return bool(is_transposed) or node.target is aten.view.dtype
