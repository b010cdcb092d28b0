"""The ranks of 8 values, sigma 0.5, 16 pairs: the mean cosine to the exact smoothed gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import zogx

SIGMA, ROWS_IN_ALL = 0.5, 4096


def ranks(x: Tensor) -> Tensor:
    return x.argsort().argsort().float()


def smoothed_ranks(x: Tensor) -> Tensor:
    """A rank counts the smaller values, and the difference of two noises has sigma * sqrt(2)."""
    return torch.special.ndtr((x[:, :, None] - x[:, None]) / (SIGMA * math.sqrt(2))).sum(2) - 0.5


def cosine(batch: int, batch_dims: int) -> float:
    x, cotangent = torch.randn(batch, 8, requires_grad=True), torch.randn(batch, 8)
    estimator = zogx.zero_order(
        method="antithetic", num_samples=16, sigma=SIGMA, scalar_output=False, batch_dims=batch_dims
    )
    found, exact = (
        torch.autograd.grad(function(x), x, cotangent)[0].flatten()
        for function in (estimator(ranks), smoothed_ranks)
    )
    return torch.cosine_similarity(found, exact, 0).item()


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for batch in (1, 4, 16, 64, 256, 1024):
        for seed in seeds:
            row: dict[str, Any] = {"batch": batch, "seed": seed}
            for dims in (1, 0):
                torch.manual_seed(seed)
                trials = math.ceil(scale * ROWS_IN_ALL / batch)
                row[f"batch_dims={dims}"] = sum(cosine(batch, dims) for _ in range(trials)) / trials
            yield row
