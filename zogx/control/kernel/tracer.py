"""Runs one step on a few rows, and builds the graph of what it computes for each row.

Two function modes help the tracer: one refuses the ways to take values out of torch, and the other
turns `x[mask] += y[mask]` and the like into `torch.where`, whose sizes are fixed.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from zogx._utils import torch_private
from zogx.control.draws import require
from zogx.control.kernel.graph import (
    ALL_ROWS,
    Level,
    MixingError,
    UnsupportedError,
    Value,
    arange,
    ids_of,
)
from zogx.control.kernel.recording import Twins, reads_its_writes, tensors_in
from zogx.control.kernel.rewrites import REWRITES
from zogx.control.kernel.rules import ARITHMETIC, FILLS, LOGIC, PREDICATES, RULES, Call
from zogx.control.purity import users_line

_READS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
_CHECKS = {"require", "_assert_async"}
_UNSHARED = "is a draw that rows cannot share"
_OPERATORS_EFFORT = 100  # tracing an operator takes about as long as tracing this many elements
_MOST_NESTED = 3  # calls of one operator within each other; some decompositions go round in circles

# The functions that `Selections` lets a selection pass through.
_METHODS = {*ARITHMETIC, *PREDICATES, *LOGIC, "square", "clone"}
_METHODS |= {"to", "float", "double", "long", "int", "bool"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift invert eq ne"
_ELEMENTWISE = {name + suffix for name in _METHODS - {"poisson"} for suffix in ("", "_")}
_ELEMENTWISE |= {f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")}


class Tracer(Twins):
    """Follows each operator by a rule, or else through the operators that it decomposes into."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        params: Sequence[Tensor],
        rows: int,
        changed: Collection[int],
    ) -> None:
        super().__init__(inputs, params, changed)
        self.locations: list[str] = []  # each operator's name, and the user's line
        self.refusal: UnsupportedError | None = None  # the user's code may swallow the first one
        self._uneven = ""  # the first operator whose result depends on the position of a row
        self._partial = ""  # the last one that has written to a tensor without the rows
        self._rows = rows
        self._within: list[Any] = []  # the operators that are being decomposed
        self._is_paused = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with _Escapes(self), self:
                yield
        finally:
            if self.refusal:
                raise self.refusal

    @property
    def suspect(self) -> str:
        """The operator to name if the rows turn out not to be treated alike."""
        return self._uneven or self._partial

    def may_escape(self, tensor: Tensor, is_writable: bool) -> bool:
        """Returns whether Python may read a tensor's values, and perhaps write to them."""
        self._is_paused = True  # so that the operators on the twins are not traced
        try:
            with torch_private.without_torch_function():
                if is_writable and not self.is_outside(tensor):
                    return False
                return self.level(tensor) <= Level.CONSTANT
        finally:
            self._is_paused = False

    def refused(self, reason: str) -> UnsupportedError:
        self.refusal = self.refusal or UnsupportedError(reason)
        return self.refusal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return op(*args, **(kwargs or {}))
        if self._within:
            return self._traced(op, args, kwargs or {})
        self.locations.append(location := f"{op.overloadpacket} at {users_line()}")
        try:
            with torch_private.without_torch_function():
                return super().__torch_dispatch__(op, types, args, kwargs)
        except UnsupportedError as error:
            location = (isinstance(error, MixingError) and self._uneven) or location
            raise self.refused(f"{location} {error}") from None
        except Exception as error:
            message = str(error).strip().partition("\n")[0]
            raise self.refused(
                f"{location} raises {type(error).__name__} when it is traced: {message}"
            ) from error

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Traces an operator that the step itself has called."""
        self.arguments = _tensors(args, kwargs)
        random_state = torch.get_rng_state()
        result = self._traced(op, args, kwargs)
        if kwargs.get("generator") or not random_state.equal(torch.get_rng_state()):
            raise UnsupportedError(_UNSHARED)
        for tensor in tensors_in(result):
            if not self._uneven and tensor.shape[:1] == (self._rows,):
                value = self.value(tensor)
                if value.level == Level.STEP and not is_by_rows(value.codes):
                    self._uneven = self.locations[-1]
        return result

    def _traced(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator, and gives its results their twins."""
        name, tensors = _name(op), _tensors(args, kwargs)
        self.graph.spend(_OPERATORS_EFFORT)
        if torch.Tag.inplace_view in op.tags or name == "detach_":
            if name in ("set_", "resize_", "resize_as_"):
                raise UnsupportedError("changes a tensor's storage")
            self.storage_of(args[0])
            return op(*args, **kwargs)
        if torch_private.written_arguments(op):
            return self._traced_write(op, args, kwargs)
        result = super().run(op, args, kwargs)
        if not (results := tensors_in(result)):
            self._without_results(op, tensors)
        elif not all(are_views := [self.share(x, tensors) for x in results]):
            values = self._results(op, args, kwargs, results)
            for tensor, value, is_view in zip(results, values, are_views, strict=True):
                if not is_view:
                    self.assign(tensor, value)
        return result

    def _are_constant(self, tensors: Sequence[Tensor]) -> bool:
        return all(self.level(x) <= Level.CONSTANT for x in tensors)

    def _without_results(self, op: Any, tensors: Sequence[Tensor]) -> None:
        """Follows a check, and refuses to give Python a value that a kernel would not follow."""
        if _name(op) in _CHECKS:
            if not self._are_constant(tensors):  # else each generation's record checks it
                self.value(tensors[0]).to(torch.bool).require()
        elif _name(op) in _READS or op.namespace not in ("aten", "prim"):
            # What the step itself does with a constant's value shows in each generation's record.
            is_seen = not self._within and self._are_constant(tensors)
            if not (is_seen or all(map(self.build_in, tensors))):
                raise UnsupportedError(
                    "reads a value into Python, as an `if` does; use torch.where"
                )

    def _results(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> list[Value]:
        """Returns the results' twins. torch computes those without rows, once in a generation."""
        tensors = _tensors(args, kwargs)
        if self._within or _is_draw(op) or not self._are_constant(tensors):
            return self._followed(op, args, kwargs, results)
        may_have_rows = any(x.numel() % self._rows == 0 for x in results)
        if may_have_rows or _name(op) in FILLS or not (tensors or self.is_changed):
            with contextlib.suppress(UnsupportedError):
                return self._followed(op, args, kwargs, results)
        self.needs.results.add(self.position)
        return [
            self.source(("result", self.position, place), x.shape, x.dtype, Level.CONSTANT)
            for place, x in enumerate(results)
        ]

    def _followed(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> list[Value]:
        """Returns the twins of an operator's results, as the kernel computes them."""
        # A result may be empty only on the traced rows, if its size depends on values.
        may_vary = torch.Tag.dynamic_output_shape in op.tags or torch_private.decomposition(op)
        if not (may_vary or any(x.numel() for x in results)):
            return [self.literals(x) for x in results]
        if rule := RULES.get(_name(op)):
            return [rule(Call(self, op.overloadpacket, args, kwargs, results[0], not self._within))]
        if op.namespace == "aten" and not (_tensors(args, kwargs) or _is_draw(op)):
            return [self.literals(x) for x in results]  # as of `arange` and `eye`
        parts = map(self.value, self._through(_decomposition(op), op, args, kwargs))
        return [x.with_codes(x.codes.reshape(y.shape)) for x, y in zip(parts, results, strict=True)]

    def _through(self, function: Any, op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """Calls a function in place of an operator, and follows the operators that it calls."""
        if self._within.count(op) == _MOST_NESTED:
            raise _no_rule(op)
        self._within.append(op)
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            self._within.pop()
        if result is NotImplemented:
            raise _no_rule(op)
        return tensors_in(result)

    def _traced_write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Traces an operator in place, or with `out`, as its functional form and a copy."""
        written = torch_private.written_arguments(op)
        targets = tensors_in([args[i] if i < len(args) else kwargs[key] for i, key in written])
        rest = {key: x for key, x in kwargs.items() if key not in dict(written).values()}
        if any(map(self.is_outside, targets)):
            raise UnsupportedError("writes to a tensor that is not in the state; keep it there")
        if any(reads_its_writes(x, y) for x in targets for y in _tensors(args, rest)):
            raise UnsupportedError("reads elements that it also writes; clone them first")
        name = _name(op)
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        if _is_draw(op) or op.namespace != "aten" or not hasattr(torch.ops.aten, name):
            raise _no_rule(op)
        functional = getattr(torch.ops.aten, name)
        if rule := RULES.get(name):
            result = functional(*args, **rest)
            values = [rule(Call(self, functional, args, rest, result, not self._within))]
        else:
            values = [self.value(x) for x in self._through(functional, op, args, rest)]
        result = op(*args, **kwargs)
        for target, value in zip(targets, values, strict=True):
            self.write(target, value)
            if self._rows not in target.shape and not self._within:
                self._partial = self.locations[-1]
        return result


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_in([args, list(kwargs.values())])


def _name(op: Any) -> str:
    """Returns the name that the tables know an operator by. A user's operator is in none."""
    packet = op.overloadpacket
    return packet.__name__ if op.namespace in ("aten", "zogx") else str(packet)


def _is_draw(op: Any) -> bool:
    """Returns whether an operator draws by itself, and not through others, as `dropout` does."""
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    return _name(op) == "draw" or (is_tagged and not torch_private.decomposition(op))


def _decomposition(op: Any) -> Callable[..., Any]:
    """Returns an operator in terms of others. A user's has none: no record shows what it reads."""
    function = None
    if op.namespace == "prims":
        function = getattr(op, "impl_aten", None)
    elif op.namespace == "aten" and not _is_draw(op):
        function = REWRITES.get(op.__name__) or REWRITES.get(_name(op))
        function = (
            function or torch_private.decomposition(op) or torch_private.DECOMPOSITIONS.get(op)
        )
    if function is None:
        raise _no_rule(op)
    return function


def _no_rule(op: Any) -> UnsupportedError:
    if torch.Tag.dynamic_output_shape in op.tags:
        return UnsupportedError("has a size that depends on values; use torch.where")
    return UnsupportedError(_UNSHARED if _is_draw(op) else f"has no rule for {_name(op)}")


class _Escapes(TorchFunctionMode):
    """Refuses the ways to a tensor's values that pass no operator."""

    _COPY = frozenset(("tolist", "__repr__", "__float__", "__index__"))
    # Through these, Python can also write to the tensor.
    _SHARE = frozenset(("numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "map2_"))
    # These copy the values of tensors that they get in a list.
    _FROM_LISTS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor"))

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tracer = self._tracer
        # torch.distributions checks that all matrices are symmetric, and branches on the result.
        is_all = name == "all" and len(args) == 1 and not kwargs
        if is_all and sys._getframe(1).f_globals is vars(constraints):
            return torch_private.ALL_TRUE(*args)
        read = args[:1] if name in self._COPY or name in self._SHARE else ()
        if name in self._FROM_LISTS:
            read = tensors_in([x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)])
        elif name in ("__getitem__", "__setitem__"):  # and so does a list among the indices
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            listed = tensors_in([x for x in parts if not isinstance(x, Tensor)])
            read = [x for x in listed if x.numel() == 1]
        for x in read:
            if not tracer.may_escape(x, is_writable=name in self._SHARE):
                raise tracer.refused(f"{name} at {users_line()} takes values out of torch")
        return func(*args, **kwargs)


def is_by_rows(codes: Tensor) -> bool:
    """Returns whether each entry of axis 0 computes the same, from its own row alone."""
    rows = codes & ALL_ROWS
    is_in_place = rows == arange(len(codes)).view(-1, *[1] * (codes.ndim - 1))
    return bool(((ids_of(codes) == ids_of(codes[:1])) & (is_in_place | (rows == ALL_ROWS))).all())


class Selections(TorchFunctionMode):
    """Lets `x[mask]` stand for all of x, where the mask has the rows on its first axis.

    Such a selection can be computed with element by element, and assigned under an equal mask.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}  # each selection, and its mask
        self._refusal: UnsupportedError | None = None  # the user's code may swallow it

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._refusal:
            raise self._refusal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = _tensors(args, kwargs) if self._masks else []
        if not (selections := [x for x in tensors if id(x) in self._masks]):
            if name == "__getitem__" and (chosen := self._chosen(*args)):
                return self._selection(chosen[0].clone(), chosen[1].clone())
            return func(*args, **kwargs)
        first, mask = self._masks[id(selections[0])]
        if name == "__setitem__" and len(selections) == 1 and first is args[2]:
            chosen = self._chosen(*args[:2])
            if chosen and self._is_alike(*chosen, first):
                where = mask[(..., *[None] * (first.ndim - mask.ndim))]
                chosen[0].copy_(first.where(where, chosen[0]))
                return None
        elif name in _ELEMENTWISE and all(self._fits(x, first) for x in tensors):
            return self._selection(func(*args, **kwargs), mask)
        name = func.__self__.__name__ if name == "__get__" else name
        self._refusal = self._refusal or UnsupportedError(
            f"{name} at {users_line()} gets a tensor whose size depends on a mask; use torch.where"
        )
        raise self._refusal

    def _selection(self, x: Tensor, mask: Tensor) -> Tensor:
        self._masks[id(x)] = x, mask
        return x

    def _chosen(self, x: Tensor, index: Any) -> tuple[Tensor, Tensor] | None:
        """Returns the view of x that an index chooses from, and its mask, if it begins with one."""
        mask, *rest = index if isinstance(index, tuple) and index else (index,)
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
            return None
        if mask.shape[:1] != (self._rows,) or any(type(i) not in (int, slice) for i in rest):
            return None
        return x[(*[slice(None)] * mask.ndim, *rest)], mask

    def _fits(self, x: Tensor, selection: Tensor) -> bool:
        """Returns whether an operand meets the same elements as it does in the true selection."""
        if id(x) in self._masks:
            return self._is_alike(*self._masks[id(x)], selection)
        return x.ndim <= selection.ndim - self._masks[id(selection)][1].ndim

    def _is_alike(self, x: Tensor, mask: Tensor, selection: Tensor) -> bool:
        """Returns whether the axes agree. The kernel checks that the masks are equal."""
        other = self._masks[id(selection)][1]
        if mask.shape != other.shape or x.ndim != selection.ndim:
            return False
        if mask is not other:
            require(mask == other, "two masks choose different elements")
        return True
