"""A call's arguments, taken apart into tensors and a recipe that holds none of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from zogx._base import checks, trees


class Arguments:
    """The tensors are the variables, which are perturbed, and then all others."""

    def __init__(self) -> None:
        self.leaves: list[int] = []  # each variable's number in the stream
        self._constants: list[Any] = []
        # For each argument, where its leaves are among the tensors followed by the constants.
        self._recipes: list[tuple[trees.Rebuild, list[int]]] = []
        self._keywords: list[str] = []

    @classmethod
    def split(
        cls, args: Sequence[Any], kwargs: dict[str, Any], argnums: Sequence[int]
    ) -> tuple[Arguments, list[Tensor]]:
        self = cls()
        self._keywords = list(kwargs)
        flat = [trees.flatten(value) for value in (*args, *kwargs.values())]

        variables: list[Tensor] = []
        place_of: dict[int, int] = {}
        chosen = [leaf for at in argnums for leaf in flat[at][0] if isinstance(leaf, Tensor)]
        for number, tensor in enumerate(chosen):
            if id(tensor) not in place_of and _needs_gradient(tensor):
                place_of[id(tensor)] = len(variables)
                variables.append(tensor)
                self.leaves.append(number)
        checks.kernel_operands("those that need a gradient", variables)

        tensors = variables.copy()
        for at, (leaves, rebuild) in enumerate(flat):
            places = []
            for leaf in leaves:
                if at in argnums and id(leaf) in place_of:
                    places.append(place_of[id(leaf)])
                elif isinstance(leaf, Tensor):
                    places.append(len(tensors))
                    tensors.append(leaf)
                else:
                    self._constants.insert(0, leaf)
                    places.append(-len(self._constants))
            self._recipes.append((rebuild, places))
        return self, tensors

    def call(self, function: Any, tensors: Sequence[Tensor]) -> Any:
        """Builds new containers each time, since the function may change them."""
        pool = [*tensors, *self._constants]
        values = [rebuild([pool[i] for i in places]) for rebuild, places in self._recipes]
        if not self._keywords:
            return function(*values)
        count = len(values) - len(self._keywords)
        return function(*values[:count], **dict(zip(self._keywords, values[count:])))


def wants_gradient(tensor: Tensor) -> bool:
    """Whether it does at any level of torch.func's transforms, whose wrappers hide that."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order has no forward-mode derivative; use backward(), torch.func.grad or"
        " torch.func.vjp"
    )


def _needs_gradient(tensor: Tensor) -> bool:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        refuse_forward_mode()
    return torch.is_grad_enabled() and wants_gradient(tensor)
