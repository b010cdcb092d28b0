"""Low-rank members under vmap: one shared product, plus a thin correction for each member."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor

from zogx._base import torch_private
from zogx._base.torch_private import functorch, pytree
from zogx._members import operators, stand_ins
from zogx._members.stand_ins import Args, Keywords, Reader, Weight
from zogx._members.watch import Watch


class Matrix(Weight):
    """Stands for ``base + left.T @ right``. Only functions that have no thin form build it."""

    reader: VmappedReader

    def __init__(
        self, reader: Reader, base: Tensor, left: Tensor, right: Tensor, of: Matrix | None = None
    ) -> None:
        super().__init__(reader, base)
        self._left, self._right, self._transpose_of = left, right, of
        self._kept: Tensor | None = None  # once it has been written to, or may be through a view

    def _whole(self) -> Tensor | None:
        whole = self._transpose_of._whole() if self._transpose_of else self._kept
        return whole.t() if whole is not None and self._transpose_of else whole

    def value(self) -> Tensor:
        if self._transpose_of:
            return self._transpose_of.value().t()
        if self._kept is not None:
            return self._kept
        built = self.reader.built
        if self not in built:
            self.reader.on_build(2 * self.base.nbytes + self.reader.kept_bytes)  # product and sum
            built[self] = _built(self.base, self._left, self._right)
        return built[self]

    def keep(self, whole: Tensor) -> None:
        self._kept = whole
        self.reader.kept_bytes += self.base.nbytes

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor | None:
        if self._whole() is not None or isinstance(bias, Weight):
            return None
        out = _corrected(F.linear(x, self.base), F.linear(x, self._right), self._left)
        return out if bias is None else out.add_(bias)

    def lookup(self, indices: Tensor) -> Tensor | None:
        if self._whole() is not None:
            return None
        shares = F.embedding(indices, self._left.t())
        return _corrected(F.embedding(indices, self.base), shares, self._right)

    def transposed(self) -> Matrix:
        twin = self._transpose_of
        return twin or Matrix(self.reader, self.base.t(), self._right, self._left, self)


class Unreachable(Weight):
    """A parameter itself. Under vmap, only the model's own attributes hold the members."""

    def value(self) -> NoReturn:
        raise RuntimeError(
            f"a parameter of shape {list(self.base.shape)} was read other than as an attribute of"
            " the model, as through a list or a kept view, where call() cannot replace it"
        )


class VmappedReader(Reader):
    def __init__(self, watch: Watch, on_build: Callable[[int], None]) -> None:
        """`on_build` is told the bytes that each member is about to take."""
        self._watch, self._thread = watch, threading.get_ident()
        self.on_build, self.kept_bytes = on_build, 0
        self.built: dict[Matrix, Tensor] = {}  # for the function that is running

    def alias(self, tensor: Tensor) -> Weight:
        return Unreachable(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        return self._watch.answer(self, self._read, func, args, kwargs)

    def _read(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        first = stand_ins.first_of(Weight, (*args, *kwargs.values()))
        if isinstance(first, Unreachable) and threading.get_ident() != self._thread:
            return stand_ins.on_bases(func, args, kwargs)  # it is no part of the call
        try:
            result = operators.thin(func, args, kwargs)
            if result is None:
                result = stand_ins.on_values(func, args, kwargs)
            for matrix, whole in self.built.items():
                if _may_change(whole, result):
                    matrix.keep(whole)
            return result
        finally:
            self.built = {}

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if stand_ins.reads_no_element(func):
            return stand_ins.on_bases(func, args, kwargs)
        weight = stand_ins.first_of(Weight, (*args, *kwargs.values()))
        if isinstance(weight, Unreachable):
            weight.value()
        raise RuntimeError(
            f"{func} got a low-rank weight by a way around Python, as in TorchScript"
        )


def _built(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return base + left.t() @ right


def _plain(tensor: Tensor) -> Tensor:
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def _may_change(whole: Tensor, result: Any) -> bool:
    """Whether a function wrote to the matrix, or returned a view that can be written to."""
    whole = _plain(whole)
    outputs = (_plain(x) for x in pytree.tree_leaves(result) if type(x) is Tensor)
    if any(
        x.layout == whole.layout and x.untyped_storage() is whole.untyped_storage() for x in outputs
    ):
        return True
    return whole.is_inference() or torch_private.version(whole) > 0


def _corrected(total: Tensor, shares: Tensor, factor: Tensor) -> Tensor:
    """total + shares @ factor, in place where each member has a total of its own."""
    level = functorch.maybe_get_level(factor)
    if len(factor) > 1 or not (
        level == functorch.maybe_get_level(total) == functorch.current_level()
    ):
        return total + shares @ factor
    # At rank 1 it is one pass, for which vmap has no rule.
    out, own, row = (_members_first(tensor, level) for tensor in (total, shares, factor))
    out.addcmul_(own, row.view(len(row), *[1] * (out.ndim - 2), -1))
    return total


def _members_first(tensor: Tensor, level: int) -> Tensor:
    plain, axis = torch_private.unwrap_batched(tensor, level)
    return plain.movedim(axis, 0) if axis else plain
