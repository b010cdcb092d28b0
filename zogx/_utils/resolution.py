"""Warns when sigma is too small for the tensors' dtype to hold a perturbation."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from zogx._utils import shards

_LOOKED_AT = 256  # elements of each tensor, about


class ResolutionCheck:
    """Warns if most of a perturbation is lost to rounding."""

    def __init__(self) -> None:
        self._below = math.inf

    def is_due(self, sigma: float) -> bool:
        """Returns whether to check: at first and whenever sigma has halved, until it has warned."""
        return sigma < self._below

    def __call__(
        self,
        perturbed: Iterable[tuple[Tensor, float]],
        dtypes: Mapping[Tensor, torch.dtype] | None = None,
    ) -> None:
        """Checks each tensor with its sigma, given the dtypes that any of them are cast to."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        parts = [
            (shards.local(tensor).detach(), sigma, coarsest(tensor, dtypes or {}))
            for tensor, sigma in perturbed
        ]
        parts = [part for part in parts if part[0].numel()]
        if not parts:
            return
        lost = [part[0].numel() * _share_lost(*part) for part in parts]
        self._below = min(part[1] for part in parts) / 2
        if 2 * sum(lost) > sum(part[0].numel() for part in parts):
            self._below = 0
            _, sigma, dtype = parts[lost.index(max(lost))]
            warnings.warn(
                f"sigma={sigma:g} is below the resolution of these {dtype} values, so most"
                " of the perturbation rounds away. Raise sigma, or use a wider dtype.",
                RuntimeWarning,
                stacklevel=2,
            )


def coarsest(tensor: Tensor, dtypes: Mapping[Tensor, torch.dtype]) -> torch.dtype:
    """Returns the coarser of a tensor's own dtype and the one that it is cast to."""
    cast = dtypes.get(tensor, tensor.dtype)
    return max(tensor.dtype, cast, key=lambda dtype: torch.finfo(dtype).eps)


def _share_lost(tensor: Tensor, sigma: float, dtype: torch.dtype) -> float:
    """Estimates, from a sample, the fraction of elements that adding sigma leaves unchanged."""
    for axis in range(tensor.ndim):
        step = min(tensor.numel() // _LOOKED_AT, tensor.shape[axis])
        if step > 1:
            tensor = tensor[(slice(None),) * axis + (slice(None, None, step),)]
    size = tensor.abs().cpu().to(dtype).double()
    return float((((size + sigma).to(dtype) == size) & size.isfinite()).double().mean())
