"""Finds the tensors in a call's arguments and modules, and puts others in their place.

A *variable* is a tensor that is perturbed, usually one in `argnums` that needs a gradient. A
*record* is a dataclass or a SimpleNamespace. With `always_perturbs`, as for `smooth`, the variables
are the same whether or not a gradient is wanted.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import itertools
import numbers
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from zogx._utils import checks, torch_private, trees
from zogx._utils.snapshot import fields_of, is_record
from zogx._utils.torch_private import functorch

Slot = tuple[Any, Any, Tensor]  # a container, a key, and the tensor that container[key] holds

_CONSTANTS = (
    *(float, int, str, bytes, range, slice, types.NoneType, numbers.Number, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.device),
)


class Slots:
    """Distinct tensors, and the slots that hold them. A tied tensor has several."""

    def __init__(self, slots: list[Slot]) -> None:
        self.tensors = list({id(x): x for _, _, x in slots}.values())
        index_of = {id(x): index for index, x in enumerate(self.tensors)}
        self._slots = [(container, key, index_of[id(x)]) for container, key, x in slots]

    def put(self, replacements: Sequence[Tensor]) -> None:
        """Writes each replacement into the slots of the tensor that has its index."""
        for container, key, index in self._slots:
            container[key] = replacements[index]


def slots_in(container: Any, items: Iterable[tuple[Any, Any]]) -> list[Slot]:
    return [(container, key, value) for key, value in items if isinstance(value, Tensor)]


class Arguments:
    """The arguments of one call, flattened, with the parameters of the modules that it uses."""

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
        modules: Sequence[nn.Module],
        always_perturbs: bool,
        of_module: bool = False,
    ) -> None:
        """Flattens a call. With `of_module` it is a forward, and parameters are numbered first."""
        self.args, self.kwargs, self.modules = args, kwargs, modules
        self.values: list[Any] = []  # the leaves of all arguments
        self._trees: list[tuple[trees.Rebuild, slice]] = []
        slots: dict[int, list[Slot]] = {}  # by the argument's position
        for at, value in enumerate((*args, *kwargs.values())):
            leaves, rebuild = (
                _flatten(value, always_perturbs) if at in argnums else trees.flatten(value)
            )
            start = len(self.values)
            self.values += leaves
            self._trees.append((rebuild, slice(start, len(self.values))))
            slots[at] = slots_in(self.values, enumerate(leaves, start))
        tables = map(torch_private.parameter_table, modules)
        in_modules = [slot for table in tables for slot in slots_in(table, table.items())]
        in_argnums = [slot for at in argnums for slot in slots.pop(at)]

        self.parameters = {id(x): x for _, _, x in in_modules}
        inputs = [x for _, _, x in in_argnums]
        parameters = list(self.parameters.values())
        always = _always_perturbed(inputs, parameters, of_module) if always_perturbs else set()
        number_of: dict[int, int] = {}  # in the noise stream, by the variable's id
        for number, x in enumerate(parameters + inputs if of_module else inputs + parameters):
            if needs_gradient(x) or id(x) in always:
                number_of.setdefault(id(x), number)
        self.leaves = list(number_of.values())

        chosen = in_modules + in_argnums if of_module else in_argnums + in_modules
        self.variables = Slots([slot for slot in chosen if id(slot[2]) in number_of])
        checks.kernel_operands("those that need a gradient", self.variables.tensors)
        # Outside of argnums, a variable is one more tensor that is not perturbed.
        fixed = [slot for slot in chosen if id(slot[2]) not in number_of]
        self.others = Slots([*fixed, *itertools.chain(*slots.values())])

    def call(self, function: Callable[..., Any]) -> Any:
        """Calls the function with the arguments, rebuilt from the current `values`."""
        args = [rebuild(self.values[span]) for rebuild, span in self._trees]
        if not self.kwargs:
            return function(*args)
        count = len(args) - len(self.kwargs)
        return function(*args[:count], **dict(zip(self.kwargs, args[count:])))


# For each running call: its thread, the ids of its modules, and whether it perturbs them.
_claims: list[tuple[int, set[int], bool]] = []


@contextlib.contextmanager
def claimed(modules: Sequence[nn.Module], perturbs: bool) -> Iterator[None]:
    """Refuses modules that a call on another thread uses, if either call replaces parameters."""
    this_thread = threading.get_ident()
    ids = set(map(id, modules))
    _claims.append((this_thread, ids, perturbs))  # first, so that one of two threads sees the other
    try:
        for thread, other_ids, other_perturbs in tuple(_claims):
            if thread != this_thread and (perturbs or other_perturbs) and ids & other_ids:
                raise RuntimeError(
                    f"another thread is using this {type(modules[0]).__name__} or a part of it, and"
                    " a zero-order call replaces its parameters while it runs; give each thread a"
                    " copy, or hold a lock around the calls"
                )
        yield
    finally:
        _claims.remove((this_thread, ids, perturbs))


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order and FenchelYoungLoss have no forward-mode derivative; use backward(),"
        " torch.func.grad or torch.func.vjp"
    )


def _always_perturbed(inputs: list[Tensor], params: list[Tensor], of_module: bool) -> set[int]:
    """Returns the ids of the trained parameters, and of the floating-point tensors in `argnums`.

    A module has no `argnums`. Its first such input counts, unless it has parameters.
    """
    floats = [x for x in inputs if x.is_floating_point()]
    floats = [x for x in floats if x.requires_grad or not isinstance(x, nn.Parameter)]
    chosen = floats[: 0 if params else 1] if of_module else floats
    ids = {id(x) for x in params if x.requires_grad} | set(map(id, chosen))
    if (of_module and not ids) or any(id(x) not in ids and needs_gradient(x) for x in floats):
        raise ValueError(
            "with smooth or vectorized, a module perturbs its trained parameters, or if it has no"
            " parameters, its first floating-point input. Here that leaves nothing to perturb, or"
            " an input without its gradient; use zogx.zero_order, and name the tensors in argnums"
        )
    return ids


def needs_gradient(tensor: Tensor) -> bool:
    """Returns whether backward may ask for this tensor's gradient. It refuses a dual tensor."""
    if forward_ad.unpack_dual(tensor).tangent is not None:
        refuse_forward_mode()
    return torch.is_grad_enabled() and _requires_grad(tensor)


