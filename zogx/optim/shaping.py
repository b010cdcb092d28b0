"""Turns the members' losses into the directions' slopes, with the same bits on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zogx import kernels
from zogx.directions import Directions, Group, Options


class Weighed(NamedTuple):
    """The result of `weigh`, as fp64 tensors that stay on the losses' device."""

    slopes: Tensor  # each direction's coefficient times sigma
    kept: Tensor  # the number of directions left, and 0 if the step must not be taken
    mean: Tensor  # of the finite losses


def slope_limit(
    largest: float, directions: Directions, groups: Sequence[Group], options: Options
) -> float:
    """Returns the largest slope for which every element of the estimate is below `largest`."""
    sigma = min(group.sigma for group in groups if group.params)
    return largest / (directions.largest_draw * options.num_samples) * sigma


def weigh(losses: Tensor, options: Options, limit: float) -> Weighed:
    """Turns losses into slopes. If one's size reaches `limit`, `kept` is 0, to skip the step."""
    method = options.estimator
    weighed = kernels.weigh(
        losses,
        baseline=method.baseline,
        sides=method.sides,
        maximize=options.maximize,
        nonfinite=options.nonfinite,
        top=options.top,
        shaping=options.shaping,
        limit=limit,
    )
    return Weighed(*weighed)


def unweighed(losses: Tensor, options: Options) -> Weighed:
    """Returns the mean for a caller that ranks the losses itself. `kept` counts the finite ones.

    It is 0 if a loss is not finite and `nonfinite` is "raise".
    """
    nonfinite = "raise" if options.nonfinite == "raise" else "skip"
    plain: dict[str, Any] = {"baseline": 0, "sides": 1, "top": None, "shaping": None}
    return Weighed(
        *kernels.weigh(losses, maximize=False, nonfinite=nonfinite, limit=math.inf, **plain)
    )
