"""The step's extras, `last` and `record`."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.control.common import Recording, Recurrent, make, noisy_step, perceptron, reset, step
from tests.helpers import assert_bits
from zogx.control import Rollouts, Simulator

both_ways = pytest.mark.parametrize("compile", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reporting(state, action):
    """`x` is NaN after a row's end. `left` counts down to 0, which makes its sums closed forms."""
    state, *rest = step(state, action)
    extras = {"x": state["x"], "left": state["left"], "is_odd": state["left"] % 2 == 1}
    return state, *rest, extras | {"wide": rest[1][:, None, None].expand(-1, 3, 6)}


@both_ways
@pytest.mark.parametrize("build", [perceptron, Recurrent])
@pytest.mark.parametrize("capacity", [None, 4])
def test_extras_are_summed_over_the_live_steps(build, compile, capacity, device):
    simulator = Recording(step=reporting, capacity=capacity)
    rollouts, optimizer, _ = make(build().to(device), simulator, episodes=3, compile=compile)
    assert rollouts.last is None
    returns = rollouts(optimizer.ask())
    _, lengths, sums, final = last = rollouts.last
    assert lengths.shape == (6, 3) and rollouts.compiled == compile
    assert lengths.flatten().tolist() == [n for x in simulator.firsts for n in x["left"].tolist()]
    assert_bits(last.returns.mean(1), returns)
    assert_bits(sums["left"], (lengths * (lengths - 1) / 2).double())
    assert_bits(sums["is_odd"], (lengths // 2).double())
    assert_bits(final["left"], torch.zeros_like(lengths))
    assert_bits(final["is_odd"], lengths < 0)
    assert_bits(sums["wide"], last.returns[..., None, None].expand(6, 3, 3, 6))
    torch.testing.assert_close(final["wide"][..., 2, 5], 1 - final["x"].square().sum(2))


@both_ways
def test_an_episode_that_is_cut_ends_at_its_last_step(compile):
    simulator = Recording(step=reporting)
    rollouts = Rollouts(simulator, perceptron(), max_steps=3, compile=compile)
    returns, lengths = rollouts.play(30)
    assert_bits(rollouts.last.returns, returns[None])
    assert_bits(rollouts.last.final["left"], simulator.firsts[-1]["left"][None] - lengths)


def test_extras_cost_no_second_kernel_and_may_change_between_calls(compilations):
    keys = ["x"]

    def chosen(state, action):
        *result, extras = reporting(state, action)
        return *result, {key: extras[key] for key in keys}

    rollouts, optimizer, _ = make(perceptron(), Simulator(reset, chosen), compile=True)
    for count, names in enumerate((["x"], ["x", "left"], []), 1):
        keys[:] = names
        optimizer.tell(rollouts(optimizer.ask()))
        assert list(rollouts.last.sums) == names and len(compilations) == count


@both_ways
@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        (lambda x, n: {"a" if n < 3 else "b": x}, ValueError, r"{'b': \[2\]}.*{'a': \[2\]}"),
        (lambda x, n: {"a": x[:, : 1 + (n < 3)]}, ValueError, r"{'a': \[1\]}.*{'a': \[2\]}"),
        (lambda x, n: {"a": x} if n < 3 else {}, ValueError, "same keys and shapes"),
        (lambda x, n: {} if n < 3 else {"a": x}, ValueError, "same keys and shapes"),
        (lambda x, n: {"a": x.sum()}, ValueError, "extra 'a'.*6 rows on axis 0"),
        (lambda x, n: {"a": 1.0}, ValueError, "float.* as the extra 'a'"),
        (lambda x, n: x, TypeError, "fifth value; return a dict"),
    ],
)
def test_bad_extras_are_refused_and_change_nothing(extras, error, message, compile):
    calls = itertools.count()

    def bad(state, action):
        return *step(state, action), extras(state["x"], next(calls))

    rollouts, optimizer, _ = make(perceptron(), Simulator(reset, bad), compile=compile)
    state = rollouts.state_dict()
    with pytest.raises(error, match=message):
        rollouts(optimizer.ask())
    torch.testing.assert_close(rollouts.state_dict(), state)
    assert rollouts.last is None


def test_extras_that_differ_between_batches_are_refused():
    def by_size(state, action):
        return *step(state, action), {f"of {len(action)}": action}

    with pytest.raises(ValueError, match=r"'of 1'.*'of 2'"):
        Rollouts(Simulator(reset, by_size, capacity=2), perceptron()).play(3)


def test_extras_that_are_not_finite_spoil_no_return():
    simulator = Simulator(reset, lambda *x: (*step(*x), {"a": x[1] / 0}))
    rollouts = Rollouts(simulator, perceptron())
    assert rollouts.play()[0].isfinite().all() and not rollouts.last.sums["a"].isfinite().any()


