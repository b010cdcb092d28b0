"""compile=True plays in a kernel, and gives the eager loop's returns."""

import warnings

import pytest
import torch
from torch import nn

import zogx
from tests.control import common
from tests.control.common import Recording, Recurrent, assert_plays_as_by_hand, make, perceptron
from tests.helpers import assert_bits
from zogx.control import Rollouts, Simulator
from zogx.control.kernel import backends

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Branching(nn.Module):
    """A result with two users, a residual, a gate, a matrix that is used twice, a frozen bias."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 24), nn.Linear(24, 24, bias=False), nn.Linear(24, 2)
        self.matrix, self.norm = nn.Parameter(torch.randn(24, 24) / 5), nn.LayerNorm(24)
        self.c.bias.requires_grad_(False)

    def forward(self, x):
        y = self.a(x)
        z = (y + self.b(y.tanh())).relu()
        z = torch.add(z @ self.matrix, y, alpha=0.5).tanh() @ self.matrix.T
        return self.c(self.norm(z + z) * y.sigmoid())


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.kept = [self.bias]

    def forward(self, x):
        return super().forward(x) + self.kept[0]


def wide():
    hidden = nn.Linear(3, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()
    policy = nn.Sequential(*hidden, nn.Linear(256, 2), nn.Tanh())
    return policy.double()  # random weights of this size would amplify float32's rounding


@pytest.mark.parametrize("policy", [perceptron, Branching, Listed, Recurrent, wide])
def test_each_member_gets_its_own_return(device, policy, compilations):
    simulator = Recording(lambda count: common.reset(count, next(policy().parameters()).dtype))
    keywords = {"generations": 3, "episodes": 3, "simulator": simulator, "compile": True}
    assert_plays_as_by_hand(policy().to(device), **keywords)
    assert len(compilations) == (2 if policy is Recurrent else 1)  # its first step has no state


def test_a_wide_matrix_may_be_computed_from_the_weights():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))
    policy = nn.Sequential(nn.Linear(3, 256), nn.Tanh(), layer, nn.Tanh(), nn.Linear(256, 2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the members play one at a time")
        assert_as_eagerly(policy, Recording(), episodes=4, max_steps=2)


def test_every_instruction_set_gives_them(backend):
    assert_plays_as_by_hand(Branching().to(backend), episodes=2, max_steps=5, compile=True)


def generations(policy, simulator, count=2, pairs=3, **keywords):
    rollouts = Rollouts(simulator, policy, **keywords)
    settings = {"sigma": 0.2, "num_samples": pairs, "maximize": True, "seed": 1}
    optimizer, found = zogx.optim.SGD(policy.parameters(), 0.0, **settings), []
    for _ in range(count):
        optimizer.tell(returns := rollouts(optimizer.ask()))
        found.append(returns)
    assert rollouts.compiled == keywords["compile"]
    return [*found, *rollouts.play(5), rollouts.state_dict()["moments"]]


def assert_as_eagerly(policy, simulator, **keywords):
    found, expected = (generations(policy, simulator, compile=c, **keywords) for c in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("pairs", "episodes"), [(1, 1), (9, 1), (1, 7), (17, 5)])
def test_members_need_not_fill_a_vector(device, pairs, episodes):
    assert_as_eagerly(perceptron().to(device), Recording(), pairs=pairs, episodes=episodes)


@pytest.mark.parametrize("max_steps", [1, 2])
def test_a_recurrent_policy_plays_very_short_episodes(device, max_steps):
    assert_as_eagerly(Recurrent(nn.GRUCell).to(device), Recording(), max_steps=max_steps)


def test_a_simulator_with_a_capacity_is_played_in_several_batches():
    (simulator := Recording()).capacity = 8
    assert_as_eagerly(perceptron(), simulator, pairs=5, episodes=3)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: zogx.optim.SGD(p, 0.1, sigma=0.1, num_samples=3, low_rank=1, maximize=True),
        lambda p: zogx.optim.SGD(p, 0.1, sigma=0.1, num_samples=4, method="forward", maximize=True),
        lambda p: zogx.optim.SNES(p, sigma=0.3, bounds=(-0.5, 0.5), maximize=True),
        lambda p: zogx.optim.CMA(list(p)[-2:], sigma=0.1, maximize=True),
    ],
)
def test_the_members_are_those_of_any_optimizer(optimizer):
    population = optimizer((policy := perceptron()).parameters()).ask()
    found, expected = (Rollouts(Recording(), policy, compile=c)(population) for c in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_generation_is_one_launch_and_calls_no_step(device, launches):
    rollouts, optimizer, _ = make(perceptron().to(device), episodes=2, max_steps=9, compile=True)
    for _ in range(4):
        optimizer.tell(rollouts(optimizer.ask()))
    launches.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rollouts(optimizer.ask())
    assert len(launches) == 1 and "aten::tanh" not in {e.key for e in profile.key_averages()}


def test_the_default_device_may_be_a_gpu(cuda):
    with cuda:
        assert_as_eagerly(perceptron(), Recording(step=common.noisy_step, max_steps=5))


def test_a_draw_on_the_host_and_a_solve_work_on_any_device(device):
    def step(state, action):
        matrix = 2 * torch.eye(2, device=device) + action[:, :, None].tanh() / 2
        mean = torch.linalg.solve(matrix, action) + torch.randn((), device="cpu")
        return common.step(state, torch.distributions.Normal(mean, 0.3).sample())

    assert_as_eagerly(perceptron().to(device), Recording(step=step))


def test_held_out_episodes_use_the_same_kernel(device, compilations, launches):
    rollouts, optimizer, _ = make(perceptron().to(device), episodes=2, compile=True)
    rollouts.play(3), rollouts(optimizer.ask())
    launches.clear()
    rollouts.play(50)
    assert (len(compilations), len(launches)) == (1, 1)


def test_threads_and_the_size_of_a_launch_change_no_bit(monkeypatch, launches):
    def run(threads):
        torch.set_num_threads(threads)
        simulator = Recording(step=common.noisy_step, max_steps=40)
        return generations(policy, simulator, pairs=150, episodes=2, compile=True)[:4]

    policy = perceptron()
    assert_bits(expected := run(1), run(2))
    whole = len(launches)
    monkeypatch.setattr(backends.CpuKernel, "work", 1)
    assert_bits(run(1), expected)
    assert len(launches) > 3 * whole


def test_a_resumed_run_has_the_bits_of_a_whole_one(device):
    def run(count, saved=()):
        torch.manual_seed(0)
        policy, simulator = perceptron().to(device), Recording(step=common.noisy_step, max_steps=9)
        rollouts, optimizer, _ = make(policy, simulator, compile=True)
        for part, state in zip((policy, rollouts, optimizer), saved):
            part.load_state_dict(state)
        for _ in range(count):
            optimizer.tell(rollouts(optimizer.ask()))
        return [part.state_dict() for part in (policy, rollouts, optimizer)]

    torch.testing.assert_close(run(2, run(2))[:2], run(4)[:2], rtol=0, atol=0)


def test_tanh_is_within_its_stated_error_and_keeps_nan(backend):
    sizes = torch.cat([torch.linspace(0, 12, 200_001), torch.logspace(-37, 38, 2001)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(backend)
    simulator = Simulator(
        lambda count: (x.repeat(2)[:count], torch.zeros(count, 1)),
        lambda x, action: (x, action, x.tanh(), x == x),
        max_steps=1,
    )
    found = Rollouts(simulator, nn.Linear(1, 1).to(backend), compile=True).play(len(x))[0]
    torch.testing.assert_close(found, x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert found[:-1].abs().max() == 1


def carried(x, previous):
    new = 2 * x - previous
    return (new, x), new


def carried_in_place(x, previous):
    speed = x - previous
    previous.copy_(x)
    x += speed
    return (x, previous), x


@pytest.mark.parametrize("step", [carried, carried_in_place])
@pytest.mark.parametrize("width", [1, 20])
def test_an_old_value_is_carried_forward(step, width):
    assert common.returns_of(step, 10, width).tolist() == [sum(range(2, 12))] * 6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("normalize", [False, True])
def test_a_row_that_is_not_finite_spoils_only_its_member(device, value, normalize):
    def step(state, action):
        state, observation, reward, done = common.step(state, action)
        return state, observation.masked_fill(state["x"][:, :1] > 0.5, value), reward, done

    policy, found = nn.Linear(3, 2).to(device), []
    for compile in (True, False):
        settings = {"normalize": normalize, "compile": compile}
        rollouts, optimizer, _ = make(policy, Recording(step=step), "worst", **settings)
        found.append([rollouts(optimizer.ask()), rollouts.state_dict()["moments"], rollouts.steps])
    assert 0 < found[0][0].isnan().sum() < 6
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_an_endless_episode_is_an_error(device):
    with pytest.raises(ValueError, match=r"10,000 steps.*max_steps"):
        Rollouts(Recording(step=common.noisy_step), perceptron().to(device), compile=True).play()


def test_it_may_be_called_in_inference_mode_and_inside_of_members():
    policy = perceptron()
    ours, eager = (make(policy, compile=c)[0] for c in (True, False))
    population, found = make(policy)[1].ask(), []
    for rollouts in (ours, eager):
        with torch.inference_mode():
            first = rollouts.play()
        with population.members():
            each = rollouts.play(6)
        found.append([first, each, rollouts(population)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert ours.compiled


def test_reset_is_never_asked_for_more_rows_than_the_capacity():
    counts = []
    (simulator := Recording(lambda count: counts.append(count) or common.reset(count))).capacity = 3
    Rollouts(simulator, perceptron()).play(8)
    assert max(counts) == 3


def test_the_kernel_keeps_no_view_of_the_weights():
    """`members()` would warn of one."""
    rollouts, optimizer, _ = make(policy := Branching(), compile=True)
    rollouts(population := optimizer.ask())
    with population.members():
        assert policy(torch.ones(6, 3)).shape == (6, 2)
