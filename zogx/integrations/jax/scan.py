"""Plays whole episodes in one compiled JAX loop, with the torch policy inside it.

The loop's rules are not written here. `Episodes.act` and `Episodes.advanced` are traced for one
member's rows, evaluated in JAX, and mapped over the members around the simulator's step.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor

from zogx._utils import guards, torch_private
from zogx._utils.torch_private import pytree
from zogx.control import purity
from zogx.control.candidates import varied, weights_of
from zogx.control.episodes import Actor, Batch, Episodes, Outcome
from zogx.control.extras import Extras
from zogx.control.kernel.recording import Needs, Recorder
from zogx.control.purity import Play, Snapshot, Watch
from zogx.integrations.jax.arrays import (
    jax_dtype,
    tensors_of,
    to_jax,
    to_torch,
    with_tensors,
    zeros_like,
)
from zogx.integrations.jax.translation import Translation, UntranslatableError
from zogx.population import Population
from zogx.population.batched import RefusalError

_STEPS_BETWEEN_CHECKS = 4  # whether all rows have ended is checked after each scan of this length
_SECONDS_PER_LAUNCH = 1.0  # Python sees Ctrl-C between two launches
_MOST_WEIGHT_BYTES = 256 << 20  # of the members that play at once
_MOST_COMPILATIONS_IN_A_ROW = 8
_TOLERANCE = 3e-3  # relative to a tensor's typical size; it leaves room for TF32 in torch

Axes = tuple[int, int, int]  # groups that start alike, the members in each, and the rows of each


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
        self._steps: dict[Any, tuple[_Step, _Loop]] = {}  # by the layout of a member's batch
        self._loops: dict[Any, _Loop] = {}  # the same, but they outlast a change of the policy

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
            part = _flat(batch._replace(hidden=()), chosen if size < members else None)
            weights = step.weights(dict(zip(held, stacks)), episodes.scalings)
            axes = _alike(starts[chosen].view(size, rows))
            part = loop.play(step.settled(state), state.keys, part, weights, axes, steps)
            parts.append([x[(first - begin) * rows :] if first > begin else x for x in part])
        self.is_ready = True
        tensors = [torch.cat(pieces) for pieces in zip(*parts)]
        return with_tensors(batch._replace(observation=None, hidden=()), tensors), steps

    def _current(self, episodes: Episodes, batch: Batch, rows: int) -> tuple[_Step, _Loop]:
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
        with _errors_as_refusals():
            step = _Step(episodes, batch, rows, self._actor)
            old = self._loops.get(key)
            if old and old.fits(step):
                loop, old.age = old, 0
            else:
                loop = _Loop(episodes.simulator, step, old)
                step.compare(params)
        if loop.age > _MOST_COMPILATIONS_IN_A_ROW:
            raise UntranslatableError("its operators or shapes change in every generation")
        step.variables = loop.variables
        self._snapshot = Snapshot(self._actor.policy, ignore=params)
        self._steps[key], self._loops[key] = (step, loop), loop
        return step, loop


@contextlib.contextmanager
def _errors_as_refusals() -> Iterator[None]:
    try:
        yield
    except (UntranslatableError, RefusalError):
        raise
    except Exception as error:
        place, message = purity.line_of_error(error), str(error).strip().partition("\n")[0]
        if isinstance(error, torch_private.NEEDS_DATA) or "data-dependent" in message:
            raise UntranslatableError(f"it branches on values{place}; use torch.where") from error
        raise UntranslatableError(
            f"tracing it raises {type(error).__name__}{place}: {message}"
        ) from error


def _flat(batch: Batch, rows: slice | None = None) -> Any:
    """Returns a batch whose fields are lists of tensors, which JAX takes as a pytree."""
    fields = map(tensors_of, batch)
    return Batch._make(fields if rows is None else ([x[rows] for x in xs] for xs in fields))


def _layout(batch: Batch) -> Any:
    leaves, structure = pytree.tree_flatten(batch)
    return structure, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]


def _alike(starts: Tensor) -> Axes:
    """Groups the members, from the numbers of their rows' starts."""
    numbers, (members, rows) = starts.numpy(), starts.shape
    for size in (members, 2):
        if members % size == 0 and not np.diff(numbers.reshape(-1, size, rows), axis=1).any():
            return members // size, size, rows
    return members, 1, rows


