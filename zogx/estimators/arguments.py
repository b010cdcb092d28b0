"""Finds the tensors in a call's arguments and modules, and puts others in their place.

A *variable* is a tensor that is perturbed. Usually those are the ones in `argnums` that need a
gradient.
A *record* is a dataclass or a SimpleNamespace.
"""

from __future__ import annotations

import copy
import enum
import itertools
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from zogx._utils import checks, torch_private, trees
from zogx._utils.snapshot import fields_of, is_record
from zogx._utils.torch_private import functorch

Slot = tuple[Any, Any, int]  # container[key] takes the tensor at this index of a list

_CONSTANTS = (
    *(float, int, str, bytes, range, slice, types.NoneType, numbers.Number, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.device),
)


class Arguments:
    """The arguments of one call, flattened, with the parameters of the modules that it uses."""

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
        modules: Sequence[nn.Module],
        of_module: bool = False,
        in_any_mode: bool = False,
    ) -> None:
        """`in_any_mode`, the variables are the same whether or not a gradient is wanted."""
        self.args, self.kwargs, self.modules = args, kwargs, modules
        self.values: list[Any] = []  # the leaves of all arguments
        self._trees: list[tuple[trees.Rebuild, slice]] = []
        positions: list[list[tuple[Any, Any, Tensor]]] = []  # of each argument's tensors
        for at, argument in enumerate((*args, *kwargs.values())):
            is_chosen = at in argnums
            leaves, rebuild = (
                flatten(argument, in_any_mode) if is_chosen else trees.flatten(argument)
            )
            start = len(self.values)
            self.values += leaves
            self._trees.append((rebuild, slice(start, len(self.values))))
            positions.append(_tensors_in(self.values, enumerate(leaves, start)))
        tables = map(torch_private.parameter_table, modules)
        in_modules = [found for table in tables for found in _tensors_in(table, table.items())]
        in_argnums = [found for at in argnums for found in positions[at]]
        elsewhere = [
            found for at, own in enumerate(positions) if at not in argnums for found in own
        ]

        self.parameters = {id(x): x for _, _, x in in_modules}
        inputs, parameters = [x for _, _, x in in_argnums], list(self.parameters.values())
        numbered = parameters + inputs if of_module else inputs + parameters
        always = _always_perturbed(inputs, parameters, of_module) if in_any_mode else set()
        self.leaves: list[int] = []  # each variable's number in the noise stream
        variables: dict[int, Tensor] = {}
        for number, tensor in enumerate(numbered):
            if id(tensor) not in variables and (needs_gradient(tensor) or id(tensor) in always):
                variables[id(tensor)] = tensor
                self.leaves.append(number)
        checks.kernel_operands("those that need a gradient", variables.values())

        # Outside of argnums, a variable is one more tensor that is not perturbed.
        chosen = in_argnums + in_modules
        perturbed = [found for found in chosen if id(found[2]) in variables]
        fixed = [found for found in chosen if id(found[2]) not in variables] + elsewhere
        self.variables = list(variables.values())
        self.others = list({id(x): x for _, _, x in fixed}.values())
        self.variable_slots = _slots(perturbed, self.variables)
        self.other_slots = _slots(fixed, self.others)

    def call(self, function: Callable[..., Any]) -> Any:
        """Calls the function with the arguments, rebuilt from the current `values`."""
        args = [rebuild(self.values[own]) for rebuild, own in self._trees]
        if not self.kwargs:
            return function(*args)
        count = len(args) - len(self.kwargs)
        return function(*args[:count], **dict(zip(self.kwargs, args[count:])))


def put(slots: Iterable[Slot], tensors: Sequence[Tensor]) -> None:
    """Writes the tensors into their slots. A tied tensor has several."""
    for container, key, index in slots:
        container[key] = tensors[index]


def _tensors_in(container: Any, items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any, Tensor]]:
    return [(container, key, value) for key, value in items if isinstance(value, Tensor)]


def _slots(found: list[tuple[Any, Any, Tensor]], tensors: list[Tensor]) -> list[Slot]:
    index_of = {id(tensor): index for index, tensor in enumerate(tensors)}
    return [(container, key, index_of[id(tensor)]) for container, key, tensor in found]


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order has no forward-mode derivative; use backward(), torch.func.grad or"
        " torch.func.vjp"
    )


