"""Calls a policy that may be recurrent, and checks that it can play many episodes at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import random_state
from zogx._utils.torch_private import pytree
from zogx.population import Population

_LEFTOVER = (
    "the policy keeps state from one episode to the next: its first action on the same observation"
    " has changed. Give it a reset() method that clears all of its state, or return (outputs,"
    " state). If it samples, draw from torch's own generator."
)


class Actor(nn.Module):
    """Calls a policy with its recurrent state, the *memory*: `(state,)`, or `()` if it has none.

    `forward` runs `steps` steps on shifted copies of one input, and is only used for checks.
    """

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        second = list(inspect.signature(policy.forward).parameters.values())[1:2]
        second = [p for p in second if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self._takes_state = bool(second)
        self.needs_state = any(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in second)
        self.is_recurrent = False  # as far as its outputs have shown
        self.has_reset = callable(getattr(policy, "reset", None))

    def like(self) -> Tensor:
        """A tensor of the policy's device and dtype."""
        return next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))

    def begin(self) -> tuple[Any, ...]:
        """Resets the policy for new episodes, and returns the memory for their first step."""
        if self.has_reset:
            self.policy.reset()  # type: ignore[operator]
        return (None,) if self.needs_state else ()

    def act(self, inputs: Any, memory: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        return self.split(self.policy(inputs, *memory))

    def split(self, output: Any) -> tuple[Any, tuple[Any, ...]]:
        """Splits the policy's output into the action and the memory."""
        if not (isinstance(output, tuple) and len(output) == 2):
            return output, ()
        if not self._takes_state:
            raise TypeError(
                "the policy returned a pair, which is read as (outputs, state), but its forward"
                " takes no state; return the outputs alone, or take the state as a second argument"
            )
        return output[0], output[1:]

    def forward(self, inputs: Any, steps: int = 1) -> Any:
        memory = self.begin()
        for step in range(steps):
            action, memory = self.act(_shifted(inputs, lambda _: step % 5 / 20), memory)  # noqa: B023
        self.is_recurrent = bool(memory)
        return action


def _shifted(inputs: Any, by: Callable[[Tensor], Any]) -> Any:
    return pytree.tree_map(lambda x: x + by(x) if x.is_floating_point() else x, inputs)


class UnsuitedError(Exception):
    """Says why the episodes cannot be played under `members()`."""


class MembersCheck:
    """Raises UnsuitedError unless `members()` gives each member's own actions after `steps` steps.

    It only checks again for a larger number of steps.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor, self._steps = actor, 0

    def __call__(self, population: Population, inputs: Any, steps: int) -> None:
        if steps <= self._steps:
            return
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:  # so that rows differ, even where all start alike
            return torch.rand(like.shape, generator=generator, device="cpu").to(like) / 2

        rows = pytree.tree_map(lambda x: x[torch.arange(3, device=x.device) % len(x)], inputs)
        try:
            population.verify(self._actor, (_shifted(rows, noise),), {"steps": steps})
        except RuntimeError as error:
            raise UnsuitedError(str(error)) from None
        self._steps = steps


def _are_close(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    rounding = max(2 * torch.finfo(a.dtype).eps, 1.3e-6) if a.is_floating_point() else 0
    return a.equal(b) or a.allclose(b, rounding, 1e-5, equal_nan=True)


def check_for_leftover_state(actor: Actor, inputs: Any) -> Callable[[], None]:
    """Raises if the policy's first action differs between episodes, on the same inputs.

    Returns a function that repeats the check, against the action found now.
    """

    def first_action() -> list[Tensor]:
        with random_state.forked(random_state.generators_for([actor.like()]), 0):
            action = actor(pytree.tree_map(torch.clone, inputs))
        return [x.clone() for x in pytree.tree_leaves(action) if isinstance(x, Tensor)]

    def check() -> None:
        try:
            found = first_action()
        except RuntimeError as error:  # from a state of other rows
            raise ValueError(_LEFTOVER) from error
        if len(found) != len(expected) or not all(map(_are_close, found, expected)):
            raise ValueError(_LEFTOVER)

    expected = first_action()
    check()
    return check