class _Weights(NamedTuple):
    """What a loop reads. Each list has a dict for each half, by position in its translation."""

    stacked: list[dict[int, Any]]  # with the members on axis 0
    shared: list[dict[int, Any]]
    numbers: list[dict[int, Any]]
    scalings: Any


class _Step:
    """The translated halves of one member's step.

    `halves` has the first step's `act` if that differs from the later ones', then `act`, and then
    `advanced`. `variables` has, for each, the positions of the numbers that a loop reads anew.
    """

    variables: list[set[int]]

    def __init__(self, episodes: Episodes, batch: Batch, rows: int, actor: Actor) -> None:
        simulator: Any = episodes.simulator
        codec, state, scalings = simulator.codec, batch.state, episodes.scalings

        def act(like: Batch, flat: Any, scalings: Any) -> Any:
            batch, outputs = episodes.act(with_tensors(like, tensors_of(flat)), scalings)
            return batch, codec.to_actions(outputs, rows), outputs

        def flat_act(like: Batch, flat: Any, scalings: Any) -> Any:
            batch, action, outputs = act(like, flat, scalings)
            return _flat(batch), action, outputs  # an argmax would hide a fault from `compare`

        def advanced(flat: Any, observation: Any, *others: Any) -> Any:
            result = None, codec.tensors(observation), *others
            return _flat(episodes.advanced(with_tensors(later, tensors_of(flat)), result))

        def trial() -> tuple[list[Batch], Any]:
            batches, action = [first], None
            for _ in range(2):
                after, action, _ = act(batches[-1], _flat(batches[-1].copy()), scalings)
                batches.append(first._replace(hidden=after.hidden))
            return batches, action

        generator = torch.Generator().manual_seed(0)
        first = batch._replace(state=None, hidden=()).with_rows(rows)._replace(hidden=batch.hidden)
        for x in tensors_of(first.observation):  # so that no zero hides a fault from `compare`
            x += _noise(x, generator) / 2 if x.is_floating_point() else False
        (first, later, last), action = _without_side_effects(actor.policy, trial)
        if _layout(later) != _layout(last):
            raise UntranslatableError(
                "its state changes its shape, or holds a Python number that changes; keep it in"
                " tensors of fixed shapes"
            )
        self._dtypes, result = _steady_shapes(simulator, state, action)
        result = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), result)
        result = zeros_like(result, episodes.device)
        self.extras, extras = result[-1], Extras.zeros(result[-1], rows)
        first, later = first._replace(extras=extras), later._replace(extras=extras)
        likes = [later] if _layout(first) == _layout(later) else [first, later]
        self.halves = [
            Translation(functools.partial(flat_act, x), _flat(x), scalings) for x in likes
        ]
        self.halves.append(Translation(advanced, _flat(later), *result))
        self._actor, self._inputs = (
            actor,
            pytree.tree_map(lambda x: x[:rows].clone(), episodes.first_inputs),
        )
        self._recorded = self._record()

    def _record(self) -> Recorder:
        inputs = pytree.tree_map(torch.clone, self._inputs)
        with Recorder(Needs(), tensors_of(inputs), ()) as recorder:
            self._actor.act(inputs, self._actor.act(inputs, self._actor.begin())[1])
        return recorder

    def is_current(self) -> bool:
        """Returns whether the policy runs the same operators, on the same numbers and tensors.

        That is much quicker than a new translation.
        """
        try:
            old, new = self._recorded, self._record()
        except Exception:  # which a new translation reports
            return False
        tensors = (record.sources.values() for record in (old, new))
        return old.entries == new.entries and all(map(operator.is_, *tensors))

    def settled(self, state: Any) -> Any:
        """Gives a first state the dtypes of the later ones, as when its 0 becomes a real number."""
        leaves, structure = jax.tree.flatten(state.rows)
        pairs = zip(leaves, self._dtypes)
        return structure.unflatten(x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs)

    def weights(self, values: dict[Tensor, Tensor], scalings: Any) -> _Weights:
        """Sorts the held tensors' values, each of which is a stack or the tensor itself."""
        weights = _Weights([], [], [], scalings)
        for half, variables in zip(self.halves, self.variables):
            held = list(enumerate(half.held))
            weights.stacked.append({i: values[x] for i, x in held if values[x] is not x})
            weights.shared.append({i: x for i, x in held if values[x] is x})
            weights.numbers.append({i: _as_tensor(half.numbers[i]) for i in variables})
        return weights

    def compare(self, params: Sequence[Tensor]) -> None:
        """Raises unless `act` gives the same in JAX as in torch, at random weights."""
        generator = torch.Generator().manual_seed(0)
        values = {}
        for x in filter(Tensor.is_floating_point, params):  # a scale has to keep its sign
            noise = _noise(x, generator)
            values[x] = (x * (0.3 * noise).exp()).where(x != 0, 0.1 * noise)
        for half in self.halves[:-1]:
            held = to_jax({i: values.get(x, x).clone() for i, x in enumerate(half.held)})
            with jax.enable_x64(True):
                call = jax.jit(lambda held, args, half=half: half(half.prepare(held, {}), *args))
                actual, _ = call(held, to_jax(half.args))
            actual = jax.tree.leaves(to_torch(actual, torch.device("cpu")))
            with _replaced(values):
                args = jax.tree.map(torch.clone, half.args)
                expected = [x.to("cpu", copy=True) for x in jax.tree.leaves(half.function(*args))]
            if not all(map(_are_close, actual, expected)):
                raise UntranslatableError(
                    "its translation gives other outputs than torch at random weights, as when it"
                    " reads a weight through NumPy or a stored view"
                )


