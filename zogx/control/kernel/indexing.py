"""Reads and writes by index, and matrix products: the operators that pick a row's elements."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zogx.control.kernel.graph import (
    ALL_ROWS,
    WIDE,
    Graph,
    Level,
    Run,
    UnsupportedError,
    Value,
    arange,
    as_ids,
    coded,
    common_rows,
    ids_of,
    kind_of,
)

_MOST_BY_COMPARING = 8  # a look-up among more candidates than this reads memory
_LEAST_IN_A_LAYER = 20  # a smaller matrix is a statement for each product

# For each axis: None to keep it, a tensor that is known when the step is traced, or a value.
Indices = Sequence[Tensor | Value | None]


class _Places(NamedTuple):
    """Where `x[indices]` is in the flattened x: at base + offsets[choice], for each element."""

    base: Tensor
    offsets: Tensor  # with an axis for each computed index
    chosen: list[Value]  # those indices, within their bounds, and in the shape of `base`

    def choice(self, strides: Sequence[int] | None = None) -> Value:
        """Returns the sum of each computed index times its stride, by default that in `offsets`."""
        pairs = zip(self.chosen, strides or self.offsets.stride())
        first, *rest = (index if stride == 1 else index * stride for index, stride in pairs)
        return sum(rest, first)


def _places(x: Value, indices: Indices) -> _Places:
    shape = x.codes.shape
    known = [torch.zeros_like(i.codes) if isinstance(i, Value) else i for i in indices]
    base = torch.ops.aten.index(arange(x.codes.numel()).view(shape), known)
    # The indices' axes stand where they were if they are neighbours, and else first.
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    after = (..., *[None] * (len(shape) - len(axes) - before))
    offsets, chosen = as_ids(0), []
    for axis, index in enumerate(indices):
        if isinstance(index, Value):
            index = (index + shape[axis]).where(index < 0, index)
            (is_valid := (index >= 0) & (index < shape[axis])).require()
            chosen.append(index.moved(index.where(is_valid, 0).codes[after].expand(base.shape)))
            offsets = offsets[..., None] + arange(shape[axis]) * math.prod(shape[axis + 1 :])
    return _Places(base, offsets, chosen)


def _strides(graph: Graph, ids: Tensor) -> list[int] | None:
    """Returns the stride of each axis, if the elements are evenly spaced in one array."""
    node = graph.element(first := int(ids[(0,) * ids.ndim])).node
    strides, evenly = [], as_ids(first)
    for axis, size in enumerate(ids.shape):
        second = tuple(1 % size if other == axis else 0 for other in range(ids.ndim))
        strides.append(int(ids[second]) - first)
        evenly = evenly[..., None] + strides[-1] * arange(size)
    is_inside = node.first <= ids.min() and ids.max() < node.first + node.size
    return strides if is_inside and torch.equal(ids, evenly) else None


def look_up(x: Value, indices: Indices) -> Value:
    """Returns `x[indices]`. The kernel checks the bounds of each index that it computes."""
    places, flat, graph = _places(x, indices), x.codes.reshape(-1), x.graph
    base, offsets = places.base, places.offsets.view(-1)
    if not (places.chosen and base.numel()):
        return x.moved(flat[base])
    if len(offsets) <= _MOST_BY_COMPARING:
        found, choice = x.moved(flat[base]), places.choice()
        for number, offset in enumerate(offsets[1:], 1):
            found = x.moved(flat[base + offset]).where(choice == number, found)
        return found
    bases, which = base.unique(return_inverse=True)
    candidates = flat[bases[:, None] + offsets]
    ids = ids_of(candidates)
    # Candidates that are evenly spaced are read where they are, and others are copied to an array.
    is_alike = torch.equal(ids - ids[:, :1], (ids[0] - ids[0, 0]).expand_as(ids))
    node = graph.element(int(ids.min())).node
    is_alike = is_alike and bool(ids.max() < node.first + node.size)
    if strides := is_alike and _strides(graph, ids[0].view(places.offsets.shape)):
        runs = [Run(node, start, 1) for start in (ids[:, 0] - node.first).tolist()]
    else:
        distinct, arrays = graph.distinct(candidates)
        runs = [graph.array(ids, from_memory=True) for ids in distinct]
        runs = [runs[number] for number in arrays.expand(len(bases)).tolist()]
    codes = places.choice(strides or None).codes
    rows = common_rows(torch.stack([common_rows(candidates)[which], codes], -1))
    graph.spend(4 * base.numel())
    taken = [
        graph.add("take", kind_of(x.dtype), 0, [runs[run], graph.single(index)]).first
        for run, index in zip(which.view(-1).tolist(), ids_of(codes).reshape(-1).tolist())
    ]
    return x.moved(coded(as_ids(taken).view(rows.shape), rows))


def write(x: Value, indices: Indices, new: Value, accumulate: bool, count: Value | None) -> Value:
    """Returns x after `x[indices] = new`, or `+=`. `count` numbers the computed choices, if any."""
    places, flat = _places(x, indices), x.codes.reshape(-1).clone()
    base, offsets = places.base, places.offsets.view(-1)
    x.graph.spend(base.numel())
    values = new.codes.reshape(new.codes.shape[-base.ndim :]) if base.ndim else new.codes.view(())
    values, choice = values.expand(base.shape).reshape(-1, 1), count and places.choice()
    # Writes that may hit the same element take turns, in their order.
    seen: collections.Counter[int] = collections.Counter()
    turns = collections.defaultdict(list)
    for number, start in enumerate(base.view(-1).tolist()):
        turns[seen[start]].append(number)
        seen[start] += 1
    for turn in map(as_ids, turns.values()):
        targets = base.reshape(-1, 1)[turn] + offsets
        old, result = x.moved(flat[targets]), x.moved(values[turn])
        result = old + result if accumulate else result
        if choice is not None:
            result = result.where(choice.moved(choice.codes.reshape(-1, 1)[turn]) == count, old)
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
    graph, kind, columns = x.graph, kind_of(x.dtype), arange(matrix.shape[1])
    if len(matrix[0].unique()) < len(columns):  # equal columns may stand for the rows
        distinct, columns = graph.distinct(coded(matrix.T, ALL_ROWS))
        matrix, columns = as_ids(distinct).T, columns.expand(matrix.shape[1])
    inputs, outputs = matrix.shape
    if strides := _strides(graph, matrix):
        node, start, _ = graph.element(int(matrix[0, 0]))
    else:
        graph.spend(matrix.numel())
        node, start, strides = graph.joined(matrix.reshape(-1).tolist()), 0, [outputs, 1]
    down, across = strides
    laid_out = graph.add("matrix", kind, 0, [Run(node, start, across)], (down, outputs, inputs))
    vectors, which = graph.distinct(x.codes)
    nodes = [graph.add("layer", kind, outputs, [Run(laid_out), graph.array(v)]) for v in vectors]
    firsts = as_ids([node.first for node in nodes])[which]
    return x.moved(coded(firsts[..., None] + columns, common_rows(x.codes)[..., None]))


def masked(mask: Value, indices: Indices, x: Value, new: Value, accumulate: bool) -> Value:
    """Returns x after `x[mask] = new`, where `new` is the same for each place that is chosen."""
    before = len(indices) - 1
    after = x.codes.ndim - before - mask.codes.ndim
    sizes = new.codes.shape
    if any(i is not None for i in indices[:-1]) or math.prod(sizes[: len(sizes) - after]) > 1:
        raise UnsupportedError("writes as many values as a mask chooses; use torch.where")
    new = new.moved(new.codes.reshape(sizes[max(len(sizes) - after, 0) :]))
    return (x + new if accumulate else new).where(mask.moved(mask.codes[(..., *[None] * after)]), x)
