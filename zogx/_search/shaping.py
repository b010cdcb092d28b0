"""From the members' losses to the directions' weights, with the same bits on every device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from zogx._kernels import native
from zogx._search.options import NONFINITE, SHAPINGS, Options


class Weighed(NamedTuple):
    """All are fp64 tensors on the losses' device, so nothing waits for a GPU."""

    slopes: Tensor  # each direction's weight times sigma
    kept: Tensor  # the number of directions left, and 0 if the step must not be taken
    mean: Tensor  # of the finite losses


def weigh(losses: Tensor, options: Options, limit: float) -> Weighed:
    """A slope that reaches `limit` would overflow the update, so no direction is kept then."""
    method = options.estimator
    return Weighed(
        *native.weigh(
            losses, method.baseline, method.sides, options.maximize,
            NONFINITE.index(options.nonfinite), options.top or 0, SHAPINGS.index(options.shaping),
            limit,
        )
    )  # fmt: skip


def ordered_sum(values: Tensor) -> Tensor:
    """Along axis 0, by folding it in halves."""
    size = 1 << (len(values) - 1).bit_length()
    if size > len(values):
        values = torch.cat([values, values.new_zeros(size - len(values), *values.shape[1:])])
    while size > 1:
        size //= 2
        values = values[:size] + values[size:]
    return values[0]
