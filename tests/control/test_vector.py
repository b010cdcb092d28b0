"""Rollouts on real vector environments, against single ones and a loop by hand."""

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from zogx.integrations.gymnasium import Rollouts

gym = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def generations(env, device="cpu", sizes=(4, 2), **keywords):
    """Everything that two generations of six members give."""
    torch.manual_seed(0)
    rollouts = Rollouts(env, policy := nn.Linear(*sizes).to(device), **keywords)
    optimizer = zogx.optim.SGD(policy.parameters(), 0.1, sigma=0.3, num_samples=3, maximize=True)
    found = []
    for _ in range(2):
        optimizer.tell(returns := rollouts(optimizer.ask()))
        found.append(returns)
    return found, rollouts.state_dict(), rollouts.play(5)


def assert_as_single_environments(env, **keywords):
    found, expected = generations(env, **keywords), generations("CartPole-v1", **keywords)
    torch.testing.assert_close(found, expected, check_device=False)
    assert len(expected[0][1].unique()) > 2


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize(("rows", "episodes"), [(6, 1), (4, 1), (7, 2), (2, 3), (20, 2)])
def test_any_number_of_rows_in_any_mode_plays_as_single_environments(mode, rows, episodes):
    env = gym.make_vec("CartPole-v1", rows, "sync", {"autoreset_mode": mode})
    assert_as_single_environments(env, episodes=episodes, max_steps=40)


def test_a_function_may_make_it_and_only_then_is_it_closed():
    made = []

    def make():
        made.append(gym.make_vec("CartPole-v1", 4, "sync"))
        return made[-1]

    rollouts = Rollouts(make, policy := nn.Linear(4, 2))
    first = rollouts.evaluate(5)
    rollouts.close()
    assert rollouts.evaluate(5) == first and [env.closed for env in made] == [True, False]
    Rollouts(made[1], policy).close()
    assert not made[1].closed


def test_subprocesses():
    env = gym.make_vec("CartPole-v1", 2, "async")
    assert_as_single_environments(env, max_steps=30)
    env.close()


def test_torch_arrays_stay_on_their_device(device):
    pytest.importorskip("array_api_compat")
    env = gym.wrappers.vector.NumpyToTorch(gym.make_vec("CartPole-v1", 4, "sync"), device)
    assert_as_single_environments(env, device=device, max_steps=40)
    assert generations(env, device, max_steps=5)[0][0].device.type == device.type
    action = Rollouts(env, nn.Linear(4, 2).to(device)).export().act(env.reset()[0])
    assert (action.device.type, action.shape) == (device.type, (4,))


def assert_as_by_hand(make, to_tensor, to_array):
    """For an environment that takes one seed for all of its rows."""
    rollouts = Rollouts(make, policy := nn.Linear(4, 2), max_steps=60)
    optimizer = zogx.optim.SGD(policy.parameters(), 0.1, sigma=0.5, num_samples=3, maximize=True)
    returns = rollouts(population := optimizer.ask())
    observation, _ = (env := make()).reset(seed=population.seed % 2**32)
    (weights, biases), alive, lengths = population.stack(), np.ones(6, bool), np.zeros(6)
    for _ in range(60):
        scores = torch.einsum("moi,mi->mo", weights, to_tensor(observation)) + biases
        observation, reward, terminated, _, _ = env.step(to_array(scores.argmax(1).numpy()))
        lengths += alive * np.asarray(reward)
        alive &= ~np.asarray(terminated)
    assert returns.tolist() == lengths.tolist() and len(set(lengths)) > 1
    return rollouts


def test_gymnasiums_own_vectorised_cartpole():
    rollouts = assert_as_by_hand(
        lambda: gym.make_vec("CartPole-v1", 6), torch.from_numpy, np.asarray
    )
    assert rollouts.steps > 6 * 8


@pytest.mark.slow
def test_jax_arrays_cross_by_dlpack():
    import jax

    def make():
        env = gym.make_vec("phys2d/CartPole-v1", 6)
        step = env.step
        env.step = lambda action: kinds.append(isinstance(action, jax.Array)) or step(action)
        return env

    kinds = []
    rollouts = assert_as_by_hand(make, torch.from_dlpack, jax.numpy.asarray)
    assert all(kinds) and isinstance(rollouts.export().act(make().reset()[0]), jax.Array)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")
def test_envpool_learns_cartpole():
    import envpool

    env = envpool.make("CartPole-v1", env_type="gymnasium", num_envs=12, seed=0, num_threads=1)
    rollouts = Rollouts(env, policy := nn.Linear(4, 2), max_steps=100)
    optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.5, num_samples=20, maximize=True)
    for _ in range(25):
        optimizer.tell(rollouts(optimizer.ask()))
    assert rollouts.evaluate() > 90


def test_its_own_limit_counts_and_not_the_registered_one():
    env = gym.make_vec("Pendulum-v1", 2, max_episode_steps=300)
    assert Rollouts(env, nn.Linear(3, 1)).play(2)[1].tolist() == [300, 300]


def test_a_column_of_rewards_and_flags_gives_each_row_its_own():
    class Columns(gym.vector.VectorWrapper):
        def step(self, actions):
            observation, reward, terminated, truncated, info = self.env.step(actions)
            return observation, reward[:, None], terminated[:, None], truncated, info

    env, policy = gym.make_vec("CartPole-v1", 3, "sync"), nn.Linear(4, 2)
    torch.testing.assert_close(*(Rollouts(x, policy).play(5) for x in (env, Columns(env))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")
def test_envpools_own_limit_holds():
    import envpool

    env = envpool.make("Pendulum-v1", env_type="gymnasium", num_envs=2, max_episode_steps=10_050)
    assert Rollouts(env, nn.Linear(3, 1)).play(2)[1].tolist() == [10_050] * 2
