"""Matrix products and embedding lookups that perturb a large matrix a few rows at a time.

`linear` and `lookup` return None where they do not apply.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx.kernels import compute_dtype
from zogx.population.weights import MemberWeights

# On the CPU a tile stays in the cache. On a GPU, one launch is quickest for all but huge matrices.
TILE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 28}
_ROW_COST = 4096  # a row's own overhead, in elements drawn


def _kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda"


def is_large(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.numel() > TILE_ELEMENTS[_kind(matrix)]


def _is_plain(x: Tensor) -> bool:
    """Whether `out=` works on this tensor, which it does not under vmap or jvp."""
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and not torch_private.is_transforming()


def _tiles(weights: MemberWeights, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields the member's matrix in blocks of rows, which all share one buffer."""
    run = weights.run_of(matrix)
    assert run is not None
    rows, columns = matrix.shape
    step = max(TILE_ELEMENTS[_kind(matrix)] // columns, 1)
    step -= step % 16 if step > 16 else 0
    buffer = matrix.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        source = matrix[start : start + step]
        tile = buffer[: len(source)]
        weights.write(run[0], [tile], [source], [run[1] + start * columns])
        yield slice(start, start + step), tile


def linear(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor | None:
    """Computes x @ matrix.T + bias for a large matrix, which it perturbs tile by tile."""
    if not _is_plain(x) or x.shape[-1:] != matrix.shape[1:] or x.dtype != matrix.dtype:
        return None
    if torch.is_autocast_enabled(x.device.type) or weights.run_of(matrix) is None:
        return None
    flat = x.reshape(-1, x.shape[-1])
    if matrix.is_contiguous():
        out = _by_columns(weights, flat, matrix, bias)
    elif matrix.t().is_contiguous() and (_kind(x) == "cpu" or x.dtype == compute_dtype(x)):
        out = _by_terms(weights, flat, matrix.t(), bias)
    else:  # on a GPU, a half type's product is many times faster than a wider one
        return None
    return out.view(*x.shape[:-1], len(matrix))


def _by_columns(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies tile by tile, where each tile gives whole columns of the result."""
    out = x.new_empty((len(x), len(matrix)))
    for part, tile in _tiles(weights, matrix):
        if bias is None:
            torch.mm(x, tile.t(), out=out[:, part])
        else:
            torch.addmm(bias.expand(out.shape)[:, part], x, tile.t(), out=out[:, part])
    return out


def _by_terms(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies tile by tile, and adds in fp32 so that half types lose nothing."""
    wide = compute_dtype(x)
    out = x.new_zeros((len(x), matrix.shape[1]), dtype=wide)
    if bias is not None:
        out.copy_(bias)
    for part, tile in _tiles(weights, matrix):
        out.addmm_(x[:, part].to(wide), tile.to(wide))
    return out.to(x.dtype)


def lookup(weights: MemberWeights, table: Tensor, indices: Tensor) -> Tensor | None:
    on_cpu = _kind(table) == "cpu"
    if not (table.numel() > _ROW_COST if on_cpu else is_large(table)):
        return None
    is_plain = _is_plain(indices) and indices.numel()
    if not (is_plain and table.is_contiguous() and (run := weights.run_of(table))):
        return None
    if not on_cpu:  # reading the indices would wait for the device
        out = torch.embedding(table, indices)  # which checks their range
        for part, tile in _tiles(weights, table):
            found = torch.embedding(tile, (indices - part.start).clamp(0, len(tile) - 1))
            out = torch.where((indices >= part.start).unsqueeze(-1), found, out)
        return out
    used, places = indices.unique(return_inverse=True)
    if not is_large(table) and table.numel() <= len(used) * _ROW_COST:
        return None
    rows = torch.embedding(table, used)
    views = list(rows.unbind())
    weights.write(run[0], views, views, (used.long() * table.shape[1] + run[1]).tolist())
    return torch.embedding(rows, places)
