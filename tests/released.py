"""The runs behind tests/fixtures/0.1.0. A pickle there names `Quantiser`, so this file stays."""

import torch

import zogx
from tests.helpers import ROOT

FOLDER = ROOT / "tests/fixtures/0.1.0"
SAVED_AT, STEPS = 3, 6

# name: the optimizer, the dtype and its keywords
RUNS = {
    "sgd-bf16": ("SGD", torch.bfloat16, {"weight_decay": 0.1, "memory": "inference"}),
    "sgd-fp32-rademacher": (
        "SGD",
        torch.float32,
        {"distribution": "rademacher", "method": "forward", "num_samples": 40, "shaping": "std"},
    ),
    "momentum-fp16-low-rank": (
        "SGD",
        torch.float16,
        {"momentum": 0.9, "low_rank": 1, "num_samples": 35, "shaping": "rank", "top": 34},
    ),
    "adam-bf16-low-rank": (
        "Adam",
        torch.bfloat16,
        {"low_rank": 3, "num_samples": 5, "maximize": True, "weight_decay": 0.1},
    ),
    "adam-fp16-uniform": (
        "Adam",
        torch.float16,
        {"distribution": "uniform", "method": "naive", "num_samples": 7, "nonfinite": "skip"},
    ),
    "adam-fp64-low-rank": (
        "Adam",
        torch.float64,
        {"low_rank": 2, "distribution": "rademacher", "num_samples": 3, "nonfinite": "worst"},
    ),
}


def initial_parameters(name, device="cpu"):
    like = [torch.empty(shape, dtype=RUNS[name][1]) for shape in ((9, 13), (4,), (11,), (8, 16))]
    drawn = zogx.noise(like, 1)
    return [torch.nn.Parameter(z.to(device), leaf != 1) for leaf, z in enumerate(drawn)]


def optimizer_for(name, params, **more):
    kind, _, keywords = RUNS[name]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "sigma": 0.25}]
    return getattr(zogx.optim, kind)(groups, 0.05, sigma=0.1, seed=2**63 + 5, **keywords, **more)


def train(name, optimizer, start, stop):
    """With a falling rate, and a failed member where the run allows one."""
    for step in range(start, stop):
        losses = zogx.noise(torch.empty(len(optimizer.ask())), step)
        if "nonfinite" in RUNS[name][2]:
            losses[1] = torch.nan
        optimizer.tell(losses)
        optimizer.param_groups[0]["lr"] *= 0.75


class Quantiser(zogx.nn.ZeroOrderGradientModule, method="antithetic", num_samples=8, sigma=0.5):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(zogx.noise(torch.empty(6), 2))

    def forward(self):
        return (4 * self.weight).round().sum()


def gradient_of(module):
    torch.manual_seed(0)
    return torch.autograd.grad(module(), module.weight)[0]
