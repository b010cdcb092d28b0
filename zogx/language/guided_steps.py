"""What the Trainer needs in order to take guided steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

import zogx


class GuidedSteps(AcceleratedOptimizer):
    """Collects a step's micro-batches, and takes the step with the last of them.

    The loop wants each loss before it calls `step()`, so that call has nothing left to do.
    """

    def __init__(self, optimizer: zogx.optim.Guided) -> None:
        super().__init__(optimizer, device_placement=False)
        self._waiting: list[tuple[Callable[[], Tensor], Tensor | None]] = []

    def add(self, closure: Callable[[], Tensor], positions: Tensor | None, parts: int) -> Tensor:
        """Returns the step's whole loss with its last micro-batch, and 0 until then."""
        self._waiting.append((closure, positions))
        if len(self._waiting) < parts:
            return torch.zeros(())
        waiting, self._waiting = self._waiting, []
        return self.optimizer.step(*zip(*waiting))

    def step(self, closure: None = None) -> None:
        pass


def labelled_positions(model: Any, inputs: Any) -> Tensor | None:
    """Marks the tokens whose outputs transformers' loss reads, if there is a label for each."""
    labels = inputs.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        return None
    generates = getattr(model, "can_generate", bool)()
    is_causal = generates and not getattr(model.config, "is_encoder_decoder", False)
    return (labels != -100).roll(-is_causal, 1)


def try_out(optimizer: zogx.optim.Guided, closures: list[Any], positions: list[Any]) -> None:
    """Takes a step at a rate of 0, which raises a ValueError if the model does not suit."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step(closures, positions)
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate
