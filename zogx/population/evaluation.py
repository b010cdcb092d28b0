"""How the integrations run a model: as for inference, and one micro-batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from zogx.population.population import Population


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """A block in which the model is in eval mode, without gradients."""
    flags = {module: module.training for module in model.modules()}
    try:
        if any(flags.values()):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in flags.items():
            if module.training != training:
                module.training = training


def losses_of(population: Population, loss: Callable[[], Tensor]) -> Tensor:
    """Returns the members' losses in fp64, so that a sum of batches keeps their differences."""
    found = []
    for i in population.local:
        with population.member(i):
            found.append(loss().to(torch.float64, copy=True).reshape(()))
    return torch.stack(found)
