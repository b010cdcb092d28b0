"""Writes operators in terms of simpler ones, where torch's own decompositions will not do.

Some of those are missing, some read tensors' values, and those of the common layers import sympy,
which takes longer than compiling a kernel. The tracer runs these functions on real tensors, follows
the operators that they call, and gives each result the shape and dtype of the original operator's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from zogx.control.draws import require
from zogx.control.kernel.graph import UnsupportedError
from zogx.population.by_rows import CELLS, unrolled

aten = torch.ops.aten
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("sum", "mean"), torch.add),
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


# Indexing, sorting and reductions


def _positions(x: Tensor, dim: int) -> Tensor:
    """Returns 0, 1, 2 and so on along one axis of x."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (~dim % x.ndim))


def _gather_indices(index: Tensor, dim: int) -> list[Tensor]:
    """Converts the index of `gather` or `scatter` to the indices that `aten.index` takes."""
    require(index >= 0, "an index is negative")
    dim %= index.ndim
    return [index if axis == dim else _positions(index, axis) for axis in range(index.ndim)]


def _scatter(accumulate: bool) -> Callable[..., Tensor]:
    def scatter(x: Tensor, dim: int, index: Tensor, new: Any, reduce: str | None = None) -> Tensor:
        new = new if isinstance(new, Tensor) else x.new_full(index.shape, new)
        if reduce == "multiply":
            return _scatter_reduce(x, dim, index, new, "prod")
        new = new[tuple(map(slice, index.shape))]
        return aten.index_put(x, _gather_indices(index, dim), new, accumulate or bool(reduce))

    return scatter


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """Scatters one slice along `dim` at a time, and counts the values that each element gets."""
    counts = torch.full_like(x, include_self, dtype=torch.int64)
    new = new[tuple(map(slice, index.shape))]
    for places, values in zip(index.split(1, dim), new.split(1, dim)):
        combined = _REDUCTIONS[reduce](x.gather(dim, places), values)
        x = x.scatter(dim, places, combined.where(counts.gather(dim, places) > 0, values))
        counts = counts.scatter_add(dim, places, torch.ones_like(places, dtype=torch.int64))
    if reduce != "mean":
        return x
    return x.div(counts.clamp_min(1), rounding_mode=None if x.is_floating_point() else "floor")


def _select_indices(x: Tensor, dim: int, index: Tensor) -> list[Tensor | None]:
    """Converts the index of `index_select`, `index_add` or `index_copy` for `aten.index`."""
    require(index >= 0, "an index is negative")
    return [*[None] * (dim % x.ndim), index.reshape(-1)]


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, _select_indices(x, dim, index))


def _index_add(x: Tensor, dim: int, index: Tensor, new: Tensor, alpha: Any = 1) -> Tensor:
    return aten.index_put(
        x, _select_indices(x, dim, index), new if alpha == 1 else new * alpha, True
    )


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    value = value if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index.reshape(-1)], value.to(x.dtype))


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UnsupportedError("has a size that depends on values; give num_classes")
    require((x >= 0) & (x < num_classes), "a class is out of range")
    return (x[..., None] == torch.arange(num_classes, device=x.device)).long()


