"""Turns `x[mask] += y[mask]` and its kin into `torch.where`, whose sizes are fixed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zogx.control.draws import require
from zogx.control.kernel.elementwise import ARITHMETIC, LOGIC, PREDICATES
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.recording import tensors_in
from zogx.control.kernel.side_effects import users_line

_METHODS = {*ARITHMETIC, *PREDICATES, *LOGIC, "square", "clone"}
_METHODS |= {"to", "float", "double", "long", "int", "bool"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift invert eq ne"
_ELEMENTWISE = {name + suffix for name in _METHODS - {"poisson"} for suffix in ("", "_")}
_ELEMENTWISE |= {f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")}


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
        tensors = tensors_in([args, list(kwargs.values())]) if self._masks else []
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
