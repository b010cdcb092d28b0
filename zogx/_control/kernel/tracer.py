"""Runs one step on a few rows, and builds the graph of what it computes for each row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zogx._base import torch_private
from zogx._base.torch_private import pytree
from zogx._control.kernel import elementwise, indexing
from zogx._control.kernel.graph import (
    ALL_ROWS,
    KINDS,
    WIDE,
    Graph,
    Level,
    Node,
    UnsupportedError,
    Value,
    coded,
    ids_of,
    kind_of,
)
from zogx._control.kernel.recording import NUMBERS, Plan, Recorder, tensors_in
from zogx._control.kernel.rewrites import REWRITES
from zogx._control.kernel.side_effects import users_line

MOST_ELEMENTS = 1 << 22  # of a tensor that the step reads or makes, on the few rows that are traced

# Each of these is one number throughout. The number is the last argument, unless it stands here.
_FILLS: dict[str, Any] = dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"))
for _name, _number in ("zeros", 0), ("empty", 0), ("ones", 1):
    _FILLS |= dict.fromkeys((_name, f"{_name}_like", f"new_{_name}"), _number)
_FILLS |= dict.fromkeys(("zero", "empty_strided", "empty_permuted", "new_empty_strided"), 0)

# These only move elements about, and may put zeros between them.
_MOVES = set(
    "cat stack roll flip repeat tril triu diag_embed constant_pad_nd reflection_pad1d"
    " reflection_pad2d replication_pad1d replication_pad2d slice_scatter select_scatter"
    " diagonal_scatter".split()
)
_COPIES = {"clone", "to", "_to_copy", "convert_element_type", "contiguous", "lift_fresh"}
_FOLDS = {"sum": "+", "prod": "*", "amax": "maximum", "amin": "minimum", "any": "|", "all": "&"}
_READS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
_BRANCHES = "reads a value into Python, as an `if` does; use torch.where"


class _Memory(NamedTuple):
    """The twin of a tensor's storage. Its views share it, so it sees their writes."""

    codes: Tensor
    offset: int  # in the real storage, of the first of the codes
    is_outside: bool = False


