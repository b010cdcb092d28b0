"""Pytrees, with short cuts for the flat ones: torch's own walk costs more than a small kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zogx._utils.torch_private import pytree

Rebuild = Callable[[list[Any]], Any]
_LEAF_TYPES = {torch.Tensor, torch.nn.Parameter, float, int, bool, str, type(None)}


def _only(leaves: list[Any]) -> Any:
    return leaves[0]


def are_leaves(values: Any) -> bool:
    if torch.compiler.is_compiling():
        return all(isinstance(value, torch.Tensor) for value in values)
    return _LEAF_TYPES.issuperset(map(type, values))


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    """Returns a pytree's leaves, dicts in insertion order, and a function that rebuilds it."""
    kind = type(tree)
    if kind is list or kind is tuple:
        if are_leaves(tree):
            return list(tree), kind
    elif isinstance(tree, torch.Tensor):
        return [tree], _only
    elif kind is dict and are_leaves(tree.values()):
        keys = list(tree)
        return list(tree.values()), lambda leaves: dict(zip(keys, leaves))
    leaves, spec = pytree.tree_flatten(tree)
    return leaves, spec.unflatten


def flatten_as(name: str, tree: Any, model: Any, rebuild: Rebuild) -> list[Any]:
    """Flattens `tree` in the order of the pytree `model`, for which `flatten` gave `rebuild`."""
    if rebuild is _only:
        return [tree]
    if rebuild is type(model) and isinstance(tree, (list, tuple)) and len(tree) == len(model):
        return list(tree)
    try:
        return pytree.tree_structure(model).flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name} must have the structure of params: {error}") from None
