"""Plays on an object that holds its own environments, and detects one that was not declared."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils.torch_private import pytree
from zogx.control.simulator import (
    RowsError,
    Simulator,
    check_rows,
    checked_pair,
    checked_step,
    seed_of_starts,
)


class Stateful(Simulator):
    """Gives each episode a random row of a `Simulator(stateful=True)`, whose state it keeps.

    Such simulators often tie physics to a row, which would otherwise favour the same members in
    every generation. Rows that no episode needs repeat another row's action.
    """

    why_eager = "a stateful simulator cannot be traced, since it holds its state itself"

    def __init__(self, inner: Simulator) -> None:
        self._inner, self.actions = inner, inner.actions
        self.capacity, self.step_limit, self.codec = inner.capacity, inner.step_limit, inner.codec

    @property
    def max_steps(self) -> int | None:  # type: ignore[override]
        return self._inner.max_steps

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[None, Any]:
        episodes = rows.stop - rows.start
        self._count = count = self.capacity or episodes
        torch_seed = seed_of_starts(seed, int(starts[rows.start]))
        with guards.forked(guards.generators_for([torch.empty(0, device=device)]), torch_seed):
            self._state, observation = checked_pair(self._inner.reset(count))
        generator = torch.Generator().manual_seed(~torch_seed % (1 << 64))  # reset may seed torch's
        order = torch.randperm(count, generator=generator, device="cpu")
        observation = self._checked(f"reset({count})", observation)
        self._device = pytree.tree_leaves(observation)[0].device
        self._places = order[:episodes].to(self._device)  # each episode's row
        self._sources = (order.argsort() % episodes).to(device)  # each row's episode
        # On the host, the end is seen at once. A device's flags are not waited for.
        self._ended = self._places < 0 if self._places.is_cpu else None
        self._is_first_step = True
        return None, _selected(observation, self._places)

    def _checked(self, source: str, observation: Any) -> Any:
        advice = ", or give Simulator its fixed number of rows as capacity"
        check_rows(source, None, observation := _plain(observation), self._count, advice)
        return observation

    def step(self, state: None, action: Any) -> tuple[Any, ...]:
        result = self._inner.step(self._state, _selected(action, self._sources, self._device))
        self._state, observation, reward, done, extras = checked_step(result, (self._count,))
        if self._is_first_step:
            self._checked("step", observation)
            self._is_first_step = False
        places = self._places
        reward, done = reward.index_select(0, places), done.index_select(0, places)
        if self._ended is not None:
            self._ended |= done.bool()
        extras = {key: _selected(x, places) for key, x in extras.items()}
        return None, _selected(_plain(observation), places), reward, done, extras

    def is_over(self, state: None) -> bool:
        return self._ended is not None and bool(self._ended.all())

    def while_playing(self) -> contextlib.AbstractContextManager[None]:
        return self._inner.while_playing()

    def standardized(self, leaf: Tensor) -> Tensor:
        return self._inner.standardized(leaf)

    def by_key(self, masks: Any) -> Any:
        return self._inner.by_key(masks)

    def close(self) -> None:
        self._inner.close()


def playable(simulator: Simulator) -> Simulator:
    """Wraps a stateful simulator, unless it is a subclass that starts its episodes itself."""
    is_wrapped = simulator.stateful and type(simulator).start is Simulator.start
    return Stateful(simulator) if is_wrapped else simulator


def _plain(observation: Any) -> Any:
    """Turns a TensorDict into a dict, since its pytree structure depends on the number of rows."""
    if isinstance(observation, (Tensor, dict)) or not isinstance(observation, Mapping):
        return observation
    return {key: _plain(value) for key, value in observation.items()}


def _selected(tree: Any, rows: Tensor, device: torch.device | None = None) -> Any:
    if not isinstance(tree, Tensor):
        return pytree.tree_map_only(Tensor, lambda x: _selected(x, rows, device), tree)
    chosen = tree.index_select(0, rows)
    return chosen if device in (None, chosen.device) else chosen.to(device)


def holds_its_rows(simulator: Simulator, action: Any, rows: int, device: torch.device) -> bool:
    """Returns whether `reset` has a fixed number of rows, or `step` only takes those it gave."""

    def error_with(repeats: int) -> Exception | None:
        try:
            starts = torch.arange(rows, device="cpu") // repeats
            state, _ = simulator.start(0, starts, slice(0, rows), device)
            checked_step(simulator.step(state, action), (rows,))
        except Exception as error:
            return error
        return None

    if simulator.why_eager:
        return False
    error = error_with(repeats=1)
    return isinstance(error, RowsError) or (error is None and error_with(repeats=2) is not None)
