"""Environments as a user would write them for `zogx control`. The tests copy this file."""

import collections

import gymnasium as gym
import numpy as np
import torch

from zogx.control import Simulator


class Const(gym.Env):
    """The best action is `best`, and the best return 0."""

    observation_space = gym.spaces.Box(-1, 1, (2,), np.float64)

    def __init__(self, low=-1, high=1, best=0.5, fails=False):
        self.action_space, self.best, self.fails = gym.spaces.Box(low, high, (1,)), best, fails

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        np.random.RandomState(seed)  # which takes 32 bits
        self.left = 20
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        self.left -= 1
        observation = self.np_random.uniform(-1, 1, 2)
        if self.fails and self.np_random.random() < self.fails:
            observation[0] = np.nan
        reward = -abs(action[0] - self.best) / (self.action_space.high - self.action_space.low)[0]
        return observation, float(reward), not self.left, False, {}


class Halves(gym.Env):
    """Say which half of an image is bright."""

    observation_space = gym.spaces.Box(0, 255, (2, 2, 3), np.uint8)
    action_space = gym.spaces.Dict(side=gym.spaces.Discrete(2), unused=gym.spaces.Box(0, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20
        return self.image(), {}

    def image(self):
        self.side, image = self.np_random.integers(2), np.zeros((2, 2, 3), np.uint8)
        image[:, self.side] = 255
        return image

    def step(self, action):
        reward, self.left = float(action["side"] == self.side), self.left - 1
        return self.image(), reward, not self.left, False, {}


def vector(count=4):
    return gym.vector.SyncVectorEnv([Const] * count)


Seen = collections.namedtuple("Seen", "x index")


def follow(width=2, read=lambda action: action):
    def step(x, action):
        reward = -(read(action) - x).square().sum(1)
        return x, Seen(x, x[:, 0].long()), reward, reward > 0

    return Simulator(lambda n: step(x := torch.rand(n, width), x)[:2], step, max_steps=3)


class Arena:
    """It has the interface of rsl_rl's VecEnv. The best action is the observation."""

    num_actions, max_episode_length, device = 2, 3, "cpu"

    def __init__(self, num_envs=32):
        self.num_envs = num_envs
        self.reset()

    def reset(self):
        self.x, self.time = torch.rand(self.num_envs, 2), 0

    def get_observations(self):
        return {"policy": self.x, "critic": self.x * torch.nan}

    def step(self, actions):
        reward, self.time = -(actions - self.x).square().sum(1), self.time + 1
        return self.get_observations(), reward, torch.full(reward.shape, self.time // 3), {}


def held(actions=2):
    """A stateful simulator with any number of rows, and with extras."""

    def step(arena, action):
        observations, reward, done, _ = arena.step(action)
        return arena, observations["policy"], reward, done, {"two": reward * 0 + 2, "x": arena.x}

    return Simulator(lambda n: (a := Arena(n), a.x), step, actions=actions, stateful=True)


def with_extras():
    """The command has to find the width of its action, although it cannot be compiled."""
    inner = follow()
    result = Simulator(inner.reset, lambda *x: (*inner.step(*x), {"x": x[0]}), max_steps=3)
    result.why_eager = "it says so"
    return result


def broken():
    return 1 / 0


instance, number = Const(), 3
first_column = follow(1, lambda action: action[:, :1])
rounded = follow(2, lambda action: action.clamp(-1, 1).round())
any_width = follow(1, lambda action: action.sum(1, keepdim=True))
if "Const-v0" not in gym.registry:
    gym.register("Const-v0", Const)
