"""Rollouts, on an environment that records what is done to it and on Gymnasium's own."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.helpers import python
from zogx.integrations.gymnasium import Rollouts

gym = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Countdown(gym.Env):
    """An episode's length depends on its seed, and a reward is 1 plus the action."""

    observation_space = gym.spaces.Box(-10, 10, (2,), np.float64)
    action_space = gym.spaces.Box(-0.5, 0.5, (1,), np.float64)

    def __init__(self, history):
        self.history = history

    def reset(self, *, seed=None, options=None):
        self.left, self.episode = 2 + seed % 4, {"seed": seed, "seen": [], "actions": []}
        self.history.append(self.episode)
        return self.observation(), {}

    def observation(self):
        return np.array([self.left, 3.0 - 2 * self.left])

    def step(self, action):
        assert self.left > 0 and action in self.action_space
        self.episode["seen"].append(self.observation())
        self.episode["actions"].append(action.item())
        self.left -= 1
        return self.observation(), 1 + action.item(), not self.left, False, {}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.drop, self.head = nn.LSTMCell(2, 3), nn.Dropout(), nn.Linear(3, 1)

    def forward(self, x, state):
        state = self.cell(x, state)
        return self.head(self.drop(state[0])), state


class Remembering(Recurrent):
    def reset(self):
        self.state = None

    def forward(self, x):
        action, self.state = super().forward(x, self.state)
        return action


class Unsuited(nn.Linear):
    def forward(self, x):
        return torch.einsum("bi,oi->bo", x, self.weight) + self.bias


POLICIES = {"plain": lambda: nn.Linear(2, 1), "recurrent": Recurrent, "remembering": Remembering}


def make(policy, **keywords):
    history = []
    optimizer = zogx.optim.SGD(policy.parameters(), 0.1, sigma=0.2, num_samples=3, maximize=True)
    return Rollouts(lambda: Countdown(history), policy, **keywords), optimizer, history


def replayed(policy, observations, like):
    state, actions = [None] * (type(policy) is Recurrent), []
    getattr(policy, "reset", lambda: None)()
    for observation in observations:
        output = policy.eval()(torch.tensor(observation[None]).to(like), *state)
        output, *state = output if state else (output,)
        actions.append(output.clamp(-0.5, 0.5).item())
    return actions


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("episodes", [1, 2])
def test_each_member_plays_its_own_episodes(device, name, episodes):
    policy, like = POLICIES[name]().to(device), torch.empty(0, device=device)
    rollouts, optimizer, history = make(policy, episodes=episodes, alive_bonus=0.75)
    optimizer.tell(rollouts(optimizer.ask()))
    assert policy.training
    seen = np.concatenate([episode["seen"] for episode in history])
    assert rollouts.steps == len(seen)
    del history[:]

    returns = rollouts(population := optimizer.ask())
    seeds = np.reshape([episode["seed"] for episode in history], (3, 2, episodes))
    assert (seeds[:, 0] == seeds[:, 1]).all() and len(np.unique(seeds)) == 3 * episodes
    for i, episode in enumerate(history):
        with population.member(i // episodes):
            expected = replayed(policy, (episode["seen"] - seen.mean(0)) / seen.std(0), like)
        np.testing.assert_allclose(episode["actions"], expected, atol=1e-5)
    totals = [sum(0.25 + action for action in episode["actions"]) for episode in history]
    np.testing.assert_allclose(returns, np.reshape(totals, (6, -1)).mean(1))


def test_a_policy_that_does_not_suit_members_plays_one_at_a_time():
    results = []
    for kind in (nn.Linear, Unsuited):
        torch.manual_seed(0)
        rollouts, optimizer, _ = make(kind(2, 1))
        if kind is nn.Linear:
            results.append(rollouts(optimizer.ask()))
            continue
        with pytest.warns(RuntimeWarning, match="one at a time.*einsum"):
            results.append(rollouts(optimizer.ask()))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


def test_evaluation_has_the_true_rewards_new_starts_and_no_effect():
    rollouts, optimizer, history = make(nn.Linear(2, 1), alive_bonus=1.0, max_steps=3)
    rollouts(optimizer.ask())
    before, state = rollouts.state_dict(), torch.get_rng_state()
    mean = rollouts.evaluate(episodes=4)
    played = history[-4:]
    assert [len(episode["actions"]) for episode in played] == [2, 3, 3, 3]
    assert mean == pytest.approx(sum(1 + x for episode in played for x in episode["actions"]) / 4)
    assert min(e["seed"] for e in played) > max(e["seed"] for e in history[:-4])
    assert max(episode["seed"] for episode in played) < 2**32
    torch.testing.assert_close(rollouts.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["plain", "recurrent"])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_export_acts_as_the_policy_does(device, name, normalize):
    rollouts, optimizer, history = make(POLICIES[name]().to(device), normalize=normalize)
    rollouts(optimizer.ask())
    exported, state, actions = rollouts.export(), [], []
    rollouts.evaluate(episodes=2)
    for observation in history[-1]["seen"]:
        output = exported(
            torch.tensor(observation[None], dtype=torch.float32, device=device), *state
        )
        output, *state = output if name == "recurrent" else (output,)
        actions.append(output.clamp(-0.5, 0.5).item())
    np.testing.assert_allclose(actions, history[-1]["actions"], atol=1e-5)


def test_the_export_loads_without_zogx(tmp_path):
    rollouts, optimizer, _ = make(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)))
    rollouts(optimizer.ask())
    torch.save(exported := rollouts.export(), tmp_path / "policy.pt")
    code = "import sys, torch; sys.modules['zogx'] = None\n"
    code += "print(torch.load('policy.pt', weights_only=False)(torch.ones(2)).item())"
    assert float(python("-c", code, cwd=tmp_path).stdout) == exported(torch.ones(2)).item()


