"""The runs behind tests/fixtures/0.3.0."""

import torch
from torch import nn

import zogx
from tests import released_0_2
from tests.helpers import ROOT
from zogx.control import Rollouts, Simulator

FOLDER, optim = ROOT / "tests/fixtures/0.3.0", zogx.optim

# name: the dtype, and what makes the optimizer from its groups
RUNS = released_0_2.RUNS | {
    "adam": (
        torch.float16,
        lambda g, **k: optim.Adam(g, 0.1, sigma=0.1, num_samples=3, low_rank=2, **k),
    ),
    "cma": (torch.float64, lambda g, **k: optim.CMA(g, sigma=0.3, bounds=(-0.9, 1), **k)),
    "lmma": (torch.float32, lambda g, **k: optim.LMMA(g, sigma=0.3, **k)),
    "zero-order-bf16": (
        torch.bfloat16,
        lambda g, **k: optim.ZeroOrder(torch.optim.SGD(g, 0.01, 0.5), sigma=0.1, **k),
    ),
}

# name: the keywords of Search, and how often it had been told when it was saved
MIXED = {"bounds": [(-3, 3), (0.01, 9), (None, 2)], "integer": [0], "log_scale": [1]}
SEARCHES = {
    "descent": ({}, 5),
    "restarted": ({}, 101),
    "mixed": (MIXED, 8),
    "noisy": ({"noisy": True}, 8),
    **{name: ({"method": name}, 8) for name in ("cma", "lm-ma", "sep-cma", "snes", "pgpe")},
}


def search(name):
    start = torch.ones(3, dtype=torch.float64)
    return zogx.Search(start, 0.5, max_evaluations=20_000, seed=1, **SEARCHES[name][0])


def loose_search():
    """Release 0.3 took its sigma from these bounds. It was saved after 8 rounds."""
    start = torch.ones(3, dtype=torch.float64)
    return zogx.Search(start, bounds=(-1e6, 1e6), method="cma", max_evaluations=20_000, seed=1)


def searched(search, count):
    """Tells a rough function's values so many times, and returns the next points."""
    for _ in range(count):
        points = search.ask()
        search.tell((points.square() - (5 * points).cos()).sum(1))
    return search.ask()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, dtype=torch.float64) for _ in range(3))
        self.head = nn.LayerNorm(6, dtype=torch.float64)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.tanh())
        return self.head(x)


def guided():
    model = Residual()
    return model, optim.Guided(model, layers=list(model.layers), head=model.head)


def train_guided(model, optimizer, first, stop):
    for step in range(first, stop):
        x = zogx.noise(torch.empty(16, 6, dtype=torch.float64), step)
        optimizer.step(lambda x=x: (model(x) - x.flip(1)).square().mean())


def rollouts(policy):
    """Its observation is a dict, of which the normaliser scales one tensor."""

    def observed(x):
        return x, {"place": 100 + x, "side": (x[:, 0] > 0).long()}

    def step(x, action):
        return *observed(x + action), -x.norm(dim=1), x[:, 0] > 9

    simulator = Simulator(lambda count: observed(torch.randn(count, 2)), step, max_steps=5)
    return Rollouts(simulator, policy)


class Reader(nn.Linear):
    def forward(self, observation):
        return super().forward(observation["place"]) * observation["side"][:, None]
