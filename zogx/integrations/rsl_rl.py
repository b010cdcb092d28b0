"""Evolution strategies on rsl_rl's `VecEnv`, which Isaac Lab's and mjlab's wrappers implement."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks
from zogx.control import Simulator

__all__ = ["simulator"]

_INTERFACE = "num_envs", "num_actions", "max_episode_length", "get_observations", "step"


def is_environment(value: Any) -> bool:
    return all(hasattr(value, name) for name in _INTERFACE)


def simulator(env: Any, groups: Iterable[str] | None = None) -> Simulator:
    """Returns a stateful simulator over an environment with the interface of rsl_rl's ``VecEnv``.

    Args:
        groups: The observation groups that the policy gets, joined along their last axis. By
            default it is ``"actor"``, or else ``"policy"``, as in rsl_rl. The policy sees no other
            group, so the critic's privileged observations stay out of it.
    """
    if not is_environment(env):
        raise TypeError(
            f"env is {checks.describe(env)}; pass a VecEnv of rsl_rl, which has"
            f" {', '.join(_INTERFACE)}"
        )
    if isinstance(groups, str):
        raise TypeError(f"groups is {groups!r}; pass a list of names, such as [{groups!r}]")
    if not hasattr(first := env.get_observations(), "keys"):
        raise TypeError(
            f"get_observations() returned {checks.describe(first)}; return a TensorDict of groups,"
            " as rsl_rl 3 and later expect"
        )
    present = list(first.keys())
    names = ["actor" if "actor" in present else "policy"] if groups is None else list(groups)
    if not names or not set(names) <= set(present):
        raise ValueError(
            f"the policy is to see the groups {names}, but the environment has {present}; name"
            " those that it may see in groups"
        )
    adapter = _Adapter(env, names)
    sizes = {"actions": int(env.num_actions), "capacity": int(env.num_envs)}
    result = Simulator(adapter.reset, adapter.step, stateful=True, **sizes)
    # The environment ends its episodes itself, in some cases one step after its limit.
    result.step_limit = max(result.step_limit, adapter.longest() + 1)
    return result


class _Adapter:
    """Steps in inference mode, as rsl_rl does, since the environment may hold tensors made so."""

    def __init__(self, env: Any, groups: list[str]) -> None:
        self._env, self._groups = env, groups

    def longest(self) -> int:
        return int(torch.as_tensor(self._env.max_episode_length).max())

    @torch.inference_mode()
    def reset(self, count: int) -> tuple[None, Tensor]:
        env = self._env
        if hasattr(env, "reset"):
            env.reset()
        else:  # the interface has no reset, but a row that times out starts again
            env.episode_length_buf = torch.full_like(env.episode_length_buf, self.longest())
            if not env.step(torch.zeros(count, env.num_actions, device=env.device))[2].all():
                raise ValueError(
                    "the environment has no reset(), and its rows do not time out when"
                    " episode_length_buf reaches max_episode_length; give it a reset() of all rows"
                )
        return None, self._observation(env.get_observations())

    @torch.inference_mode()
    def step(self, state: None, action: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        observations, reward, done, _ = self._env.step(action)
        return None, self._observation(observations), reward, done

    def _observation(self, observations: Any) -> Tensor:
        parts = [observations[name] for name in self._groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
