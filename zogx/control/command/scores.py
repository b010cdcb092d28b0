"""A policy's held-out return, and the choice of the best policy on other episodes than those."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import nn

from zogx.cli.runs import UsageError
from zogx.control import Rollouts
from zogx.control.command import checkpoints

_MOST_EPISODES, _AT_ONCE = 5000, 250
_CHEAPER = 10  # a kernel plays so many times the steps, for a smaller standard error
_FOR_CHOOSING = 500_000  # the first of those held-out episodes; the reported ones come before it
# The policy is compared with the best one when the steps pass one of these times a power of ten.
_MARKS = 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 7, 8, 9


class Score(NamedTuple):
    mean: float
    standard_error: float
    episodes: int
    failed: int  # further episodes, in which a reward or an observation was not finite

    def number(self, value: float) -> str:
        return f"{value:.{1 if abs(self.mean) >= 5 else 3}f}"

    def __str__(self) -> str:
        error, left_out = self.number(self.standard_error), f", and {self.failed} not finite"
        details = f"standard error {error}, {self.episodes} episodes{left_out * bool(self.failed)}"
        return f"{self.number(self.mean)} ({details})"

    def metrics(self) -> dict[str, Any]:
        mean, *others = self
        return {"return": mean, **dict(zip(self._fields[1:], others))}


def _score(rollouts: Rollouts, first: int, least: int, most: int, steps: int) -> Score:
    """Short episodes are noisy and cheap, so it plays more until they add up to so many steps."""
    returns: list[float] = []
    steps *= _CHEAPER if rollouts.compiled else 1
    taken, count = 0, least
    while count > 0:
        found, lengths = rollouts.play(min(count, _AT_ONCE), first + len(returns))
        returns, taken = returns + found.tolist(), taken + int(lengths.sum())
        count = min(max(least, steps * len(returns) // taken), most) - len(returns)
    finite = torch.tensor([x for x in returns if math.isfinite(x)], dtype=torch.float64)
    error = finite.std().item() / len(finite) ** 0.5 if len(finite) > 1 else 0.0
    return Score(finite.mean().item(), error, len(finite), len(returns) - len(finite))


def reported(rollouts: Rollouts, seed: int, episodes: int | None = None) -> Score:
    first = seed * _MOST_EPISODES % (_FOR_CHOOSING - _MOST_EPISODES)
    score = _score(rollouts, first, episodes or 20, episodes or _MOST_EPISODES, 20_000)
    if not score.episodes:
        raise UsageError(
            "each held-out episode had a reward or an observation that is not finite; mend the"
            " environment"
        )
    return score


def is_due(before: int, after: int) -> bool:
    """The marks do not depend on the run's length, so a resumed run chooses as a whole one does."""
    marks = (mark * 10**power for power in range(len(str(after))) for mark in _MARKS)
    return any(before < mark <= after for mark in marks)


def better(best: dict[str, Any] | None, policy: nn.Module, rollouts: Rollouts) -> dict[str, Any]:
    """The best policy so far, or else the present one, with its normaliser."""
    score = _score(rollouts, _FOR_CHOOSING, 10, _MOST_EPISODES, 5_000)
    rank = [score.episodes / (score.episodes + score.failed), score.mean if score.episodes else 0]
    if best and best["rank"] > rank:
        return best
    weights = [param.detach().to("cpu", copy=True) for param in policy.parameters()]
    return {"rank": rank, "policy": weights, "rollouts": rollouts.state_dict()}


def best_of(saved: dict[str, Any], policy: nn.Module, rollouts: Rollouts) -> dict[str, Any]:
    """Scores a checkpoint's candidates again, since the environment may have been edited."""
    best = None
    for candidate in saved["candidates"]:
        checkpoints.restore(candidate, policy, rollouts)
        best = better(best, policy, rollouts)
    assert best
    return best
