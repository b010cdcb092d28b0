"""One fine-tuning step on distilgpt2's architecture. Random weights take the time of real ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers.mezo import mezo

LR, SIGMA = 1e-8, 1e-3
MEZO, BARE = "MeZO", "two forward passes"
Closure = Callable[[], Tensor]


def on_model(make: Callable[[nn.Module, Closure], Run], rows: int, length: int) -> Setup:
    def setup(config: Config) -> Run:
        import transformers

        transformers.logging.set_verbosity_error()
        sizes = {"n_layer": config.size(6), "vocab_size": config.size(50257)}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
        model.to(config.device).eval()
        tokens = torch.randint(sizes["vocab_size"], (rows, length), device=config.device)
        return make(model, lambda: model(tokens, labels=tokens).loss)

    return setup


def step(model: nn.Module, closure: Closure, **keywords: Any) -> Run:
    optimizer = zogx.optim.SGD(model.parameters(), LR, sigma=SIGMA, **keywords)
    return lambda: optimizer.step(closure)


def two_passes(_: nn.Module, closure: Closure) -> Run:
    return torch.no_grad()(lambda: (closure() + closure()) / 2)


def cases(gpu: bool) -> Iterator[Case]:
    for memory in ("copy", "inference"):
        for rows, length, target in ((4, 32, 3.5), (1, 16, 5)):
            ours = on_model(partial(step, memory=memory), rows, length)
            peers = {MEZO: on_model(partial(mezo, lr=LR, sigma=SIGMA), rows, length)}
            yield Case(f"distilgpt2 step, {rows} x {length}, {memory}", ours, peers, {MEZO: target})
        ours = on_model(partial(step, memory=memory, distribution="rademacher"), 4, 32)
        name, peers = f"4 x 32, {memory}, rademacher", {BARE: on_model(two_passes, 4, 32)}
        yield Case(f"distilgpt2 step, {name}", ours, peers, {BARE: 1 / 1.3}, weigh=True)
    ours = on_model(partial(step, memory="inference", num_samples=32), 4, 32)
    yield Case("distilgpt2 step, 4 x 32, inference, 32 directions", ours, {}, weigh=True, rounds=2)
