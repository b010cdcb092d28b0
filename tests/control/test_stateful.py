"""Simulators that hold their own environments: stateful=True, VMAS and rsl_rl's VecEnv."""

import copy

import pytest
import torch
from torch import nn

import zogx
from tests.control.common import make
from tests.helpers import SIGMAS, assert_bits
from zogx.control import Rollouts, Simulator
from zogx.integrations import rsl_rl


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class World:
    """Overwrites its buffers, and starts a row again when it ends. Row r lasts 2 + r % 3 steps."""

    def __init__(self, size=None, device="cpu"):
        self.size, self.device, self.counts, self.steps = size, device, [], 0

    def reset(self, count):
        self.counts.append(count)
        self.row = torch.arange(self.size or count, device=self.device)
        self.x, self.time = torch.ones(len(self.row), 1, device=self.device), self.row * 0
        return self, self.x

    def step(self, state, action):
        self.steps += 1
        reward = (self.x * action)[:, 0]
        self.x += 1
        self.time += 1
        done = self.time == 2 + self.row % 3
        self.x[done], self.time[done] = 100, 0
        return state, self.x, reward, done.long(), {"row": self.row}


def stateful(world, **keywords):
    return Simulator(world.reset, world.step, stateful=True, capacity=world.size, **keywords)


@pytest.mark.parametrize("size", [None, 12, 40, 5, 1])
def test_only_the_first_episode_of_a_members_row_counts(size, device):
    world, policy = World(size, device), nn.Linear(1, 1).to(device)
    rollouts, optimizer, _ = make(policy, stateful(world), episodes=2, normalize=False)
    returns = rollouts(population := optimizer.ask())
    n = 2 + rollouts.last.final["row"] % 3
    assert_bits(rollouts.last.lengths, n)
    weight, bias = (x.view(6, 1) for x in population.stack())
    expected = weight * n * (n + 1) * (2 * n + 1) / 6 + bias * n * (n + 1) / 2
    torch.testing.assert_close(returns.float(), expected.mean(1), rtol=1e-5, atol=1e-5)
    assert set(world.counts) == {size or 12} and rollouts.steps == n.sum()
    assert device != "cpu" or world.steps <= 4 * len(world.counts)


def test_members_change_rows_between_generations():
    class Seeding(World):
        def reset(self, count):
            torch.manual_seed(42)
            return super().reset(count)

    rollouts, optimizer, _ = make(nn.Linear(1, 1), stateful(Seeding(8)))
    visits, generations = torch.zeros(6, 8), 160
    for _ in range(generations):
        optimizer.tell(rollouts(optimizer.ask()))
        rows = rollouts.last.final["row"][:, 0]
        assert len(rows.unique()) == 6
        visits[range(6), rows] += 1
    error = (generations / 8 * 7 / 8) ** 0.5
    assert (visits - generations / 8).abs().max() < SIGMAS * error


def test_held_out_episodes_and_matrices_repeat():
    rollouts = Rollouts(stateful(World(16)), nn.Linear(1, 1))
    assert_bits(rollouts.play(20), rollouts.play(20))
    torch.testing.assert_close(rollouts.record(20).rewards.sum(1), rollouts.play(20)[0].float())
    assert rollouts.record(20).observations[:, :2, 0].tolist() == [[1, 2]] * 20
    weights = torch.randn(20, 2)
    assert_bits(rollouts(weights, seed=1), rollouts(weights, seed=1))
    assert rollouts.export().act(torch.ones(3, 1)).shape == (3, 1)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("keeps_state", [False, True])
@pytest.mark.parametrize("size", [None, 3, 6, 8])
def test_without_the_keyword_the_error_names_it(size, keeps_state, compile):
    world = World(size)

    def reset(count):
        state, observation = world.reset(count)
        return state if keeps_state else None, observation

    rollouts, optimizer, _ = make(nn.Linear(1, 1), Simulator(reset, world.step), compile=compile)
    with pytest.raises((TypeError, ValueError), match="stateful=True"):
        rollouts(optimizer.ask())


def test_another_error_in_the_first_step_is_left_as_it_is():
    simulator = Simulator(lambda n: (None, torch.ones(n, 1)), lambda state, action: 1 / 0)
    rollouts, optimizer, _ = make(nn.Linear(1, 1), simulator)
    with pytest.raises(ZeroDivisionError):
        rollouts(optimizer.ask())


def test_what_a_stateful_simulator_cannot_do_is_said():
    world, policy = World(8), nn.Linear(1, 1)
    with pytest.raises(ValueError, match="shared_starts is True"):
        Rollouts(stateful(world), policy, shared_starts=True)
    with pytest.raises(ValueError, match=r"reset\(20\).*\[8, 1\].*capacity"):
        Rollouts(Simulator(world.reset, world.step, stateful=True), policy).play()
    with pytest.raises(TypeError, match="stateful=True"):
        Rollouts(world, policy)
    with pytest.warns(RuntimeWarning, match="stateful simulator cannot be traced"):
        Rollouts(stateful(world), policy, compile=True).play()


@pytest.mark.parametrize("nonfinite", ["raise", "worst"])
def test_a_row_that_diverges_follows_nonfinite(nonfinite):
    class Diverging(World):
        def step(self, state, action):
            result = super().step(state, action)
            self.x[2] = torch.inf
            return result

    rollouts, optimizer, _ = make(nn.Linear(1, 1), stateful(Diverging(6)), nonfinite)
    returns = rollouts(optimizer.ask())
    assert_bits(returns.isnan(), rollouts.last.final["row"][:, 0] == 2)
    assert (rollouts.steps == 0) == (nonfinite == "raise")
    assert rollouts.export().scale.isfinite().all()


