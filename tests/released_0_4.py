"""What tests/fixtures/0.4.0 has beyond the runs of released_0_3.py."""

import torch
from torch import nn

from tests import released_0_3
from tests.helpers import ROOT
from zogx.control import Rollouts, Simulator

FOLDER = ROOT / "tests/fixtures/0.4.0"
READING = torch.tensor([[101.5, 1.0, 9.81], [99.0, 0.0, 9.81]])


def observed(x):
    """Returns a number far from 0, a mask and a constant, which the normaliser treats apart."""
    return torch.cat([100 + x, (x > 0).float(), torch.full_like(x, 9.81)], 1)


def reset(count):
    x = torch.randn(count, 1)
    return x, observed(x)


def gusty_step(x, action):
    x = x + 0.1 * action.tanh() + 0.3 * torch.randn_like(x) + 0.1 * torch.rand_like(x)
    return x, observed(x), -x[:, 0].abs(), x[:, 0] > 9, {"place": x}


def gusty(**keywords):
    policy = nn.Linear(3, 1)
    return policy, Rollouts(Simulator(reset, gusty_step, max_steps=5), policy, **keywords)


def played(pair):
    return released_0_3.generation(pair), pair[1].last.final["place"], pair[1].play(3)


def export():
    released_0_3.generation(pair := gusty())
    return pair[1].export()


PICKLED = released_0_3.PICKLED | {
    "rollouts-gusty": (gusty, played),
    "rollouts-gusty-compiled": (lambda: gusty(compile=True), played),
    "export": (export, lambda export: export.act(READING)),
}
