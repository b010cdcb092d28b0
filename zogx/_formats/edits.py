"""Notices edits to the parameters between two steps, which a log could not replay.

Torch's own count of writes misses those through `.data`. So this sums each parameter's bits after a
step, and again before the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from zogx._base import shards

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(param: Tensor) -> Tensor:
    bits = shards.local(param).detach().view(_INTEGERS[param.element_size()])
    return bits.sum(dtype=bits.dtype)  # it wraps, so the order of the terms does not matter


class Edits:
    """It stops looking after the first edit that a step has recorded."""

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._trained: list[Tensor] = []
        self._found = self._recorded = False

    def found(self, params: list[Tensor], anyone: Callable[[bool], bool] = bool) -> bool:
        """`anyone` adds what the other processes have found."""
        self._trained = [] if self._recorded else [p for p in params if p.requires_grad]
        pairs = [(self._sums[p], _checksum(p)) for p in self._trained if p in self._sums]
        same = [(then.to(now.device) == now).to(pairs[0][1].device) for then, now in pairs]
        self._found = anyone(bool(same) and not torch.stack(same).all())
        return self._found

    def note(self) -> None:
        self._recorded |= self._found
        for param in self._trained:
            self._sums.pop(param, None)
            with contextlib.suppress(RuntimeError):  # out of memory: the step itself is done
                self._sums[param] = _checksum(param)
