"""The operators that read large weights, done without building the member's whole matrix.

Each returns None where it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zogx._kernels.operators import compute_dtype
from zogx._members.weights import MemberWeights

aten = torch.ops.aten

TILE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 23}  # to stay in the last-level cache
_ROW_COST = 4096  # a row's own overhead, in elements drawn


def _is_tiled(weights: MemberWeights, matrix: Tensor) -> bool:
    if matrix.layout != torch.strided or matrix.numel() <= TILE_ELEMENTS.get(matrix.device.type, 0):
        return False
    dense = matrix.is_contiguous() or matrix.t().is_contiguous()
    return dense and weights.run_of(matrix) is not None


def _tiles(weights: MemberWeights, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a contiguous matrix's rows, each in the memory of the one before."""
    run = weights.run_of(matrix)
    assert run is not None
    rows, columns = matrix.shape
    step = max(TILE_ELEMENTS[matrix.device.type] // columns, 1)
    step -= step % 16 if step > 16 else 0
    buffer = matrix.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        source = matrix[start : start + step]
        tile = buffer[: len(source)]
        weights.write(run[0], [tile], [source], [run[1] + start * columns])
        yield slice(start, start + step), tile


def _product(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    shape = len(x), matrix.shape[1]
    if not matrix.is_contiguous():  # a tile gives whole columns of the result
        out = x.new_empty(shape)
        for part, tile in _tiles(weights, matrix.t()):
            if bias is None:
                torch.mm(x, tile.t(), out=out[:, part])
            else:
                torch.addmm(bias.expand(shape)[:, part], x, tile.t(), out=out[:, part])
        return out
    wide = compute_dtype(x)  # a tile gives a term of each sum, which half types would round
    out = x.new_zeros(shape, dtype=wide)
    if bias is not None:
        out.copy_(bias.expand(shape))
    for part, tile in _tiles(weights, matrix):
        out.addmm_(x[:, part].to(wide), tile.to(wide))
    return out.to(x.dtype)


def _addmm(
    weights: MemberWeights, bias: Tensor | None, a: Tensor, b: Tensor, **scales: Any
) -> Tensor | None:
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and a.dtype == b.dtype
    if not fits or any(scale != 1 for scale in scales.values()):
        return None
    on_the_right = _is_tiled(weights, b) and a.layout == torch.strided
    if not on_the_right and not (_is_tiled(weights, a) and b.layout == torch.strided):
        return None
    bias = None if bias is None else weights.value(bias).expand(len(a), b.shape[1])
    if on_the_right:
        return _product(weights, weights.value(a), b, bias)
    bias = None if bias is None else bias.t()
    return _product(weights, weights.value(b).t(), a.t(), bias).t().contiguous()


def _mv(weights: MemberWeights, matrix: Tensor, vector: Tensor) -> Tensor | None:
    product = _addmm(weights, None, matrix, vector.unsqueeze(-1))
    return None if product is None else product.squeeze(1)


def _embedding(weights: MemberWeights, table: Tensor, indices: Tensor, *_: Any) -> Tensor | None:
    run = weights.run_of(table) if table.ndim == 2 and table.is_contiguous() else None
    if run is None or not indices.numel() or table.numel() <= _ROW_COST:
        return None
    used, places = indices.unique(return_inverse=True)
    if table.numel() <= min(len(used) * _ROW_COST, TILE_ELEMENTS[table.device.type]):
        return None
    rows = torch.embedding(table, used)
    views = rows.unbind()
    weights.write(run[0], views, views, (used.long() * table.shape[1] + run[1]).tolist())
    return torch.embedding(rows, places)


TILED: dict[Any, Callable[..., Tensor | None]] = {
    aten.addmm.default: _addmm,
    aten.mm.default: lambda weights, a, b: _addmm(weights, None, a, b),
    aten.mv.default: _mv,
    aten.embedding.default: _embedding,
}
