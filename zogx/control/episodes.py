"""The eager loop: observe, act, step, and add up the rewards of the unfinished episodes.

Episodes are played in batches, with one in each row.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws, Probe
from zogx.control.extras import Extras
from zogx.control.normalizer import Normalizer, Sums
from zogx.control.simulator import (
    STATEFUL,
    Simulator,
    check_first_step,
    checked_step,
    seed_of_draws,
)
from zogx.control.stateful import holds_its_rows
from zogx.kernels import quicker

Scalings = dict[int, tuple[Tensor, Tensor]]
Hidden = tuple[Any, ...]  # a policy's further arguments: `(state,)` if it is recurrent, or `()`

_STEPS_BETWEEN_CHECKS = 16  # checking whether all rows have ended waits for the GPU


class BatchPlan(NamedTuple):
    """Says which episodes a batch has. The first three fields go to `Simulator.start`."""

    seed: int | None
    starts: Tensor
    rows: slice
    members: range
    numbers: Tensor  # for each of `rows`: member * episodes + episode, or a held-out number


class Batch(NamedTuple):
    """Episodes under way, one in each row. Nothing in it grows with their length."""

    state: Any
    observation: Any
    hidden: Hidden
    ended: Tensor
    returns: Tensor  # NaN after a non-finite observation, unless `sums` records that instead
    lengths: Tensor
    sums: dict[int, Sums]
    extras: Extras | None = None  # None until a step has shown which there are

    def copy(self) -> Batch:
        return _cloned(self)

    def with_rows(self, count: int) -> Batch:
        """Returns `count` rows of a batch that has not begun, and repeats them if it has fewer."""
        rows = torch.arange(count, device=self.ended.device) % len(self.ended)
        return pytree.tree_map_only(Tensor, lambda x: x[rows] if x.ndim else x.clone(), self)


class Outcome(NamedTuple):
    """The results of a batch of episodes, with a row for each."""

    numbers: Tensor
    returns: Tensor  # NaN if a reward or an observation was not finite
    lengths: Tensor
    sums: dict[int, Sums]
    extras: Extras


# Takes up to the given number of steps, and returns the new batch and how many it took.
Advance = Callable[[Batch, int], tuple[Batch, int]]


class Actor(nn.Module):
    """Calls a policy in one way, whether or not it has a hidden state."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        second = list(inspect.signature(policy.forward).parameters.values())[1:2]
        second = [p for p in second if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self._takes_state = bool(second)
        self.needs_state = any(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in second)
        self.has_reset = callable(getattr(policy, "reset", None))

    def like(self) -> Tensor:
        """Returns a tensor of the policy's device and dtype."""
        return next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))

    def begin(self) -> Hidden:
        """Resets the policy for new episodes, and returns the hidden state of their first step."""
        if self.has_reset:
            self.policy.reset()  # type: ignore[operator]
        return (None,) if self.needs_state else ()

    def act(self, inputs: Any, hidden: Hidden) -> tuple[Any, Hidden]:
        """Returns the action and the next hidden state."""
        output = self.policy(inputs, *hidden)
        if not (isinstance(output, tuple) and len(output) == 2):
            return output, ()
        if not self._takes_state:
            raise TypeError(
                "the policy returned a pair, which is read as (outputs, state), but its forward"
                " takes no state; return the outputs alone, or take the state as a second argument"
            )
        return output[0], output[1:]

    def forward(self, inputs: Any, steps: int = 1) -> Any:
        """Returns the last action of an episode of shifted copies of one input, for the checks."""
        hidden = self.begin()
        for step in range(steps):
            action, hidden = self.act(shifted(inputs, lambda _: step % 5 / 20), hidden)  # noqa: B023
        return action


