"""What one row computes in one step, as a graph of a few primitives.

Each traced tensor has a twin, a `Value`, whose elements are codes. A code names an element of a
node and the row that it belongs to. So torch itself carries out every view, `cat` and `roll` on
the twin, and an operator that combines two rows shows in the codes.

The functions at the end build indexing and matrix products from the primitives.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

WIDE = 16  # from this many elements on, an operation is one loop and not a statement for each
MOST_NODES = 12_000
MOST_EFFORT = 1_000_000  # in elements that the tracer handles one by one, which take about a second
ROW_BITS = 5
ALL_ROWS = (1 << ROW_BITS) - 1  # in place of a row's number, for an element that all rows have
_LEVEL_SHIFT = 40
_MOST_BY_COMPARING = 8  # an index into more candidates than this reads memory
_LEAST_IN_A_LAYER = 20  # a smaller matrix is a statement for each product
_FOR_TRUTH = {"+": "|", "maximum": "|", "*": "&", "minimum": "&"}

# The kernel computes in four C++ types: float, double, bool and int64. Narrower integers are
# wrapped after each operation.
CTYPES = {torch.float32: "F", torch.float64: "D", torch.bool: "B"}
CTYPES |= dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), "Q")


class UnsupportedError(Exception):
    """Says why the episodes cannot be played by a kernel."""


class MixingError(UnsupportedError):
    """An operator combines two rows. An earlier one may have moved them out of their places."""


class Level(enum.IntEnum):
    """How often a value changes. All but the last are computed before an episode's first step."""

    LITERAL = 0  # never: it is part of the source code
    CONSTANT = 1  # between generations
    MEMBER = 2
    STEP = 3


class Run(NamedTuple):
    """The elements start, start + stride, and so on of a node."""

    node: Node
    start: int = 0
    stride: int = 0


@dataclasses.dataclass(eq=False)
class Node:
    """One primitive. `size` is 0 for a single value, and else the length of an array.

    A carry is a value of the batch, which is kept from step to step.

    | op | inputs | detail |
    | literal | | its number |
    | source | | the key of a tensor from outside of the step, and its dtype |
    | carry | | which tensor of the batch it is, and which element of a narrow one |
    | call | the operands; an array's are runs | the function, which is applied to each element |
    | get | an element | |
    | join | runs, to be put end to end | their lengths |
    | fold | a run | the function that combines its elements, and their number |
    | take | a run, and an index into it | |
    | matrix | the run of its first column | the stride to the next column, and both sizes |
    | layer | a matrix, and the run that it is multiplied by | |
    | draw | | "normal" or "uniform", its number in the step, and whether all rows share it |
    """

    op: str
    ctype: str
    size: int
    inputs: tuple[Run, ...]
    detail: Any
    level: Level
    first: int  # the id of its first element


def ctype_of(dtype: torch.dtype) -> str:
    if dtype not in CTYPES:
        raise UnsupportedError(f"has no arithmetic in {dtype}")
    return CTYPES[dtype]


