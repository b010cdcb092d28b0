"""Adds changes to half-precision weights so that small steps add up."""

from __future__ import annotations

import torch
from torch import Tensor

from zogx.directions import Directions, Group
from zogx.kernels import Kernel, RuleId, mark_written


def add(noise: Directions, leaf: int, param: Tensor, change: Tensor, rate: float) -> None:
    """Adds `rate` times the change to a parameter of a half type, and rounds stochastically.

    That is one step of the kernel's rule for momentum, with the change as the velocity and an
    estimate of 0. It rounds by the step's own seed, so all ranks and a resumed run round alike.
    """
    rule = Kernel(RuleId.MOMENTUM, [-rate, 0.0, 1.0])  # the rate, the decay and the momentum
    velocity, slopes = change.float().contiguous(), torch.zeros(1, device="cpu")
    noise.update(Group([param], [leaf], 1.0), [], [velocity], rule, slopes, None)
    mark_written([param])
