"""compile=True gives the eager loop's returns, whatever the step does."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.control.common import make
from zogx.control import Simulator

pytestmark = pytest.mark.filterwarnings("ignore:compile=True is ignored")


def returns_of(step, steps, compile=True):
    """Each row starts at x = 1, and comes from 0."""

    def reset(count):
        return (torch.ones(count), torch.zeros(count)), torch.zeros(count, 1)

    def whole_step(state, action):
        state, reward = step(*state)
        return state, action * 0, reward, torch.zeros_like(reward, dtype=torch.bool)

    simulator = Simulator(reset, whole_step, max_steps=steps)
    rollouts, optimizer, _ = make(nn.Linear(1, 1), simulator, compile=compile)
    return rollouts(optimizer.ask())


def carried(x, previous):
    new = 2 * x - previous
    return (new, x), new


def carried_in_place(x, previous):
    speed = x - previous
    previous.copy_(x)
    x += speed
    return (x, previous), x


@pytest.mark.parametrize("step", [carried, carried_in_place])
def test_an_old_value_is_carried_forward(step):
    assert returns_of(step, 10).tolist() == [sum(range(2, 12))] * 6


@pytest.mark.parametrize("draw", [lambda: random.uniform(1, 2), lambda: np.random.randn()])
def test_pythons_and_numpys_draws_are_those_of_the_eager_loop(draw):
    found = []
    for compile in (True, False):
        random.seed(0), np.random.seed(0)
        found.append(returns_of(lambda x, y: ((x, y), x * draw()), 40, compile))
    assert torch.equal(*found)
