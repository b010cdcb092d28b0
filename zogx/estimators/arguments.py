"""Finds the tensors in a call's arguments and modules, and puts others in their place.

A *variable* is a tensor that is perturbed, usually one in `argnums` that needs a gradient. A
*record* is a dataclass or a SimpleNamespace. With `always_perturbs`, as for `smooth`, the variables
are the same whether or not a gradient is wanted.
"""

from __future__ import annotations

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


_NO_SLOTS = Slots([])
# For each running call: its thread, the ids of its modules, and whether it perturbs them.
_claims: list[tuple[int, set[int], bool]] = []


class Arguments:
    """The arguments of one call, flattened, with the parameters of the modules that it uses.

    In its block it has `variables` and `others`, whose slots may be given other tensors. Enter it
    with signals deferred.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
        always_perturbs: bool,
        module: nn.Module | None = None,
    ) -> None:
        """Flattens a call. If it is a `module`'s forward, the parameters are numbered first."""
        self.args, self.kwargs = args, kwargs
        self.modules = [] if module is None else list(module.modules())
        self.values = [*args, *kwargs.values()]  # the leaves of all arguments
        self.trees: list[tuple[trees.Rebuild, slice]] = []  # none if each argument is a leaf
        self._chosen = argnums  # the places of their leaves
        self._always_perturbs, self._of_module = always_perturbs, module is not None
        self._may_perturb = always_perturbs or torch.is_grad_enabled()
        if trees.are_leaves(self.values):
            return
        given, self.values = self.values, []
        for at, value in enumerate(given):
            leaves, rebuild = (
                _flatten(value, always_perturbs) if at in argnums else trees.flatten(value)
            )
            self.trees.append((rebuild, slice(len(self.values), len(self.values) + len(leaves))))
            self.values += leaves
        spans = {at: self.trees[at][1] for at in argnums}
        self._chosen = [i for span in spans.values() for i in range(span.start, span.stop)]
        if module is None and self._may_perturb:
            self.modules = _modules_in({at: self.values[span] for at, span in spans.items()})

    def __enter__(self) -> Arguments:
        self.variables = self.others = _NO_SLOTS
        self._claim = self.modules and _claim(self.modules, self._may_perturb)
        try:
            self._find_slots()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.variables.put(self.variables.tensors)
        self.others.put(self.others.tensors)
        if self._claim:
            _claims.remove(self._claim)

    def _find_slots(self) -> None:
        values, of_module = self.values, self._of_module
        in_argnums = [(values, i, values[i]) for i in self._chosen if isinstance(values[i], Tensor)]
        in_modules: list[Slot] = []
        for table in map(torch_private.parameter_table, self.modules):
            in_modules += slots_in(table, table.items())
        self.parameters = {id(x): x for _, _, x in in_modules}
        inputs = [x for _, _, x in in_argnums]
        params = list(self.parameters.values())
        always = _always_perturbed(inputs, params, of_module) if self._always_perturbs else ()
        self.wants_gradient = False
        number_of: dict[int, int] = {}  # in the noise stream, by the variable's id
        for number, x in enumerate(params + inputs if of_module else inputs + params):
            self.wants_gradient |= (is_needed := needs_gradient(x))
            if is_needed or id(x) in always:
                number_of.setdefault(id(x), number)
        self.leaves = list(number_of.values())

        chosen = in_modules + in_argnums if of_module else in_argnums + in_modules
        self.variables = Slots([slot for slot in chosen if id(slot[2]) in number_of])
        fixed = [slot for slot in chosen if id(slot[2]) not in number_of]
        if rest := sorted(set(range(len(values))).difference(self._chosen)):
            fixed += slots_in(values, [(i, values[i]) for i in rest])  # even if they are variables
        self.others = Slots(fixed) if fixed else _NO_SLOTS
        checks.kernel_operands("those that need a gradient", self.variables.tensors)

    def call(self, function: Callable[..., Any]) -> Any:
        """Calls the function with the arguments, rebuilt from the current `values`."""
        args = self.values
        if self.trees:
            args = [rebuild(args[span]) for rebuild, span in self.trees]
        if not self.kwargs:
            return function(*args)
        count = len(self.args)
        return function(*args[:count], **dict(zip(self.kwargs, args[count:])))


def _claim(modules: Sequence[nn.Module], perturbs: bool) -> tuple[int, set[int], bool]:
    """Refuses modules that a call on another thread uses, if either call replaces parameters."""
    claim = this_thread, ids, _ = threading.get_ident(), set(map(id, modules)), perturbs
    _claims.append(claim)  # first, so that one of two threads sees the other
    for thread, other_ids, other_perturbs in tuple(_claims):
        if thread != this_thread and (perturbs or other_perturbs) and ids & other_ids:
            _claims.remove(claim)
            raise RuntimeError(
                f"another thread is using this {type(modules[0]).__name__} or a part of it, and a"
                " zero-order call replaces its parameters while it runs; give each thread a copy,"
                " or hold a lock around the calls"
            )
    return claim


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order and FenchelYoungLoss have no forward-mode derivative; use backward(),"
        " torch.func.grad or torch.func.vjp"
    )


def _always_perturbed(inputs: list[Tensor], params: list[Tensor], of_module: bool) -> set[int]:
    """Returns the ids of the trained parameters, and of the floating-point tensors in `argnums`.

    A module has no `argnums`. Its first such input counts, unless it has parameters.
    """
    floats = [
        x
        for x in inputs
        if x.is_floating_point() and (x.requires_grad or not isinstance(x, nn.Parameter))
    ]
    chosen = floats[: 0 if params else 1] if of_module else floats
    ids = set(map(id, chosen + [x for x in params if x.requires_grad]))
    if of_module and (not ids or any(id(x) not in ids and needs_gradient(x) for x in floats)):
        raise ValueError(
            "with smooth or vectorized, a module perturbs its trained parameters, or if it has no"
            " parameters, its first floating-point input. Here that leaves nothing to perturb, or"
            " an input without its gradient; use zogx.zero_order, and name the tensors in argnums"
        )
    return ids


def is_transformed(tensors: Iterable[Tensor]) -> bool:
    is_wrapped = functorch.is_functorch_wrapped_tensor
    return torch_private.is_transforming() or any(map(is_wrapped, tensors))


def is_variable(x: Any) -> bool:
    """Returns whether this is a plain, contiguous tensor whose gradient autograd alone wants."""
    is_plain = checks.is_plain_operand(x) and x.is_contiguous() and not is_transformed([x])
    return is_plain and x.requires_grad and torch.is_grad_enabled()


def needs_gradient(tensor: Tensor) -> bool:
    """Returns whether backward may ask for this tensor's gradient. It refuses a dual tensor."""
    if torch_private.is_transforming() and forward_ad.unpack_dual(tensor).tangent is not None:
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
    counts = Tensor.is_floating_point if always_perturbs else _requires_grad
    if not any(isinstance(leaf, Tensor) and counts(leaf) for leaf in leaves):
        return as_leaf

    def rebuild_record(values: list[Any]) -> Any:
        rebuilt = copy.copy(record)  # its __init__ may check or derive values, or be slow
        for name, value in rebuild(values).items():
            if value is not getattr(rebuilt, name):
                object.__setattr__(rebuilt, name, value)
        return rebuilt

    return leaves, rebuild_record


def _modules_in(leaves_by_position: dict[int, list[Any]]) -> list[nn.Module]:
    """Returns all modules in the chosen arguments, and refuses a leaf that may hide a variable."""
    modules: dict[int, nn.Module] = {}
    for position, leaves in leaves_by_position.items():
        for leaf in leaves:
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
