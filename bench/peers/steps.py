"""Steps on a small model as one would write them in plain torch, with no check and no guard."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bench.harness import Run


def in_place(params: list[Tensor], loss: Callable[[], Tensor], pairs: int, sigma: float) -> Run:
    """Antithetic SGD. It moves the weights there and back, and so rounds them each time."""

    @torch.no_grad()
    def run() -> None:
        gradients = [torch.zeros_like(p) for p in params]
        for _ in range(pairs):
            noise, losses = [torch.randn_like(p) for p in params], []
            for move in (sigma, -2 * sigma):
                torch._foreach_add_(params, noise, alpha=move)
                losses.append(loss())
            torch._foreach_add_(params, noise, alpha=sigma)
            slope = float(losses[0] - losses[1]) / (2 * sigma * pairs)
            torch._foreach_add_(gradients, noise, alpha=slope)
        torch._foreach_add_(params, gradients, alpha=-1e-5)

    return run


def snes(center: Tensor, losses: Tensor) -> Run:
    sigma, (members,), (size,) = torch.full_like(center, 0.1), losses.shape, center.shape
    by_rank = torch.linspace(1, -1, members, device=center.device) / members

    def run() -> Tensor:
        noise = torch.randn(members, size, device=center.device)
        population, utilities = (
            torch.addcmul(center, noise, sigma),
            by_rank[losses.argsort().argsort()],
        )
        center.addcmul_(sigma, utilities @ noise)
        sigma.mul_((utilities @ (noise * noise - 1)).mul_(0.01).exp_())
        return population

    return run
