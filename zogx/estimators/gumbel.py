"""Gumbel noise, which is the stream's uniform noise looked up in a table: see docs/stream.md."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from zogx.directions import METHODS, Directions

_VALUES = 1 << 16  # of the uniform distribution
_SPACING = float.fromhex("0x1.bb67aep-15")


@functools.cache
def _tables(device: torch.device) -> Tensor:
    """Returns each quantile g, and its score 1 - exp(-g), as [2, value].

    None lies so near to a tie in fp32 that the last bits of a logarithm could change it.
    """
    logs = [math.log((h + 0.5) / _VALUES) for h in range(_VALUES)]
    rows = [[-math.log(-x) for x in logs], [1 + x for x in logs]]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.float32, device=device)


def write(seed: int, out: Tensor, leaf: int, start: int, scores: bool = False) -> None:
    """Fills the rows of an fp32 or fp64 tensor with the draws from `start` on, or their scores."""
    Directions(METHODS["naive"], seed, "uniform").write_noise(out, leaf, start)
    places = out.mul_(1 / _SPACING).add_(_VALUES / 2).long()
    out.copy_(_tables(out.device)[int(scores)].take(places))
