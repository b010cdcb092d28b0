"""A generation without its objective."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers import evolution

CHUNK_BYTES = 16 << 20
PEERS: dict[str, Callable[..., Run]] = {
    "evosax Open_ES": partial(evolution.evosax, "Open_ES"),
    "EvoTorch PGPE": evolution.evotorch_pgpe,
}


def generation(center: Tensor, losses: Tensor, adapts: bool = False) -> Run:
    params, members = [center.requires_grad_()], len(losses)
    keywords: dict[str, Any] = {"sigma": 0.1, "num_samples": members // 2}
    optimizer: zogx.optim.Optimizer
    if adapts:
        optimizer = zogx.optim.PGPE(params, 0.01, **keywords)
    else:
        optimizer = zogx.optim.Adam(params, 0.01, shaping="rank", **keywords)
    chunk = max(CHUNK_BYTES // center.nbytes // 2, 1) * 2

    def run() -> None:
        population = optimizer.ask()
        for start in range(0, members, chunk):
            population.stack(start, min(start + chunk, members))
        optimizer.tell(losses)

    return run


def on_problem(make: Callable[[Tensor, Tensor], Run], count: int, members: int) -> Setup:
    def setup(config: Config) -> Run:
        center = torch.zeros(config.size(count), device=config.device)
        return make(center, torch.randn(members, device=config.device))

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    for label, count, members, target in (("1M", 10**6, 128, 8), ("10,000", 10**4, 1024, 4)):
        peers = {name: on_problem(make, count, members) for name, make in PEERS.items()}
        ours, name = on_problem(generation, count, members), f"{label} x {members:,} members"
        targets = dict.fromkeys(peers, float(target))
        yield Case(f"generation, {name}", ours, peers, targets, weigh=members == 128)
    ours, fewer = on_problem(generation, 10**6, 1280), on_problem(generation, 10**6, 128)
    yield Case("generation, 1M x 1,280 members", ours, {"128 members": fewer}, weigh=True)

    makers: dict[str, Callable[..., Run]] = {
        "EvoTorch PGPE": partial(evolution.evotorch_pgpe, adapts=True),
        "evosax PGPE": partial(evolution.evosax, "PGPE"),
    }
    peers = {name: on_problem(make, 10**6, 128) for name, make in makers.items()}
    ours, name = on_problem(partial(generation, adapts=True), 10**6, 128), "PGPE, 1M x 128 members"
    yield Case(name, ours, peers, dict.fromkeys(peers, 15), weigh=True, in_check=True)

    by_hand = {"plain torch": on_problem(evolution.plain_generation, 100, 32)}
    ours, name = on_problem(generation, 100, 32), "generation, 100 x 32 members"
    yield Case(name, ours, by_hand, dict.fromkeys(by_hand, 2), in_check=True)
