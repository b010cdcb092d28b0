"""Finds out whether a policy can play many episodes, side by side and one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils.torch_private import pytree
from zogx.control.candidates import Candidates, varied
from zogx.control.episodes import Actor, shifted
from zogx.population import Population, batched

_LEFTOVER = (
    "the policy keeps state from one episode to the next: its first action on the same observation"
    " has changed. Give it a reset() method that clears all of its state, or return (outputs,"
    " state). If it samples, draw from torch's own generator."
)


class NotBatchableError(Exception):
    """Says why the episodes cannot be played under `members()`."""


class MembersCheck:
    """Checks that each member acts under `members()` as it does alone, after `steps` steps.

    It raises NotBatchableError if not, and only checks again for a larger number of steps.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor, self._steps = actor, 0

    def __call__(self, population: Population, inputs: Any, steps: int) -> None:
        if steps <= self._steps:
            return
        if isinstance(population, Candidates):
            population = population.at_random()
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:  # so that rows differ, even where all start alike
            return torch.rand(like.shape, generator=generator, device="cpu").to(like) / 2

        rows = pytree.tree_map(lambda x: x[torch.arange(3, device=x.device) % len(x)], inputs)
        try:
            population.verify(self._actor, (shifted(rows, noise),), {"steps": steps})
            batches = [shifted(rows, noise) for _ in range(3)]
            _compare_with_member(population, self._actor, batches, steps)
        except RuntimeError as error:
            raise NotBatchableError(str(error)) from None
        self._steps = steps


def _compare_with_member(
    population: Population, actor: Actor, batches: list[Any], steps: int
) -> None:
    """Raises unless three rows get the same outputs in `members()` as in `member()`.

    They are the first batch, and each run has other rows beside them. This shows two faults that
    `verify` cannot see: a policy that mixes its rows' observations, and one that reads a weight
    where `members()` cannot replace it, as through NumPy.
    """
    last, params = len(population) - 1, population.params
    ids = set(map(id, varied(population)))

    def outputs(other_rows: Any) -> batched.Outputs:
        inputs = pytree.tree_map(lambda *rows: torch.cat(rows), batches[0], other_rows)
        with guards.forked(guards.generators_for(params), 0):
            return batched.record(actor, (inputs,), {"steps": steps}, ids, members=2, rows=6)

    with population.members(last, rows=6):
        together = outputs(batches[1])
    with population.member(last):
        alone = outputs(shifted(batches[2], lambda x: x))  # doubled, to differ at any scale
    # A module may have an autocast of its own.
    dtypes = {x.dtype for samples in together.values() for x in samples}
    eps = max([batched.coarsest_eps(params), *(torch.finfo(dtype).eps for dtype in dtypes)])

    def differ(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:  # as when only members() expands a row that all share
            return False
        a, b = a[0].double(), b[0].double()
        return bool((a - b).square().sum() > eps * (a.square() + b.square()).sum())

    for key, samples in together.items():
        if (by_axis := list(map(differ, samples, alone.get(key, [])))) and all(by_axis):
            raise RuntimeError(
                f"the output of {key[0] or 'policy'!r} depends on the other rows of its batch, or"
                " on weights that members() cannot replace"
            )


def _are_close(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    rounding = max(2 * torch.finfo(a.dtype).eps, 1.3e-6) if a.is_floating_point() else 0
    return a.equal(b) or a.allclose(b, rounding, 1e-5, equal_nan=True)


def check_for_leftover_state(actor: Actor, inputs: Any) -> Callable[[], None]:
    """Raises if the policy's first action differs between episodes, on the same inputs.

    Returns a function that repeats the check, against the action that it gives now.
    """

    def first_action() -> list[Tensor]:
        with guards.forked(guards.generators_for([actor.like()]), 0):
            action = actor(pytree.tree_map(torch.clone, inputs))
        return [x.clone() for x in pytree.tree_leaves(action) if isinstance(x, Tensor)]

    def check() -> None:
        try:
            actual = first_action()
        except RuntimeError as error:  # from a state of other rows
            raise ValueError(_LEFTOVER) from error
        if len(actual) != len(expected) or not all(map(_are_close, actual, expected)):
            raise ValueError(_LEFTOVER)

    expected = first_action()
    check()
    return check
