"""A MeZO step (Malladi et al., 2023): perturb in place from a seed, undo it, and update."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.harness import Run


def mezo(model: nn.Module, closure: Callable[[], Tensor], lr: float, sigma: float) -> Run:
    params, seeds = list(model.parameters()), itertools.count()
    generator = torch.Generator(params[0].device)
    kept = params[0].new_empty(max(param.numel() for param in params))  # no allocation in a step

    def add_noise(seed: int, scale: float) -> None:
        generator.manual_seed(seed)
        for param in params:
            z = kept[: param.numel()].view_as(param)
            param.add_(z.normal_(generator=generator), alpha=scale)

    @torch.no_grad()
    def step() -> Tensor:
        seed = next(seeds)
        add_noise(seed, sigma)
        plus = closure()
        add_noise(seed, -2 * sigma)
        minus = closure()
        add_noise(seed, sigma)
        add_noise(seed, -lr * float(plus - minus) / (2 * sigma))
        return (plus + minus) / 2

    return step
