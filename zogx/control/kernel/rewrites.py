"""Operators that torch does not decompose, or only by reading values, in terms of simpler ones.

The tracer runs these on real tensors, and follows the operators that they call. It gives their
results the shapes and dtypes of torch's. A key is an operator's name, or that of one overload.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx.control.draws import require
from zogx.control.kernel.graph import UnsupportedError

aten = torch.ops.aten
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("sum", "mean"), torch.add),
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


def _positions(x: Tensor, dim: int) -> Tensor:
    """Returns 0, 1, 2 and so on along one axis of x."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (~dim % x.ndim))


def _along(index: Tensor, dim: int) -> list[Tensor]:
    """Returns the indices of `gather` and `scatter` as those of `index`."""
    require(index >= 0, "an index is negative")
    dim %= index.ndim
    return [index if axis == dim else _positions(index, axis) for axis in range(index.ndim)]


def _scatter(accumulate: bool) -> Callable[..., Tensor]:
    def scatter(x: Tensor, dim: int, index: Tensor, new: Any, reduce: str | None = None) -> Tensor:
        new = new if isinstance(new, Tensor) else x.new_full(index.shape, new)
        if reduce == "multiply":
            return _scatter_reduce(x, dim, index, new, "prod")
        new = new[tuple(map(slice, index.shape))]
        return aten.index_put(x, _along(index, dim), new, accumulate or bool(reduce))

    return scatter


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """Takes the entries along `dim` one after another, and counts how many each element has had."""
    counts = torch.full_like(x, include_self, dtype=torch.int64)
    new = new[tuple(map(slice, index.shape))]
    for places, values in zip(index.split(1, dim), new.split(1, dim)):
        combined = _REDUCTIONS[reduce](x.gather(dim, places), values)
        x = x.scatter(dim, places, combined.where(counts.gather(dim, places) > 0, values))
        counts = counts.scatter_add(dim, places, torch.ones_like(places, dtype=torch.int64))
    if reduce != "mean":
        return x
    return x.div(counts.clamp_min(1), rounding_mode=None if x.is_floating_point() else "floor")


def _on_axis(x: Tensor, dim: int, index: Tensor) -> list[Tensor | None]:
    """Returns the indices of `index_select` and its kin as those of `index`."""
    require(index >= 0, "an index is negative")
    return [*[None] * (dim % x.ndim), index.reshape(-1)]


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, _on_axis(x, dim, index))


def _index_add(x: Tensor, dim: int, index: Tensor, new: Tensor, alpha: Any = 1) -> Tensor:
    return aten.index_put(x, _on_axis(x, dim, index), new if alpha == 1 else new * alpha, True)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    value = value if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index.reshape(-1)], value.to(x.dtype))


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UnsupportedError("has a size that depends on values; give num_classes")
    require((x >= 0) & (x < num_classes), "a class is out of range")
    return (x[..., None] == torch.arange(num_classes, device=x.device)).long()


