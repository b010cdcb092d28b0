"""Gymnasium's single and vector environments, as simulators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from zogx.control.simulator import Simulator
from zogx.control.spaces import Codec, as_array, as_tensor, each, parts

# Seeds have 32 bits, as NumPy's legacy generator needs. The last 2**20 are held out of training.
_HELD_OUT = 2**32 - 2**20
_NO_LIMIT = 2**31 - 1  # EnvPool's value for no step limit
_NUMBERS = float, int, np.number


def simulator_for(env: Any, flatten: bool = True, extras: Sequence[str] = ()) -> Simulator:
    """Adapts a vector environment, or a function that makes an environment or a vector one."""
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvironment(env, None, flatten, extras)
    if not callable(env):
        raise TypeError(
            f"env is {env!r:.60}; give an id, a vector environment, or a function that makes a new"
            " environment"
        )
    first = env()
    if isinstance(first, gym.vector.VectorEnv):
        return VectorEnvironment(first, env, flatten, extras)
    return SingleEnvironments(first, env, flatten, extras)


def _seeds(seed: int | None, starts: Tensor) -> list[int]:
    """Returns the seed of each start's environment, as `Simulator.start` describes them."""
    if seed is None:
        return (starts + _HELD_OUT).tolist()
    return ((starts + seed % 2**32) % 2**32 % _HELD_OUT).tolist()


def _one_each(name: str, values: Any, count: int) -> Any:
    """Returns one number for each of `count` environments, from an array of any shape."""
    if type(values) is np.ndarray and values.shape == (count,) and not values.dtype.hasobject:
        return values
    array = values if hasattr(values, "reshape") else np.asarray(values)
    if math.prod(array.shape) != count or array.dtype is np.dtype(object):
        raise ValueError(
            f"the environment's step returned {values!r:.60} as {name}; return one number"
            + f" for each of its {count} environments" * (count > 1)
        )
    return array if array.ndim == 1 else array.reshape(count)


def _missing(key: str, others: str = "") -> ValueError:
    return ValueError(
        f"extras names {key!r}, which the info of a step lacks{others}; name only entries that"
        " every step has"
    )


def _entry(info: Any, key: str) -> Tensor:
    """Returns an entry of a step's `info` as a tensor, if it is there and holds numbers."""
    if key not in info:
        raise _missing(key, f" (it has {[x for x in info if not str(x).startswith('_')]})")
    try:
        return as_tensor(info[key])
    except (TypeError, ValueError):
        raise TypeError(
            f"info[{key!r}] is {info[key]!r:.60}; name only numbers or arrays of numbers in extras"
        ) from None


class WithSpaces(Simulator):
    """A simulator whose `codec` is a `Codec`, which says what to normalise."""

    def standardized(self, leaf: Tensor) -> Tensor:
        return self.codec.measurements() if self.codec.flatten else super().standardized(leaf)

    def by_key(self, masks: Any) -> Any:
        space = self.codec.observations
        if self.codec.flatten and isinstance(space, gym.spaces.Dict):
            return dict(zip(space, masks.split([gym.spaces.flatdim(x) for x in space.values()])))
        return masks


class _Environments(WithSpaces):
    """A simulator over Gymnasium's environments. They hold the state, so `step` gets None."""

    why_eager = "Gymnasium's environments cannot be traced; write a zogx.control.Simulator"
    extras: Sequence[str] = ()  # the keys of `info` that become extras

    def __init__(
        self, env: Any, observations: Any, actions: Any, flatten: bool, extras: Sequence[str]
    ) -> None:
        self.codec, self.extras = Codec(observations, actions, flatten), extras
        # An environment ends its episodes itself. Its spec may be out of date, so none is cut here.
        self.max_steps = self.actions = None
        settings = getattr(env.spec, "config", env.spec)  # EnvPool's, or Gymnasium's
        if (limit := getattr(settings, "max_episode_steps", None) or 0) < _NO_LIMIT:
            self.step_limit = max(self.step_limit, limit)


class SingleEnvironments(_Environments):
    """Plays one environment in each row. One that has ended keeps its last observation."""

    def __init__(
        self, first: Any, make: Callable[[], Any], flatten: bool, extras: Sequence[str]
    ) -> None:
        super().__init__(first, first.observation_space, first.action_space, flatten, extras)
        self._make, self._envs = make, [first]

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[None, Any]:
        seeds = _seeds(seed, starts[rows])
        while len(self._envs) < len(seeds):
            env = self._make()
            if any(env.unwrapped is other.unwrapped for other in self._envs[:1]):
                raise ValueError("env returned the same environment again; let it make a new one")
            self._envs.append(env)
        self._rows = [env.reset(seed=seed)[0] for env, seed in zip(self._envs, seeds)]
        self._alive = list(range(len(seeds)))
        self._infos: list[Any] = [None] * len(seeds)
        return None, self._observation()

    def _observation(self) -> Any:
        return self.codec.tensors(self.codec.stacked(self._rows))

    def step(self, state: None, outputs: Any) -> tuple[Any, ...]:
        count, space = len(self._rows), self.codec.actions
        actions = self.codec.to_actions(outputs, count)
        actions = each(lambda _, action: action.numpy(force=True), space, actions)
        is_plain = isinstance(actions, np.ndarray)
        rewards, done = np.zeros(count), np.ones(count, bool)
        alive = []
        for i in self._alive:
            action = actions[i] if is_plain else each(lambda _, x: x[i], space, actions)  # noqa: B023
            self._rows[i], reward, terminated, truncated, self._infos[i] = self._envs[i].step(
                action
            )
            if not isinstance(reward, _NUMBERS):
                reward = float(_one_each("reward", reward, 1)[0])
            rewards[i] = reward
            if not (terminated or truncated):
                done[i] = False
                alive.append(i)
        self._alive = alive
        extras = {key: self._extra(key) for key in self.extras}
        return None, self._observation(), torch.from_numpy(rewards), torch.from_numpy(done), extras

    def _extra(self, key: str) -> Tensor:
        rows = [_entry(info, key) for info in self._infos]
        if len(shapes := {row.shape for row in rows}) > 1:
            raise ValueError(
                f"info[{key!r}] has the shapes {sorted(map(list, shapes))}; return the same at"
                " every step, or leave it out of extras"
            )
        return torch.stack(rows)

    def is_over(self, state: None) -> bool:
        return not self._alive

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


