"""Plays whole episodes in one compiled JAX loop, with the torch policy inside it.

The loop's rules are not written here. `Episodes.act` and `Episodes.advanced` are traced for one
member's rows, evaluated in JAX, and mapped over the members around the simulator's step.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zogx.control.candidates import varied, weights_of
from zogx.control.episodes import Actor, Batch, Episodes, Outcome
from zogx.control.extras import Extras
from zogx.control.purity import Play, Snapshot, Watch
from zogx.integrations.jax.arrays import with_tensors
from zogx.integrations.jax.loop import Axes, Loop
from zogx.integrations.jax.step import Step, flattened
from zogx.integrations.jax.translation import UntranslatableError, errors_as_refusals
from zogx.population import Population
from zogx.population.batched import RefusalError

_MOST_WEIGHT_BYTES = 256 << 20  # of the members that play at once
_MOST_COMPILATIONS_IN_A_ROW = 8


class Scan:
    """Translates, checks and runs the loops of one `Rollouts`, as `kernel.Compiled` does its own.

    `why_eager` is set once episodes have been played eagerly because no loop can play them.
    """

    is_hidden_from_snapshots = True
    eager_warning = "the policy cannot run inside of JAX, so the episodes run eagerly"

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.why_eager: str | None = None
        self.is_ready = False
        self._snapshot: Snapshot | None = None  # of the policy, when `_steps` last fitted it
        self._steps: dict[Any, tuple[Step, Loop]] = {}  # by the layout of a member's batch
        self._loops: dict[Any, Loop] = {}  # the same, but they outlast a change of the policy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._actor,)

    def play(
        self,
        episodes: Episodes,
        play_eagerly: Play,
        watch: Watch,
        population: Population | None,
        per_member: int,
    ) -> Outcome:
        """Plays a batch in JAX, or else eagerly. Without a population, no weight is perturbed."""
        why = self.why_eager
        if not why and self._actor.has_reset:
            why = "it keeps its state to itself; return (outputs, state)"
        if not why:
            try:
                return episodes.play(functools.partial(self._advance, population, episodes))
            except RefusalError:  # the caller is inside of members(), which hides the weights
                return watch.play(episodes, play_eagerly)
            except UntranslatableError as error:
                why = str(error)
        self.is_ready = False
        # If the user's code is at fault, the eager loop raises its error with their traceback.
        outcome = watch.play(episodes, play_eagerly)
        self.why_eager = why
        return outcome

    def _advance(
        self, population: Population | None, episodes: Episodes, batch: Batch, steps: int
    ) -> tuple[Batch, int]:
        """Plays all steps, for as many members at a time as memory allows."""
        plan, simulator, state = episodes.plan, episodes.simulator, batch.state
        members = len(plan.members) if population else 1
        rows = len(batch.ended) // members
        step, loop = self._current(episodes, batch, rows)
        batch = batch._replace(state=None, extras=Extras.zeros(step.extras, len(batch.ended)))
        held = list(dict.fromkeys(x for half in step.halves for x in half.held))
        most = max(_MOST_WEIGHT_BYTES // max(sum(x.nbytes for x in varied(population)), 1), 1)
        size = math.ceil(members / math.ceil(members / most))
        starts, parts = plan.starts[plan.rows], []
        for first in range(0, members, size):
            begin = min(first, members - size)  # the last part overlaps, and so has the same shapes
            chosen = slice(begin * rows, (begin + size) * rows)
            if size < members:
                state, _ = simulator.start(plan.seed, starts, chosen, episodes.device)
            stacks = weights_of(population, plan.members.start, held, range(begin, begin + size))
            part = flattened(batch._replace(hidden=()), chosen if size < members else None)
            weights = step.weights(dict(zip(held, stacks)), episodes.scalings, loop.variables)
            axes = _alike(starts[chosen].view(size, rows))
            part = loop.play(state, part, weights, axes, steps)
            parts.append([x[(first - begin) * rows :] if first > begin else x for x in part])
        self.is_ready = True
        tensors = [torch.cat(pieces) for pieces in zip(*parts)]  # a copy, which the user may write
        return with_tensors(batch._replace(observation=None, hidden=()), tensors), steps

    def _current(self, episodes: Episodes, batch: Batch, rows: int) -> tuple[Step, Loop]:
        """Returns the step for members with so many rows, traced anew if the policy has changed."""
        snapshot, params = self._snapshot, list(self._actor.parameters())
        if not (snapshot and snapshot.is_complete) or snapshot.has_changed():
            snapshot = Snapshot(self._actor.policy, ignore=params)
            current = {key: pair for key, pair in self._steps.items() if pair[0].is_current()}
            self._steps, self._snapshot = {} if snapshot.has_changed() else current, snapshot
        autocast = torch.is_autocast_enabled(episodes.device.type)
        key = rows, *episodes.scalings, episodes.device, torch.get_default_dtype(), autocast
        if key in self._steps:
            self._steps[key][1].age = 0
            return self._steps[key]
        with errors_as_refusals():
            step = Step(episodes, batch, rows, self._actor)
            old = self._loops.get(key)
            if old and old.fits(step):
                loop, old.age = old, 0
            else:
                loop = Loop(episodes.simulator, step, old)
                step.compare(params)
        if loop.age > _MOST_COMPILATIONS_IN_A_ROW:
            raise UntranslatableError("its operators or shapes change in every generation")
        step.acts.clear()  # which hold these episodes' states
        self._snapshot = Snapshot(self._actor.policy, ignore=params)
        self._steps[key], self._loops[key] = (step, loop), loop
        return step, loop


def _alike(starts: Tensor) -> Axes:
    """Groups the members, from the numbers of their rows' starts."""
    numbers, (members, rows) = starts.numpy(), starts.shape
    for size in (members, 2):
        if members % size == 0 and not np.diff(numbers.reshape(-1, size, rows), axis=1).any():
            return members // size, size, rows
    return members, 1, rows
