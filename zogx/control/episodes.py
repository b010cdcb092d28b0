"""The loop of all rollouts: observe, act, step, and add up the rewards of unfinished episodes."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils import random_state
from zogx._utils.torch_private import pytree
from zogx.control.actor import Actor
from zogx.control.draws import Draws, Probe
from zogx.control.normalizer import Normalizer, Sums
from zogx.control.simulator import Simulator, check_first_step, checked_step, seed_of_draws
from zogx.control.turns import Outcome, Turn

# Maps the normalised observation and the policy's memory to the action and the next memory.
Act = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Any, ...]]]
Scalings = dict[int, tuple[Tensor, Tensor]]

TICKS_BETWEEN_LOOKS = 16  # steps between checks that all rows have ended, each of which syncs a GPU


class Batch(NamedTuple):
    """Episodes under way, one in each row. Nothing in it grows with their length."""

    state: Any
    observation: Any
    memory: tuple[Any, ...]  # a recurrent policy's further arguments
    ended: Tensor
    returns: Tensor  # NaN after a non-finite observation, unless `sums` records that instead
    lengths: Tensor
    sums: dict[int, Sums]

    def copy(self) -> Batch:
        return pytree.tree_map_only(Tensor, torch.clone, self)

    def some_rows(self, count: int) -> Batch:
        """Returns so many rows of a batch that has not begun, by going round its own."""
        rows = torch.arange(count, device=self.ended.device) % len(self.ended)
        return pytree.tree_map_only(Tensor, lambda x: x[rows] if x.ndim else x.clone(), self)


# Takes up to the given number of steps, and returns the new batch and how many it took.
Advance = Callable[[Batch, int], tuple[Batch, int]]


class Loop:
    """One step of a batch of episodes, which the eager loop runs and the kernel traces."""

    def __init__(self, simulator: Simulator, structure: Any, like: Tensor) -> None:
        """Takes the observation's pytree structure, and a tensor like the policy's weights."""
        self.simulator, self._structure = simulator, structure
        self._is_one_tensor = structure.is_leaf()  # torch's pytrees take longer than a small layer
        self.like, self.device, self._dtype = like, like.device, like.dtype

    def _leaves(self, observation: Any) -> list[Tensor]:
        return [observation] if self._is_one_tensor else self._structure.flatten_up_to(observation)

    def inputs(self, observation: Any, scalings: Scalings) -> Any:
        """Normalises an observation, and moves it to the policy's dtype and device.

        NaNs and infinities become 0, since a policy that samples would raise on them.
        """
        inputs = []
        for place, leaf in enumerate(self._leaves(observation)):
            if place in scalings:
                shift, scale = scalings[place]
                leaf = (leaf - shift).mul_(scale)
            if leaf.is_floating_point():
                leaf = leaf.nan_to_num(0, 0, 0)
                leaf = leaf if leaf.dtype == self._dtype else leaf.to(self._dtype)
            inputs.append(leaf if leaf.device == self.device else leaf.to(self.device))
        return inputs[0] if self._is_one_tensor else self._structure.unflatten(inputs)

    def tick(self, act: Act, scalings: Scalings, batch: Batch) -> Batch:
        """Steps all rows once. It has no side effects of its own, so that it can be traced."""
        state, observation, memory, ended, returns, lengths, before = batch
        sums = {}
        for place, leaf in enumerate(self._leaves(observation)):
            if place in before:
                sums[place] = before[place].plus(leaf, ended)
            elif leaf.is_floating_point():
                zero_or_nan = (leaf - leaf).reshape(len(leaf), -1).sum(1)
                returns = returns + zero_or_nan.masked_fill_(ended, 0)
        action, memory = act(self.inputs(observation, scalings), memory)
        result = self.simulator.step(state, action)
        state, observation, reward, done = checked_step(result, ended.shape)
        returns, lengths = torch.where(ended, returns, returns + reward), lengths + ~ended
        return Batch(state, observation, memory, ended.logical_or(done), returns, lengths, sums)


class Episodes:
    """Plays one batch of episodes, from their first state and observation."""

    def __init__(
        self,
        turn: Turn,
        start: tuple[Any, Any],
        loop: Loop,
        actor: Actor,
        normalizer: Normalizer,
        max_steps: int | None,
    ) -> None:
        self.turn, self.loop, self._max_steps = turn, loop, max_steps
        self._limit = max_steps or loop.simulator.step_limit
        self._start, self._actor, self._sums = start, actor, normalizer.empty_sums(start[1])
        self._shapes, self._device = normalizer.shapes, normalizer.steps.device
        self.scalings = normalizer.scalings()
        self.draws_seed = seed_of_draws(turn.seed)
        self.probe: Probe | None = None  # without which the step's draws are torch's own
        self.first_draws = 0  # how many the first eager step has made
        self.steps_with_memory = 0  # that a policy with a state has taken

    @functools.cached_property
    def first_inputs(self) -> Any:
        """What the policy gets at the first step. Read it before the episodes are played."""
        return self.loop.inputs(self._start[1], self.scalings)

    def on(self, simulator: Any) -> Episodes:
        """Returns the same episodes on a stand-in for the simulator, from copies of the starts."""
        other = copy.copy(self)
        other.loop = copy.copy(self.loop)
        other.loop.simulator, other.probe = simulator, None
        vars(other).pop("draws", None)
        other._start = pytree.tree_map_only(Tensor, torch.clone, self._start)
        return other

    def seeded(self) -> contextlib.AbstractContextManager[None]:
        """A block that seeds the draws that are left to torch, otherwise than the starts'."""
        seed = (~(self.turn.seed or 0) - int(self.turn.numbers[0])) % (1 << 64)
        return random_state.forked(random_state.generators_for([self.loop.like]), seed)

    def first_batch(self) -> Batch:
        """Resets the policy, and returns the episodes before their first step."""
        ended, returns, lengths = (
            torch.zeros(len(self.turn.numbers), dtype=dtype, device=self._device)
            for dtype in (torch.bool, torch.float64, torch.int64)
        )
        return Batch(*self._start, self._actor.begin(), ended, returns, lengths, self._sums)

    def tick(self, batch: Batch) -> Batch:
        return self.loop.tick(self._actor.act, self.scalings, batch)

    def play(self, advance: Advance | None = None) -> Outcome:
        """Steps until all episodes end, or to `max_steps`. `advance` replaces the eager loop."""
        with self.seeded():
            batch, steps = self._to_the_end(self.first_batch(), advance or self._advance_eagerly)
        self.steps_with_memory = steps if batch.memory or self._actor.has_reset else 0
        total = batch.returns
        for sums in batch.sums.values():
            total = total + sums.squares.reshape(len(total), -1).sum(1)
        finite = total.abs() < torch.inf
        return Outcome(
            self.turn.numbers, batch.returns.where(finite, torch.nan), batch.lengths, batch.sums
        )

    def _to_the_end(self, batch: Batch, advance: Advance) -> tuple[Batch, int]:
        limit, steps, is_over = self._limit, 0, self.loop.simulator.is_over
        while steps < limit:
            batch, taken = advance(batch, limit - steps)
            steps += taken
            if steps == self._max_steps or is_over(batch.state) or batch.ended.all():
                return batch, steps
        raise ValueError(
            f"an episode has not ended after {limit:,} steps, and may never do so;"
            " give max_steps (--max-steps to the command), at which to cut it"
        )

    def _advance_eagerly(self, batch: Batch, most: int) -> tuple[Batch, int]:
        is_over = self.loop.simulator.is_over
        first, draws = self._limit - most, self.draws
        # An environment of another library has its own rows, or none, so its draws are left alone.
        with (
            contextlib.nullcontext() if self.loop.simulator.why_eager else draws.replacing_torchs()
        ):
            for step in range(first, first + min(most, TICKS_BETWEEN_LOOKS)):
                draws.begin(step)
                batch = self.tick(batch)
                if step == 0:
                    self.first_draws = len(draws.shapes)
                    check_first_step(batch.state, batch.observation, len(batch.ended), self._shapes)
                if is_over(batch.state):
                    break
        return batch, step + 1 - first

    @functools.cached_property
    def draws(self) -> Draws:
        return Draws(
            self.draws_seed, self.turn.starts[self.turn.rows], self.loop.device, self.probe
        )