@both_ways
@pytest.mark.parametrize("capacity", [None, 2])
def test_a_record_has_each_step_of_the_held_out_episodes(compile, capacity, device):
    policy, simulator = perceptron().to(device), Simulator(reset, reporting, capacity=capacity)
    rollouts, optimizer, _ = make(policy, simulator, compile=compile)
    optimizer.tell(rollouts(optimizer.ask()))
    steps, export = rollouts.steps, rollouts.export()
    observations, actions, rewards, extras, lengths = rollouts.record(5, first=3)
    assert rewards.shape == (5, lengths.max()) and len(lengths.unique()) > 1
    for episode, length in enumerate(lengths.tolist()):
        seen, x = observations[episode, :length], extras["x"][episode, :length]
        assert seen[:, 2].tolist() == list(range(length, 0, -1))
        torch.testing.assert_close(actions[episode, :length], export.act(seen))
        torch.testing.assert_close(x, 0.8 * seen[:, :2] + 0.3 * actions[episode, :length])
        torch.testing.assert_close(rewards[episode, :length], 1 - x.square().sum(1))
        for values in (observations, actions, rewards, *extras.values()):
            assert not values[episode, length:].any()
    returns, _ = rollouts.play(5, first=3)
    torch.testing.assert_close(rewards.sum(1), returns.float(), rtol=1e-4, atol=1e-4)
    assert rollouts.steps == steps and rollouts.compiled == compile


@both_ways
def test_a_record_meets_the_noise_of_play(compile):
    rollouts = Rollouts(Simulator(reset, noisy_step), perceptron(), max_steps=20, compile=compile)
    rewards = rollouts.record(3).rewards
    torch.testing.assert_close(rewards.sum(1), rollouts.play(7)[0][:3].float())


def test_a_record_copies_what_the_step_overwrites():
    def in_place(x, action):
        return x.add_(1), {"x": x}, action.zero_()[:, 0], x[:, 0] > 2, {"x": x}

    class Policy(nn.Linear):
        def forward(self, observation):
            return observation["x"] + 5

    simulator = Simulator(lambda n: (x := torch.zeros(n, 1), {"x": x}), in_place)
    trajectory = Rollouts(simulator, Policy(1, 1)).record()
    assert trajectory.observations["x"].flatten().tolist() == [0, 1, 2]
    assert trajectory.actions.flatten().tolist() == [5, 6, 7]
    assert trajectory.extras["x"].flatten().tolist() == [1, 2, 3]


def test_a_record_takes_none_in_an_action_and_names_what_has_no_rows():
    class Policy(nn.Linear):
        def forward(self, x):
            return {"push": super().forward(x), "other": self.other}

    simulator = Simulator(reset, lambda state, action: step(state, action["push"]))
    rollouts = Rollouts(simulator, policy := Policy(3, 2))
    policy.other = None
    assert rollouts.record().actions["other"] is None
    policy.other = torch.tensor(1.0)
    with pytest.raises(TypeError, match="cannot be recorded"):
        rollouts.record()


def test_editing_the_results_of_play_leaves_last():
    rollouts = Rollouts(Simulator(reset, step), perceptron())
    for x in rollouts.play():
        x.zero_()
    assert rollouts.last.returns.all() and rollouts.last.lengths.all()


def on_gymnasium(mode, extras):
    gym = pytest.importorskip("gymnasium")
    from zogx.integrations.gymnasium import Rollouts

    class Counting(gym.Env):
        """An episode has 2 to 6 steps. Its reset reports one of the keys too."""

        observation_space = gym.spaces.Box(0, 9, (1,))
        action_space = gym.spaces.Discrete(3, start=4)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time, self.length = 0, int(self.np_random.integers(2, 7))
            return np.zeros(1, np.float32), {"time": -99}

        def step(self, action):
            self.time += 1
            info = {"time": self.time, "pair": np.array([action, 0.5]), "name": "a"}
            info |= {"won": True} if (done := self.time == self.length) else {}
            info |= {"growing": np.zeros(self.time)} if "growing" in extras else {}
            return np.full(1, self.time, np.float32), 1.0, done, False, info

    env = gym.vector.SyncVectorEnv([Counting] * 5, autoreset_mode=mode) if mode else Counting
    return Rollouts(env, nn.Linear(1, 3), extras=extras)


MODES = None, "NextStep", "SameStep", "Disabled"


@pytest.mark.parametrize("mode", MODES)
def test_entries_of_gymnasiums_info_become_extras(mode):
    rollouts = on_gymnasium(mode, ["time", "pair"])
    trajectory = rollouts.record(7)
    _, lengths, sums, final = rollouts.last
    assert len(lengths.unique()) > 1
    assert_bits(final["time"], lengths)
    assert_bits(sums["time"], (lengths * (lengths + 1) / 2).double())
    assert_bits(sums["pair"][0, :, 1], lengths[0].double() / 2)
    assert_bits(trajectory.actions, trajectory.extras["pair"][..., 0].long())
    rollouts(zogx.get_flat_params(rollouts.export().policy).expand(3, -1))
    assert_bits(rollouts.last.final["time"], rollouts.last.lengths)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        (["speed"], ValueError, r"'speed', which the info of a step lacks \(it has \['time'"),
        (["won"], ValueError, "'won', which the info of a step lacks"),
        (["name"], TypeError, r"info\['name'\] is"),
        ("time", TypeError, "extras is 'time'; pass a list"),
    ],
)
def test_entries_that_cannot_be_extras_are_refused(mode, extras, error, message):
    with pytest.raises(error, match=message):
        on_gymnasium(mode, extras).play(5)


def test_an_entry_that_changes_its_shape_is_refused():
    with pytest.raises(ValueError, match="same keys and shapes"):
        on_gymnasium(None, ["growing"]).play(5)
