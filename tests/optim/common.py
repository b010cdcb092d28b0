import torch
from torch import nn

import zogx
from tests.helpers import randn


def parameters(device, dtype="float32", shapes=((5, 7), (9,))):
    return [nn.Parameter(randn(shape, dtype, device)) for shape in shapes]


def twins(params):
    return [nn.Parameter(p.detach().clone(), p.requires_grad) for p in params]


def moments(optimizer):
    states = (optimizer.state.get(p, {}) for g in optimizer.param_groups for p in g["params"])
    return [v.clone() for state in states for v in state.values() if isinstance(v, torch.Tensor)]


def given_losses(optimizer, step=0):
    """The same on every device, unlike those of a model."""
    population = optimizer.ask()
    return zogx.noise(torch.empty(len(population)), step)[population.local]


def train(optimizer, steps):
    for step in steps:
        optimizer.tell(given_losses(optimizer, step))


def dropout_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1))
    x = torch.randn(16, 4).to(device, dtype)
    return model.to(device, dtype), lambda: model(x).square().mean()
