"""Shortest paths on a 5 x 5 grid, with a linear model of the costs: the regret, and a step's time.

The task is that of Elmachtoub and Grigas, as PyEPO poses it. The regret is how much longer the
chosen paths are than the shortest ones, in all.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import zogx

SIDE, FEATURES, ROWS, BATCH, EPOCHS, SAMPLES = 5, 5, 1000, 32, 10, 10
EDGES = 2 * SIDE * (SIDE - 1)  # those to the right, and then those downwards
GRID = [(sigma, rate) for sigma in (0.1, 0.5) for rate in (0.01, 0.03)]
Loss = Callable[[Tensor, Tensor], Tensor]


def shortest_paths(costs: Tensor) -> Tensor:
    """Dynamic programming in NumPy, for any leading axes. It marks each path's edges."""
    flat = costs.numpy().reshape(-1, EDGES)
    right, down = flat[:, : EDGES // 2].T, flat[:, EDGES // 2 :].T
    least, came_down = (
        np.full((SIDE, SIDE, len(flat)), np.inf),
        np.zeros((SIDE, SIDE, len(flat)), bool),
    )
    least[0, 0] = 0
    for i, j in list(np.ndindex(SIDE, SIDE))[1:]:
        by_right = least[i, j - 1] + right[i * (SIDE - 1) + j - 1] if j else np.inf
        by_down = least[i - 1, j] + down[(i - 1) * SIDE + j] if i else np.inf
        least[i, j], came_down[i, j] = np.minimum(by_right, by_down), by_down < by_right
    paths, rows = np.zeros_like(flat), np.arange(len(flat))
    row, column = np.full((2, len(flat)), SIDE - 1)
    for _ in range(2 * SIDE - 2):
        is_down = came_down[row, column, rows]
        row, column = row - is_down, column - ~is_down
        paths[
            rows, np.where(is_down, EDGES // 2 + row * SIDE + column, row * (SIDE - 1) + column)
        ] = 1
    return torch.from_numpy(paths).view(costs.shape)


class Rows(NamedTuple):
    features: Tensor
    costs: Tensor
    paths: Tensor


def data(degree: int, seed: int) -> list[Rows]:
    """Returns rows to train on, rows to choose settings on, and rows to report."""
    torch.manual_seed(seed)
    mixing, x = torch.randint(2, (FEATURES, EDGES)).float(), torch.randn(3, ROWS, FEATURES)
    costs = ((x @ mixing / FEATURES**0.5 + 3) ** degree + 1) / 3.5**degree
    costs *= torch.empty_like(costs).uniform_(0.5, 1.5)
    return list(map(Rows, x, costs, shortest_paths(costs)))


def regret(predicted: Tensor, rows: Rows) -> float:
    chosen = (shortest_paths(predicted.detach()) * rows.costs).sum()
    return 100 * float(chosen / (rows.paths * rows.costs).sum() - 1)


def smoothed(sigma: float) -> Loss:
    settings: dict[str, Any] = {"scalar_output": False, "batch_dims": 1, "smooth": True}
    decorate = zogx.zero_order("normal", "forward", 0, SAMPLES, sigma, vectorized=True, **settings)
    layer = decorate(shortest_paths)
    return lambda costs, best: (layer(costs) - best).square().sum(1).mean()


def fenchel_young(sigma: float) -> Loss:
    options: dict[str, Any] = {"maximize": False, "vectorized": True}
    return zogx.nn.FenchelYoungLoss(shortest_paths, sigma=sigma, num_samples=SAMPLES, **options)


def smoothed_by_hand(sigma: float) -> Loss:
    """The same estimate, with its baseline. It keeps its noise for the backward pass."""

    def loss(costs: Tensor, best: Tensor) -> Tensor:
        noise = torch.randn(SAMPLES, *costs.shape)
        paths, own = shortest_paths(costs.detach() + sigma * noise), shortest_paths(costs.detach())
        along = (noise * (costs - costs.detach())).sum(2, keepdim=True) / sigma
        return ((paths + (paths - own) * along).mean(0) - best).square().sum(1).mean()

    return loss


def fenchel_young_by_hand(sigma: float) -> Loss:
    """It has the loss's gradient, and does not compute its value."""

    def loss(costs: Tensor, best: Tensor) -> Tensor:
        paths = shortest_paths(costs.detach() + sigma * torch.randn(SAMPLES, *costs.shape))
        return ((best - paths.mean(0)) * costs).sum(1).mean()

    return loss


CONTENDERS = {
    "smoothed layer": smoothed,
    "smoothed layer in plain torch": smoothed_by_hand,
    "Fenchel-Young loss": fenchel_young,
    "Fenchel-Young loss in plain torch": fenchel_young_by_hand,
}


def step(model: Any, optimizer: Any, loss: Loss, rows: Rows, batch: Tensor) -> None:
    optimizer.zero_grad()
    loss(model(rows.features[batch]), rows.paths[batch]).backward()
    optimizer.step()


def trained(loss: Loss, rate: float, rows: Rows, seed: int, epochs: int) -> tuple[Any, float]:
    """Returns the model, and the median seconds of a step."""
    torch.manual_seed(seed)
    model, order = torch.nn.Linear(FEATURES, EDGES), torch.Generator().manual_seed(seed)
    optimizer, seconds = torch.optim.Adam(model.parameters(), rate), []
    for _ in range(epochs):
        for batch in torch.randperm(ROWS, generator=order).split(BATCH):
            start = time.process_time()
            step(model, optimizer, loss, rows, batch)
            seconds.append(time.process_time() - start)
    return model, statistics.median(seconds)


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for degree, seed in ((degree, seed) for degree in (4, 6) for seed in seeds):
        training, held_out, test = data(degree, seed)
        known, new = (
            torch.nn.functional.pad(rows.features, (0, 1), value=1) for rows in (training, test)
        )
        fit = torch.linalg.lstsq(known, training.costs).solution
        yield {
            "degree": degree,
            "seed": seed,
            "who": "regression",
            "regret": regret(new @ fit, test),
        }
        for name, make in CONTENDERS.items():
            epochs = max(round(scale * EPOCHS), 1)
            runs = [trained(make(sigma), rate, training, seed, epochs) for sigma, rate in GRID]
            model, _ = min(runs, key=lambda run: regret(run[0](held_out.features), held_out))
            figures = {"regret": regret(model(test.features), test)}
            figures["microseconds a step"] = 1e6 * statistics.median(run[1] for run in runs)
            yield {"degree": degree, "seed": seed, "who": name, **figures}
