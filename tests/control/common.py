"""A simulator whose episodes have lengths of their own, and one episode of it played by hand."""

import numpy as np
import torch
from torch import nn

import zogx
from zogx.control import Rollouts, Simulator


def observed(state):
    return torch.cat([state["x"], state["left"][:, None].float()], 1)


def reset(count, dtype=None):
    state = {"x": torch.randn(count, 2, dtype=dtype), "left": torch.randint(2, 9, (count,))}
    return state, observed(state)


def step(state, action):
    """All that comes after a row's end is NaN."""
    x = torch.where(state["left"][:, None] > 0, 0.8 * state["x"] + 0.3 * action, torch.nan)
    state = {"x": x, "left": state["left"] - 1}
    return state, observed(state), 1 - x.square().sum(1), state["left"] == 0


def noisy_step(state, action):
    """Its episodes never end."""
    state = {**state, "x": 0.8 * state["x"] + 0.3 * action + torch.randn_like(action)}
    return state, observed(state), -state["x"].square().sum(1), state["left"] < 0


def two_numbers(step, steps, width=None):
    """`step(x, y)` returns the next pair and the reward. Each row starts at x = 1 and y = 0."""

    def reset(count):
        shape = (count, width) if width else (count,)
        return (torch.ones(shape), torch.zeros(shape)), torch.zeros(count, 1)

    def whole_step(state, action):
        state, reward = step(*state)
        reward = reward[:, -1] if width else reward
        return state, action * 0, reward, torch.zeros_like(reward, dtype=torch.bool)

    return Simulator(reset, whole_step, max_steps=steps)


def returns_of(step, steps, width=None):
    rollouts, optimizer, _ = make(nn.Linear(1, 1), two_numbers(step, steps, width), compile=True)
    return rollouts(optimizer.ask())


class Recording(Simulator):
    """It keeps the first state of each batch of episodes."""

    def __init__(self, reset=reset, step=step, **keywords):
        super().__init__(reset, step, **keywords)
        self.firsts = []

    def start(self, *arguments):
        state, observation = super().start(*arguments)
        self.firsts.append(state)
        return state, observation


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTMCell):
        super().__init__()
        self.cell, self.head = cell(3, 5), nn.Linear(5, 2)

    def forward(self, x, state=None):
        state = self.cell(x, state)
        return self.head(state[0] if isinstance(state, tuple) else state), state


def perceptron():
    return nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 9), nn.ReLU(), nn.Linear(9, 2))


def make(policy, simulator=None, nonfinite="raise", **keywords):
    settings = {"sigma": 0.2, "num_samples": 3, "maximize": True, "seed": 1, "nonfinite": nonfinite}
    simulator = simulator or Recording()
    optimizer = zogx.optim.SGD(policy.parameters(), 0.01, **settings)
    return Rollouts(simulator, policy, **keywords), optimizer, simulator


@torch.no_grad()
def one_episode(policy, state, shift=0, scale=1, max_steps=99):
    """Its return, and the observations that the policy acted on."""
    total, seen, hidden, done = 0.0, [], (), False
    getattr(policy, "reset", lambda: None)()
    while not done and len(seen) < max_steps:
        seen.append(observed(state)[0].cpu().double().numpy())
        inputs = torch.tensor((seen[-1] - shift) * scale)[None].to(state["x"])
        action, *hidden = out if isinstance(out := policy(inputs, *hidden), tuple) else (out,)
        state, _, reward, done = step(state, action)
        total += reward.item()
    return total, seen


def by_hand(population, policy, first, earlier=(), max_steps=99):
    """Each member alone, one episode at a time. Returns their returns, and all that they saw."""
    scaling = (np.mean(earlier, 0), 1 / np.std(earlier, 0)) if len(earlier) else (0, 1)
    rows, returns, seen = len(first["x"]), [], []
    for row in range(rows):
        with population.member(row * len(population) // rows):
            state = {name: value[row : row + 1] for name, value in first.items()}
            total, own = one_episode(policy, state, *scaling, max_steps)
        returns.append(total)
        seen += own
    return np.reshape(returns, (len(population), -1)).mean(1), seen


def assert_plays_as_by_hand(policy, generations=2, **keywords):
    rollouts, optimizer, simulator = make(policy, **keywords)
    seen, limit = [], keywords.get("max_steps", 99)
    for _ in range(generations):
        returns = rollouts(population := optimizer.ask())
        assert returns.device == next(policy.parameters()).device
        expected, new = by_hand(population, policy, simulator.firsts[-1], seen, limit)
        np.testing.assert_allclose(returns.cpu(), expected, rtol=1e-4, atol=1e-4)
        seen += new
        assert rollouts.steps == len(seen)
        optimizer.tell(returns)