def _steady_shapes(simulator: Any, state: Any, action: Any) -> tuple[list[Any], Any]:
    """Returns the dtypes that a step leaves the state with, and the shapes of its other results."""
    actions = to_jax(jax.tree.map(lambda x: x[[0] * len(state.keys)], action))
    after = state.rows
    for _ in range(3):
        before = after
        after, *result = jax.eval_shape(simulator.step_rows, state.keys, 0, before, actions)
        old, new = (jax.tree.leaves(x) for x in (before, after))
        if [x.shape for x in old] != [x.shape for x in new]:
            break
        if (dtypes := [x.dtype for x in new]) == [x.dtype for x in old]:
            return dtypes, result
    raise UntranslatableError("the simulator's step changes the shapes or dtypes of its state")


def _as_tensor(number: float) -> Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=dtype, device="cpu")


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device="cpu").to(like)


def _without_side_effects(policy: Any, call: Callable[[], Any]) -> Any:
    for by_line in (False, True):  # the first call may fill a cache
        result, line = purity.find_side_effect(policy, call, by_line)
        if line is None:
            return result
    raise UntranslatableError(
        f"{line or 'it'} changes something, such as a counter, a buffer, or Python's or NumPy's"
        " generator; keep that in the state, and return (outputs, state)"
    )


@contextlib.contextmanager
def _replaced(values: dict[Tensor, Tensor]) -> Iterator[None]:
    """Writes other values into parameters for the block, where any way of reading them sees it."""
    saved = {param: param.detach().clone() for param in values}

    def write(values: dict[Tensor, Tensor]) -> None:
        with torch.inference_mode():
            for param, value in values.items():
                param.data.copy_(value)  # which leaves the version that the optimizer checks

    with guards.signals_deferred():
        try:
            write(values)
            yield
        finally:
            write(saved)


