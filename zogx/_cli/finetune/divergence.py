"""Whether a run is lost. A held-out loss that rises alone only shows overfitting."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from zogx._base import shards
from zogx._cli.finetune.progress import Metrics
from zogx._members.sharded import reshard


class DivergedError(Exception):
    """Its text says how it showed."""


def _is_far_above(first: float, loss: float) -> bool:
    return not loss <= 1.25 * first + 0.2


class DivergenceCheck:
    """Make it before training. `training_loss` is that of some fixed rows, if there is one."""

    def __init__(self, model: nn.Module, training_loss: Callable[[], float] | None) -> None:
        reshard(model.modules())
        self._params = [param.detach() for param in model.parameters() if param.requires_grad]
        self._training_loss = training_loss
        self._first_size, self._first_loss = self._size(), training_loss() if training_loss else 0.0

    def _size(self) -> float:
        norms = (shards.whole(torch.linalg.vector_norm(param)).item() for param in self._params)
        return math.hypot(*norms) / math.sqrt(sum(param.numel() for param in self._params))

    def __call__(self, first: Metrics, now: Metrics) -> None:
        """Takes the held-out figures."""
        change = f"the held-out loss went from {first['loss']:.3g} to {now['loss']:.3g}"
        if not math.isfinite(now["loss"]):
            raise DivergedError(change)
        if self._training_loss and _is_far_above(first["loss"], now["loss"]):  # noqa: SIM102
            if _is_far_above(self._first_loss, self._training_loss()):
                raise DivergedError(change)
        # A ruined model may guess evenly, which can score as well as it did before training.
        if not (size := self._size()) <= 3 * self._first_size + 1:
            raise DivergedError(f"the weights grew from about {self._first_size:.2g} to {size:.2g}")
