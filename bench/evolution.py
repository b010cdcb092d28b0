"""A generation without its objective."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers import evolution
from bench.updates import without_waiting

CHUNK_BYTES = 16 << 20
PEERS = {"EvoTorch PGPE": evolution.evotorch_pgpe, "evosax Open_ES": evolution.evosax_open_es}


def generation(center: Tensor, losses: Tensor) -> Run:
    params, members = [center.requires_grad_()], len(losses)
    optimizer = zogx.optim.Adam(
        params,
        0.01,
        sigma=0.1,
        num_samples=members // 2,
        shaping="rank",
        nonfinite=without_waiting(losses),
    )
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

    by_hand = {"plain torch": on_problem(evolution.plain_generation, 100, 32)}
    ours, name = on_problem(generation, 100, 32), "generation, 100 x 32 members"
    yield Case(name, ours, by_hand, dict.fromkeys(by_hand, 2), in_check=True)
