"""The eager loop: observe, act, step, and add up the rewards of the unfinished episodes.

A generation's episodes are split into batches that fit the simulator, with one episode in each row.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx._utils import random_state
from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws, Probe
from zogx.control.normalizer import Normalizer, Sums
from zogx.control.simulator import Simulator, check_first_step, checked_step, seed_of_draws
from zogx.population import Population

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


class Turn(NamedTuple):
    """Episodes that are played as one batch. The first three fields go to `Simulator.start`."""

    seed: int | None
    starts: Tensor
    rows: slice
    members: range
    numbers: Tensor  # for each of `rows`: member * episodes + episode, or a held-out number


class Outcome(NamedTuple):
    """The results of a batch of episodes, with a row for each."""

    numbers: Tensor
    returns: Tensor  # NaN if a reward or an observation was not finite
    lengths: Tensor
    sums: dict[int, Sums]


def of_members(
    population: Population, members: range, episodes: int, shared_starts: bool, capacity: int | None
) -> list[Turn]:
    """Splits the members' episodes into batches of at most `capacity` rows.

    An episode has the same row of the same batch, however the members are divided among ranks.
    """
    layout = _layout(len(population), members, episodes, shared_starts, capacity)
    return [turn._replace(seed=population.seed, starts=turn.starts.clone()) for turn in layout]


@functools.lru_cache(maxsize=1)  # each generation has the same
def _layout(
    size: int, members: range, episodes: int, shared_starts: bool, capacity: int | None
) -> list[Turn]:
    capacity, found = capacity or size * episodes, []
    width = min(episodes, capacity)
    height = capacity // width
    for first in range(members.start // height * height, members.stop, height):
        own = range(max(first, members.start), min(first + height, members.stop))
        everyone = torch.arange(first, min(first + height, size), device="cpu")
        pairs = everyone * 0 if shared_starts else everyone // 2
        for part in torch.arange(episodes, device="cpu").split(width) if own else ():
            rows = slice((own.start - first) * len(part), (own.stop - first) * len(part))
            starts, numbers = ((x[:, None] * episodes + part).view(-1) for x in (pairs, everyone))
            found.append(Turn(None, starts, rows, own, numbers[rows]))
    return found


def held_out(first: int, count: int, capacity: int | None) -> Iterator[Turn]:
    for part in torch.arange(first, first + count, device="cpu").split(capacity or count):
        yield Turn(None, part, slice(0, len(part)), range(0), part)


def joined(outcomes: list[Outcome]) -> Outcome:
    if len(outcomes) == 1:
        return outcomes[0]
    whole = pytree.tree_map(lambda *parts: torch.cat(parts), *outcomes)
    order = whole.numbers.argsort()
    return pytree.tree_map(lambda x: x[order], whole)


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
