"""The flat-vector utilities, on a model of 200 tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import zogx
from bench.harness import Case, Config, Run, Setup


def on_model(work: Callable[[nn.Module, Tensor], object]) -> Setup:
    def setup(config: Config) -> Run:
        layers = (nn.Linear(config.size(32), 32) for _ in range(100))
        model = nn.Sequential(*layers).to(config.device)
        update = torch.zeros_like(zogx.get_flat_params(model))
        return lambda: work(model, update)

    return setup


@torch.no_grad()
def to_vector(model: nn.Module, _: Tensor) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters())


@torch.no_grad()
def add_in_a_loop(model: nn.Module, update: Tensor) -> None:
    at = 0
    for param in model.parameters():
        param.add_(update[at : at + param.numel()].view_as(param))
        at += param.numel()


def cases(gpu: bool) -> Iterator[Case]:
    for name, ours, peer, theirs in (
        (
            "get_flat_params",
            lambda m, _: zogx.get_flat_params(m),
            "parameters_to_vector",
            to_vector,
        ),
        ("apply_update", zogx.apply_update, "a loop of add_", add_in_a_loop),
    ):
        yield Case(f"{name}, 200 tensors", on_model(ours), {peer: on_model(theirs)}, {peer: 1})