class Episodes:
    """Starts one batch of episodes, and plays it. `normalizer_for` gets their first observation."""

    def __init__(
        self,
        plan: BatchPlan,
        simulator: Simulator,
        actor: Actor,
        normalizer_for: Callable[[Any], Normalizer],
        max_steps: int | None,
    ) -> None:
        self.plan, self.simulator = plan, simulator
        self._source = simulator  # which `with_simulator` does not replace
        self._actor, self._max_steps = actor, max_steps
        self._limit = max_steps or simulator.step_limit
        self._like = actor.like()
        self.device, self._dtype = self._like.device, self._like.dtype
        self._start = simulator.start(plan.seed, plan.starts, plan.rows, self.device)
        self._normalizer = normalizer = normalizer_for(self._start[1])
        self._structure = normalizer.structure  # an observation's pytree structure
        self._is_one_tensor = self._structure.is_leaf()  # pytrees take longer than a small layer
        self._sums = normalizer.empty_sums(self._start[1])
        self.scalings = normalizer.scalings()
        self.draws_seed = seed_of_draws(plan.seed)
        self.probe: Probe | None = None  # without one, torch makes the step's draws
        self.draws_in_first_step = 0  # counted by the eager loop
        self.recurrent_steps = 0  # the steps played, if the policy has a hidden state

    @functools.cached_property
    def draws(self) -> Draws:
        return Draws(self.draws_seed, self.plan.starts[self.plan.rows], self.device, self.probe)

    @functools.cached_property
    def first_inputs(self) -> Any:
        """What the policy gets at the first step. Read it before the episodes are played."""
        return _cloned(self._inputs(self._start[1], self.scalings))

    def with_simulator(self, simulator: Any) -> Episodes:
        """Returns the same episodes on a stand-in for the simulator, from copies of the starts."""
        other = copy.copy(self)
        other.simulator, other.probe = simulator, None
        vars(other).pop("draws", None)
        other._start = _cloned(self._start)
        return other

    def seeded(self) -> contextlib.AbstractContextManager[None]:
        """Seeds the draws that are left to torch in the block, with another seed than `reset`'s."""
        seed = (~(self.plan.seed or 0) - int(self.plan.numbers[0])) % (1 << 64)
        return guards.forked(guards.generators_for([self._like]), seed)

    def first_batch(self) -> Batch:
        """Resets the policy, and returns the episodes before their first step."""
        ended, returns, lengths = (
            torch.zeros(len(self.plan.numbers), dtype=dtype, device=self._normalizer.steps.device)
            for dtype in (torch.bool, torch.float64, torch.int64)
        )
        return Batch(*self._start, self._actor.begin(), ended, returns, lengths, self._sums)

    def step(self, batch: Batch, scalings: Scalings) -> Batch:
        """Steps all rows once. The kernel is traced from this.

        The eager loop and a scan run its two halves, with the simulator's step between them.
        """
        batch, action = self.act(batch, scalings)
        return self.advanced(batch, self.simulator.step(batch.state, action))

    def act(self, batch: Batch, scalings: Scalings) -> tuple[Batch, Any]:
        """Adds the observation to the statistics, and returns the policy's action on it."""
        state, observation, hidden, ended, returns, lengths, old_sums, extras = batch
        sums = {}
        for place, leaf in enumerate(self._leaves(observation)):
            if place in old_sums:
                sums[place] = old_sums[place].plus(leaf, ended)
            elif leaf.is_floating_point():
                zero_or_nan = (leaf - leaf).reshape(len(leaf), -1).sum(1)
                returns = returns + zero_or_nan.masked_fill_(ended, 0)
        action, hidden = self._actor.act(self._inputs(observation, scalings), hidden)
        return Batch(state, observation, hidden, ended, returns, lengths, sums, extras), action

    @staticmethod
    def advanced(batch: Batch, result: Any) -> Batch:
        """Returns the batch after the simulator's step. Rows that had ended gain nothing."""
        _, _, hidden, ended, returns, lengths, sums, extras = batch
        state, observation, reward, done, new = checked_step(result, ended.shape)
        extras = extras or Extras.zeros(new, len(ended))
        if new or extras.sums:
            extras = extras.plus(new, ended)
        ended, returns, lengths = _rewarded(ended, returns, lengths, reward, done)
        return Batch(state, observation, hidden, ended, returns, lengths, sums, extras)

    def _leaves(self, observation: Any) -> list[Tensor]:
        return [observation] if self._is_one_tensor else self._structure.flatten_up_to(observation)

    def _inputs(self, observation: Any, scalings: Scalings) -> Any:
        """Normalises an observation, and moves it to the policy's dtype and device.

        NaNs and infinities become 0, since a policy that samples would raise on them.
        """
        inputs = []
        for place, leaf in enumerate(self._leaves(observation)):
            if place in scalings:
                leaf = _standardized(leaf, *scalings[place])
            elif leaf.is_floating_point():
                leaf = leaf.nan_to_num(0, 0, 0)
            if leaf.dtype != self._dtype and leaf.is_floating_point():
                leaf = leaf.to(self._dtype)
            inputs.append(leaf if leaf.device == self.device else leaf.to(self.device))
        return inputs[0] if self._is_one_tensor else self._structure.unflatten(inputs)

    def play(self, advance: Advance | None = None, log: list[Any] | None = None) -> Outcome:
        """Steps until all episodes end, or to `max_steps`.

        `advance` replaces the eager loop. Otherwise `log` is filled with a copy of each step's
        observation, action, reward and extras.
        """
        advance = advance or functools.partial(self._advance_eagerly, log)
        with self.seeded(), self._source.while_playing():
            batch, steps = self._to_the_end(self.first_batch(), advance)
        self.recurrent_steps = steps if batch.hidden or self._actor.has_reset else 0
        total = batch.returns
        for sums in batch.sums.values():
            total = total + sums.squares.reshape(len(total), -1).sum(1)
        returns = batch.returns.where(total.abs() < torch.inf, torch.nan)
        assert batch.extras
        return Outcome(self.plan.numbers, returns, batch.lengths, batch.sums, batch.extras)

    def _to_the_end(self, batch: Batch, advance: Advance) -> tuple[Batch, int]:
        steps = 0
        while steps < self._limit:
            batch, taken = advance(batch, self._limit - steps)
            steps += taken
            if steps == self._max_steps or self.simulator.is_over(batch.state) or batch.ended.all():
                return batch, steps
        raise ValueError(
            f"an episode has not ended after {self._limit:,} steps, and may never do so;"
            " give max_steps (--max-steps to the command), at which to cut it"
        )

    def _advance_eagerly(
        self, log: list[Any] | None, batch: Batch, steps_left: int
    ) -> tuple[Batch, int]:
        first, draws = self._limit - steps_left, self.draws
        # Another library's environment does not have the batch's rows, so its draws are left alone.
        with contextlib.nullcontext() if self.simulator.why_eager else draws.active():
            for step in range(first, first + min(steps_left, _STEPS_BETWEEN_CHECKS)):
                draws.begin(step)
                batch, action = self.act(batch, self.scalings)
                seen = None if log is None else _cloned((batch.observation, action))
                try:
                    batch = self.advanced(batch, result := self.simulator.step(batch.state, action))
                    if step == 0:
                        self.draws_in_first_step = len(draws.shapes)
                        shapes = self._normalizer.shapes
                        check_first_step(batch.state, batch.observation, len(batch.ended), shapes)
                except Exception as error:
                    rows = len(self.plan.numbers)
                    if step == 0 and holds_its_rows(self._source, action, rows, self.device):
                        raise ValueError(
                            f"step only works on the rows that reset made ({error}){STATEFUL}"
                        ) from error
                    raise
                if log is not None and seen:
                    log[step:] = [(*seen, *_cloned((result[2], dict(*result[4:]))))]
                if self.simulator.is_over(batch.state):
                    break
        return batch, step + 1 - first


@quicker
def _standardized(leaf: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return (leaf - shift).mul_(scale).nan_to_num(0, 0, 0)


@quicker
def _rewarded(ended: Tensor, returns: Tensor, lengths: Tensor, reward: Tensor, done: Tensor) -> Any:
    """Returns the first three after a step."""
    now = ended | done if done.dtype == torch.bool else ended.logical_or(done)  # the quicker
    return now, torch.where(ended, returns, returns + reward), lengths + ~ended


def _cloned(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, tree)


def shifted(inputs: Any, by: Callable[[Tensor], Any]) -> Any:
    return pytree.tree_map(lambda x: x + by(x) if x.is_floating_point() else x, inputs)
