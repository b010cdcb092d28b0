"""Evolution strategies on Gymnasium's environments. It needs the `control` extra."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils.torch_private import pytree
from zogx.control import Trajectory, rollouts
from zogx.control.simulator import Simulator

__all__ = ["Rollouts"]


class Rollouts(rollouts.Rollouts):
    """:class:`zogx.control.Rollouts` on Gymnasium's environments, with its keywords and methods.

    The policy maps a batch of observations to a row of outputs for each. Those are clipped for a
    ``Box``, and are scores for a discrete space.

    Args:
        env: An id for ``gymnasium.make``, a vector environment, or a function that makes an
            environment or a vector environment.
        flatten: Give the policy one floating-point tensor, with choices one-hot. Otherwise it gets
            the space's own structure, as batched tensors.
        extras: The keys of ``info`` that ``last`` and ``record`` report. Every step must have them,
            as numbers or arrays of numbers.

    Example:
        >>> from zogx.integrations.gymnasium import Rollouts
        >>> policy = torch.nn.Linear(4, 2)
        >>> rollouts = Rollouts("CartPole-v1", policy)
        >>> optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.5, maximize=True)
        >>> mean_return = optimizer.tell(rollouts(optimizer.ask()))
        >>> rollouts.evaluate(episodes=2) >= 8
        True
    """

    _id: str | None = None

    def __init__(
        self,
        env: str | Callable[[], Any] | Any,
        policy: nn.Module,
        *,
        normalize: bool | Iterable[Any] = True,
        episodes: int = 1,
        alive_bonus: float = 0.0,
        max_steps: int | None = None,
        shared_starts: bool = False,
        process_group: Any = None,
        compile: bool = False,
        flatten: bool = True,
        extras: Iterable[str] = (),
    ) -> None:
        if isinstance(extras, str) or not isinstance(extras, Iterable):
            raise TypeError(f"extras is {extras!r}; pass a list of keys of the step's info")
        super().__init__(
            _simulator(env, max_steps, bool(flatten), tuple(extras)),
            policy,
            normalize=normalize,
            episodes=episodes,
            alive_bonus=alive_bonus,
            max_steps=max_steps,
            shared_starts=shared_starts,
            process_group=process_group,
            compile=compile,
        )
        self._id = env if isinstance(env, str) else None

    def record(self, episodes: int = 1, first: int = 0) -> Trajectory:
        """As in the base class. The actions are those that the environment got, as tensors."""
        trajectory = super().record(episodes, first)
        steps = torch.arange(trajectory.rewards.shape[1], device=trajectory.lengths.device)
        is_live = (steps < trajectory.lengths[:, None]).to(trajectory.actions.device)
        outputs = trajectory.actions[is_live]

        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(*is_live.shape, *x.shape[1:]).index_put_((is_live,), x)

        actions = self._simulator.codec.to_actions(outputs, len(outputs))
        return trajectory._replace(actions=pytree.tree_map(padded, actions))

    def _set_max_steps(self, value: int | None) -> None:
        """Sets the limit, and remakes environments made from an id, which keep the old one."""
        if self._id and value != self._max_steps:
            old: Any = self._simulator
            old.close()
            self._simulator = _simulator(self._id, value, old.codec.flatten, old.extras)
        super()._set_max_steps(value)


def _simulator(env: Any, max_steps: Any, flatten: bool, extras: Sequence[str]) -> Simulator:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("Rollouts needs Gymnasium: pip install 'zogx[control]'") from error
    from zogx.control.environments import simulator_for

    if isinstance(env, str):
        # A valid max_steps replaces the id's limit. The base class refuses any other.
        is_valid = isinstance(max_steps, numbers.Integral) and int(max_steps) > 0
        limit = int(max_steps) if is_valid else None
        env = functools.partial(gymnasium.make, env, max_episode_steps=limit)
    return simulator_for(env, flatten, extras)
