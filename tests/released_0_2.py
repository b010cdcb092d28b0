"""The runs behind tests/fixtures/0.2.0/optimizers.pt."""

import torch

import zogx
from tests.helpers import ROOT

FOLDER = ROOT / "tests/fixtures/0.2.0"
SAVED_AT, STEPS = 3, 6
optim, LIMITS = zogx.optim, (-0.9, torch.linspace(0.5, 1, 4))

# name: the dtype, and what makes the optimizer from its groups
RUNS = {
    "pgpe": (torch.bfloat16, lambda g, **k: optim.PGPE(g, 0.1, sigma=0.1, num_samples=3, **k)),
    "snes": (torch.float32, lambda g, **k: optim.SNES(g, sigma=torch.linspace(1, 2, 4), **k)),
    "sep-cma": (torch.float64, lambda g, **k: optim.SepCMA(g, sigma=0.3, bounds=LIMITS, **k)),
    "sgd": (
        torch.float32,
        lambda g, **k: optim.SGD(g, 0.1, sigma=0.1, momentum=0.9, bounds=LIMITS, **k),
    ),
    "zero-order": (
        torch.float32,
        lambda g, **k: optim.ZeroOrder(torch.optim.Adam(g), sigma=0.1, **k),
    ),
}


def start(name, runs=RUNS, **keywords):
    drawn = zogx.noise([torch.empty(shape, dtype=runs[name][0]) for shape in ((3, 4), 4, 4)], 1)
    params = [torch.nn.Parameter(z / 4, leaf != 1) for leaf, z in enumerate(drawn)]
    return params, runs[name][1]([{"params": params[:2]}, {"params": params[2:]}], **keywords)


def train(optimizer, first, stop):
    for step in range(first, stop):
        optimizer.tell(zogx.noise(torch.empty(len(optimizer.ask())), step))
