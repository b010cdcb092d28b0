"""A call's arguments, taken apart into tensors and a recipe that holds none of them.

A *variable* is a tensor in `argnums` that needs a gradient. Only variables are perturbed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from zogx._autograd import containers, writes
from zogx._base import checks, trees


class Arguments:
    """`split` lists the variables first, and then all other tensors."""

    def __init__(self) -> None:
        self.leaves: list[int] = []  # each variable's number in the stream
        self.constants: list[Any] = []  # the leaves that are not tensors
        self.watched: list[int] = []  # the constants that the function may write to, as arrays
        # For each argument, what picks its leaves from the constants followed by the tensors.
        self._recipes: list[tuple[trees.Rebuild, Callable[[list[Any]], list[Any]]]] = []
        self._keywords: list[str] = []

    @classmethod
    def split(
        cls, args: Sequence[Any], kwargs: dict[str, Any], argnums: Sequence[int]
    ) -> tuple[Arguments, list[Tensor]]:
        self, chosen = cls(), set(argnums)
        self._keywords = list(kwargs)
        flat = [
            containers.flatten(value) if at in chosen else trees.flatten(value)
            for at, value in enumerate((*args, *kwargs.values()))
        ]

        variables: dict[int, Tensor] = {}
        candidates = [leaf for at in argnums for leaf in flat[at][0] if isinstance(leaf, Tensor)]
        for number, tensor in enumerate(candidates):
            if id(tensor) not in variables and _needs_gradient(tensor):
                variables[id(tensor)] = tensor
                self.leaves.append(number)
        checks.kernel_operands("those that need a gradient", variables.values())

        # Outside of argnums, a variable is another tensor that is not perturbed.
        keys = [
            [id(leaf) if at in chosen and id(leaf) in variables else -id(leaf) for leaf in leaves]
            for at, (leaves, _) in enumerate(flat)
        ]
        tensors = variables
        constants: dict[int, Any] = {}
        for own_keys, (leaves, _) in zip(keys, flat):
            for key, leaf in zip(own_keys, leaves):
                if key < 0:
                    (tensors if isinstance(leaf, Tensor) else constants)[key] = leaf
        place_of = {key: place for place, key in enumerate((*constants, *tensors))}
        for own_keys, (_, rebuild) in zip(keys, flat):
            self._recipes.append((rebuild, _picker([place_of[key] for key in own_keys])))
        self.constants = list(constants.values())
        self.watched = [
            place
            for place, leaf in enumerate(self.constants)
            if not isinstance(leaf, (int, float, str)) and writes.can_be_watched(leaf)
        ]
        return self, list(tensors.values())

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Takes the tensors, then the watched constants. The containers are new each time."""
        pool = [*self.constants, *values]
        for place in reversed(self.watched):
            pool[place] = pool.pop()
        args = [rebuild(pick(pool)) for rebuild, pick in self._recipes]
        if not self._keywords:
            return function(*args)
        count = len(args) - len(self._keywords)
        return function(*args[:count], **dict(zip(self._keywords, args[count:])))


def _picker(places: list[int]) -> Callable[[list[Any]], list[Any]]:
    if places and places == list(range(places[0], places[0] + len(places))):
        return operator.itemgetter(slice(places[0], places[-1] + 1))
    return lambda pool: [pool[i] for i in places]


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order has no forward-mode derivative; use backward(), torch.func.grad or"
        " torch.func.vjp"
    )


def _needs_gradient(tensor: Tensor) -> bool:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        refuse_forward_mode()
    return torch.is_grad_enabled() and containers.wants_gradient(tensor)
