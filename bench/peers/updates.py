"""Updates of the weights with torch's own kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from bench.harness import Run


def fused_adamw(x: Tensor, draws: bool) -> Run:
    """With `draws`, each step also makes its gradient from noise, as a zero-order step has to."""
    optimizer, gradient = torch.optim.AdamW([x], 1e-3, fused=True), torch.randn_like(x)
    x.grad = gradient

    def run() -> None:
        if draws:
            gradient.normal_().mul_(0.5)
        optimizer.step()

    return run


def product_of_factors(matrix: Tensor, directions: int) -> Run:
    """The factors are drawn and weighted beforehand."""
    left, right = (torch.randn(directions, size, device=matrix.device) for size in matrix.shape)
    return lambda: matrix.addmm_(left.t(), right, alpha=-1e-3)
