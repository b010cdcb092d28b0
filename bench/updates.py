"""An optimizer's update: `tell`, with losses that are on the device already."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.kernels import LIMIT, on_pair
from bench.peers import generators, updates

SIDE, DIRECTIONS = 4096, 256  # of the low-rank update


def tell(x: Tensor, kind: Callable[..., Any] = zogx.optim.SGD, **keywords: Any) -> Run:
    losses = torch.randn(2 * keywords.get("num_samples", 1), device=x.device)
    optimizer = kind([x.requires_grad_()], 1e-3, sigma=0.1, **keywords)
    return lambda: (optimizer.ask(), optimizer.tell(losses))


def on_weights(
    make: Callable[[Tensor], Run], *shape: int, dtype: torch.dtype = torch.float32
) -> Setup:
    def setup(config: Config) -> Run:
        sizes = config.size(shape[0]), *shape[1:]
        return make(torch.randn(sizes, dtype=dtype, device=config.device))

    return setup


def sgd_tell(distribution: str, count: int, dtype: torch.dtype) -> Setup:
    return on_weights(partial(tell, distribution=distribution), count, dtype=dtype)


def low_rank_tell(distribution: str = "normal") -> Setup:
    settings: dict[str, Any] = {
        "num_samples": DIRECTIONS,
        "low_rank": 1,
        "distribution": distribution,
    }
    return on_weights(partial(tell, **settings), SIDE, SIDE)


def step(x: Tensor) -> Run:
    optimizer = zogx.optim.Adam([x.requires_grad_()], 1e-3, sigma=0.1)
    return lambda: optimizer.step(lambda: x[(0,) * x.ndim])


def transposed_case() -> Case:
    ours = on_weights(lambda x: step(x.t().contiguous().t()), SIDE, SIDE)
    peers = {"contiguous": on_weights(step, SIDE, SIDE)}
    return Case("Adam step, transposed", ours, peers, {"contiguous": 1 / 2})


def sgd_cases(count: int, size: str) -> Iterator[Case]:
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        peers = {LIMIT: on_pair(generators.memory_limit, count, dtype)}
        for distribution in ("normal", "rademacher"):
            name = f"SGD tell, {distribution}, {size} {label} x 1 direction"
            ours, moved = sgd_tell(distribution, count, dtype), 2 * count * dtype.itemsize
            yield Case(name, ours, peers, {LIMIT: 1 / 1.6}, moved, in_check=True)


def adam_case(gpu: bool, count: int, size: str) -> Case:
    drawn = "normal_, mul_, AdamW"
    peers = {drawn: on_weights(partial(updates.fused_adamw, draws=True), count)}
    if gpu:
        peers["fused AdamW alone"] = on_weights(partial(updates.fused_adamw, draws=False), count)
    ours = on_weights(partial(tell, kind=zogx.optim.Adam, weight_decay=0.01), count)
    name, moved = f"Adam tell, {size} x 1 direction", 6 * count * 4
    return Case(name, ours, peers, {} if gpu else {drawn: 3}, moved, in_check=True)


def cases(gpu: bool) -> Iterator[Case]:
    count, size = (2**30, "1G") if gpu else (2**24, "16M")
    if gpu:
        yield from sgd_cases(count, size)
    yield adam_case(gpu, count, size)
    yield transposed_case()
    product = on_weights(partial(updates.product_of_factors, directions=DIRECTIONS), SIDE, SIDE)
    for distribution in ("normal", "rademacher"):
        name = f"SGD tell, low_rank=1, {distribution}, {SIDE} x {SIDE} x {DIRECTIONS} directions"
        yield Case(
            name,
            low_rank_tell(distribution),
            {"addmm_": product},
            {"addmm_": 0.8},
            in_check=distribution == "normal",
        )
