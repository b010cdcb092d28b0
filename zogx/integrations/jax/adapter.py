"""A JAX environment as a `Simulator`, with the batched functions that its scan also uses."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from zogx._utils import checks
from zogx._utils.torch_private import pytree
from zogx.control.environments import WithSpaces
from zogx.control.simulator import checked_pair, seed_of_draws
from zogx.control.spaces import Codec, each, parts
from zogx.integrations.jax.arrays import to_jax, to_torch
from zogx.integrations.jax.environments import Functions
from zogx.integrations.jax.scan import Scan

_MOST_STATE_BYTES = 512 << 20


@dataclasses.dataclass(frozen=True)
class State:
    """The rows' states, which stay with JAX. To torch, it is a pytree with no leaves."""

    rows: Any
    keys: Any
    device: torch.device  # the policy's
    steps: int = 0


pytree.register_pytree_node(State, lambda state: ([], state), lambda _, state: state)


class JaxSimulator(WithSpaces):
    """Steps an environment's rows under `jax.vmap`.

    A row has a key, from the seed and the number of its start. `reset` gets that key with 0 folded
    in, and `step` gets it with the number of the step, which counts from 1.
    """

    why_eager = "a JAX simulator is not written in torch"
    loop_class = Scan

    def __init__(
        self,
        env: Functions,
        *,
        max_steps: int | None,
        extras: Sequence[str] | None,
        observations: Sequence[str] | None,
        flatten: bool | None,
        capacity: int | None,
    ) -> None:
        if max_steps and env.ends_at and max_steps > env.ends_at:
            raise ValueError(
                f"max_steps is {max_steps}, but the environment ends its episodes after"
                f" {env.ends_at} steps; raise its max_steps_in_episode or episode_length"
            )
        self._env, self.max_steps = env, max_steps or env.max_steps
        self._extras = () if extras is None and env.is_library else extras
        self.uses_step_keys = env.uses_step_keys
        state, observation = jax.eval_shape(self._row_reset, jax.random.PRNGKey(0))
        declared, actions = env.spaces()
        space = _space_of(_chosen(observation, observations), declared)
        actions = None if actions is None else _action_space(actions)
        self.codec = Codec(space, actions, env.is_library if flatten is None else flatten)
        self.actions = env.actions if actions is None else spaces.flatdim(actions)
        self._layout = _layout_of(space, observation)
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state, observation)))
        self.capacity = capacity or max(_MOST_STATE_BYTES // max(size, 1), 1)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled functions, which are the cached properties."""
        return {name: x for name, x in vars(self).items() if not hasattr(x, "lower")}

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[State, Any]:
        words = np.array(divmod(seed_of_draws(seed), 1 << 32), np.uint32)
        numbers, places = np.unique(starts[rows].numpy().astype(np.uint32), return_inverse=True)
        keys, state, observation = self._start_rows(words, numbers, places)
        return State(state, keys, device), self.codec.tensors(to_torch(observation, device))

    def step(self, state: State, outputs: Any) -> tuple[Any, ...]:
        action = to_jax(self.codec.to_actions(outputs, len(state.keys)))
        rows, *result = self._step_eagerly(state.keys, state.steps, state.rows, action)
        observation, *others = to_torch(result, state.device)
        state = State(rows, state.keys, state.device, state.steps + 1)
        return state, self.codec.tensors(observation), *others

    @functools.cached_property
    def _row_reset(self) -> Any:
        return jax.jit(lambda key: _as_arrays(checked_pair(self._env.reset(key))))

    @functools.cached_property
    def _start_rows(self) -> Any:
        """Resets once for each of the starts' numbers, since that may take many steps."""

        def start(words: Any, number: Any) -> Any:
            key = functools.reduce(jax.random.fold_in, (*words, number), jax.random.PRNGKey(0))
            state, observation = self._row_reset(jax.random.fold_in(key, 0))
            return key, state, self._seen(observation)

        def start_rows(words: Any, numbers: Any, places: Any) -> Any:
            batched = functools.partial(jax.vmap(start, (None, 0)), words)
            shapes = jax.eval_shape(start, words, numbers[0]), jax.eval_shape(batched, numbers)
            if any(a.ndim == b.ndim for a, b in zip(*map(jax.tree.leaves, shapes))):
                return batched(numbers[places])  # MuJoCo Warp keeps all rows' contacts in one list
            return jax.tree.map(lambda x: x[places], batched(numbers))

        return jax.jit(start_rows)

    @functools.cached_property
    def _step_eagerly(self) -> Any:
        return jax.jit(self.step_rows)

    def step_rows(self, keys: Any, steps: Any, state: Any, action: Any) -> Any:
        """Returns the five results of the rows' step, after `steps` earlier ones, inside of a jit.

        `keys` has a key for each row. Or its axes are [groups, episodes], for groups of members
        that meet the same noise, which is then drawn once for each group.
        """
        action = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), action)
        step = functools.partial(self._row_step, jnp.uint32(steps + 1))
        if keys.ndim == 2:
            return jax.vmap(step)(keys, state, action)
        axes = keys.shape[0], len(jax.tree.leaves(action)[0]) // math.prod(keys.shape[:2])
        grouped = jax.tree.map(
            lambda x: x.reshape(*axes, keys.shape[1], *x.shape[1:]), (state, action)
        )
        result = jax.vmap(jax.vmap(jax.vmap(step), (None, 0, 0)))(keys, *grouped)
        return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:3]), *x.shape[3:]), result)

    @functools.cached_property
    def _row_step(self) -> Any:
        """The step of one row. It is jitted so that batches of all sizes share one trace."""

        def step(number: Any, key: Any, state: Any, action: Any) -> Any:
            result = self._env.step(jax.random.fold_in(key, number), state, action)
            if not (isinstance(result, tuple) and len(result) in (4, 5)):
                raise TypeError(
                    f"step returned {checks.describe(result)}; return (state, observation, reward,"
                    " done), and a dict of extras if there are any"
                )
            state, observation, reward, done = _as_arrays(result[:4])
            if (layout := _layout_of(self.codec.observations, observation)) != self._layout:
                raise ValueError(
                    f"step returned an observation of {layout}, and reset one of {self._layout};"
                    " let both return the same"
                )
            reward, done = _one_number("reward", reward), _one_number("done", done) != 0
            return state, self._seen(observation), reward, done, self._reported(*result[4:])

        return jax.jit(step)

    def _seen(self, observation: Any) -> Any:
        return each(lambda _, x: x, self.codec.observations, observation)

    def _reported(self, entries: Any = {}) -> dict[str, Any]:  # noqa: B006
        if not isinstance(entries, Mapping):
            raise TypeError(
                f"step returned {checks.describe(entries)} as its fifth value; return a dict of"
                " extras"
            )
        extras = {}
        for key in entries if self._extras is None else self._extras:
            if key not in entries:
                raise ValueError(
                    f"extras names {key!r}, which is not in {self._env.reports}; choose among"
                    f" {list(entries)}"
                )
            if not isinstance(entries[key], (jax.Array, np.ndarray, np.generic, int, float)):
                raise TypeError(
                    f"{key!r} in {self._env.reports} is {checks.describe(entries[key])}; report"
                    " only numbers or arrays of numbers"
                )
            extras[key] = _as_arrays(entries[key])
        return extras