def _position_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes argmax or argmin. The first of equal elements wins, and a NaN wins over all."""

    def position(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        x, dim = (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim)
        is_best = (x == extreme(x, dim, True)) | (x != x)
        places = _positions(x, dim).to(torch.float32)  # half the registers of int64
        return places.where(is_best, math.inf).amin(dim, keepdim).long()

    return position


def _with_position(extreme: Callable[..., Tensor], elementwise: Any) -> Callable[..., Any]:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return elementwise(x, dim)
        if dim is None:
            return extreme(x)
        return extreme(x, dim, keepdim), _position_of(extreme)(x, dim, keepdim)

    return reduce


def _cumulative(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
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
    """Sorts by counting the elements that come before each. It is stable; NaN is greatest."""
    x = x.movedim(dim, -1)
    places = _positions(x, -1).float()  # half the registers of int64
    ranks = order = torch.zeros_like(x, dtype=torch.float32)
    for place, other in enumerate(x.split(1, -1)):
        a, b = (x, other) if descending else (other, x)
        is_less, is_greater = ((u < v) | ((v != v) & (u == u)) for u, v in ((a, b), (b, a)))
        ranks = ranks + (is_less | (~is_greater & (places > place)))
    for place, rank in enumerate(ranks.split(1, -1)):
        order = order.masked_fill(rank == places, place)
    order = order.long()
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k) for part in _sort(x, dim, largest))


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(part.select(dim, k - 1) for part in _sort(x, dim))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Returns the median and its position. A NaN among the elements is their median."""
    middle, place = _kthvalue(x, (x.shape[dim] + 1) // 2, dim)
    maximum, argmax = x.max(dim)
    return maximum.where(maximum != maximum, middle), argmax.where(maximum != maximum, place)


def _cumulative_extreme(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """Makes cummax or cummin. The last of equal elements wins, and a NaN wins over all."""

    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        first, *rest = x.unbind(dim)
        values, places = [first], [torch.zeros_like(first, dtype=torch.int64)]
        for place, part in enumerate(rest, 1):
            wins = beats(part, values[-1]) | (part != part)
            values.append(part.where(wins, values[-1]))
            places.append(places[-1].masked_fill(wins, place))
        return torch.stack(values, dim), torch.stack(places, dim)

    return running


def _searchsorted(
    table: Tensor, x: Any, right: bool = False, side: Any = None, **options: Any
) -> Tensor:
    if options.get("sorter") is not None:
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
    return lambda x, dim=None, **options: (spread(x, dim, **options), x.mean(dim))


# Products, and the linear algebra of small matrices


def _distances(a: Tensor, b: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    beta, alpha = (beta, alpha) if x.is_floating_point() else (int(beta), int(alpha))
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Runs Gauss-Jordan with partial pivoting. Returns the solution, pivots and swaps' sign."""
    size, outer = a.shape[-1], torch.broadcast_tensors(a[..., :0], b[..., :0])[0].shape[:-1]
    rows = list(torch.cat([x.expand(*outer, -1) for x in (a, b)], -1).unbind(-2))
    sign, pivots = torch.ones_like(rows[0][..., :1]), []
    for i in range(size):
        for j in range(i + 1, size):
            swaps = rows[j][..., :1].abs() > rows[i][..., :1].abs()
            rows[i], rows[j] = rows[j].where(swaps, rows[i]), rows[i].where(swaps, rows[j])
            sign = (-sign).where(swaps, sign)
        pivots.append(pivot := rows[i][..., :1])
        unit = rows[i][..., 1:] / pivot.where(pivot != 0, 1)
        rows = [unit if j == i else x[..., 1:] - x[..., :1] * unit for j, x in enumerate(rows)]
    return torch.stack(rows, -2), torch.cat(pivots, -1), sign[..., 0]


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = True) -> Tensor:
    """Solves a x = b. A singular matrix fails the kernel's check even without `check_errors`."""
    if not left:
        return _solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    solution, pivots, _ = _eliminate(a, b[..., None] if is_vector else b)
    require(pivots != 0, "a matrix is singular")
    return solution[..., 0] if is_vector else solution


def _inverse(a: Tensor, check_errors: bool = True) -> Tensor:
    return _solve(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand_as(a))


def _with_info(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, *args, **options: (
        function(a, *args, **options),
        torch.zeros_like(a[..., 0, 0]),
    )


def _determinant(a: Tensor) -> Tensor:
    _, pivots, sign = _eliminate(a, a[..., :0])
    return pivots.prod(-1) * sign


def _sign_and_log_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    _, pivots, sign = _eliminate(a, a[..., :0])
    return pivots.sign().prod(-1) * sign, pivots.abs().log().sum(-1)


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = True) -> Tensor:
    """Returns the Cholesky factor. A matrix that is not positive definite fails a check."""
    rest, columns = a.mT if upper else a, []
    for done in range(a.shape[-1]):
        require(rest[..., 0, 0] > 0, "a matrix is not positive definite")
        root = rest[..., :1, 0].sqrt()
        below = rest[..., 1:, 0] / root
        columns.append(torch.cat([root.new_zeros(*root.shape[:-1], done), root, below], -1))
        rest = rest[..., 1:, 1:] - below[..., :, None] * below[..., None, :]
    return torch.stack(columns, -2 if upper else -1)


def _solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    if upper:
        return _solve_triangular(a.flip(-2, -1), b.flip(-2), False, True, unitriangular).flip(-2)
    rows = []
    for i in range(a.shape[-1]):
        diagonal = (torch.ones_like(a) if unitriangular else a)[..., i, i, None, None]
        rows.append(b[..., :1, :] / diagonal)
        b = b[..., 1:, :] - a[..., i + 1 :, i, None] * rows[-1]
    return torch.cat(rows, -2)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, False), True)


