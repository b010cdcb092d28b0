"""How the integrations run a model: as for inference, and one micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from zogx.population.population import Population


def losses_of(population: Population, loss: Callable[[], Tensor]) -> Tensor:
    """Returns the members' losses in fp64, so that a sum of batches keeps their differences."""
    found = []
    for i in population.local:
        with population.member(i):
            found.append(loss().to(torch.float64, copy=True).reshape(()))
    return torch.stack(found)
