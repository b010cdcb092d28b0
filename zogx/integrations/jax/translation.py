"""Traces a function of tensors into a list of operators, and evaluates that list in JAX."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from zogx._utils import torch_private
from zogx.control import purity
from zogx.control.kernel.rewrites import REWRITES
from zogx.integrations.jax.arrays import jax_dtype
from zogx.integrations.jax.operators import POINTWISE, RULES, Checked, is_beyond_its_rule
from zogx.population.batched import RefusalError


class UntranslatableError(Exception):
    """Says why episodes cannot run in JAX."""


@contextlib.contextmanager
def errors_as_refusals() -> Iterator[None]:
    """Turns an error into a reason to play eagerly, where it recurs if it is the user's."""
    try:
        yield
    except (UntranslatableError, RefusalError):
        raise
    except Exception as error:
        description = purity.described(error)
        if isinstance(error, torch_private.NEEDS_DATA) or "data-dependent" in description:
            place = purity.line_of_error(error)
            raise UntranslatableError(f"it branches on values{place}; use torch.where") from error
        raise UntranslatableError(f"tracing it raises {description}") from error


@dataclasses.dataclass(frozen=True, order=True)
class _Slot:
    """Stands for one of the "inputs", the "held" tensors, the "numbers" or the "results"."""

    kind: str
    index: int


class _Operation(NamedTuple):
    name: str
    arguments: Any  # (args, kwargs), with slots
    reads: list[_Slot]
    like: Any  # the shape and dtype of its result, or a list of them
    is_prepared: bool


Values = dict[_Slot, Any]
_IS_VALID = _Slot("is_valid", 0)


class Translation:
    """A function whose arguments and results are JAX's pytrees, of tensors or else of arrays.

    `held` has the tensors that it reaches by itself, such as weights, and `numbers` has its Python
    numbers. Two translations with the same `text` differ in nothing but the values of those.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.args = args
        self.held: list[Tensor] = []
        self.numbers: list[float] = []
        self._operations: list[_Operation] = []
        inputs, structure = jax.tree.flatten(args)

        def flat(*inputs: Tensor) -> list[Tensor]:
            with _SameOnAllDevices(), sdpa_kernel(SDPBackend.MATH):
                outputs, self._structure = jax.tree.flatten(function(*structure.unflatten(inputs)))
            return outputs

        module = torch_private.functional_graph(flat, inputs, _decompositions())
        module.graph.eliminate_dead_code()
        slots: dict[fx.Node, _Slot] = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                slots[node] = _Slot("inputs", len(slots))
            elif node.op == "get_attr":
                slots[node] = _Slot("held", len(self.held))
                self.held.append(operator.attrgetter(node.target)(module))
            elif node.op == "output":
                self._outputs = list(map(slots.__getitem__, cast(Any, node.args[0])))
            else:
                slots[node] = self._add(node, slots)
        self.text = repr((self._operations, self._outputs, [(x.shape, x.dtype) for x in inputs]))

    def _add(self, node: fx.Node, slots: dict[fx.Node, _Slot]) -> _Slot:
        if (name := _name(node.target)) is None or is_beyond_its_rule(node):
            raise UntranslatableError(_why_no_rule(node.target))
        if not all(isinstance(x, int) for x in _sizes(node)):
            raise UntranslatableError("it has a size that depends on values; use torch.where")

        reads: list[_Slot] = []

        def slot(x: Any) -> Any:
            if isinstance(x, float) or (type(x) is int and name in POINTWISE and x in node.args):
                self.numbers.append(x)
                reads.append(_Slot("numbers", len(self.numbers) - 1))
            elif isinstance(x, fx.Node):
                reads.append(slots[x])
            else:
                return x
            return reads[-1]

        ignored = "dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"
        kwargs = {key: x for key, x in node.kwargs.items() if key not in ignored}
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)), node.meta.get("val")
        )
        arguments = fx.node.map_aggregate((node.args, kwargs), slot)
        fixed = [
            x.kind == "held" or (x.kind == "results" and self._operations[x.index].is_prepared)
            for x in reads
            if x.kind != "numbers"
        ]
        self._operations.append(_Operation(name, arguments, reads, like, any(fixed) and all(fixed)))
        return _Slot("results", len(self._operations) - 1)

    def prepare(self, held: Mapping[int, Any], numbers: Mapping[int, Any]) -> Values:
        """Computes all that depends on the held tensors and not on the inputs, once for many calls.

        `numbers` replaces some of the traced numbers, by their positions. JAX's x64 must be on.
        """
        values = {_Slot("held", i): x for i, x in held.items()}
        values |= {_Slot("numbers", i): x for i, x in numbers.items()}
        self._evaluate(values, is_prepared=True)
        needed = {_IS_VALID, *self._outputs}
        needed.update(x for op in self._operations if not op.is_prepared for x in op.reads)
        return {slot: x for slot, x in values.items() if slot in needed}

    def depending_on(self, held: Iterable[int]) -> set[_Slot]:
        """Returns the keys of the prepared values that depend on some of the held tensors."""
        slots = {_IS_VALID, *(_Slot("held", i) for i in held)}
        for index, op in enumerate(self._operations):
            if not slots.isdisjoint(op.reads):
                slots.add(_Slot("results", index))
        return slots

    def __call__(self, prepared: Values, *args: Any) -> tuple[Any, Any]:
        """Returns the results, and whether all indices were in range. JAX's x64 must be on."""
        values = prepared | {_Slot("inputs", i): x for i, x in enumerate(jax.tree.leaves(args))}
        self._evaluate(values, is_prepared=False)
        results = self._structure.unflatten(values[x] for x in self._outputs)
        return results, jax.numpy.asarray(values.get(_IS_VALID, True))

    def _evaluate(self, values: Values, is_prepared: bool) -> None:
        def value(x: Any) -> Any:
            if not isinstance(x, _Slot):
                return x
            return values.get(x, self.numbers[x.index]) if x.kind == "numbers" else values[x]

        for index, op in enumerate(self._operations):
            if op.is_prepared == is_prepared:
                args, kwargs = fx.node.map_aggregate(op.arguments, value)
                result = RULES[op.name](op.like, *args, **kwargs)
                if isinstance(result, Checked):
                    values[_IS_VALID] = result.is_valid & values.get(_IS_VALID, True)
                    result = result.value
                values[_Slot("results", index)] = _conformed(op.name, result, op.like)