def _requires_grad(tensor: Tensor) -> bool:
    """Returns whether a tensor requires a gradient at any level of torch.func's transforms."""
    while not tensor.requires_grad and functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def _flatten(
    tree: Any, always_perturbs: bool, parents: tuple[int, ...] = ()
) -> tuple[list[Any], trees.Rebuild]:
    """Flattens a pytree, and also each record in it that holds a variable."""
    leaves, rebuild = trees.flatten(tree)
    may_perturb = always_perturbs or torch.is_grad_enabled()
    if not (may_perturb and any(map(is_record, set(map(type, leaves))))):
        return leaves, rebuild
    parts = [_flatten_record(leaf, always_perturbs, parents) for leaf in leaves]

    def rebuild_all(values: list[Any]) -> Any:
        rest = iter(values)
        return rebuild([build(list(itertools.islice(rest, len(part)))) for part, build in parts])

    return [leaf for part, _ in parts for leaf in part], rebuild_all


def _flatten_record(
    record: Any, always_perturbs: bool, parents: tuple[int, ...]
) -> tuple[list[Any], trees.Rebuild]:
    """Flattens a record that holds a variable, and returns any other value as one leaf."""
    as_leaf = [record], lambda values: values[0]
    if not is_record(type(record)) or id(record) in parents:
        return as_leaf
    leaves, rebuild = _flatten(fields_of(record), always_perturbs, (*parents, id(record)))
    is_variable = Tensor.is_floating_point if always_perturbs else _requires_grad
    if not any(isinstance(leaf, Tensor) and is_variable(leaf) for leaf in leaves):
        return as_leaf

    def rebuild_record(values: list[Any]) -> Any:
        rebuilt = copy.copy(record)  # its __init__ may check or derive values, or be slow
        for name, value in rebuild(values).items():
            if value is not getattr(rebuilt, name):
                object.__setattr__(rebuilt, name, value)
        return rebuilt

    return leaves, rebuild_record


def modules_in(args: Sequence[Any], argnums: list[int], always_perturbs: bool) -> list[nn.Module]:
    """Returns all modules in the chosen arguments, and refuses a leaf that may hide a variable."""
    modules: dict[int, nn.Module] = {}
    for position in argnums if always_perturbs or torch.is_grad_enabled() else ():
        for leaf in _flatten(args[position], always_perturbs)[0]:
            if isinstance(leaf, nn.Module):
                modules.update((id(module), module) for module in leaf.modules())
            elif isinstance(leaf, Iterator):
                raise TypeError(
                    f"argument {position} is in argnums and is or holds a {type(leaf).__name__},"
                    " which can be read only once; wrap it in list()"
                )
            elif not (isinstance(leaf, Tensor) or _is_plain_data(leaf, set())):
                raise TypeError(
                    f"argument {position} is in argnums and is or holds a {type(leaf).__name__}, in"
                    " which zero_order cannot replace tensors that need a gradient; pass them in a"
                    " list, a dict, a dataclass or a module, or pass that object outside of argnums"
                )
    return list(modules.values())


def _is_plain_data(value: Any, seen: set[int]) -> bool:
    """Returns whether a value needs no gradient: a constant, an array, or an object of those."""
    if isinstance(value, Tensor):
        return not _requires_grad(value)
    if isinstance(value, _CONSTANTS) or hasattr(value, "__array_interface__") or id(value) in seen:
        return True
    is_opaque = not hasattr(value, "__dict__") or isinstance(value, Iterable) or callable(value)
    if is_opaque and not is_record(type(value)):
        return False
    seen.add(id(value))
    return all(_is_plain_data(leaf, seen) for leaf in trees.flatten(fields_of(value))[0])
