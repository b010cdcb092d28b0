"""Reads and writes by index, and matrix products: the operators that pick a row's elements."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zogx._control.kernel.graph import (
    ALL_ROWS,
    WIDE,
    Level,
    Run,
    UnsupportedError,
    Value,
    coded,
    common_rows,
    ids_like,
    ids_of,
    kind_of,
)

_MOST_BY_COMPARING = 8  # a look-up among more candidates than this reads memory
_LEAST_IN_A_LAYER = 64  # a smaller matrix is a statement for each product

# For each axis: None to keep it, a tensor that is known when the step is traced, or a value.
Indices = Sequence[Tensor | Value | None]


class _Places(NamedTuple):
    """Where `x[indices]` is in the flattened x: at base + offsets[choice], for each element."""

    base: Tensor
    offsets: Tensor
    choice: Value


def _arange(*bounds: int) -> Tensor:
    return torch.arange(*bounds, device="cpu")


def _places(x: Value, indices: Indices) -> _Places:
    shape = x.codes.shape
    known = [torch.zeros_like(i.codes) if isinstance(i, Value) else i for i in indices]
    base = torch.ops.aten.index(_arange(x.codes.numel()).view(shape), known)
    offsets, choice = _arange(1), None
    for axis, index in enumerate(indices):
        if isinstance(index, Value):
            size, index = shape[axis], index.long()
            index = (index + size).where(index < 0, index)
            (is_valid := (index >= 0) & (index < size)).require()
            index = index.where(is_valid, 0)
            choice = index if choice is None else choice * size + index
            offsets = (offsets[:, None] + _arange(size) * math.prod(shape[axis + 1 :])).view(-1)
    if choice is None:
        choice = x.graph.literal(0, torch.int64)
    else:  # the indices' axes stand where they were if they are neighbours, and else first
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        after = len(shape) - len(axes) - before
        choice = choice.moved(choice.codes[(..., *[None] * after)])
    return _Places(base, offsets, choice.moved(choice.codes.expand(base.shape)))


def look_up(x: Value, indices: Indices) -> Value:
    """Returns `x[indices]`. The kernel checks the bounds of each index that it computes."""
    (base, offsets, choice), flat, graph = _places(x, indices), x.codes.reshape(-1), x.graph
    if len(offsets) <= _MOST_BY_COMPARING:
        found = x.moved(flat[base])
        for number, offset in enumerate(offsets[1:], 1):
            found = x.moved(flat[base + offset]).where(choice == number, found)
        return found
    bases, which = base.unique(return_inverse=True)
    candidates = flat[bases[:, None] + offsets]
    rows = common_rows(torch.stack([common_rows(candidates)[which], choice.codes], -1))
    runs = [graph.array(ids, from_memory=True) for ids in ids_of(candidates).tolist()]
    taken = [
        graph.add("take", kind_of(x.dtype), 0, [runs[run], graph.single(index)]).first
        for run, index in zip(which.view(-1).tolist(), ids_of(choice.codes).view(-1).tolist())
    ]
    return x.moved(coded(ids_like(taken, rows), rows))


def write(x: Value, indices: Indices, new: Value, accumulate: bool, count: Value | None) -> Value:
    """Returns x after `x[indices] = new`, or `+=`. `count` is 0, 1, 2 and so on, if it is needed."""
    (base, offsets, choice), flat = _places(x, indices), x.codes.reshape(-1).clone()
    values = new.codes.reshape(new.codes.shape[-base.ndim :]) if base.ndim else new.codes.view(())
    values, choices = values.expand(base.shape).reshape(-1, 1), choice.codes.reshape(-1, 1)
    # Writes that may hit the same element take turns, in their order.
    seen: collections.Counter[int] = collections.Counter()
    turns = collections.defaultdict(list)
    for number, start in enumerate(base.view(-1).tolist()):
        turns[seen[start]].append(number)
        seen[start] += 1
    for turn in turns.values():
        targets = base.reshape(-1, 1)[turn] + offsets
        old, result = x.moved(flat[targets]), x.moved(values[turn])
        result = old + result if accumulate else result
        if count is not None:
            result = result.where(choice.moved(choices[turn]) == count, old)
        flat[targets] = result.codes
    return x.moved(flat.view(x.codes.shape))


def product(a: Value, b: Value) -> Value:
    """Multiplies two batches of matrices."""
    for transposed, (x, weights) in enumerate(((a, b), (_transposed(b), _transposed(a)))):
        matrices = weights.codes
        is_shared = (matrices == matrices[:1]).all() and (matrices & ALL_ROWS == ALL_ROWS).all()
        is_fixed = is_shared and weights.level < Level.STEP
        if x.is_real and is_fixed and matrices[:1].numel() >= _LEAST_IN_A_LAYER:
            found = _layer(x, ids_of(matrices[0]))
            return _transposed(found) if transposed else found
    columns = a.moved(a.codes[:, :, None, :]), b.moved(b.codes.mT[:, None, :, :])
    if (count := a.codes.shape[2]) >= WIDE or not count:
        return (columns[0] * columns[1]).fold("+")
    terms = (
        a.moved(columns[0].codes[..., k]) * b.moved(columns[1].codes[..., k]) for k in range(count)
    )
    return sum(terms, next(terms))


def _transposed(x: Value) -> Value:
    return x.moved(x.codes.mT)


def _layer(x: Value, matrix: Tensor) -> Value:
    """Multiplies each vector along the last axis of x by the same [input, output] matrix."""
    graph, kind, (inputs, outputs) = x.graph, kind_of(x.dtype), matrix.shape
    node, start, _ = graph.element(first := int(matrix[0, 0]))
    down, across = int(matrix[1 % inputs, 0]) - first, int(matrix[0, 1 % outputs]) - first
    evenly = first + down * _arange(inputs)[:, None] + across * _arange(outputs)
    is_inside = node.first <= matrix.min() and matrix.max() < node.first + node.size
    if not (is_inside and torch.equal(matrix, evenly)):
        node, start, down, across = graph.joined(matrix.reshape(-1).tolist()), 0, outputs, 1
    laid_out = graph.add("matrix", kind, 0, [Run(node, start, across)], (down, outputs, inputs))
    rows = common_rows(x.codes)
    firsts = [
        graph.add("layer", kind, outputs, [Run(laid_out), graph.array(ids)]).first
        for ids in ids_of(x.codes).reshape(-1, inputs).tolist()
    ]
    return x.moved(coded(ids_like(firsts, rows)[..., None] + _arange(outputs), rows[..., None]))


def masked(mask: Value, indices: Indices, x: Value, new: Value, accumulate: bool) -> Value:
    """Returns x after `x[mask] = new`, where `new` is the same for each place that is chosen."""
    before = len(indices) - 1
    after = x.codes.ndim - before - mask.codes.ndim
    sizes = new.codes.shape
    if any(i is not None for i in indices[:-1]) or math.prod(sizes[: len(sizes) - after]) > 1:
        raise UnsupportedError("writes as many values as a mask chooses; use torch.where")
    new = new.moved(new.codes.reshape(sizes[max(len(sizes) - after, 0) :]))
    return (x + new if accumulate else new).where(mask.moved(mask.codes[(..., *[None] * after)]), x)