class VectorEnvironment(_Environments):
    """Plays a vector environment. Rows that no episode needs repeat a neighbour's action."""

    capacity: int

    def __init__(
        self, env: Any, make: Callable[[], Any] | None, flatten: bool, extras: Sequence[str]
    ) -> None:
        """Wraps `env`. Without `make`, the environment is the user's, and is never closed."""
        super().__init__(
            env, env.single_observation_space, env.single_action_space, flatten, extras
        )
        self._env, self._make, self.capacity = env, make, env.num_envs
        self._takes_seeds = True  # one for each row, until it refuses them
        mode = env.metadata.get("autoreset_mode")
        self._needs_resets = getattr(mode, "value", mode) == gym.vector.AutoresetMode.DISABLED.value

    def start(
        self, seed: int | None, starts: Tensor, rows: slice, device: torch.device
    ) -> tuple[None, Any]:
        if self._env is None and self._make:
            self._env = self._make()
        everyone = torch.arange(self._env.num_envs, device="cpu")
        observation = self._reset(_seeds(seed, starts[everyone.clamp_max(len(starts) - 1)]))
        self._like = parts(self.codec.observations, observation)[0][1]
        self._count = rows.stop - rows.start
        self._rows = rows if self._count < len(everyone) else None
        self._sources = (everyone - rows.start).clamp(0, self._count - 1).to(device)
        # On the host, the end is seen at once. A device's flags are not waited for.
        self._ended = np.zeros(self._count, bool) if isinstance(self._like, np.ndarray) else None
        return None, self._observation(observation)

    def _reset(self, seeds: list[int]) -> Any:
        if self._takes_seeds:
            try:
                return self._env.reset(seed=seeds)[0]
            except Exception:  # libraries raise different types, and any other error recurs below
                self._takes_seeds = False
        return self._env.reset(seed=seeds[0])[0]

    def _observation(self, batch: Any) -> Any:
        if self._rows:
            batch = each(lambda _, x: x[self._rows], self.codec.observations, batch)
        return self.codec.tensors(batch)

    def step(self, state: None, outputs: Any) -> tuple[Any, ...]:
        actions = self.codec.to_actions(outputs, self._count)
        actions = each(self._for_all_rows, self.codec.actions, actions)
        observation, reward, terminated, truncated, info = self._env.step(actions)
        reward = _one_each("reward", reward, self.capacity)
        done = _one_each("terminated", terminated, self.capacity)
        done = done | _one_each("truncated", truncated, self.capacity)
        extras = {key: self._extra(info, key) for key in self.extras}
        if self._needs_resets and done.any():
            self._env.reset(options={"reset_mask": done})
        if self._rows:
            reward, done = reward[self._rows], done[self._rows]
        if self._ended is not None:
            self._ended |= done
        return None, self._observation(observation), as_tensor(reward), as_tensor(done), extras

    def _extra(self, info: Any, key: str) -> Tensor:
        """Returns the episodes' rows of an entry. `_key` marks the rows that have it."""
        final = info.get("final_info", {})  # with it, the rows that ended have been reset already
        values = _entry(final if key in final and key not in info else info, key)
        if key in final:
            is_final = as_tensor(info["_final_info"]).view(-1, *[1] * (values.ndim - 1))
            values = _entry(final, key).where(is_final, values)
        rows = self._rows or slice(None)
        if self._ended is not None:  # a device's flags are not waited for
            has_it = info.get(f"_{key}", np.full(self.capacity, key in info))
            if final:
                has_it = np.where(info["_final_info"], final.get(f"_{key}", False), has_it)
            if not (has_it[rows] | self._ended).all():
                raise _missing(key)
        return values[rows]

    def _for_all_rows(self, _: Any, action: Tensor) -> Any:
        return as_array(action[self._sources] if self._rows else action, self._like)

    def is_over(self, state: None) -> bool:
        return self._ended is not None and np.count_nonzero(self._ended) == self._count

    def close(self) -> None:
        if self._make and self._env is not None:
            self._env, env = None, self._env
            env.close()