def _as_arrays(tree: Any) -> Any:
    """Turns numbers into arrays, and drops weak types, for which JAX would trace the step again."""

    def strong(x: Any) -> Any:
        x = jnp.asarray(x)
        return jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x

    return jax.tree.map(strong, tree)


def _one_number(name: str, value: Any) -> Any:
    if getattr(value, "size", None) != 1:
        shapes = jax.tree.map(jnp.shape, value)
        raise ValueError(
            f"step returned the shape {shapes} as {name}; return one number, since the functions"
            " are for one row"
        )
    return value.reshape(())


def _chosen(observation: Any, keys: Sequence[str] | None) -> Any:
    """Returns the part of an observation that the policy gets."""
    if not isinstance(observation, Mapping):
        if keys is not None:
            raise ValueError(
                f"observations is {list(keys)}, but the observation is no dict; leave it out"
            )
        return observation
    if keys is None:
        keys = [key for key in observation if not str(key).startswith("privileged")]
    if not keys or any(key not in observation for key in keys):
        raise ValueError(
            f"the policy would get the keys {list(keys)}; as observations, name some of"
            f" {list(observation)}"
        )
    return {key: observation[key] for key in sorted(keys)}


def _space_of(observation: Any, declared: Any) -> Any:
    """Returns a space with an observation's true shapes. `declared` only tells the choices."""
    children = getattr(declared, "spaces", None)
    if isinstance(observation, Mapping):
        children = children if isinstance(children, Mapping) else {}
        return spaces.Dict({key: _space_of(x, children.get(key)) for key, x in observation.items()})
    if isinstance(observation, (tuple, list)):
        return spaces.Tuple(map(_space_of, observation, children or [None] * len(observation)))
    if not isinstance(observation, jax.ShapeDtypeStruct):
        raise TypeError(
            f"the observation holds a {type(observation).__name__}; return an array, or a dict or"
            " a tuple of arrays"
        )
    shape, dtype = observation.shape, observation.dtype
    if hasattr(declared, "n") and not shape:
        return spaces.Discrete(int(declared.n))
    if jnp.issubdtype(dtype, jnp.floating):
        return spaces.Box(-np.inf, np.inf, shape, np.float64 if dtype.itemsize == 8 else np.float32)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype.type)


def _layout_of(space: Any, observation: Any) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for _, x in parts(space, observation)]


def _action_space(space: Any) -> Any:
    """Converts one of gymnax's spaces to Gymnasium's."""
    if isinstance(children := getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(key, _action_space(child)) for key, child in children.items()])
    if children is not None:
        return spaces.Tuple(map(_action_space, children))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    low, high = (np.full(space.shape, bound, dtype) for bound in (space.low, space.high))
    return spaces.Box(low, high, low.shape, dtype.type)
