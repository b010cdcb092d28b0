"""Hooks that take NaNs out of gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils.torch_private import pytree

__all__ = ["nan_to_num_hook", "register_hook", "zero_nan_hook"]

Hook = Callable[[Any], "Tensor | None"]


class GradientTransformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def _nan_to_num(g: Tensor | None, *, values: tuple[float | None, ...]) -> Tensor | None:
    """Applies `torch.nan_to_num` to a gradient of any layout."""
    if g is None:
        return None
    if g.layout == torch.strided:
        return g.nan_to_num(*values)
    if g.layout == torch.sparse_coo:
        return g.coalesce().nan_to_num(*values)  # repeated entries may only sum to a NaN
    g = g.clone()
    g.values().nan_to_num_(*values)
    return g


def zero_nan_hook(g: Tensor | None) -> Tensor | None:
    """Replaces NaNs by zero, and infinities by the dtype's extremes. ``None`` passes through.

    Example:
        >>> zogx.hook.zero_nan_hook(torch.tensor([float("nan"), 1.0]))
        tensor([0., 1.])
    """
    return _nan_to_num(g, values=(0.0, None, None))


def nan_to_num_hook(
    nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Hook:
    """Returns a hook that applies ``torch.nan_to_num`` with these values.

    Example:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> handle = x.register_hook(zogx.hook.nan_to_num_hook(posinf=9.0))
        >>> x.sqrt().backward()
        >>> x.grad
        tensor([9.])
    """
    values = {"nan": nan, "posinf": posinf, "neginf": neginf}
    for name, value in values.items():
        if value is not None and not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number or None, but is {value!r:.60}")
    numbers = tuple(None if value is None else float(value) for value in values.values())
    return functools.partial(_nan_to_num, values=numbers)


def _init(params: Any) -> tuple[()]:
    return ()


def _update(
    hook: Hook, updates: Any, state: Any, *, params: Any = None, inplace: bool = True
) -> tuple[Any, Any]:
    for leaf in {id(leaf): leaf for leaf in pytree.tree_leaves(updates)}.values():
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf.register_hook(hook)
    return updates, state


def register_hook(hook: Hook) -> GradientTransformation:
    """Returns a stateless ``(init, update)`` pair, for ``torchopt.chain``.

    ``update`` registers ``hook`` on each update that needs a gradient, and changes nothing.

    Example:
        >>> init, update = zogx.register_hook(zogx.hook.zero_nan_hook)
        >>> g = torch.tensor([0.0, 1.0], requires_grad=True)
        >>> (g,), state = update((g,), init(None))
        >>> torch.autograd.grad(g.square().sqrt().sum(), g)
        (tensor([0., 1.]),)
    """
    if not callable(hook):
        raise TypeError(f"hook must be a function of a gradient, but is {hook!r:.60}")
    return GradientTransformation(_init, functools.partial(_update, hook))
