"""Black boxes as layers, forward and backward, beside the same estimates in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers import estimators
from bench.results import paths

BY_HAND = "plain torch"
SIGMA = 0.5
Layer = Callable[[Tensor], Tensor]


def three_best(scores: Tensor) -> Tensor:
    """Marks the three largest scores of each row. It is about as cheap as a solver can be."""
    return torch.zeros_like(scores).scatter_(-1, scores.topk(3).indices, 1.0)


def with_zogx(function: Layer, pairs: int, sigma: float) -> Layer:
    options: dict[str, Any] = {"scalar_output": False, "batch_dims": 1, "vectorized": True}
    return zogx.zero_order("normal", "antithetic", 0, pairs, sigma, **options)(function)


def on_scores(make: Callable[..., Layer], function: Layer, rows: int, width: int) -> Setup:
    def setup(config: Config) -> Run:
        scores, incoming = torch.randn(2, config.size(rows), width, device=config.device)
        layer = make(function, 6, SIGMA)
        return lambda: torch.autograd.grad(layer(scores.requires_grad_()), scores, incoming)

    return setup


def on_paths(make: Callable[[float], paths.Loss]) -> Setup:
    """A whole training step of bench/results/paths.py, with its solver, its model and Adam."""

    def setup(_: Config) -> Run:
        rows, loss = paths.data(4, seed=0)[0], make(SIGMA)
        model = torch.nn.Linear(paths.FEATURES, paths.EDGES)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return partial(paths.step, model, optimizer, loss, rows, torch.arange(paths.BATCH))

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    for label, function, rows, width in (
        ("round", torch.round, 48, 20),
        ("three best", three_best, 48, 20),
        ("round", torch.round, 256, 64),
    ):
        ours, theirs = (
            on_scores(m, function, rows, width) for m in (with_zogx, estimators.by_rows)
        )
        name = f"layer, vectorized, {label}, {rows} x {width} x 6 pairs"
        yield Case(name, ours, {BY_HAND: theirs}, {BY_HAND: 1}, threads=1)
    if gpu:  # the solver is NumPy's
        return
    for name in ("smoothed layer", "Fenchel-Young loss"):
        ours, theirs = (on_paths(paths.CONTENDERS[name + end]) for end in ("", " in plain torch"))
        name = f"layer, shortest paths, {name}"
        yield Case(name, ours, {BY_HAND: theirs}, {BY_HAND: 1}, threads=1)