# The layers of torch.nn


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear((a[..., :, None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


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


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = x - x.amax(dim, True)
    return x - x.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    shift = x.amax(dim, True).nan_to_num(0, 0, 0)
    return (x - shift).exp().sum(dim, True).log() + shift


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.where(x * beta > threshold, (x * beta).exp().log1p() / beta)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes scaled dot-product attention. A query that may see no key gets zeros."""
    if dropout_p:
        raise UnsupportedError("has dropout")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).where(scores.amax(-1, True) != -math.inf, 0) @ value


def _cell(function: Any, x: Tensor, state: Any, *weights: Any) -> list[Tensor]:
    """Runs one LSTM or GRU cell. `weights` are w_ih and w_hh, then b_ih and b_hh if it has any."""
    state = [state] if isinstance(state, Tensor) else list(state)
    return CELLS[function](linear(x, *weights[::2]), linear(state[0], *weights[1::2]), state)


def _linear_by_step(x: Tensor, *weights: Any) -> Tensor:
    """Applies a linear layer to each time step, so the kernel need not copy them into one array."""
    if x.ndim < 3:
        return linear(x, *weights)
    return torch.stack([linear(step, *weights) for step in x.unbind(1)], 1)


def _recurrent(name: str, x: Tensor, state: Any, params: Any, *options: Any) -> Any:
    _, _, dropout, is_training, *_ = options
    if dropout and is_training:
        raise UnsupportedError("has dropout between its layers")
    return unrolled(_linear_by_step, name, x, state, params, *options)


# A key is an operator's name, or that of one overload.
REWRITES: dict[str, Callable[..., Any]] = {
    "gather": lambda x, dim, index, sparse_grad=False: aten.index(x, _gather_indices(index, dim)),
    "index_select": _index_select,
    "embedding": lambda table, index, *_: _index_select(table, 0, index),
    "take": lambda x, index: x.reshape(-1)[index],
    "scatter": _scatter(accumulate=False),
    "scatter_add": _scatter(accumulate=True),
    "scatter_reduce": _scatter_reduce,
    "index_add": _index_add,
    "index_copy": lambda x, dim, index, new: aten.index_put(x, _select_indices(x, dim, index), new),
    "index_fill": _index_fill,
    "one_hot": _one_hot,
    "argmax": _position_of(torch.amax),
    "argmin": _position_of(torch.amin),
    "max": _with_position(torch.amax, torch.maximum),
    "min": _with_position(torch.amin, torch.minimum),
    "cumsum": _cumulative(torch.add),
    "cumprod": _cumulative(torch.mul),
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median.dim": _median,
    "median.default": lambda x: _median(x.reshape(-1), 0)[0],
    "cummax": _cumulative_extreme(torch.ge),
    "cummin": _cumulative_extreme(torch.le),
    "logcumsumexp": _cumulative(torch.logaddexp),
    "searchsorted": _searchsorted,
    "bucketize": lambda x, table, **options: _searchsorted(table, x, **options),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": _with_mean(_variance),
    "std_mean.correction": _with_mean(_deviation),
    "cdist": _distances,
    "linalg_cross": _cross,
    "mm": lambda a, b: torch.bmm(a[None], b[None]),
    "mv": lambda a, b: torch.mm(a, b[:, None]),
    "dot": lambda a, b: (a * b).sum(),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "linalg_solve": _solve,
    "linalg_solve_ex": _with_info(_solve),
    "linalg_inv": _inverse,
    "linalg_inv_ex": _with_info(_inverse),
    "linalg_det": _determinant,
    "linalg_slogdet": _sign_and_log_determinant,
    "linalg_cholesky": _cholesky,
    "linalg_cholesky_ex": _with_info(_cholesky),
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "bilinear": _bilinear,
    "layer_norm": _layer_norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "leaky_relu": lambda x, negative_slope=0.01: x.where(x > 0, x * negative_slope),
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "scaled_dot_product_attention": _attention,
    "lstm_cell": functools.partial(_cell, torch.lstm_cell),
    "gru_cell": functools.partial(_cell, torch.gru_cell),
    "lstm.input": functools.partial(_recurrent, "lstm"),
    "gru.input": functools.partial(_recurrent, "gru"),
    "rnn_tanh.input": functools.partial(_recurrent, "rnn_tanh"),
    "rnn_relu.input": functools.partial(_recurrent, "rnn_relu"),
}
