"""Detects a run that has diverged. A held-out loss that rises alone only shows overfitting."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

from zogx._utils import shards
from zogx.language.command.progress import Metrics
from zogx.population.sharded import reshard


class DivergedError(Exception):
    """Training has diverged. The message says which figure shows it."""


def _is_far_above(first: float, loss: float) -> bool:
    return not loss <= 1.25 * first + 0.2


class DivergenceCheck:
    """Compares the losses and the size of the weights with what they were before training.

    `training_loss` returns the loss on some fixed training rows, if the task has one.
    """

    def __init__(self, model: nn.Module, training_loss: Callable[[], float] | None) -> None:
        reshard(model.modules())
        # Not detached: a kept view of a parameter makes memory="inference" check every operator.
        self._params = [param for param in model.parameters() if param.requires_grad]
        self._training_loss = training_loss
        self._first_size, self._first_loss = self._size(), training_loss() if training_loss else 0.0

    @torch.no_grad()
    def _size(self) -> float:
        """Returns the root mean square of the trained weights."""
        norms = (shards.whole(torch.linalg.vector_norm(param)).item() for param in self._params)
        return math.hypot(*norms) / math.sqrt(sum(param.numel() for param in self._params))

    def __call__(self, first: Metrics, now: Metrics) -> None:
        """Raises if the run has diverged, given the first and the latest held-out metrics."""
        change = f"the held-out loss went from {first['loss']:.3g} to {now['loss']:.3g}"
        if not math.isfinite(now["loss"]):
            raise DivergedError(change)
        if self._training_loss and _is_far_above(first["loss"], now["loss"]):  # noqa: SIM102
            if _is_far_above(self._first_loss, self._training_loss()):
                raise DivergedError(change)
        # A ruined model may guess evenly, which can score as well as it did before training.
        if not (size := self._size()) <= 3 * self._first_size + 1:
            raise DivergedError(f"the weights grew from about {self._first_size:.2g} to {size:.2g}")
