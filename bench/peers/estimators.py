"""Antithetic gradient estimates without zogx."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bench.harness import Run

Objective = Callable[[list[Tensor]], Tensor]


def with_torchopt(objective: Objective, params: list[Tensor], samples: int, sigma: float) -> Run:
    import torchopt

    normal = torch.distributions.Normal(*torch.tensor([0.0, 1.0], device=params[0].device))
    estimated = torchopt.diff.zero_order(normal, "antithetic", 0, samples, sigma)(objective)
    return lambda: torch.autograd.grad(estimated(params), params)


def plain_loop(objective: Objective, params: list[Tensor], samples: int, sigma: float) -> Run:
    @torch.no_grad()
    def run() -> list[Tensor]:
        objective(params)
        gradients = [torch.zeros_like(p) for p in params]
        for _ in range(samples):
            zs = [torch.randn_like(p) for p in params]
            plus = objective([p.add(z, alpha=sigma) for p, z in zip(params, zs)])
            minus = objective([p.add(z, alpha=-sigma) for p, z in zip(params, zs)])
            weight = (plus - minus) / (2 * sigma * samples)
            for gradient, z in zip(gradients, zs):
                gradient.addcmul_(z, weight)
        return gradients

    return run
