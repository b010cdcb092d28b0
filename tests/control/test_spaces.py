"""Gymnasium's spaces: what the policy sees, and what an export takes and returns."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.helpers import python
from zogx.integrations.gymnasium import Rollouts

gym = pytest.importorskip("gymnasium")
pytest.importorskip("gymnasium.utils.env_checker")
spaces = gym.spaces
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IMAGE = spaces.Box(0, 255, (4, 4, 3), np.uint8)
CHOICES = spaces.MultiDiscrete([[3, 2]], start=[[1, -1]])
MIXED = spaces.Dict(
    vec=spaces.Box(5, 6, (2,)), image=IMAGE, more=spaces.Tuple([CHOICES, spaces.MultiBinary(2)])
)
OBSERVATIONS = {
    "discrete": spaces.Discrete(5, start=2),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]),
    "scalar": spaces.Box(-1, 1, ()),
    "image": IMAGE,
    "mixed": MIXED,
    "text": spaces.Text(3),
}
ACTIONS = spaces.Dict(
    push=spaces.Box(-1, 1, (2, 1)),
    pick=spaces.Tuple([spaces.Discrete(3, start=4), CHOICES]),
    flags=spaces.MultiBinary(2),
    count=spaces.Box(-3, 3, (), np.int64),
)


class Random(gym.Env):
    """Three random observations. It records them, with the actions."""

    def __init__(self, space, log=None):
        self.observation_space, self.action_space = copy.deepcopy(space), ACTIONS
        self.log = [] if log is None else log

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left, self.last = 3, self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        assert action in self.action_space
        self.log.append((self.last, action))
        self.left, self.last = self.left - 1, self.observation_space.sample()
        return self.last, float(action["push"].sum()), not self.left, False, {}


class Flat(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(spaces.flatdim(space), spaces.flatdim(ACTIONS))

    def forward(self, x):
        self.seen = x
        leaves = torch.utils._pytree.tree_leaves(x)
        x = torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves], 1)
        return self.layer(nn.functional.pad(x, (0, self.layer.in_features - x.shape[1]))).sin() * 3


def trained(space, log=None, **keywords):
    rollouts = Rollouts(lambda: Random(space, log), policy := Flat(space), **keywords)
    optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.1, num_samples=4, maximize=True)
    optimizer.tell(rollouts(optimizer.ask()))
    return rollouts, policy


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_flattening_is_gymnasiums_and_only_measurements_are_normalised(name):
    rollouts, policy = trained(space := OBSERVATIONS[name], log := [])
    seen = np.array([spaces.flatten(space, observation) for observation, _ in log], float)
    rollouts.evaluate(1)
    expected = spaces.flatten(space, log[-1][0]).astype(float)
    real = {"scalar": slice(None), "mixed": slice(0, 2)}.get(name, slice(0))
    if name == "mixed" and next(iter(space)) != "vec":  # older releases sort the keys
        real = slice(-2, None)
    expected[real] = (expected[real] - seen.mean(0)[real]) / seen.std(0)[real]
    assert policy.seen.dtype == torch.float32
    assert policy.seen.shape[1:] == (
        space.shape if isinstance(space, spaces.Box) else expected.shape
    )
    np.testing.assert_allclose(policy.seen.reshape(-1), expected, atol=1e-4)


def test_without_flattening_the_policy_gets_the_structure():
    rollouts, policy = trained(MIXED, log := [], flatten=False)
    rollouts.evaluate(1)
    seen, raw = policy.seen, log[-1][0]
    assert (seen["image"].dtype, seen["more"][0].dtype) == (torch.uint8, torch.int64)
    np.testing.assert_array_equal(seen["image"], raw["image"][None])
    np.testing.assert_array_equal(seen["more"][0], raw["more"][0][None])
    assert seen["vec"].shape == (1, 2) and seen["vec"].abs().max() < 4


def test_an_embedding_learns_frozen_lake():
    policy = nn.Embedding(16, 4)
    make = lambda: gym.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False)  # noqa: E731
    rollouts = Rollouts(make, policy, flatten=False, max_steps=5)
    optimizer = zogx.optim.SNES(policy.parameters(), sigma=2.0, num_samples=64, maximize=True)
    assert rollouts.evaluate(1) == 0
    for _ in range(8):
        optimizer.tell(rollouts(optimizer.ask()))
    assert rollouts.evaluate(1) == 1


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_the_export_acts_on_raw_observations_as_training_did(name, flatten):
    rollouts, _ = trained(space := OBSERVATIONS[name], log := [], flatten=flatten)
    exported = copy.deepcopy(rollouts.export())
    rollouts.evaluate(1)
    for observation, action in log[-3:]:
        assert exported.act(observation) in ACTIONS
        assert gym.utils.env_checker.data_equivalence(exported.act(observation), action)
    if name != "text":
        batch = gym.vector.utils.batch_space(space, 3).sample()
        assert exported.act(batch) in gym.vector.utils.batch_space(ACTIONS, 3)


def test_the_parts_of_an_action_follow_the_spaces_order():
    space = spaces.Tuple(
        [spaces.Discrete(2), spaces.Box(-9, 9, (1,)), spaces.MultiDiscrete([3, 2])]
    )
    env = Random(spaces.Discrete(2))
    env.action_space, policy = space, nn.Linear(2, 8)
    policy.weight.data.zero_(), policy.bias.data.copy_(torch.tensor([0, 1, 4, 0, 0, 2, 1, 0]))
    choice, real, choices = Rollouts(lambda: env, policy).export().act(0)
    assert (choice, real.tolist(), choices.tolist()) == (1, [4], [2, 0])


def test_an_export_refuses_another_width_and_acts_without_zogx(tmp_path):
    exported = Rollouts("Blackjack-v1", nn.Linear(45, 2)).export()
    with pytest.raises(ValueError, match=r"rows of shape \[45\].*act\(observation\)"):
        exported(torch.tensor(3)[None])
    torch.save(exported, tmp_path / "policy.pt")
    code = """import sys, torch
sys.modules["zogx"] = sys.modules["gymnasium"] = None
policy = torch.load("policy.pt", weights_only=False)
policy(torch.ones(1, 45))
del sys.modules["gymnasium"]
print([int(policy.act((total, 3, 0))) for total in range(22)])"""
    expected = [int(exported.act((total, 3, 0))) for total in range(22)]
    assert python("-c", code, cwd=tmp_path).stdout == f"{expected}\n"


def test_an_export_takes_an_image_of_bytes():
    policy = nn.Sequential(nn.Flatten(), nn.Linear(48, spaces.flatdim(ACTIONS)))
    image = torch.as_tensor(IMAGE.sample())[None]
    assert torch.equal(
        Rollouts(lambda: Random(IMAGE), policy).export()(image), policy(image.float())
    )


@pytest.mark.parametrize("flatten", [True, False])
def test_normalize_takes_the_keys_of_a_dict_space(flatten):
    space = spaces.Dict(a=spaces.Box(5, 6, (2,)), b=spaces.Box(5, 6, (3,)))
    rollouts, policy = trained(space, flatten=flatten, normalize=["b"])
    rollouts.evaluate()
    a, b = policy.seen.split([2, 3], 1) if flatten else policy.seen.values()
    assert a.min() >= 5 and b.mean().abs() < 1
