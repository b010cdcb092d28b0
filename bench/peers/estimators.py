"""Antithetic gradient estimates without zogx."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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


def by_rows(
    function: Callable[[Tensor], Tensor], pairs: int, sigma: float
) -> Callable[[Tensor], Tensor]:
    """A layer whose rows are independent. It calls the function once, and keeps its noise."""

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            noise = torch.randn(pairs, *x.shape, device=x.device)
            outputs = function(torch.cat([x[None], x + sigma * noise, x - sigma * noise]))
            ctx.save_for_backward(noise, outputs[1 : 1 + pairs] - outputs[1 + pairs :])
            return outputs[0]

        @staticmethod
        def backward(ctx: Any, incoming: Tensor) -> Tensor:
            noise, differences = ctx.saved_tensors
            return ((differences * incoming).sum(2, keepdim=True) * noise).mean(0) / (2 * sigma)

    return Layer.apply
