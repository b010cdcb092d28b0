"""Warns when sigma is too small for the tensors' dtype to hold a perturbation."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from zogx._base import shards

_LOOKED_AT = 256  # elements of each tensor, about


class ResolutionCheck:
    """Warns once at most. It looks again only when sigma has halved, so it rarely reads a GPU."""

    def __init__(self) -> None:
        self._below = math.inf

    def is_due(self, sigma: float) -> bool:
        return sigma < self._below

    def __call__(self, perturbed: Iterable[tuple[Tensor, float]]) -> None:
        """Takes each tensor with its sigma."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        pairs = [(shards.local(tensor).detach(), sigma) for tensor, sigma in perturbed]
        pairs = [pair for pair in pairs if pair[0].numel()]
        if not pairs:
            return
        lost = [tensor.numel() * _share_lost(tensor, sigma) for tensor, sigma in pairs]
        self._below = min(sigma for _, sigma in pairs) / 2
        if 2 * sum(lost) > sum(tensor.numel() for tensor, _ in pairs):
            self._below = 0
            tensor, sigma = pairs[lost.index(max(lost))]
            warnings.warn(
                f"sigma={sigma:g} is below the resolution of these {tensor.dtype} values, so most"
                " of the perturbation rounds away. Raise sigma, or use a wider dtype.",
                RuntimeWarning,
                stacklevel=2,
            )


def _share_lost(tensor: Tensor, sigma: float) -> float:
    for axis in range(tensor.ndim):
        step = min(tensor.numel() // _LOOKED_AT, tensor.shape[axis])
        if step > 1:
            tensor = tensor[(slice(None),) * axis + (slice(None, None, step),)]
    size = tensor.abs().cpu().double()
    return float((((size + sigma).to(tensor.dtype) == size) & size.isfinite()).double().mean())