def _always_perturbed(inputs: list[Tensor], params: list[Tensor], of_module: bool) -> set[int]:
    """Returns the ids of the trained parameters, and of the floating-point tensors in `argnums`.

    A module has no `argnums`. Its first such input counts, unless it has parameters.
    """
    floats = [x for x in inputs if x.is_floating_point()]
    floats = [x for x in floats if x.requires_grad or not isinstance(x, nn.Parameter)]
    chosen = floats[: 0 if params else 1] if of_module else floats
    found = {id(x) for x in params if x.requires_grad} | set(map(id, chosen))
    if (of_module and not found) or any(id(x) not in found and needs_gradient(x) for x in floats):
        raise ValueError(
            "with smooth or vectorized, a module perturbs its trained parameters, or if it has no"
            " parameters, its first floating-point input. Here that leaves nothing to perturb, or"
            " an input without its gradient; use zogx.zero_order, and name the tensors in argnums"
        )
    return found


def needs_gradient(tensor: Tensor) -> bool:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        refuse_forward_mode()
    return torch.is_grad_enabled() and _requires_grad(tensor)


def _requires_grad(tensor: Tensor) -> bool:
    """Returns whether a tensor requires a gradient at any level of torch.func's transforms."""
    while not tensor.requires_grad and functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def flatten(
    tree: Any, in_any_mode: bool, parents: tuple[int, ...] = ()
) -> tuple[list[Any], trees.Rebuild]:
    """Flattens a pytree, and also each record in it that holds a variable."""
    leaves, rebuild = trees.flatten(tree)
    may_perturb = in_any_mode or torch.is_grad_enabled()
    if not (may_perturb and any(map(is_record, set(map(type, leaves))))):
        return leaves, rebuild
    parts = [_flatten_record(leaf, in_any_mode, parents) for leaf in leaves]

    def rebuild_all(values: list[Any]) -> Any:
        rest = iter(values)
        return rebuild([build(list(itertools.islice(rest, len(own)))) for own, build in parts])

    return [leaf for own, _ in parts for leaf in own], rebuild_all


def _flatten_record(
    record: Any, in_any_mode: bool, parents: tuple[int, ...]
) -> tuple[list[Any], trees.Rebuild]:
    as_leaf = [record], lambda values: values[0]
    if not is_record(type(record)) or id(record) in parents:
        return as_leaf
    leaves, rebuild = flatten(fields_of(record), in_any_mode, (*parents, id(record)))
    is_variable = Tensor.is_floating_point if in_any_mode else _requires_grad
    if not any(isinstance(leaf, Tensor) and is_variable(leaf) for leaf in leaves):
        return as_leaf

    def rebuild_record(values: list[Any]) -> Any:
        twin = copy.copy(record)  # its __init__ may check or derive values, or be expensive
        for name, value in rebuild(values).items():
            if value is not getattr(twin, name):
                object.__setattr__(twin, name, value)
        return twin

    return leaves, rebuild_record


def modules_in(argument: Any, position: int, in_any_mode: bool) -> list[nn.Module]:
    """Returns the modules in an argument, and refuses a leaf that may hide a variable."""
    if isinstance(argument, Tensor) or not (in_any_mode or torch.is_grad_enabled()):
        return []
    leaves = [leaf for leaf in flatten(argument, in_any_mode)[0] if not isinstance(leaf, Tensor)]
    for leaf in leaves:
        if isinstance(leaf, Iterator):
            raise TypeError(
                f"argument {position} is in argnums and is or holds a {type(leaf).__name__}, which"
                " can be read only once; wrap it in list()"
            )
        if not isinstance(leaf, nn.Module) and not _is_plain_data(leaf, set()):
            raise TypeError(
                f"argument {position} is in argnums and is or holds a {type(leaf).__name__}, in"
                " which zero_order cannot replace tensors that need a gradient; pass them in a"
                " list, a dict, a dataclass or a module, or pass that object outside of argnums"
            )
    return [leaf for leaf in leaves if isinstance(leaf, nn.Module)]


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
