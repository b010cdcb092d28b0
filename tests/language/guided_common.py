import torch
import torch.nn.functional as F
from torch import nn

from zogx.optim import Guided


class Residual(nn.Module):
    """Blocks that add `sign * out(tanh(into(x)))` to a stream, under a norm and an output layer."""

    def __init__(self, depth=3, width=8, classes=5, sign=1):
        super().__init__()
        self.into = nn.ModuleList(nn.Linear(width, 12) for _ in range(depth))
        self.out = nn.ModuleList(nn.Linear(12, width) for _ in range(depth))
        self.norm, self.classes, self.sign = nn.LayerNorm(width), nn.Linear(width, classes), sign

    def forward(self, x):
        for into, out in zip(self.into, self.out):
            x = x + self.sign * out(into(x).tanh())
        return self.classes(self.norm(x))


def guided(model, lr=None, **keywords):
    return Guided(model, lr, **{"layers": model.out, "head": model.norm, "seed": 0, **keywords})


def problem(rows=24, dtype=torch.float64, device="cpu", **keywords):
    torch.manual_seed(0)
    model, x = Residual(**keywords).to(device, dtype), torch.randn(rows, 8).to(device, dtype)
    return model, x, x[:, :5].argmax(1)


def loss_of(model, x, y):
    return lambda: F.cross_entropy(model(x).to(torch.promote_types(x.dtype, torch.float32)), y)
