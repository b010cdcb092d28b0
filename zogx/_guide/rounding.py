"""Writes fp32 values into half-precision weights so that small steps add up."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from zogx._kernels.operators import compute_dtype
from zogx._search.directions import Directions

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def write(noise: Directions, leaf: int, param: Tensor, start: int, values: Tensor) -> None:
    """Writes the rows from `start` on, and rounds them stochastically. It overwrites `values`.

    The uniform noise is the step's own, so all ranks and a resumed run round alike.
    """
    if param.dtype != compute_dtype(param):
        step, values = 1 << _DROPPED_BITS[param.dtype], values.contiguous()
        uniform = values.new_empty((1, *values.shape))  # between -sqrt(3) and sqrt(3)
        noise.write_noise(uniform, leaf, start)
        offsets = uniform[0].mul_(step / math.sqrt(12)).add_(step / 2).int()
        values.view(torch.int32).add_(offsets).bitwise_and_(-step)
    param[start : start + len(values)] = values
