"""Simulators and policies as users write them run in the kernel, and give the eager results."""

import copy

import pytest
import torch
from torch import nn

from tests.control import common, simulators
from zogx.control import Simulator

pytestmark = pytest.mark.filterwarnings("error:compile=True is ignored")


def returns_of(simulator, policy, compile):
    rollouts, optimizer, _ = common.make(
        copy.deepcopy(policy), simulator, compile=compile, episodes=3
    )
    found = []
    for _ in range(2):
        found.append(rollouts(optimizer.ask()))
        optimizer.tell(torch.arange(len(found[-1])).to(found[-1]))
    return torch.cat([*found, *rollouts.play(5)])


def assert_plays_as_eagerly(simulator, policy):
    found, expected = (returns_of(simulator, policy, compile) for compile in (True, False))
    assert len(expected.unique()) > 5
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_an_arm_with_contacts(device):
    assert_plays_as_eagerly(*simulators.arm(device))


@pytest.mark.parametrize("cell", [nn.GRUCell, pytest.param(nn.LSTMCell, marks=pytest.mark.slow)])
def test_a_maze_with_a_recurrent_policy(device, cell):
    assert_plays_as_eagerly(*simulators.maze(device, cell))


class Layers(nn.Module):
    """Its hidden state has the rows on axis 1."""

    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(3, 6, num_layers=2), nn.Linear(6, 2)

    def forward(self, x, state=None):
        x, state = self.layers(x[None], state)
        return self.head(x[0]), state


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_policy_of_recurrent_layers(device, kind):
    assert_plays_as_eagerly(Simulator(common.reset, common.step), Layers(kind).to(device))
