"""The interfaces whose fixed cost shows most, on a tiny and on a small MLP."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import zogx
from bench import evolution, members
from bench.harness import Case, Config, Run, Setup
from bench.peers import steps

BY_HAND, SIGMA, PAIRS, MEMBERS = "plain torch", 0.01, 8, 32
WIDTHS = {"4-8-2": (4, 8, 2), "32-128-128-8": (32, 128, 128, 8)}
Loss = Callable[[], Tensor]


def on_mlp(make: Callable[[nn.Module, Loss], Run], widths: tuple[int, ...]) -> Setup:
    def setup(config: Config) -> Run:
        layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.Tanh())]
        model = nn.Sequential(*layers[:-1]).to(config.device)
        x = torch.randn(MEMBERS, widths[0], device=config.device)
        return make(model, lambda: model(x).square().mean())

    return setup


def step(model: nn.Module, loss: Loss, pairs: int, memory: str) -> Run:
    optimizer = zogx.optim.SGD(
        model.parameters(), 1e-5, sigma=SIGMA, num_samples=pairs, memory=memory
    )
    return lambda: optimizer.step(loss)


def estimate(model: nn.Module, loss: Loss, pairs: int) -> Run:
    estimated = zogx.zero_order("normal", "antithetic", 0, pairs, SIGMA)(lambda _: loss())
    params = list(model.parameters())
    return lambda: torch.autograd.grad(estimated(model), params)


def by_hand(model: nn.Module, loss: Loss, pairs: int) -> Run:
    return steps.in_place(list(model.parameters()), loss, pairs, SIGMA)


def snes(center: Tensor, losses: Tensor) -> Run:
    optimizer = zogx.optim.SNES([center.requires_grad_()], sigma=0.1, num_samples=len(losses))
    return lambda: (optimizer.ask().stack(), optimizer.tell(losses))


def cases(gpu: bool) -> Iterator[Case]:
    ways: dict[str, Callable[..., Run]] = {
        "a step": partial(step, memory="copy"),
        "a step in inference memory": partial(step, memory="inference"),
        "zero_order of a module": estimate,
    }
    for label, widths in WIDTHS.items():
        for name, make in ways.items():
            for pairs in (1, PAIRS):
                ours, theirs = (on_mlp(partial(m, pairs=pairs), widths) for m in (make, by_hand))
                yield Case(
                    f"small model, {label}, {name}, {pairs} pairs",
                    ours,
                    {BY_HAND: theirs},
                    threads=1,
                )
        ours = on_mlp(partial(members.in_members, members=MEMBERS), widths)
        peers = {members.PLAIN: on_mlp(members.plainly, widths)}
        yield Case(
            f"small model, {label}, one pass in members() at low rank", ours, peers, threads=1
        )
    for size in (58, 21_768):  # as many weights as those have
        ours, theirs = (evolution.on_problem(make, size, MEMBERS) for make in (snes, steps.snes))
        yield Case(
            f"small model, a generation of SNES, {size:,} x {MEMBERS}",
            ours,
            {BY_HAND: theirs},
            threads=1,
        )
