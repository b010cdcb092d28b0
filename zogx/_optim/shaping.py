"""From the members' losses to the directions' weights.

Every operation is a single IEEE one in fp64, in a fixed order, so all devices give the same bits.
None of them waits for a GPU. A divisor is always a tensor: CUDA would multiply by the reciprocal
of a number.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from zogx._optim.options import Options


def ordered_sum(values: Tensor) -> Tensor:
    """Along axis 0, by folding it in halves."""
    size = 1 << (len(values) - 1).bit_length()
    if size > len(values):
        values = torch.cat([values, values.new_zeros(size - len(values), *values.shape[1:])])
    while size > 1:
        size //= 2
        values = values[:size] + values[size:]
    return values[0]


def finite_mean(losses: Tensor) -> Tensor:
    return ordered_sum(losses.nan_to_num(0.0, 0.0, 0.0) / losses.isfinite().sum())


def _ranks(losses: Tensor, kept: Tensor) -> Tensor:
    ordered = losses.where(kept, math.inf).sort().values
    below, through = (torch.searchsorted(ordered, losses, right=right) for right in (False, True))
    last = kept.sum() - 1
    return ((below + through - 1).double() / (2 * last) - 0.5).where(last > 0, 0.0)


def _standardised(losses: Tensor, kept: Tensor) -> Tensor:
    # Mapped onto [0, 1] first: equal losses then become exact zeros, and no square overflows.
    halves, count = losses * 0.5, kept.sum()
    excess = (halves - halves.where(kept, math.inf).min()).where(kept, 0.0)
    unit = excess / excess.max()
    centred = (unit - ordered_sum(unit) / count).where(kept, 0.0)
    variance = ordered_sum(centred * centred) / count
    # On the CPU, torch may take its roots from a library that does not round them correctly.
    deviation = variance.new_tensor(math.sqrt(variance)) if variance.is_cpu else variance.sqrt()
    return (centred / deviation).where(excess.max() > 0, 0.0)


_SHAPINGS = {"rank": _ranks, "std": _standardised}


def weigh(losses: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Returns each direction's weight times sigma, and whether any direction is left."""
    method = options.estimator
    if options.maximize:
        losses = -losses
    if options.nonfinite == "worst":
        losses = losses.where(losses.isfinite(), losses.nan_to_num(*[-math.inf] * 3).max())
    finite = losses.isfinite()
    kept = method.by_direction(finite).all(1)
    if method.baseline:
        kept &= finite[0]

    if options.top is not None:
        best = method.by_direction(losses).amin(1).where(kept, math.inf)
        order = (best + 0.0).argsort(stable=True)  # a GPU's sort may put -0 before 0
        kept &= order.argsort() < options.top
    if options.shaping is not None:
        members = [kept.any().expand(method.baseline), kept[:, None].expand(-1, method.sides)]
        losses = _SHAPINGS[options.shaping](losses, torch.cat([m.flatten() for m in members]))
    count = kept.sum()
    return (method.slopes(losses) / count).where(kept, 0.0), count > 0
