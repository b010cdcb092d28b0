"""zero_order, antithetic, forward and backward, on an objective that costs next to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers import estimators

TORCHOPT, LOOP = "TorchOpt", "plain torch loop"


def objective(params: list[Tensor]) -> Tensor:
    """Reads every element once."""
    return params[0].sum() if len(params) == 1 else torch.cat(params).sum()


def first_element(params: list[Tensor]) -> Tensor:
    return params[0][0]


def with_zogx(
    objective: estimators.Objective,
    params: list[Tensor],
    samples: int,
    sigma: float,
    chunk_size: int | None = None,
) -> Run:
    decorate = zogx.zero_order("normal", "antithetic", 0, samples, sigma, chunk_size=chunk_size)
    estimated = decorate(objective)
    return lambda: torch.autograd.grad(estimated(params), params)


def on_problem(
    make: Callable[..., Run], objective: estimators.Objective, leaves: int, count: int, samples: int
) -> Setup:
    def setup(config: Config) -> Run:
        size, device = config.size(count), config.device
        params = [torch.ones(size, device=device, requires_grad=True) for _ in range(leaves)]
        return make(objective, params, samples, 0.1)

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    for name, problem, chunk_size, target in (
        ("10M x 16 samples", (objective, 1, 10**7, 16), None, 12),
        ("200 leaves of 1,000 x 16 samples", (objective, 200, 1000, 16), None, 4),
        ("100 x 1,000 samples", (objective, 1, 100, 1000), None, 5),
        ("100 x 1,000 samples, chunk_size=2000", (objective, 1, 100, 1000), 2000, 50),
        ("100 x 1,000 samples, one element", (first_element, 1, 100, 1000), None, 5),
        (
            "100 x 1,000 samples, one element, chunk_size=2000",
            (first_element, 1, 100, 1000),
            2000,
            50,
        ),
    ):
        ours = on_problem(partial(with_zogx, chunk_size=chunk_size), *problem)
        peers = {TORCHOPT: on_problem(estimators.with_torchopt, *problem)}
        targets: dict[str, float] = {TORCHOPT: target}
        if gpu:
            peers[LOOP] = on_problem(estimators.plain_loop, *problem)
            targets = {LOOP: 10} if problem[1] == 200 else {}
        yield Case(f"zero_order, {name}", ours, peers, targets, weigh=problem[2] == 10**7)