def _position_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The first of equal elements wins, and a NaN wins over all."""

    def position(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        x, dim = (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim)
        is_best = (x == extreme(x, dim, True)) | (x != x)
        places = _positions(x, dim).to(torch.float32)  # which takes half the registers
        return places.where(is_best, math.inf).amin(dim, keepdim).long()

    return position


def _with_position(extreme: Callable[..., Tensor], of_two: Any) -> Callable[..., Any]:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return of_two(x, dim)
        if dim is None:
            return extreme(x)
        return extreme(x, dim, keepdim), _position_of(extreme)(x, dim, keepdim)

    return reduce


def _running(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def running(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        first, *rest = x.to(dtype or (x.dtype if x.is_floating_point() else torch.long)).unbind(dim)
        results = [first]
        for part in rest:
            results.append(combine(results[-1], part))
        return torch.stack(results, dim)

    return running


def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Counts the elements that come before each. It is stable, and NaN is the greatest."""
    x = x.movedim(dim, -1)
    places = _positions(x, -1).float()  # which takes half the registers
    ranks = order = torch.zeros_like(x, dtype=torch.float32)
    for place, other in enumerate(x.split(1, -1)):
        a, b = (x, other) if descending else (other, x)
        is_less, is_greater = ((u < v) | ((v != v) & (u == u)) for u, v in ((a, b), (b, a)))
        ranks = ranks + (is_less | (~is_greater & (places > place)))
    for place, rank in enumerate(ranks.split(1, -1)):
        order = order.masked_fill(rank == places, place)
    order = order.long()
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _top(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k) for part in _sort(x, dim, largest))


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(part.select(dim, k - 1) for part in _sort(x, dim))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """A NaN among the elements is their median."""
    (middle, place), (most, first) = _kth(x, (x.shape[dim] + 1) // 2, dim), x.max(dim)
    return most.where(most != most, middle), first.where(most != most, place)


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """The last of equal elements wins, and a NaN wins over all."""

    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        first, *rest = x.unbind(dim)
        values, places = [first], [torch.zeros_like(first, dtype=torch.int64)]
        for place, part in enumerate(rest, 1):
            wins = beats(part, values[-1]) | (part != part)
            values.append(part.where(wins, values[-1]))
            places.append(places[-1].masked_fill(wins, place))
        return torch.stack(values, dim), torch.stack(places, dim)

    return running


def _search(table: Tensor, x: Any, right: bool = False, side: Any = None, **how: Any) -> Tensor:
    if how.get("sorter") is not None:
        raise UnsupportedError("has no rule for a sorter")
    x = x[..., None] if isinstance(x, Tensor) else x
    if isinstance(x, Tensor) and x.dtype != table.dtype:
        x = x.to(torch.result_type(x[..., 0], table))
    table = table if table.ndim == 1 else table[..., None, :]
    return (~(table > x if right or side == "right" else table >= x)).sum(-1)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if ord == 0:
        return (x != 0).sum(dim, keepdim, dtype=x.dtype)
    return (x if ord == 2 else x.abs()).pow(ord).sum(dim, keepdim).pow(1 / ord)


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    count = x.numel() // max(total.numel(), 1)
    return total / max(count - (1 if correction is None else correction), 0)


def _deviation(*args: Any, **kwargs: Any) -> Tensor:
    return _variance(*args, **kwargs).sqrt()


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, dim=None, **how: (spread(x, dim, **how), x.mean(dim))


REWRITES: dict[str, Callable[..., Any]] = {
    "gather": lambda x, dim, index, sparse_grad=False: aten.index(x, _along(index, dim)),
    "index_select": _index_select,
    "embedding": lambda table, index, *_: _index_select(table, 0, index),
    "take": lambda x, index: x.reshape(-1)[index],
    "scatter": _scatter(accumulate=False),
    "scatter_add": _scatter(accumulate=True),
    "scatter_reduce": _scatter_reduce,
    "index_add": _index_add,
    "index_copy": lambda x, dim, index, new: aten.index_put(x, _on_axis(x, dim, index), new),
    "index_fill": _index_fill,
    "one_hot": _one_hot,
    "argmax": _position_of(torch.amax),
    "argmin": _position_of(torch.amin),
    "max": _with_position(torch.amax, torch.maximum),
    "min": _with_position(torch.amin, torch.minimum),
    "cumsum": _running(torch.add),
    "cumprod": _running(torch.mul),
    "sort": _sort,
    "topk": _top,
    "kthvalue": _kth,
    "median.dim": _median,
    "median.default": lambda x: _median(x.reshape(-1), 0)[0],
    "cummax": _running_extreme(torch.ge),
    "cummin": _running_extreme(torch.le),
    "logcumsumexp": _running(torch.logaddexp),
    "searchsorted": _search,
    "bucketize": lambda x, table, **how: _search(table, x, **how),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": _with_mean(_variance),
    "std_mean.correction": _with_mean(_deviation),
}