class Choosing(gym.Env):
    observation_space = gym.spaces.Dict(a=gym.spaces.Discrete(2), b=gym.spaces.Box(0, 1, (1,)))

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        return {"a": 1, "b": np.zeros(1, np.float32)}, {}

    def step(self, action):
        assert action in self.action_space
        return self.reset()[0], np.sum(action * 10 ** np.arange(np.size(action))), True, False, {}


@pytest.mark.parametrize(
    ("space", "outputs", "reward"),
    [
        (gym.spaces.Discrete(3, start=4), [0.0, 1.0, 2.0], 6),
        (gym.spaces.Discrete(3), [1], 1),
        (gym.spaces.MultiDiscrete([2, 3]), [0.0, 1.0, 0.0, 1.0, 5.0], 21),
        (gym.spaces.MultiBinary(3), [-1.0, 2.0, 0.1], 110),
        (gym.spaces.Box(-1, 2, (2,)), [-5.0, 5.0], 19),
        (gym.spaces.Box(-3, 3, (4,), np.int64), [2.9, 0.9, -0.9, 7.0], 3 + 10 - 100 + 3000),
    ],
)
def test_outputs_become_actions(space, outputs, reward):
    policy = nn.Identity()
    policy.forward = lambda x: (
        torch.tensor([outputs] * len(x)) if x.tolist()[0] == [0, 1, 0] else None
    )
    assert Rollouts(lambda: Choosing(space), policy).evaluate(2) == reward


def test_cartpole_is_learned():
    policy = nn.Linear(4, 2)
    rollouts = Rollouts("CartPole-v1", policy, max_steps=100, shared_starts=True)
    optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.5, maximize=True, seed=0)
    for _ in range(25):
        optimizer.tell(rollouts(optimizer.ask()))
    assert rollouts.evaluate() > 90


def test_errors(monkeypatch):
    policy, shared = nn.Linear(2, 1), Countdown([])
    other = Rollouts("CartPole-v1", nn.Linear(4, 3))
    for message, action in [
        ("episodes is 0", lambda: make(policy, episodes=0)),
        ("give an id", lambda: Rollouts(shared, policy)),
        ("make a new one", lambda: Rollouts(lambda: shared, policy).evaluate()),
        ("action space Text", lambda: Rollouts(lambda: Choosing(gym.spaces.Text(3)), policy)),
        ("needs 2 number", other.evaluate),
        ("another environment", lambda: other.load_state_dict(make(policy)[0].state_dict())),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            action()
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"zogx\[control\]"):
        Rollouts("CartPole-v1", policy)


def test_an_optimizer_is_no_population():
    policy = nn.Linear(4, 2)
    with pytest.raises(TypeError, match=r"pass optimizer.ask\(\)"):
        Rollouts("CartPole-v1", policy)(zogx.optim.SNES(policy.parameters(), sigma=1))


def test_an_episode_with_no_limit_is_not_cut():
    class Long(Countdown):
        def reset(self, **keywords):
            super().reset(**keywords)
            self.left = 1500
            return self.observation(), {}

    nn.init.zeros_((policy := nn.Linear(2, 1, bias=False)).weight)
    assert Rollouts(lambda: Long([]), policy).evaluate(1) == 1500


def test_training_never_uses_a_held_out_seed():
    rollouts, optimizer, history = make(nn.Linear(2, 1))
    (population := optimizer.ask()).seed = 2**32 - 2
    rollouts(population)
    assert max(episode["seed"] for episode in history) < 2**32 - 2**20


def test_compile_says_that_environments_cannot_be_compiled():
    rollouts, optimizer, _ = make(nn.Linear(2, 1), compile=True)
    with pytest.warns(RuntimeWarning, match="cannot be traced"):
        first = rollouts(optimizer.ask())
    assert first.shape == rollouts(optimizer.ask()).shape


def test_an_assigned_max_steps_replaces_an_ids_own_limit():
    rollouts = Rollouts("Pendulum-v1", nn.Linear(3, 1), max_steps=5)
    for given, expected in ((5, 5), (250, 250), (3, 3), (None, 200)):
        rollouts.max_steps = given
        assert rollouts.play(2)[1].tolist() == [expected] * 2


@pytest.mark.parametrize("shape", [np.array, lambda x: np.array([x]), lambda x: [x], torch.tensor])
def test_a_reward_in_an_array_is_its_number(shape):
    def evaluate(change):
        make = lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), change)  # noqa: E731
        return Rollouts(make, policy, max_steps=4).evaluate(2)

    policy = nn.Linear(3, 1)
    assert evaluate(shape) == evaluate(float)
    with pytest.raises(ValueError, match="as reward; return one number"):
        evaluate(lambda x: np.array([x, x]))
