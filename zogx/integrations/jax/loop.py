"""The compiled loop, which maps a step's halves over the members around the simulator's step."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from torch import Tensor

from zogx import guards
from zogx.integrations.jax.arrays import jax_dtype, to_jax, to_torch
from zogx.integrations.jax.step import Step, Weights
from zogx.integrations.jax.translation import Translation, UntranslatableError, errors_as_refusals

_STEPS_BETWEEN_CHECKS = 4  # whether all rows have ended is checked after each scan of this length
_SECONDS_PER_LAUNCH = 1.0  # Python sees Ctrl-C between two launches
Axes = tuple[int, int, int]  # groups that start alike, the members in each, and the rows of each


class _Progress(NamedTuple):
    """What a loop carries. The batch's arrays have the axes [members, rows, ...]."""

    steps: Any
    state: Any
    batch: Any
    is_valid: Any  # whether all of the policy's indices were in range


class Loop:
    """The compiled loop for a step, and for later steps that differ from it in values alone.

    A Python number is compiled in until it is seen to change, and from then on is an argument.
    `age` counts the loops that have replaced each other without one being used again.
    """

    def __init__(self, simulator: Any, step: Step, old: Loop | None) -> None:
        self._simulator, self._halves, self._steady = simulator, step.halves, step.steady
        self.age: int = old.age + 1 if old else 0
        changed = old and old._changed(step)
        self.variables: list[set[int]] = changed or [set() for _ in step.halves]
        self._begin = jax.jit(self._prepared, static_argnums=0)
        self._launch = jax.jit(self._run, static_argnums=0)
        self._speeds: dict[Any, float] = {}  # steps per second, by the batch's axes

    def fits(self, step: Step) -> bool:
        return self._changed(step) == self.variables

    def _changed(self, step: Step) -> list[set[int]] | None:
        """Returns the variables that would make this loop fit a step, if any would."""
        if [half.text for half in self._halves] != [half.text for half in step.halves]:
            return None
        return [
            known
            | {i for i, (a, b) in enumerate(zip(old.numbers, new.numbers)) if repr(a) != repr(b)}
            for known, old, new in zip(self.variables, self._halves, step.halves)
        ]

    def play(
        self, state: Any, batch: Any, weights: Weights, axes: Axes, limit: int
    ) -> list[Tensor]:
        """Plays until all rows end, or to `limit`. Returns the tensors from `batch.ended` on."""
        device = batch.ended[0].device
        with errors_as_refusals(), jax.enable_x64(True):
            batch, prepared = self._begin(axes, *to_jax((batch, weights)))
        progress, steps = _Progress(np.int32(0), self._steady.first(state.rows), batch, np.True_), 0
        if batch.ended[0].committed:  # as all of a launch's results are, or JAX would compile twice
            with jax.enable_x64(True):
                progress = jax.device_put(progress, batch.ended[0].device)
        while True:
            began, length = time.perf_counter(), self._speeds.get(axes, 0) * _SECONDS_PER_LAUNCH
            bounds = np.array([min(steps + max(length, 1), limit), limit], np.int32)
            # In a simulator's callback, JAX would turn Ctrl-C into another error. The first launch
            # is short, but may take minutes to compile.
            deferred = guards.signals_deferred() if length else contextlib.nullcontext()
            with errors_as_refusals(), deferred:
                progress, report = self._launch(axes, progress, state.keys, prepared, bounds)
                before, (steps, is_over, is_valid) = steps, np.asarray(report).tolist()
            self._speeds[axes] = (steps - before) / (time.perf_counter() - began)
            if not is_valid:
                raise UntranslatableError("it uses an index that is out of range")
            if is_over or steps >= limit:
                results = progress.batch._replace(observation=[], hidden=[])
                return [x.flatten(0, 1) for x in to_torch(jax.tree.leaves(results), device)]

    def _prepared(self, axes: Axes, batch: Any, weights: Weights) -> Any:
        """Returns the first batch, and what each half prepares for each member and for all."""
        members = axes[0] * axes[1]
        batch = jax.tree.map(lambda x: x.reshape(members, axes[2], *x.shape[1:]), batch)
        like = self._halves[-2].args[0].hidden  # the first step ignores this state
        hidden = [jnp.zeros((members, *x.shape), jax_dtype(x.dtype)) for x in like]

        def prepare(half: Translation, stacked: Any, shared: Any, numbers: Any) -> Any:
            def of_member(stacked: Any) -> Any:
                values = half.prepare(shared | stacked, numbers)
                varying = half.depending_on(stacked)
                return [{k: x for k, x in values.items() if (k in varying) == v} for v in (1, 0)]

            return jax.vmap(of_member, out_axes=[0, None], axis_size=members)(stacked)

        prepared = list(map(prepare, self._halves, *weights[:3]))
        return batch._replace(hidden=hidden), (prepared, weights.scalings)

    def _run(
        self, axes: Axes, first: _Progress, keys: Any, weights: Any, bounds: Any
    ) -> tuple[_Progress, Any]:
        """Takes steps up to the first of `bounds`, and lets none count from the second on."""
        (prepared, scalings), members, rows = weights, axes[0] * axes[1], axes[2]
        if axes[1] > 1 and self._simulator.uses_step_keys:
            keys = keys.reshape(*axes, -1)[:, 0]

        def half(place: int, *args: Any, shared: Sequence[Any] = ()) -> Any:
            def of_member(stacked: Any, *args: Any) -> Any:
                return self._halves[place](stacked | prepared[place][1], *args, *shared)

            with jax.enable_x64(True):  # for the sums, while the simulator keeps the user's setting
                return jax.vmap(of_member)(prepared[place][0], *args)

        def act(place: int, batch: Any) -> Any:
            if place == 0:
                batch = batch._replace(hidden=[])
            (batch, action, _), is_valid = half(place, batch, shared=[scalings])
            return batch, action, is_valid.all()

        def step(progress: _Progress, _: Any = None) -> tuple[_Progress, None]:
            steps, state, before, was_valid = progress
            is_cut = steps >= bounds[1]
            batch = before._replace(ended=[before.ended[0] | is_cut])
            if len(self._halves) > 2:
                acts = (functools.partial(act, place) for place in (0, -2))
                batch, action, is_valid = lax.cond(steps == 0, *acts, batch)
            else:
                batch, action, is_valid = act(-2, batch)
            action = jax.tree.map(lambda x: x.reshape(members * rows, *x.shape[2:]), action)
            # Without a branch here, XLA for the CPU computes the policy's last layer again for each
            # part of the simulator that reads the action. It ignores an optimization barrier.
            if jax.default_backend() == "cpu":
                zeros = functools.partial(jax.tree.map, jnp.zeros_like)
                action = lax.cond(is_cut, zeros, lambda x: x, action)
            after, *result = self._simulator.step_rows(keys, steps, state, action)
            state = self._steady.next(state, after)
            result = jax.tree.map(lambda x: x.reshape(members, rows, *x.shape[1:]), result)
            batch, _ = half(-1, batch, *result)
            batch = batch._replace(ended=[jnp.where(is_cut, before.ended[0], batch.ended[0])])
            return _Progress(steps + 1, state, batch, was_valid & (is_valid | is_cut)), None

        def goes_on(progress: _Progress) -> Any:
            return (progress.steps < bounds[0]) & ~progress.batch.ended[0].all()

        def some_steps(progress: _Progress) -> _Progress:
            return lax.scan(step, progress, length=_STEPS_BETWEEN_CHECKS)[0]

        last = lax.while_loop(goes_on, some_steps, first)
        return last, jnp.stack([last.steps, last.batch.ended[0].all(), last.is_valid])
