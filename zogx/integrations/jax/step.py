"""Translates the two torch halves of a step for one member, and checks the translation."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
from jax.interpreters import partial_eval
from torch import Tensor

from zogx import guards
from zogx._utils.torch_private import pytree
from zogx.control import purity
from zogx.control.candidates import random_stacks
from zogx.control.episodes import Actor, Batch, Episodes
from zogx.control.extras import Extras
from zogx.control.kernel.recording import Needs, Recorder
from zogx.integrations.jax.arrays import (
    tensors_of,
    to_jax,
    to_torch,
    with_tensors,
    zeros_like,
)
from zogx.integrations.jax.translation import Translation, UntranslatableError

_TOLERANCE = 3e-3  # relative to a tensor's typical size; it leaves room for TF32 in torch


def flattened(batch: Batch, rows: slice | None = None) -> Any:
    """Returns a batch whose fields are lists of tensors, which JAX takes as a pytree."""
    fields = map(tensors_of, batch)
    return Batch._make(fields if rows is None else ([x[rows] for x in xs] for xs in fields))


def _layout(batch: Batch) -> Any:
    leaves, structure = pytree.tree_flatten(batch)
    return structure, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]


class Weights(NamedTuple):
    """What a loop reads. Each list has a dict for each half, by position in its translation."""

    stacked: list[dict[int, Any]]  # with the members on axis 0
    shared: list[dict[int, Any]]
    numbers: list[dict[int, Any]]
    scalings: Any


class Step:
    """The translated halves of one member's step.

    `halves` has the first step's `act` if that differs from the later ones', then `act`, and then
    `advanced`. `acts` has the torch functions that all but the last were traced from.
    """

    def __init__(self, episodes: Episodes, batch: Batch, rows: int, actor: Actor) -> None:
        simulator: Any = episodes.simulator
        codec, state, scalings = simulator.codec, batch.state, episodes.scalings

        def act(like: Batch, flat: Any, scalings: Any) -> Any:
            batch = with_tensors(like, tensors_of(flat))
            hidden = pytree.tree_map_only(Tensor, torch.clone, batch.hidden)  # it may be written
            batch, outputs = episodes.act(batch._replace(hidden=hidden), scalings)
            return batch, codec.to_actions(outputs, rows), outputs

        def flat_act(like: Batch, flat: Any, scalings: Any) -> Any:
            batch, action, outputs = act(like, flat, scalings)
            return flattened(batch), action, outputs  # an argmax would hide a fault from `compare`

        def advanced(flat: Any, observation: Any, *others: Any) -> Any:
            result = None, codec.tensors(observation), *others
            return flattened(episodes.advanced(with_tensors(later, tensors_of(flat)), result))

        def trial() -> tuple[list[Batch], Any]:
            batches, action = [first], None
            for _ in range(2):
                after, action, _ = act(batches[-1], flattened(batches[-1].copy()), scalings)
                batches.append(first._replace(hidden=after.hidden))
            return batches, action

        generator = torch.Generator().manual_seed(0)
        first = batch._replace(state=None, hidden=()).with_rows(rows)._replace(hidden=batch.hidden)
        for x in tensors_of(first.observation):  # so that no zero hides a fault from `compare`
            if x.is_floating_point():
                x += torch.randn(x.shape, generator=generator, device="cpu").to(x) / 2
        (first, later, last), action = _without_side_effects(actor.policy, trial)
        for leaf in pytree.tree_leaves(later.hidden):
            if not isinstance(leaf, (Tensor, int, float, str, type(None))):
                raise UntranslatableError(
                    f"its state holds a {type(leaf).__name__}; keep it in tensors, within tuples,"
                    " lists or dicts"
                )
        if _layout(later) != _layout(last):
            raise UntranslatableError(
                "its state changes its shape, or holds a Python number that changes; keep it in"
                " tensors of fixed shapes"
            )
        self.steady = _SteadyState(simulator, state, action)
        result = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), self.steady.results)
        result = zeros_like(result, episodes.device)
        self.extras, extras = result[-1], Extras.zeros(result[-1], rows)
        first, later = first._replace(extras=extras), later._replace(extras=extras)
        likes = [later] if _layout(first) == _layout(later) else [first, later]
        self.acts = [functools.partial(flat_act, like) for like in likes]
        self.halves = [Translation(act, flattened(x), scalings) for act, x in zip(self.acts, likes)]
        self.halves.append(Translation(advanced, flattened(later), *result))
        self._actor = actor
        self._inputs = pytree.tree_map(lambda x: x[:rows].clone(), episodes.first_inputs)
        self._recorded = self._record()

    def _record(self) -> Recorder:
        inputs = pytree.tree_map(torch.clone, self._inputs)
        with Recorder(Needs(), tensors_of(inputs), ()) as recorder:
            first = self._actor.act(inputs, self._actor.begin())
            leaves, structure = pytree.tree_flatten((first, self._actor.act(inputs, first[1])))
        recorder.entries.append((structure, *map(recorder.described, leaves)))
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

    def weights(
        self, values: dict[Tensor, Tensor], scalings: Any, variables: list[set[int]]
    ) -> Weights:
        """Sorts the held tensors' values, each of which is a stack or the tensor itself.

        `variables` has, for each half, the positions of the numbers that are not compiled in.
        """
        weights = Weights([], [], [], scalings)
        for half, positions in zip(self.halves, variables):
            held = list(enumerate(half.held))
            weights.stacked.append({i: values[x] for i, x in held if values[x] is not x})
            weights.shared.append({i: x for i, x in held if values[x] is x})
            weights.numbers.append({i: _as_tensor(half.numbers[i]) for i in positions})
        return weights

    def compare(self, params: Sequence[Tensor]) -> None:
        """Raises unless `act` gives the same in JAX as in torch, at random weights."""
        values = {x: stack[0] for x, stack in zip(params, random_stacks(params, 1))}
        for act, half in zip(self.acts, self.halves):
            held = to_jax({i: values.get(x, x).clone() for i, x in enumerate(half.held)})
            with jax.enable_x64(True):
                call = jax.jit(lambda held, args, half=half: half(half.prepare(held, {}), *args))
                actual, _ = call(held, to_jax(half.args))
            actual = jax.tree.leaves(to_torch(actual, torch.device("cpu")))
            with _replaced(values):
                args = jax.tree.map(torch.clone, half.args)
                expected = [x.to("cpu", copy=True) for x in jax.tree.leaves(act(*args))]
            if not all(map(_are_close, actual, expected)):
                raise UntranslatableError(
                    "its translation gives other outputs than torch at random weights, as when it"
                    " reads a weight through NumPy or a stored view"
                )


class _SteadyState:
    """What the simulator's step does with the arrays of its state, from one step to the next.

    `results` has the shapes of the step's other results.
    """

    def __init__(self, simulator: Any, state: Any, action: Any) -> None:
        actions = to_jax(jax.tree.map(lambda x: x[[0] * len(state.keys)], action))
        trace = jax.make_jaxpr(simulator.step_rows, return_shape=True)
        after = state.rows
        for _ in range(3):  # a dtype may spread from one array to the next
            before = after
            traced, (after, *self.results) = trace(state.keys, 0, before, actions)
            old, new = ([(x.shape, x.dtype) for x in jax.tree.leaves(s)] for s in (before, after))
            if old == new:
                break
        if old != new or [x.shape for x in jax.tree.leaves(state.rows)] != [x for x, _ in new]:
            raise UntranslatableError("the simulator's step changes the shapes of its state")
        if jax.tree.structure(after) != jax.tree.structure(state.rows):
            raise UntranslatableError(
                "the simulator's step returns a state of other types or static fields than reset"
            )
        self._dtypes = [dtype for _, dtype in new]
        for x, dtype in zip(jax.tree.leaves(state.rows), self._dtypes):
            if x.dtype != dtype and jax.numpy.promote_types(x.dtype, dtype) != dtype:
                raise UntranslatableError(
                    f"the simulator's step narrows a part of its state from {x.dtype} to {dtype}"
                )
        self._is_read, known = [False] * len(new), None
        while self._is_read != known:
            known = self._is_read
            outputs = known + [True] * (len(traced.out_avals) - len(known))
            inputs = partial_eval.dce_jaxpr(traced.jaxpr, outputs)[1]
            self._is_read = list(map(operator.or_, known, inputs[2:]))

    def first(self, state: Any) -> Any:
        """Gives a first state the dtypes of the later ones, as when its 0 becomes a real number."""
        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, self._dtypes)
        return structure.unflatten(x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs)

    def next(self, before: Any, after: Any) -> Any:
        """Keeps the old arrays where no result depends on them, so that XLA computes no new ones.

        That is most of MJX's state.
        """
        leaves, structure = jax.tree.flatten(before)
        triples = zip(self._is_read, leaves, jax.tree.leaves(after))
        return structure.unflatten(new if is_read else old for is_read, old, new in triples)


def _as_tensor(number: float) -> Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=dtype, device="cpu")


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