@torch.no_grad()
def plain_loop(population, policy, rows, observation, step, steps):
    """Member i plays in row rows[i], with a copy of the policy that has its weights."""
    copies = [copy.deepcopy(policy) for _ in rows]
    for i, member in enumerate(copies):
        zogx.set_flat_params(member, zogx.flatten(x[i] for x in population.stack()))
    by_row = [copies[i] for i in rows.argsort()]
    returns, alive = 0, True
    for _ in range(steps):
        actions = torch.cat([member(x[None]) for member, x in zip(by_row, observation)])
        observation, reward, done = step(actions)
        returns, alive = returns + reward * alive, alive & (done == 0)
    return returns[rows].double()


@pytest.mark.slow
def test_vmas_gives_the_returns_of_a_plain_loop():
    import vmas

    env = vmas.make_env("navigation", num_envs=6, n_agents=2, max_steps=12)

    def reset(count):
        return None, torch.stack(env.reset(seed=3), 1)

    def step(state, action):
        observations, rewards, done, _ = env.step(action.unbind(1))
        return None, torch.stack(observations, 1), sum(rewards), done, {"row": torch.arange(6)}

    policy = nn.Sequential(nn.Linear(env.observation_space[0].shape[0], 2), nn.Tanh())
    simulator = Simulator(reset, step, stateful=True, capacity=6)
    rollouts, optimizer, _ = make(policy, simulator, normalize=False)
    returns = rollouts(population := optimizer.ask())
    rows = rollouts.last.final["row"][:, 0]
    expected = plain_loop(population, policy, rows, reset(6)[1], lambda x: step(0, x)[1:4], 12)
    torch.testing.assert_close(returns, expected, rtol=1e-4, atol=1e-5)
    assert len(returns.unique()) == 6


def vec_env(groups=("policy", "critic"), has_reset=False):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Reach(VecEnv):
        """Each row has its own gain. The last group is privileged, and is NaN here."""

        num_envs, num_actions, max_episode_length, device, cfg = 6, 2, 5, "cpu", None

        def __init__(self):
            self.x, self.episode_length_buf = torch.randn(6, 2), torch.arange(6) % 5
            self.first_actions = None

        def get_observations(self):
            values = {name: self.x + i for i, name in enumerate(groups[:-1])}
            return TensorDict({**values, groups[-1]: self.x * torch.nan}, [6])

        def step(self, actions):
            if not self.episode_length_buf.any() and self.first_actions is None:
                self.first_actions = actions
            self.x = self.x + torch.linspace(0.1, 0.6, 6)[:, None] * actions
            self.episode_length_buf += 1
            reward = -self.x.square().sum(1)
            done = (self.episode_length_buf >= self.max_episode_length) | (reward < -3)
            self.x[done], self.episode_length_buf[done] = 1, 0
            return self.get_observations(), reward, done.long(), {"log": {"/x": 0.0}}

    class WithReset(Reach):
        def reset(self):
            self.x[:], self.episode_length_buf[:] = 1, 0

    return WithReset() if has_reset else Reach()


@pytest.mark.slow
@pytest.mark.parametrize("has_reset", [False, True])
@pytest.mark.parametrize(
    ("groups", "chosen"),
    [(("policy", "critic"), None), (("actor", "policy"), None), (("a", "b", "policy"), ["b", "a"])],
)
def test_rsl_rl_gives_the_returns_of_a_plain_loop_without_privileges(groups, chosen, has_reset):
    env, names = vec_env(groups, has_reset), chosen or groups[:1]
    policy = nn.Linear(2 * len(names), 2)
    with torch.inference_mode():  # as after training by PPO
        env.x = env.x + 0
    rollouts, optimizer, _ = make(policy, rsl_rl.simulator(env, chosen), normalize=False)
    returns = rollouts(population := optimizer.ask())

    def seen(observations):
        return torch.cat([observations[name] for name in names], 1)

    def step(actions):
        observations, reward, done, _ = other.step(actions)
        return seen(observations), reward, done

    (other := vec_env(groups, has_reset=True)).reset()
    first, (weight, bias) = seen(other.get_observations()), population.stack()
    rows = torch.cdist(weight @ first[0] + bias, env.first_actions).argmin(1)
    torch.testing.assert_close(returns, plain_loop(population, policy, rows, first, step, 5))


@pytest.mark.slow
def test_rsl_rl_guesses_no_group_and_no_reset():
    with pytest.raises(ValueError, match=r"\['policy'\], but .* \['student', 'teacher'\]"):
        rsl_rl.simulator(vec_env(("student", "teacher")))
    with pytest.raises(TypeError, match="pass a list"):
        rsl_rl.simulator(vec_env(), "policy")
    with pytest.raises(TypeError, match="pass a VecEnv"):
        rsl_rl.simulator(World())
    simulator = rsl_rl.simulator(env := vec_env())
    env.step = lambda actions: (env.get_observations(), actions[:, 0], torch.zeros(6), {})
    with pytest.raises(ValueError, match=r"give it a reset\(\)"):
        Rollouts(simulator, nn.Linear(2, 2)).play()


@pytest.mark.slow
def test_a_tensordict_is_taken_as_a_dict():
    class Policy(nn.Linear):
        def forward(self, observation):
            return super().forward(observation["policy"])

    env = vec_env(has_reset=True)
    simulator = Simulator(
        lambda count: (env.reset(), env.get_observations().select("policy")),
        lambda state, action: (None, (x := env.step(action))[0].select("policy"), x[1], x[2]),
        stateful=True,
        capacity=6,
    )
    rollouts = Rollouts(simulator, Policy(2, 2))
    assert [len(rollouts.play(count)[0]) for count in (6, 4, 9)] == [6, 4, 9]