def _are_close(a: Tensor, b: Tensor) -> bool:
    if not b.is_floating_point():
        return a.equal(b)
    tolerance = max(_TOLERANCE, 8 * torch.finfo(b.dtype).eps)
    typical = b.nan_to_num(0, 0, 0).abs().double().mean().nan_to_num().item()
    return a.allclose(b, tolerance, tolerance * typical + 1e-6, equal_nan=True)


class _Progress(NamedTuple):
    """What a loop carries. The batch's arrays have the axes [members, rows, ...]."""

    steps: Any
    state: Any
    batch: Any
    is_valid: Any  # whether all of the policy's indices were in range


class _Loop:
    """The compiled loop for a step, and for later steps that differ from it in values alone.

    A Python number is compiled in until it is seen to change, and from then on is an argument.
    `age` counts the loops that have replaced each other without one being used again.
    """

    def __init__(self, simulator: Any, step: _Step, old: _Loop | None) -> None:
        self._simulator, self._halves = simulator, step.halves
        self.age: int = old.age + 1 if old else 0
        changed = old and old._changed(step)
        self.variables: list[set[int]] = changed or [set() for _ in step.halves]
        self._begin = jax.jit(self._prepared, static_argnums=0)
        self._launch = jax.jit(self._run, static_argnums=0)
        self._speeds: dict[Any, float] = {}  # steps per second, by the batch's axes

    def fits(self, step: _Step) -> bool:
        return self._changed(step) == self.variables

    def _changed(self, step: _Step) -> list[set[int]] | None:
        """Returns the variables that would make this loop fit a step, if any would."""
        if [half.text for half in self._halves] != [half.text for half in step.halves]:
            return None
        return [
            known
            | {i for i, (a, b) in enumerate(zip(old.numbers, new.numbers)) if repr(a) != repr(b)}
            for known, old, new in zip(self.variables, self._halves, step.halves)
        ]

    def play(
        self, state: Any, keys: Any, batch: Any, weights: _Weights, axes: Axes, limit: int
    ) -> list[Tensor]:
        """Plays until all rows end, or to `limit`. Returns the tensors from `batch.ended` on."""
        device = batch.ended[0].device
        with _errors_as_refusals(), jax.enable_x64(True):
            batch, prepared = self._begin(axes, *to_jax((batch, weights)))
        progress, steps = _Progress(np.int32(0), state, batch, np.True_), 0
        if batch.ended[0].committed:  # as all of a launch's results are, or JAX would compile twice
            with jax.enable_x64(True):
                progress = jax.device_put(progress, batch.ended[0].device)
        while True:
            began, length = time.perf_counter(), self._speeds.get(axes, 0) * _SECONDS_PER_LAUNCH
            bounds = np.array([min(steps + max(length, 1), limit), limit], np.int32)
            with _errors_as_refusals():
                progress, report = self._launch(axes, progress, keys, prepared, bounds)
            before, (steps, is_over, is_valid) = steps, np.asarray(report).tolist()
            self._speeds[axes] = (steps - before) / (time.perf_counter() - began)
            if not is_valid:
                raise UntranslatableError("it uses an index that is out of range")
            if is_over or steps >= limit:
                results = progress.batch._replace(observation=[], hidden=[])
                return [x.flatten(0, 1) for x in to_torch(jax.tree.leaves(results), device)]

    def _prepared(self, axes: Axes, batch: Any, weights: _Weights) -> Any:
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
            # On the CPU, the branch also keeps XLA from copying the policy's last layer into each
            # part of the simulator that reads the action.
            if len(self._halves) > 2 or jax.default_backend() == "cpu":
                acts = (functools.partial(act, place) for place in (0, -2))
                batch, action, is_valid = lax.cond(steps == 0, *acts, batch)
            else:
                batch, action, is_valid = act(-2, batch)
            action = jax.tree.map(lambda x: x.reshape(members * rows, *x.shape[2:]), action)
            state, *result = self._simulator.step_rows(keys, steps, state, action)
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
