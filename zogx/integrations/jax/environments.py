"""Gives gymnax's, Brax's and Playground's environments the interface of a pair of functions."""

from __future__ import annotations

import math
import types
from typing import Any

import jax

from zogx._utils import checks

_BRAX_STEPS = 1000  # the default of `brax.envs.create`, since a bare environment has no limit


class Functions:
    """A pair of functions for one row. The subclasses adapt a library's environment to them."""

    reports = "the step's extras"  # what error messages call the fifth result of `step`
    is_library = False
    uses_step_keys = True
    max_steps: int | None = None
    ends_at: int | None = None  # the step at which the environment ends its episodes itself
    actions: int | None = None

    def __init__(self, reset: Any, step: Any, actions: int | None) -> None:
        self._reset, self._step, self.actions = reset, step, actions

    def reset(self, key: Any) -> Any:
        return self._reset(key)

    def step(self, key: Any, state: Any, action: Any) -> Any:
        return self._step(key, state, action)

    def spaces(self) -> tuple[Any, Any]:
        """Returns the observation's and the action's spaces, in gymnax's terms, or None."""
        return None, None


class Gymnax(Functions):
    reports = "the info of a step"
    is_library = True

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, env.default_params if params is None else params
        if (limit := getattr(self._params, "max_steps_in_episode", None)) is not None:
            self.max_steps = self.ends_at = int(limit)

    def reset(self, key: Any) -> Any:
        observation, state = self._env.reset(key, self._params)
        return state, observation

    def step(self, key: Any, state: Any, action: Any) -> Any:
        env, params = self._env, self._params
        # gymnax's own `step` also starts a new episode at each call, which no row would use.
        is_bare = getattr(env.step, "__module__", "") == "gymnax.environments.environment"
        if is_bare and hasattr(env, "is_truncated"):
            observation, state, reward, terminated, info = env.step_env(
                jax.random.split(key)[0], state, action, params
            )
            truncated = env.is_truncated(state, params)
            added = {"terminated": terminated, "truncated": truncated}
            info = {**info, **added, "final_observation": observation}
            flags = [terminated, truncated]
        else:  # older releases have one flag
            observation, state, reward, *flags, info = env.step(key, state, action, params)
        return state, observation, reward, jax.numpy.logical_or(flags[0], flags[-1]), info

    def spaces(self) -> tuple[Any, Any]:
        return self._env.observation_space(self._params), self._env.action_space(self._params)


class Brax(Functions):
    """Adapts Brax's interface, which Playground shares. A state holds the key of its noise."""

    reports = "the state's metrics"
    is_library = True
    uses_step_keys = False

    def __init__(self, env: Any) -> None:
        self._env = layer = env
        while layer is not None:
            if "Vmap" in (name := type(layer).__name__):
                raise ValueError(
                    f"env is batched by a {name}, and the simulator batches it itself; pass the"
                    " environment from registry.load or envs.get_environment, or env.unwrapped"
                )
            layer = getattr(layer, "env", None)
        if length := getattr(env, "episode_length", None):  # from an EpisodeWrapper
            self.ends_at = math.ceil(length / getattr(env, "action_repeat", 1))
        configured = getattr(getattr(env, "_config", None), "episode_length", None)
        self.max_steps = self.ends_at or configured or _BRAX_STEPS

    def reset(self, key: Any) -> Any:
        state = self._env.reset(key)
        return state, state.obs

    def step(self, key: Any, state: Any, action: Any) -> Any:
        state = self._env.step(state, action)
        return state, state.obs, state.reward, state.done, state.metrics

    def spaces(self) -> tuple[Any, Any]:
        shape = (int(self._env.action_size),)
        return None, types.SimpleNamespace(low=-1, high=1, shape=shape, dtype="float32")


def kind_of(value: Any) -> type[Functions] | None:
    """Returns the class that adapts a value, if there is one."""

    def has(env: Any, *names: str) -> bool:
        owners = type(env), env  # the class comes first, since a property may be slow
        return not isinstance(env, type) and all(
            any(hasattr(owner, name) for owner in owners) for name in ("reset", "step", *names)
        )

    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if has(value[0] if is_pair else value, "default_params", "action_space", "observation_space"):
        return Gymnax
    if is_pair:
        return Functions if all(map(callable, value)) else None
    return Brax if has(value, "action_size", "observation_size") else None


def environment_for(env: Any, params: Any, actions: int | None) -> Functions:
    if (kind := kind_of(env)) is None:
        raise TypeError(
            f"env is {checks.describe(env)}; pass an environment of gymnax, Brax or MuJoCo"
            " Playground, or a pair of functions (reset, step)"
        )
    if params is not None and kind is not Gymnax:
        raise TypeError(
            f"params is {checks.describe(params)}, but only gymnax's environments have any; leave"
            " it out, and pass two functions as one pair, simulator((reset, step))"
        )
    if kind is Functions:
        return Functions(env[0], env[1], actions)
    if actions is not None:
        raise TypeError(f"actions is {actions}, but the environment knows its own; leave it out")
    if kind is Brax:
        return Brax(env)
    env, made_with = env if isinstance(env, (tuple, list)) else (env, None)
    return Gymnax(env, made_with if params is None else params)