class _SameOnAllDevices(TorchFunctionMode):
    """Writes out the recurrent layers, for which torch has a fused operator on each device."""

    _CELLS = torch.lstm_cell, torch.gru_cell
    _LAYERS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._CELLS + self._LAYERS and not kwargs:
            results = REWRITES[func.__name__ + ".input" * (func in self._LAYERS)](*args)
            return tuple(results) if len(results) > 1 else results[0]
        if func is F.one_hot:
            return _one_hot(*args, **kwargs)
        return func(*args, **kwargs)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Looks the classes up first, since torch checks no fake tensor's range."""
    if num_classes > 0:
        input = F.embedding(input, torch.arange(num_classes, device=input.device)[:, None])[..., 0]
    return F.one_hot(input, num_classes)


def _sizes(node: fx.Node) -> list[Any]:
    return [size for x in jax.tree.leaves(node.meta.get("val")) for size in x.shape]


def _conformed(name: str, result: Any, like: Any) -> Any:
    """Gives a rule's results the dtypes that torch's have."""
    if isinstance(like, (tuple, list)):
        return [_conformed(name, *pair) for pair in zip(result, like, strict=True)]
    if result is None:
        return None
    if result.shape != like.shape:
        raise UntranslatableError(f"{name} has the shape {like.shape}, but {result.shape} in JAX")
    return jax.lax.convert_element_type(result, like.dtype)


def _name(op: Any) -> str | None:
    """Returns the name of an operator's rule, if it has one."""
    if op is operator.getitem:
        return "getitem"
    namespace, name, overload, *_ = *str(op).split("."), "", ""
    if namespace == "prims" and name not in POINTWISE:
        name = f"prims.{name}"
    name = f"{name}.{overload}" if f"{name}.{overload}" in RULES else name
    return name if namespace in ("aten", "prims") and name in RULES else None


def _why_no_rule(op: Any) -> str:
    tags = getattr(op, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return f"it samples, with {op}"
    if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        return f"it reads a value, or has a size that depends on values, with {op}"
    return f"it uses {op}, which has no translation"


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: x for op, x in torch_private.DECOMPOSITIONS.items() if _name(op) is None}
