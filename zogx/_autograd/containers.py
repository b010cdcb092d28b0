"""Finds the tensors that need a gradient in arguments that are not pytrees."""

from __future__ import annotations

import copy
import dataclasses
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zogx._base import trees
from zogx._base.torch_private import functorch

_SEARCH_DEPTH = 6  # in references, of which an attribute takes one or two
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.FrameType, Tensor)


def wants_gradient(tensor: Tensor) -> bool:
    """Whether it does at any level of torch.func's transforms, whose wrappers hide that."""
    while not tensor.requires_grad and functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def flatten(tree: Any, parents: tuple[int, ...] = ()) -> tuple[list[Any], trees.Rebuild]:
    """As `trees.flatten`, but also opens each record that holds a tensor in need of a gradient.

    A *record* is a dataclass or a SimpleNamespace.
    """
    leaves, rebuild = trees.flatten(tree)
    if not (torch.is_grad_enabled() and any(map(is_record, set(map(type, leaves))))):
        return leaves, rebuild
    parts = [_open(leaf, parents) for leaf in leaves]
    shapes = [(len(inner), build) for inner, build in parts]

    def rebuild_all(values: list[Any]) -> Any:
        rest = iter(values)
        return rebuild([build(list(itertools.islice(rest, count))) for count, build in shapes])

    return [leaf for inner, _ in parts for leaf in inner], rebuild_all


def is_record(kind: type) -> bool:
    is_plain_dataclass = dataclasses.is_dataclass(kind) and not issubclass(kind, nn.Module)
    return is_plain_dataclass or issubclass(kind, types.SimpleNamespace)


def fields_of(record: Any) -> dict[str, Any]:
    names = [*getattr(record, "__dict__", ()), *getattr(record, "__dataclass_fields__", ())]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _open(record: Any, parents: tuple[int, ...]) -> tuple[list[Any], trees.Rebuild]:
    closed = [record], lambda values: values[0]
    if not is_record(type(record)) or id(record) in parents:
        return closed
    leaves, rebuild = flatten(fields_of(record), (*parents, id(record)))
    if not any(isinstance(leaf, Tensor) and wants_gradient(leaf) for leaf in leaves):
        return closed

    def rebuild_record(values: list[Any]) -> Any:
        twin = copy.copy(record)  # its __init__ may check or derive values, or be expensive
        for name, value in rebuild(values).items():
            if value is not getattr(twin, name):
                object.__setattr__(twin, name, value)
        return twin

    return leaves, rebuild_record


def modules_in(argument: Any, position: int) -> list[nn.Module]:
    """Refuses any other leaf whose tensors would miss their gradient."""
    if isinstance(argument, Tensor) or not torch.is_grad_enabled():
        return []
    modules = []
    for leaf in filter(gc.is_tracked, flatten(argument)[0]):  # numbers and strings are not
        if isinstance(leaf, Tensor):
            continue
        if isinstance(leaf, nn.Module):
            modules.append(leaf)
        elif isinstance(leaf, Iterator):
            raise TypeError(
                f"argument {position} is in argnums and is or holds a {type(leaf).__name__}, which"
                " can be read only once; wrap it in list()"
            )
        elif _hides_a_variable(leaf):
            raise TypeError(
                f"argument {position} is in argnums and is or holds a {type(leaf).__name__}, in"
                " which zero_order cannot replace the tensors that need a gradient; pass them in a"
                " list, a dict, a dataclass or a module, or pass that object outside of argnums"
            )
    return modules


def _hides_a_variable(leaf: Any) -> bool:
    level = [] if isinstance(leaf, _NOT_SEARCHED) else [leaf]
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        inside = {id(x): x for x in gc.get_referents(*level) if gc.is_tracked(x)}
        level = [x for key, x in inside.items() if key not in seen]
        seen.update(inside)
        level += [p for x in level if isinstance(x, nn.Module) for p in x.parameters()]
        if any(isinstance(x, Tensor) and wants_gradient(x) for x in level):
            return True
        level = [x for x in level if not isinstance(x, _NOT_SEARCHED)]
    return False