class Tracer(Recorder):
    """Gives each tensor a twin. `changed` are operators whose numbers or indices have changed.

    Their numbers become the kernel's arguments, where those of the others are built into it.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        params: Sequence[Tensor],
        trained: dict[int, list[int]],
        rows: int,
        changed: Collection[int],
    ) -> None:
        super().__init__(Plan(), inputs, trained)
        self.graph, self.needs = Graph(), Plan()
        self.fixed: dict[Any, Tensor] = {}  # sources that never change, such as a long `arange`
        self.places: list[str] = []  # each operator's name, and the user's line
        self.operands: set[int] = set()  # the operators that compute with their numbers
        self.written: set[int] = set()  # the ids of the memories that were written in place
        self.refusal: UnsupportedError | None = None  # the user's code may swallow the first one
        self.suspect = ""  # the first operator whose result differs by the place of a row
        self._params, self._rows, self._changed = params, rows, changed
        self._memories: dict[int, tuple[Tensor, _Memory]] = {}
        self._outermost: list[Tensor] | None = None  # the arguments of the step's own operator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._outermost is not None:
            return self._traced(op, args, kwargs or {}, False)
        self.places.append(f"{op.overloadpacket} at {users_line()}")
        self._outermost = tensors_in([args, list((kwargs or {}).values())])
        try:
            with torch_private.without_torch_function():
                return super().__torch_dispatch__(op, types, args, kwargs)
        except UnsupportedError as error:
            raise self.refused(f"{self.places[-1]} {error}") from None
        finally:
            self._outermost = None

    def refused(self, reason: str) -> UnsupportedError:
        self.refusal = self.refusal or UnsupportedError(reason)
        return self.refusal

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with _Escapes(self), self:
                yield
        finally:
            if self.refusal:
                raise self.refusal

    # Twins

    def memory(self, tensor: Tensor) -> _Memory:
        if id(tensor) not in self._memories:
            self._memories[id(tensor)] = tensor, self._outside(tensor)
        return self._memories[id(tensor)][1]

    def value(self, tensor: Tensor) -> Value:
        codes, offset, _ = self.memory(tensor)
        view = codes.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - offset)
        return Value(self.graph, view, tensor.dtype)

    def level(self, tensor: Tensor) -> Level:
        is_new = id(tensor) not in self._memories and not self._params_in(tensor)
        return Level.CONSTANT if is_new else self.value(tensor).level

    def assign(self, tensor: Tensor, value: Value) -> None:
        """Gives a new tensor its twin."""
        memory = _Memory(torch.zeros(_span(tensor), dtype=torch.int64), tensor.storage_offset())
        self._memories[id(tensor)] = tensor, memory
        places = torch.arange(len(memory.codes)).as_strided(tensor.shape, tensor.stride())
        memory.codes[places] = value.to(tensor.dtype).codes.expand(tensor.shape)

    def _params_in(self, tensor: Tensor) -> list[int]:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise UnsupportedError(f"reads a {type(tensor).__name__}, which is no plain tensor")
        return self.trained.get(tensor.untyped_storage().data_ptr(), [])

    def _source(self, key: Any, size: int, dtype: torch.dtype, level: Level) -> Tensor:
        """The codes of an array that the kernel reads from memory."""
        kind = KINDS.get(dtype, "")  # another dtype may be viewed and converted, but not read
        node = self.graph.add("source", kind, size, detail=(key, dtype), level=level)
        return _codes_of(node)

    def _outside(self, tensor: Tensor) -> _Memory:
        if not (numbers := self._params_in(tensor)):
            key = "tensor", self.numbers.get(id(tensor))
            if key not in self.sources:  # one of torch's own operators has made it from a list
                return _Memory(self._literals(tensor).codes.view(-1), 0, True)
            codes = self._source(key, _span(tensor), tensor.dtype, Level.CONSTANT)
            return _Memory(codes, tensor.storage_offset(), True)
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        codes = torch.zeros(_limited(size), dtype=torch.int64)
        for number in numbers:
            param = self._params[number]
            own = self._source(("param", number), param.numel(), param.dtype, Level.MEMBER)
            place = param.shape, param.stride(), param.storage_offset()
            codes.as_strided(*place).copy_(own.view(param.shape))
        if not codes.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).all():
            raise UnsupportedError("reads a tensor that shares its memory with a trained one")
        return _Memory(codes, 0, True)

    def _literals(self, tensor: Tensor) -> Value:
        if tensor.numel() < 2 * WIDE:
            numbers = tensor.reshape(-1).tolist()
            codes = torch.tensor([self.graph.literal(x, tensor.dtype).codes for x in numbers])
        else:
            key = "fixed", len(self.fixed)
            self.fixed[key] = tensor.clone(memory_format=torch.contiguous_format)
            codes = self._source(key, _limited(tensor.numel()), tensor.dtype, Level.LITERAL)
        return Value(self.graph, codes.long().view(tensor.shape), tensor.dtype)

    def _build_in_arguments(self) -> None:
        """Notes that the graph holds what the outermost operator's indices and flags are now."""
        places = self.needs.built_in.setdefault(len(self.entries), set())
        for place, x in enumerate(self._outermost or ()):
            if self.level(x) == Level.CONSTANT and (not x.is_floating_point() or x.numel() == 1):
                places.add(place)

    # Operators

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        generator = torch.get_rng_state()
        result = self._traced(op, args, kwargs, True)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        if draws and (kwargs.get("generator") or not generator.equal(torch.get_rng_state())):
            raise UnsupportedError("is a draw that rows cannot share")
        for tensor in tensors_in(result):
            if not self.suspect and tensor.shape[:1] == (self._rows,):
                value = self.value(tensor)
                if value.level == Level.STEP and not is_by_rows(value.codes):
                    self.suspect = self.places[-1]
        return result

    def _traced(self, op: Any, args: Any, kwargs: Any, is_outermost: bool) -> Any:
        name, tensors = op.overloadpacket.__name__, tensors_in([args, list(kwargs.values())])
        if torch.Tag.inplace_view in op.tags or name == "detach_":
            if name in ("set_", "resize_", "resize_as_"):
                raise UnsupportedError("has no rule")
            self.memory(args[0])
            return op(*args, **kwargs)
        if torch_private.written_arguments(op) and tensors[0].layout == torch.strided:
            return self._written(op, name, args, kwargs, is_outermost)
        is_constant = all(self.level(x) <= Level.CONSTANT for x in tensors) and name != "draw"
        result = super().run(op, args, kwargs)
        if not (results := tensors_in(result)):
            if is_constant and name in _READS and not is_outermost:
                self._build_in_arguments()
            elif name in _READS and not is_constant:
                raise UnsupportedError(_BRANCHES)
            elif name == "require" and not is_constant:
                self.value(args[0]).require()
            return result
        if self._are_views(results, tensors):
            return result
        # torch itself computes what does not depend on the rows, once in each generation.
        may_take = is_constant and is_outermost
        has_rows = any(x.numel() % self._rows == 0 for x in results)
        is_changed = len(self.entries) in self._changed
        if not (may_take and not has_rows and name not in _FILLS and (tensors or is_changed)):
            try:
                found = self._results(op, name, args, kwargs, results, is_outermost)
                for tensor, value in zip(results, found, strict=True):
                    self.assign(tensor, value)
                return result
            except UnsupportedError:
                if not may_take or torch.Tag.nondeterministic_seeded in op.tags:
                    raise
        self.needs.results.add(position := len(self.entries))
        for place, x in enumerate(results):
            key = "result", position, place
            codes = self._source(key, _limited(x.numel()), x.dtype, Level.CONSTANT)
            self.assign(x, Value(self.graph, codes.view(x.shape), x.dtype))
        return result

    def _are_views(self, results: list[Tensor], tensors: list[Tensor]) -> bool:
        bases = [
            next((x for x in tensors if x.untyped_storage() is result.untyped_storage()), None)
            for result in results
        ]
        if any(base is None for base in bases):
            return False
        for result, base in zip(results, bases):
            if base is None or base.dtype != result.dtype:
                raise UnsupportedError("reads a tensor's bits as another dtype")
            self._memories[id(result)] = result, self.memory(base)
        return True

    def _written(self, op: Any, name: str, args: Any, kwargs: Any, is_outermost: bool) -> Any:
        """Traces an operator in place, or with `out`, as its functional form and a copy."""
        target, rest = kwargs.get("out", args[0]), {k: v for k, v in kwargs.items() if k != "out"}
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        is_simple = isinstance(target, Tensor) and len(torch_private.written_arguments(op)) == 1
        if not (is_simple and hasattr(torch.ops.aten, name)):
            return self._decomposed(op, args, kwargs)
        if self.memory(target).is_outside:
            raise UnsupportedError("writes to a tensor that is not in the state; keep it there")
        functional = getattr(torch.ops.aten, name)
        if name == "copy":
            found = self.value(args[1])
        elif (found := self._by_rule(name, args, rest, None, is_outermost)) is None:
            with self:
                result = functional(*args, **rest)
            found = self.value(result)
        result, found = op(*args, **kwargs), found.to(target.dtype)
        self.written.add(id(self.memory(target).codes))
        if "out" in kwargs and len(self.memory(target).codes) < target.numel():
            self.assign(target, found)  # it has been resized
        else:
            self.value(target).codes.copy_(found.codes.clone())
        return result

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        rewrite = REWRITES.get(name) if not torch_private.written_arguments(op) else None
        rewrite = rewrite or torch_private.decomposition(op) or torch_private.DECOMPOSITIONS.get(op)
        if rewrite is None:
            varies = torch.Tag.dynamic_output_shape in op.tags
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            raise UnsupportedError(
                "has a size that depends on values; use torch.where"
                if varies
                else "is a draw that rows cannot share"
                if is_random
                else f"has no rule for {name}"
            )
        with self:
            return rewrite(*args, **kwargs)

    def _results(
        self, op: Any, name: str, args: Any, kwargs: Any, results: list[Tensor], is_outermost: bool
    ) -> list[Value]:
        """Returns the twins of an operator's results."""
        result = results[0]
        _limited(result.numel())
        if op is torch_private.ALL_TRUE:
            self.value(args[0]).require()
            return [self.graph.literal(True, torch.bool)]
        if name == "draw":
            return [self._draw(result, *args)]
        if not result.numel():
            return [Value(self.graph, torch.zeros(x.shape).long(), x.dtype) for x in results]
        if (found := self._by_rule(name, args, kwargs, result, is_outermost)) is not None:
            return [found]
        if not tensors_in([args, list(kwargs.values())]):  # as of `arange` and `eye`
            if torch.Tag.nondeterministic_seeded not in op.tags:
                return [self._literals(x) for x in results]
        return [self.value(x) for x in tensors_in(self._decomposed(op, args, kwargs))]

    def _by_rule(
        self, name: str, args: Any, kwargs: Any, result: Tensor | None, is_outermost: bool
    ) -> Value | None:
        """Applies the rule of a primitive. There is no `result` for an operator in place."""
        dtype = args[0].dtype if result is None else result.dtype
        values = [*args, *kwargs.values()]

        def operand(place: int, dtype: torch.dtype) -> Any:
            if isinstance(x := values[place], Tensor):
                return self._read(x).to(dtype)
            return self._number_at(place, x, dtype, is_outermost) if type(x) in NUMBERS else x

        def elementwise_in(dtype: torch.dtype, rule: elementwise.Rule) -> Value:
            own = [operand(place, dtype) for place in range(len(values))]
            return rule(*own[: len(args)], **dict(zip(kwargs, own[len(args) :])))

        if name in elementwise.PREDICATES:
            return elementwise_in(torch.result_type(*(2 * args)[:2]), elementwise.PREDICATES[name])
        if name in elementwise.LOGIC:
            return elementwise_in(torch.bool, elementwise.LOGIC[name])
        if name in elementwise.ARITHMETIC:
            if result is None and isinstance(other := (2 * args)[1], Tensor):
                dtype = torch.result_type(args[0], other)
            return elementwise_in(dtype, elementwise.ARITHMETIC[name])
        if name == "where" and len(args) == 3:
            return operand(1, dtype).where(operand(0, torch.bool), operand(2, dtype))
        if name == "masked_fill":
            return operand(2, dtype).where(operand(1, torch.bool), operand(0, dtype))
        if name in _FILLS:
            number = _FILLS[name]
            return (
                operand(len(args) - 1, dtype)
                if number is None
                else self.graph.literal(number, dtype)
            )
        if name in _COPIES or name == "copy":
            return operand(int(name == "copy"), dtype)
        if name in _MOVES and result is not None:
            return self._moved(name, args, kwargs, dtype)
        if name in _FOLDS:
            x = operand(0, torch.bool if name in ("any", "all") else dtype)
            dims = args[1] if args[1:] else kwargs.get("dim")
            found = _folded(x, dims, _FOLDS[name], name in ("prod", "all"))
            return found if result is None else found.moved(found.codes.reshape(result.shape))
        if name == "bmm":
            return indexing.product(operand(0, dtype), operand(1, dtype))
        if name in ("index", "_unsafe_index"):
            return indexing.look_up(operand(0, dtype), self._indices(args[1], False))
        if name == "index_put":
            return self._index_put(operand(0, dtype), args[1], operand(2, dtype), any(args[3:]))
        return None

    def _read(self, tensor: Tensor) -> Value:
        kind_of(tensor.dtype)
        return self.value(tensor)

    def _number_at(self, place: int, number: Any, dtype: torch.dtype, is_outermost: bool) -> Value:
        position = len(self.entries)
        if is_outermost:
            self.operands.add(position)
        if not (is_outermost and position in self._changed):
            return self.graph.literal(number, dtype)
        self.needs.arguments.add(position)
        own = torch.float64 if isinstance(number, float) else torch.int64
        codes = self._source(("number", position, place), 1, own, Level.CONSTANT)
        return Value(self.graph, codes[0], own).to(dtype)

    def _moved(self, name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> Value:
        """Runs the operator on the codes, in float64, which has kernels for all and holds them."""

        def codes(x: Tensor) -> Tensor:
            return self._read(x).to(dtype).codes.double()

        gap = self.graph.literal(args[2] if name == "constant_pad_nd" and args[2:] else 0, dtype)
        args = args[:2] if name == "constant_pad_nd" else args
        moved = getattr(torch.ops.aten, name)(*pytree.tree_map_only(Tensor, codes, args), **kwargs)
        return gap.moved(moved.long().where(moved != 0, gap.codes))

    def _indices(self, indices: Sequence[Tensor | None], may_mask: bool) -> list[Any]:
        """Returns an index that is the same in each step as it is, and the twin of any other."""
        found: list[Any] = []
        for index in indices:
            level = Level.LITERAL if index is None else self.level(index)
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            is_steady = is_mask or len(self.entries) not in self._changed
            if index is None:
                found.append(None)
            elif level == Level.LITERAL or (level == Level.CONSTANT and is_steady):
                if level == Level.CONSTANT:
                    self._build_in_arguments()
                found += index.cpu().nonzero().unbind(1) if is_mask else [index.cpu()]
            elif is_mask and not (may_mask and index is indices[-1]):
                raise UnsupportedError("has a size that depends on a mask; use torch.where")
            else:
                found.append(self.value(index).to(torch.bool if is_mask else index.dtype))
        return found

    def _index_put(self, x: Value, given: Any, new: Value, accumulate: bool) -> Value:
        indices = self._indices(given, True)
        if isinstance(last := indices[-1], Value) and last.dtype == torch.bool:
            return indexing.masked(last, indices, x, new, accumulate)
        sizes = [size for size, i in zip(x.codes.shape, indices) if isinstance(i, Value)]
        count = self._literals(torch.arange(math.prod(sizes))) if sizes else None
        return indexing.write(x, indices, new, accumulate, count)

    def _draw(self, result: Tensor, rows: Tensor | None, *address: Any) -> Value:
        *_, number, is_normal, size, _ = address
        detail = "normal" if is_normal else "uniform", number, rows is None
        codes = _codes_of(self.graph.add("draw", "F", size, detail=detail, level=Level.STEP))
        own = ALL_ROWS if rows is None else torch.arange(len(rows))[:, None]
        return Value(self.graph, coded(ids_of(codes), own), result.dtype)


class _Escapes(TorchFunctionMode):
    """Refuses the ways to a tensor's values that pass no operator."""

    _NAMES = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__"))

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in self._NAMES:
            with torch_private.outside_modes():
                is_constant = self._tracer.level(args[0]) <= Level.CONSTANT
            if not is_constant:
                raise self._tracer.refused(f"{name} at {users_line()} takes values out of torch")
        return func(*args, **(kwargs or {}))


def is_by_rows(codes: Tensor) -> bool:
    """Returns whether each entry of axis 0 computes the same, from its own row alone."""
    own, rows = torch.arange(len(codes)).view(-1, *[1] * (codes.ndim - 1)), codes & ALL_ROWS
    return bool(((ids_of(codes) == ids_of(codes[:1])) & ((rows == own) | (rows == ALL_ROWS))).all())


def _folded(x: Value, dims: Any, function: str, empty: Any) -> Value:
    codes = x.codes.reshape(x.codes.shape or (1,))
    dims = [dims] if isinstance(dims, int) else list(dims or range(codes.ndim))
    codes = codes.movedim(dims, list(range(-len(dims), 0)))
    return x.moved(codes.flatten(-len(dims))).fold(function, empty)


def _codes_of(node: Node) -> Tensor:
    return coded(torch.arange(node.first, node.first + node.size), ALL_ROWS)


def _limited(size: int) -> int:
    if size > MOST_ELEMENTS:
        raise UnsupportedError(f"has a tensor of more than {MOST_ELEMENTS:,} elements")
    return size


def _span(tensor: Tensor) -> int:
    """Returns the number of elements of its storage from a tensor's first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return _limited(reach + 1 if tensor.numel() else 0)
