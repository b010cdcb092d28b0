"""How call() computes with low-rank perturbed matrices under vmap, without building them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import functorch, pytree
from zogx.population import interception, operators
from zogx.population.factors import Factored
from zogx.population.interception import Args, Interceptor, Keywords, Reader, Weight


class Matrix(Weight):
    """Stands for ``base + left.T @ right``, which is only built where the factors will not do."""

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
        if isinstance(bias, Weight) or (own := self._unwrapped(x)) is None:
            return None
        vectors = own.reshape(len(own), math.prod(x.shape[:-1]), x.shape[-1])
        out = self._wrapped(self._factored().linear(vectors), x.shape[:-1])
        return out if bias is None else out.add_(bias)

    def lookup(self, indices: Tensor) -> Tensor | None:
        if (own := self._unwrapped(indices)) is None:
            return None
        out = self._factored().lookup(own.reshape(len(own), indices.numel()))
        return self._wrapped(out, indices.shape)

    def _factored(self) -> Factored:
        left, right = _members_first(self._left), _members_first(self._right)
        # Above rank 1, adding in place would change the last bits of seeded results.
        return Factored(self.base, left, right, in_place=left.shape[1] == 1)

    def _unwrapped(self, x: Tensor) -> Tensor | None:
        """Returns `x` with the members on axis 0, or None if the factored form cannot be used."""
        is_innermost = functorch.maybe_get_level(self._left) == functorch.current_level()
        is_usable = is_innermost and x.layout == torch.strided and self._whole() is None
        return _members_first(x) if is_usable else None

    def _wrapped(self, out: Tensor, shape: torch.Size) -> Tensor:
        out = out.view(len(out), *shape, out.shape[2])
        return torch_private.add_batch_axis(out, 0, functorch.current_level())

    def transposed(self) -> Matrix:
        twin = self._transpose_of
        return twin or Matrix(self.reader, self.base.t(), self._right, self._left, self)


class Unreachable(Weight):
    """A parameter that is read other than as the model's attribute, so call() cannot replace it."""

    def value(self) -> NoReturn:
        raise RuntimeError(
            f"a parameter of shape {list(self.base.shape)} was read other than as an attribute of"
            " the model, as through a list or a kept view, where call() cannot replace it"
        )


class VmappedReader(Reader):
    def __init__(self, interceptor: Interceptor, on_build: Callable[[int], None]) -> None:
        """`on_build` is called before a full matrix is built, with the bytes needed per member."""
        self._interceptor, self._thread = interceptor, threading.get_ident()
        self.on_build, self.kept_bytes = on_build, 0
        self.built: dict[Matrix, Tensor] = {}  # for the function that is running

    def alias(self, tensor: Tensor) -> Weight:
        return Unreachable(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        return self._interceptor.answer(self, self._read, func, args, kwargs)

    def _read(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        first = interception.first_of(Weight, (*args, *kwargs.values()))
        if isinstance(first, Unreachable) and threading.get_ident() != self._thread:
            return interception.on_bases(func, args, kwargs)  # it is no part of the call
        try:
            result = operators.thin(func, args, kwargs)
            if result is None:
                result = interception.on_values(func, args, kwargs)
            for matrix, whole in self.built.items():
                if _may_change(whole, result):
                    matrix.keep(whole)
            return result
        finally:
            self.built = {}

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if interception.reads_no_element(func):
            return interception.on_bases(func, args, kwargs)
        weight = interception.first_of(Weight, (*args, *kwargs.values()))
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


def _members_first(tensor: Tensor) -> Tensor:
    """Unwraps a tensor from vmap, with the members on axis 0, or a length of 1 if it is shared."""
    plain, axis = torch_private.unwrap_batched(tensor, functorch.current_level())
    return plain.unsqueeze(0) if axis is None else plain.movedim(axis, 0)
