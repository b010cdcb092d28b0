"""What episodes give besides their returns: the step's extras, their summary, and trajectories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._utils import checks
from zogx._utils.torch_private import pytree


class Summary(NamedTuple):
    """The episodes of the latest call, which ``Rollouts.last`` holds.

    Each tensor begins with the axes ``[members, episodes]``. Held-out episodes have one member.

    Example:
        >>> rollouts = zogx.control.Rollouts(zogx.control.swingup(), torch.nn.Linear(5, 1))
        >>> returns = rollouts(torch.zeros(3, 6), seed=0)
        >>> rollouts.last.lengths.tolist()
        [[240], [240], [240]]
    """

    #: Each episode's return. ``alive_bonus`` is not taken off.
    returns: Tensor
    #: Each episode's number of steps.
    lengths: Tensor
    #: Each of the step's extras, summed over an episode's steps, in float64.
    sums: dict[str, Tensor]
    #: Each of the step's extras, at an episode's last step.
    final: dict[str, Tensor]


class Trajectory(NamedTuple):
    """Each step of some episodes, which ``Rollouts.record`` returns.

    All but ``lengths`` begin with the axes ``[episodes, steps]``, and are zero past an episode's
    end.

    Example:
        >>> simulator = zogx.control.swingup()
        >>> rollouts = zogx.control.Rollouts(simulator, torch.nn.Linear(5, 1), max_steps=4)
        >>> rollouts.record(episodes=2).observations.shape
        torch.Size([2, 4, 5])
    """

    #: The observations that the policy acted on, before they were normalised.
    observations: Any
    #: The actions that it took.
    actions: Any
    #: The rewards that those actions got.
    rewards: Tensor
    #: The extras that came with the rewards.
    extras: dict[str, Tensor]
    #: Each episode's number of steps.
    lengths: Tensor


class Extras(NamedTuple):
    """The sum and the latest value of each extra, over the steps so far of each episode."""

    sums: dict[str, Tensor]
    final: dict[str, Tensor]

    @staticmethod
    def zeros(like: Mapping[str, Tensor], rows: int) -> Extras:
        """Returns the extras of `rows` episodes before their first step.

        The rows are adjacent in memory, which makes `where` twice as quick on a short axis.
        """
        final = {key: x.new_zeros(*x.shape[1:], rows).movedim(-1, 0) for key, x in like.items()}
        return Extras({key: x.to(torch.float64, copy=True) for key, x in final.items()}, final)

    def plus(self, new: Mapping[str, Tensor], ended: Tensor) -> Extras:
        """Adds a step's extras to the rows that had not ended before it."""
        if new.keys() != self.sums.keys():
            check_alike(self.final, new)
        sums, final = {}, {}
        for key, total in self.sums.items():
            if new[key].shape != total.shape:
                check_alike(self.final, new)
            keeps = ended.view(-1, *[1] * (total.ndim - 1)) if total.ndim > 1 else ended
            sums[key] = torch.where(keeps, total, total + new[key])
            final[key] = torch.where(keeps, self.final[key], new[key])
        return Extras(sums, final)


def check_alike(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    """Raises unless two steps' extras have the same keys, and rows of the same shapes."""
    old, new = ({key: [*x.shape[1:]] for key, x in extras.items()} for extras in (before, after))
    if old != new:
        raise ValueError(
            f"step returned extras whose rows have the shapes {new}, and earlier {old}; return the"
            " same keys and shapes at every step, with zeros where there is nothing to report"
        )


def trajectory_of(logs: Sequence[list[Any]], lengths: Tensor) -> Trajectory:
    """Joins batches' logs, which have (observation, action, reward, extras) for each step."""
    steps = int(lengths.max())

    def stacked(*values: Any) -> Tensor | None:
        if values[0] is None:
            return None
        if not (isinstance(values[0], Tensor) and values[0].ndim):
            raise TypeError(
                f"the action holds {checks.describe(values[0])}, which cannot be recorded; let the"
                " policy return tensors with a row for each episode"
            )
        x = torch.stack(values, 1)
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, steps - x.shape[1]))

    def joined(*parts: Any) -> Tensor | None:
        if parts[0] is None:
            return None
        x = torch.cat(parts)
        is_past = torch.arange(steps, device=x.device) >= lengths.to(x.device)[:, None]
        return torch.where(is_past.view(*is_past.shape, *[1] * (x.ndim - 2)), x.new_zeros(()), x)

    batches = [pytree.tree_map(stacked, *log[:steps]) for log in logs]
    observations, actions, rewards, extras = pytree.tree_map(joined, *batches)
    return Trajectory(observations, actions, rewards, extras, lengths)
