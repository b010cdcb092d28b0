"""Operators that torch does not decompose, or only by reading values, in terms of simpler ones.

The tracer runs these on real tensors, and follows the operators that they call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._control.draws import require
from zogx._control.kernel.graph import UnsupportedError

aten = torch.ops.aten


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
        if reduce not in (None, "add"):
            raise UnsupportedError(f"has no rule for reduce={reduce!r}")
        new = (
            new[tuple(map(slice, index.shape))] if isinstance(new, Tensor) else x.new_full((), new)
        )
        return aten.index_put(x, _along(index, dim), new, accumulate or bool(reduce))

    return scatter


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index >= 0, "an index is negative")
    return aten.index(x, [None] * (dim % x.ndim) + [index.reshape(-1)])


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
    a, b, places = x[..., :, None], x[..., None, :], _positions(x, -1)
    is_less = (b > a) | ((b != b) & (a == a)) if descending else (b < a) | ((a != a) & (b == b))
    is_equal = (a == b) | ((a != a) & (b != b))
    ranks = (is_less | (is_equal & (places < places[:, None]))).float().sum(-1)
    order = ((ranks[..., None, :] == places[:, None]) * places.float()).sum(-1).long()
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _top(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k) for part in _sort(x, dim, largest))


def _search(table: Tensor, x: Any, right: bool = False, side: Any = None, **how: Any) -> Tensor:
    if how.get("sorter") is not None:
        raise UnsupportedError("has no rule for a sorter")
    x = torch.as_tensor(x, device=table.device)[..., None]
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


def _distances(a: Tensor, b: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    return _norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    axes = list(range(-len(shape), 0))
    x = x - x.mean(axes, True)
    x = x * ((x * x).mean(axes, True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting. Returns the solution, the pivots and the swaps' sign."""
    size, outer = a.shape[-1], torch.broadcast_tensors(a[..., 0, 0], b[..., :1, :1].sum((-1, -2)))
    rows = list(torch.cat([x.expand(*outer[0].shape, -1, -1) for x in (a, b)], -1).unbind(-2))
    sign, pivots = torch.ones_like(rows[0][..., :1]), []
    for i in range(size):
        for j in range(i + 1, size):
            swaps = rows[j][..., :1].abs() > rows[i][..., :1].abs()
            rows[i], rows[j] = rows[j].where(swaps, rows[i]), rows[i].where(swaps, rows[j])
            sign = (-sign).where(swaps, sign)
        pivots.append(pivot := rows[i][..., :1])
        own = rows[i][..., 1:] / pivot.where(pivot != 0, 1)
        rows = [own if j == i else row[..., 1:] - row[..., :1] * own for j, row in enumerate(rows)]
    return torch.stack(rows, -2), torch.cat(pivots, -1), sign[..., 0]


def _solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    if not left:
        return _solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    solution, pivots, _ = _eliminate(a, b[..., None] if is_vector else b)
    require(pivots != 0, "a matrix is singular")
    return solution[..., 0] if is_vector else solution


def _inverse(a: Tensor) -> Tensor:
    return _solve(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a))


def _determinant(a: Tensor) -> Tensor:
    _, pivots, sign = _eliminate(a, a[..., :0])
    return pivots.prod(-1) * sign


REWRITES: dict[str, Callable[..., Any]] = {
    "gather": lambda x, dim, index, sparse_grad=False: aten.index(x, _along(index, dim)),
    "index_select": _index_select,
    "embedding": lambda table, index, *_: _index_select(table, 0, index).view(*index.shape, -1),
    "take": lambda x, index: x.reshape(-1)[index],
    "scatter": _scatter(accumulate=False),
    "scatter_add": _scatter(accumulate=True),
    "one_hot": _one_hot,
    "argmax": _position_of(torch.amax),
    "argmin": _position_of(torch.amin),
    "max": _with_position(torch.amax, torch.maximum),
    "min": _with_position(torch.amin, torch.minimum),
    "cumsum": _running(torch.add),
    "cumprod": _running(torch.mul),
    "sort": _sort,
    "topk": _top,
    "searchsorted": _search,
    "bucketize": lambda x, table, **how: _search(table, x, **how),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "cdist": _distances,
    "linalg_cross": _cross,
    "mm": lambda a, b: torch.bmm(a[None], b[None])[0],
    "mv": lambda a, b: torch.mm(a, b[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "layer_norm": _layer_norm,
    "linalg_solve": _solve,
    "linalg_inv": _inverse,
    "linalg_det": _determinant,
}