class Graph:
    """The nodes in the order of their creation. Equal nodes are made once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # These are truth values, and torch would raise an error where one is false.
        self.checks: dict[Node, None] = {}
        self._effort = 0
        self._known: dict[Any, Node] = {}
        self._firsts: list[list[int]] = [[] for _ in Level]
        self._by_level: list[list[Node]] = [[] for _ in Level]
        self._next = [(level << _LEVEL_SHIFT) + 1 for level in Level]

    def add(
        self,
        op: str,
        ctype: str,
        size: int,
        inputs: Sequence[Run] = (),
        detail: Any = None,
        level: Level = Level.LITERAL,
    ) -> Node:
        key = op, ctype, size, tuple(inputs), repr(detail)
        if (node := self._known.get(key)) is None:
            if len(self.nodes) == MOST_NODES:
                raise UnsupportedError(f"takes the step past {MOST_NODES:,} operations in a row")
            level = max([level, *(run.node.level for run in inputs)])
            node = Node(op, ctype, size, tuple(inputs), detail, level, self._next[level])
            self._known[key] = node
            self.nodes.append(node)
            self._firsts[level].append(node.first)
            self._by_level[level].append(node)
            self._next[level] += size + 2  # with a gap, so that no run leads into the next node
        return node

    def spend(self, one_by_one: int, at_once: int = 0) -> None:
        """Counts elements that Python and torch are about to handle, and refuses too many."""
        self._effort += one_by_one + at_once // 16
        if self._effort > MOST_EFFORT:
            raise UnsupportedError("makes the step too large to compile")

    def distinct(self, codes: Tensor) -> tuple[list[tuple[int, ...]], Tensor]:
        """Returns the distinct vectors of ids along the last axis, and each vector's number."""
        ids = ids_of(codes)
        if ids.ndim > 1 and (ids == ids[:1]).all():  # as when axis 0 has the rows
            ids = ids[:1]
        outer = ids.shape[:-1]
        self.spend(outer.numel() + ids.numel() // 4, codes.numel())
        places: dict[tuple[int, ...], int] = {}
        vectors = map(tuple, ids.reshape(-1, ids.shape[-1]).tolist())
        which = as_ids([places.setdefault(vector, len(places)) for vector in vectors])
        return list(places), which.view(outer)

    def element(self, id: int) -> Run:
        """Returns the node that has an element, and the element's place in it."""
        level = id >> _LEVEL_SHIFT
        node = self._by_level[level][bisect.bisect(self._firsts[level], id) - 1]
        return Run(node, id - node.first)

    def single(self, id: int) -> Run:
        """Returns an element as a node with a single value."""
        run = self.element(id)
        return Run(self.add("get", run.node.ctype, 0, [run])) if run.node.size else run

    def runs(self, ids: Sequence[int]) -> list[tuple[Run, int]]:
        """Splits elements into evenly spaced runs, each with its length."""
        pieces, at = [], 0
        while at < len(ids):
            self.spend(4)
            node, start, _ = self.element(ids[at])
            inside = range(node.first, node.first + max(node.size, 1))
            stride = ids[at + 1] - ids[at] if at + 1 < len(ids) and ids[at + 1] in inside else 0
            end = at + 1
            while end < len(ids) and ids[end] - ids[end - 1] == stride and ids[end] in inside:
                end += 1
            pieces.append((Run(node, start, stride) if stride else self.single(ids[at]), end - at))
            at = end
        return pieces

    def joined(self, ids: Sequence[int]) -> Node:
        """Returns a new array of these elements."""
        runs, lengths = zip(*self.runs(ids))
        return self.add("join", runs[0].node.ctype, len(ids), runs, lengths)

    def run(self, ids: Sequence[int], from_memory: bool = False) -> Run:
        """Returns elements as one run. Only with `from_memory` is it left in a source."""
        (run, length), *_ = self.runs(ids)
        if length < len(ids) or (run.node.op == "source" and not from_memory):
            return Run(self.joined(ids), 0, 1)
        return run

    def array(self, ids: Sequence[int], from_memory: bool = False) -> Run:
        """Returns elements as one run, and makes an array even of a repeated single value."""
        run = self.run(ids, from_memory)
        return run if run.node.size else Run(self.joined(ids), 0, 1)

    def literal(self, number: Any, dtype: torch.dtype) -> Value:
        if (ctype := ctype_of(dtype)) != "Q":
            number = float(number) if dtype.is_floating_point else bool(number)
        else:  # wrapped, as torch does
            info = torch.iinfo(dtype)
            number = (int(number) - info.min) % (1 << info.bits) + info.min
        node = self.add("literal", ctype, 0, detail=number)
        return Value(self, as_ids(node.first << ROW_BITS | ALL_ROWS), dtype)

    def literals(self, tensor: Tensor) -> Value:
        codes = [int(self.literal(x, tensor.dtype).codes) for x in tensor.reshape(-1).tolist()]
        return Value(self, as_ids(codes).view(tensor.shape), tensor.dtype)

    def call(self, function: str, dtype: torch.dtype, *operands: Value) -> Value:
        """Applies a function of csrc/episode/, or an operator of C++, to each element."""
        expanded = torch.broadcast_tensors(*(x.codes for x in operands))
        self.spend(0, expanded[0].numel())
        codes = torch.stack(expanded, -1)
        distinct, which = self.distinct(codes)
        rows, ctype = common_rows(codes), ctype_of(dtype)
        if len(distinct) < WIDE:
            inputs = ([self.single(id) for id in ids] for ids in distinct)
            results = as_ids([self.add("call", ctype, 0, x, function).first for x in inputs])[which]
        else:
            runs = [self.run(ids) for ids in zip(*distinct)]
            results = self.add("call", ctype, len(distinct), runs, function).first + which
        return Value(self, coded(results, rows), dtype)


def coded(ids: Tensor, rows: Tensor | int) -> Tensor:
    """Returns codes, which have an element's id in their upper bits and its row in the lower."""
    return ids << ROW_BITS | rows


def ids_of(codes: Tensor) -> Tensor:
    return codes >> ROW_BITS


def as_ids(ids: int | Sequence[Any]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64, device="cpu")


def arange(*bounds: int) -> Tensor:
    return torch.arange(*bounds, device="cpu")


def codes_of(node: Node) -> Tensor:
    """Returns the codes of an array that all rows have."""
    return coded(arange(node.first, node.first + node.size), ALL_ROWS)


def common_rows(codes: Tensor) -> Tensor:
    """Returns the row that the codes along the last axis belong to, and refuses two of them."""
    rows = codes & ALL_ROWS
    common = rows.amin(-1)
    if ((rows != common[..., None]) & (rows != ALL_ROWS)).any():
        raise MixingError("mixes the rows, which belong to different episodes")
    return common


def _operator(function: str, swapped: bool = False, compares: bool = False) -> Any:
    def apply(self: Value, other: Any) -> Value:
        a, b = self, self.like(other)
        if swapped:
            a, b = b, a
        if self.dtype == torch.bool and function in _FOR_TRUTH:
            return self.graph.call(_FOR_TRUTH[function], torch.bool, a, b)
        if self.dtype == torch.bool and function not in "&|^":
            return _operator(function, compares=compares)(a.long(), b.long()).to(torch.bool)
        if compares:
            return self.graph.call(function, torch.bool, a, b)
        return self.graph.call(function, self.dtype, a, b).wrapped(function not in "&|^")

    return apply


@dataclasses.dataclass(eq=False)
class Value:
    """The twin of a tensor. Its operators take a number, or a value of the same dtype."""

    graph: Graph
    codes: Tensor
    dtype: torch.dtype

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<", compares=True), _operator("<", True, compares=True)
    __le__, __ge__ = _operator("<=", compares=True), _operator("<=", True, compares=True)
    __eq__, __ne__ = _operator("==", compares=True), _operator("!=", compares=True)
    minimum, maximum = _operator("minimum"), _operator("maximum")

    def __neg__(self) -> Value:
        return self.call("-").wrapped()

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.call("copysign", 1) if self.is_real else (-self).where(self < 0, self)

    @property
    def is_real(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def level(self) -> Level:
        return Level(int(self.codes.max()) >> _LEVEL_SHIFT + ROW_BITS if self.codes.numel() else 0)

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.graph.literal(other, self.dtype)

    def with_codes(self, codes: Tensor) -> Value:
        return Value(self.graph, codes, self.dtype)

    def call(self, function: str, *others: Any) -> Value:
        return self.graph.call(function, self.dtype, self, *map(self.like, others))

    def where(self, when: Value, other: Any) -> Value:
        return self.graph.call("select", self.dtype, when, self, self.like(other))

    def long(self) -> Value:
        return self.to(torch.int64)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        if self.dtype == torch.bool:
            return self.graph.literal(1, dtype).where(self, 0)
        if (ctype := ctype_of(dtype)) == ctype_of(self.dtype):
            return Value(self.graph, self.codes, dtype).wrapped()
        return self.graph.call(f"to_{ctype}", dtype, self).wrapped()

    def wrapped(self, may_overflow: bool = True) -> Value:
        """Brings a narrow integer back into its range."""
        if not may_overflow or ctype_of(self.dtype) != "Q" or self.dtype == torch.int64:
            return self
        wide, info = Value(self.graph, self.codes, torch.int64), torch.iinfo(self.dtype)
        wide = (wide << 64 - info.bits) >> 64 - info.bits if info.min else wide & info.max
        return self.with_codes(wide.codes)

    def require(self) -> None:
        """Has the kernel check that all of a row's elements are true."""
        ids = ids_of(self.codes).unique()
        check = self.with_codes(coded(ids, ALL_ROWS)).fold("&", True)
        self.graph.checks[self.graph.single(int(ids_of(check.codes))).node] = None

    def fold(self, function: str, empty: Any = 0) -> Value:
        """Combines the elements along the last axis, by "+", "*", "&", "|", minimum or maximum."""
        graph = self.graph
        *outer, count = self.codes.shape
        if not self.codes.numel():
            return self.with_codes(self.like(empty).codes.expand(outer))
        if self.dtype == torch.bool:
            function = _FOR_TRUTH.get(function, function)
        distinct, which = graph.distinct(self.codes)
        if count < WIDE or count <= len(distinct):
            parts = map(self.with_codes, self.codes.unbind(-1))
            return functools.reduce(lambda a, b: a.call(function, b), parts).wrapped()
        ctype, rows = ctype_of(self.dtype), common_rows(self.codes)
        nodes = [graph.add("fold", ctype, 0, [graph.array(x)], (function, count)) for x in distinct]
        return self.with_codes(coded(as_ids([node.first for node in nodes])[which], rows)).wrapped()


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
            chosen.append(
                index.with_codes(index.where(is_valid, 0).codes[after].expand(base.shape))
            )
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


def index_get(x: Value, indices: Indices) -> Value:
    """Returns `x[indices]`. The kernel checks the bounds of each index that it computes."""
    graph, flat = x.graph, x.codes.reshape(-1)
    places = _places(x, indices)
    base, offsets = places.base, places.offsets.view(-1)
    if not (places.chosen and base.numel()):
        return x.with_codes(flat[base])
    if len(offsets) <= _MOST_BY_COMPARING:
        result, choice = x.with_codes(flat[base]), places.choice()
        for number, offset in enumerate(offsets[1:], 1):
            result = x.with_codes(flat[base + offset]).where(choice == number, result)
        return result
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
        graph.add("take", ctype_of(x.dtype), 0, [runs[run], graph.single(index)]).first
        for run, index in zip(which.view(-1).tolist(), ids_of(codes).reshape(-1).tolist())
    ]
    return x.with_codes(coded(as_ids(taken).view(rows.shape), rows))


def index_put(
    x: Value, indices: Indices, new: Value, accumulate: bool, count: Value | None
) -> Value:
    """Returns x after `x[indices] = new`, or `+=`. `count` numbers the computed choices, if any."""
    places, flat = _places(x, indices), x.codes.reshape(-1).clone()
    base, offsets = places.base, places.offsets.view(-1)
    x.graph.spend(base.numel())
    values = new.codes.reshape(new.codes.shape[-base.ndim :]) if base.ndim else new.codes.view(())
    values = values.expand(base.shape).reshape(-1, 1)
    choice = count and places.choice()
    # Writes that may hit the same element go in separate rounds, in their order.
    seen: collections.Counter[int] = collections.Counter()
    rounds = collections.defaultdict(list)
    for number, start in enumerate(base.view(-1).tolist()):
        rounds[seen[start]].append(number)
        seen[start] += 1
    for writes in map(as_ids, rounds.values()):
        targets = base.reshape(-1, 1)[writes] + offsets
        old, result = x.with_codes(flat[targets]), x.with_codes(values[writes])
        result = old + result if accumulate else result
        if choice is not None:
            result = result.where(
                choice.with_codes(choice.codes.reshape(-1, 1)[writes]) == count, old
            )
        flat[targets] = result.codes
    return x.with_codes(flat.view(x.codes.shape))


def matmul(a: Value, b: Value) -> Value:
    """Multiplies two batches of matrices."""
    for transposed, (x, weights) in enumerate(((a, b), (_transposed(b), _transposed(a)))):
        matrices = weights.codes
        is_shared = (matrices == matrices[:1]).all() and (matrices & ALL_ROWS == ALL_ROWS).all()
        is_fixed = is_shared and weights.level < Level.STEP
        if x.is_real and is_fixed and matrices[:1].numel() >= _LEAST_IN_A_LAYER:
            product = _layer(x, ids_of(matrices[0]))
            return _transposed(product) if transposed else product
    columns = a.with_codes(a.codes[:, :, None, :]), b.with_codes(b.codes.mT[:, None, :, :])
    if (count := a.codes.shape[2]) >= WIDE or not count:
        return (columns[0] * columns[1]).fold("+")
    terms = (
        a.with_codes(columns[0].codes[..., k]) * b.with_codes(columns[1].codes[..., k])
        for k in range(count)
    )
    return sum(terms, next(terms))


def _transposed(x: Value) -> Value:
    return x.with_codes(x.codes.mT)


def _layer(x: Value, matrix: Tensor) -> Value:
    """Multiplies each vector along the last axis of x by the same [input, output] matrix."""
    graph, ctype = x.graph, ctype_of(x.dtype)
    columns = arange(matrix.shape[1])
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
    laid_out = graph.add("matrix", ctype, 0, [Run(node, start, across)], (down, outputs, inputs))
    vectors, which = graph.distinct(x.codes)
    nodes = [graph.add("layer", ctype, outputs, [Run(laid_out), graph.array(v)]) for v in vectors]
    firsts = as_ids([node.first for node in nodes])[which]
    return x.with_codes(coded(firsts[..., None] + columns, common_rows(x.codes)[..., None]))


def masked_put(mask: Value, indices: Indices, x: Value, new: Value, accumulate: bool) -> Value:
    """Returns x after `x[mask] = new`, where `new` is the same for each place that is chosen."""
    before = len(indices) - 1
    after = x.codes.ndim - before - mask.codes.ndim
    sizes = new.codes.shape
    if any(i is not None for i in indices[:-1]) or math.prod(sizes[: len(sizes) - after]) > 1:
        raise UnsupportedError("writes as many values as a mask chooses; use torch.where")
    new = new.with_codes(new.codes.reshape(sizes[max(len(sizes) - after, 0) :]))
    return (x + new if accumulate else new).where(
        mask.with_codes(mask.codes[(..., *[None] * after)]), x
    )
