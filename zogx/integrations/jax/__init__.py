"""Evolution strategies on JAX's simulators, with a torch policy. It needs the `jax` extra.

environments.py  gives each library's environment one interface, for one row
adapter.py       makes a `Simulator` of that, which can be stepped eagerly
scan.py          plays whole episodes in JAX, for as long as the policy allows it
loop.py          has the compiled loop
step.py          translates the torch halves of a step, and checks them
translation.py   traces torch code, and evaluates it in JAX
operators.py     has torch's operators in terms of JAX's
arrays.py        moves data between the two libraries
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

from zogx._utils import checks
from zogx.control.simulator import Simulator

__all__ = ["is_environment", "simulator"]


def simulator(
    env: Any,
    params: Any = None,
    *,
    max_steps: int | None = None,
    extras: Iterable[str] | None = None,
    observations: Iterable[str] | None = None,
    flatten: bool | None = None,
    actions: int | None = None,
    capacity: int | None = None,
) -> Simulator:
    """Returns a simulator whose episodes run in one compiled JAX loop, with the policy inside it.

    Args:
        env: An environment of gymnax, Brax or MuJoCo Playground that is not batched, or the pair
            that ``gymnax.make`` returns. Or a pair of JAX functions for one row, where
            ``reset(key)`` returns ``(state, observation)``, and ``step(key, state, action)``
            returns ``(state, observation, reward, done)`` and perhaps a dict of extras.
        params: The parameters of a gymnax environment, if they are not its default ones.
        max_steps: The step at which episodes are cut, by default the environment's.
        extras: The keys of gymnax's ``info``, or of Brax's and Playground's ``metrics``, that
            ``last`` and ``record`` report. By default there are none, but a pair reports all of its
            own.
        observations: The keys of a dict of observations that the policy gets. By default it gets
            all that do not begin with "privileged".
        flatten: Give the policy one floating-point tensor, with choices one-hot, and not the
            observation's own structure. That is the default for all but a pair of functions.
        actions: How many numbers the action of a pair of functions has, for ``zogx control``.
        capacity: The most episodes that run at once. By default their states fill 512 MB.

    Example:
        >>> import gymnax
        >>> from zogx.integrations.jax import simulator
        >>> cartpole = simulator(gymnax.make("CartPole-v1"))
        >>> rollouts = zogx.control.Rollouts(cartpole, torch.nn.Linear(4, cartpole.actions))
        >>> rollouts.evaluate() >= 8
        True
    """
    if not all(map(importlib.util.find_spec, ("jax", "gymnasium"))):
        raise ImportError("JAX's simulators need JAX and Gymnasium: pip install 'zogx[jax]'")
    from zogx.integrations.jax.adapter import JaxSimulator
    from zogx.integrations.jax.environments import environment_for

    return JaxSimulator(
        environment_for(env, params, checks.optional_count("actions", actions)),
        max_steps=checks.optional_count("max_steps", max_steps),
        extras=_keys("extras", extras),
        observations=_keys("observations", observations),
        flatten=flatten if flatten is None else checks.flag("flatten", flatten),
        capacity=checks.optional_count("capacity", capacity),
    )


def is_environment(value: Any) -> bool:
    """Returns whether :func:`simulator` takes this, judged by its interface alone.

    It is False, and imports nothing, unless JAX has been imported.
    """
    if not sys.modules.get("jax"):
        return False
    from zogx.integrations.jax.environments import kind_of

    return kind_of(value) is not None


def _keys(name: str, keys: Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(keys, str) or not (keys is None or isinstance(keys, Iterable)):
        raise TypeError(f"{name} is {keys!r}; pass a list of keys")
    return None if keys is None else tuple(keys)
