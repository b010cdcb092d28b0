"""compile=True: the eager results, from code that is compiled once, or else one warning."""

import pytest
import torch
from torch import nn

from tests.control import common
from tests.control.common import Recording, Recurrent, assert_plays_as_by_hand, make, perceptron
from zogx._control import fusion, replays

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that were compiled. They run as traced, since Inductor takes seconds for each."""
    graphs = []
    monkeypatch.setattr(fusion, "compiled", lambda graph, _: graphs.append(graph) or graph.forward)
    return graphs


def test_inductor_runs_the_whole_policy_as_one_call_of_the_kernel(device):
    assert_plays_as_by_hand(perceptron().to(device), episodes=3, compile=True)
    rollouts, optimizer, _ = make(perceptron().to(device), episodes=3, max_steps=2, compile=True)
    for _ in range(2):  # these also call the policy by itself, to check it
        rollouts(optimizer.ask())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rollouts(optimizer.ask())
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["zogx::layers"] == 2 and not {"aten::bmm", "aten::tanh"} & set(calls)


class Branching(nn.Module):
    """What must not be fused away: a result with two users, a residual, and a gate."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 2)
        self.matrix, self.norm = nn.Parameter(torch.randn(8, 8) / 3), nn.LayerNorm(8)
        self.c.bias.requires_grad_(False)

    def forward(self, x):
        y = self.a(x)
        z = (y + self.b(y.tanh())).relu()
        z = torch.add(z @ self.matrix, y, alpha=0.5).tanh() @ self.matrix.T
        return self.c(self.norm(z + z) * y.sigmoid())


@pytest.mark.parametrize("policy", [Branching, pytest.param(Recurrent, marks=pytest.mark.slow)])
def test_inductor_gives_the_returns_of_other_policies(device, policy):
    assert_plays_as_by_hand(policy().to(device), episodes=2, compile=True)


@pytest.mark.slow
def test_random_draws_are_those_of_the_eager_path(device):
    def step(state, action):
        return common.step(state, action + torch.randn_like(action))

    class Sampling(nn.Sequential):
        def forward(self, x):
            return (mean := super().forward(x)) + torch.randn_like(mean)

    policy, returns = Sampling(nn.Linear(3, 2)).to(device), []
    for compile in (False, True):
        rollouts, optimizer, _ = make(policy, Recording(step=step), episodes=2, compile=compile)
        returns.append([rollouts(optimizer.ask()) for _ in range(2)])
    torch.testing.assert_close(*returns, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("policy", [perceptron, Recurrent, lambda: Recurrent(nn.GRUCell)])
def test_it_compiles_once_for_a_run(compilations, policy):
    assert_plays_as_by_hand(policy(), generations=4, episodes=2, max_steps=7, compile=True)
    assert len(compilations) == 1


def test_each_of_many_runs_is_compiled(compilations):
    for episodes in range(1, 11):  # torch gives up on a function after eight
        rollouts, optimizer, _ = make(nn.Linear(3, 2), episodes=episodes, compile=True)
        rollouts(optimizer.ask())
    assert len(compilations) == 10


class Wind:
    """A simulator that reads what its owner changes between generations, and never ends."""

    def __init__(self, device="cpu"):
        self.number, self.tensor = 0.0, torch.zeros((), device=device)

    def step(self, state, action):
        x = 0.8 * state["x"] + 0.3 * action + self.number + self.tensor
        state = {"x": x, "left": state["left"]}
        return state, common.observed(state), -x.square().sum(1), state["left"] < 0


def generations_in_wind(device, compile):
    torch.manual_seed(0)
    wind, returns = Wind(device), []
    simulator = Recording(step=wind.step, max_steps=150)
    rollouts, optimizer, _ = make(nn.Linear(3, 2).to(device), simulator, compile=compile)
    for change in (
        lambda: None,
        lambda: wind.tensor.add_(0.1),
        lambda: setattr(wind, "tensor", wind.tensor + 0.1),
        lambda: setattr(wind, "number", 0.1),
    ):
        change()
        returns.append(rollouts(optimizer.ask()))
    return returns


@pytest.mark.parametrize("has_graphs", [False, True])
def test_replays_see_what_changed_between_generations(compilations, monkeypatch, has_graphs):
    """On the host, a graph's stand-in calls again what was captured."""
    captures, replayed = [], []

    def capture(work, _):
        captures.append(work)
        return lambda: replayed.append(work())

    monkeypatch.setattr(replays, "has_graphs", lambda _: has_graphs)
    monkeypatch.setattr(replays, "capture", capture)
    found, expected = (generations_in_wind("cpu", compile) for compile in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(compilations) == 2 and replayed == [49] * 12 * has_graphs
    assert len(captures) >= 3 * has_graphs


def test_a_generation_on_a_gpu_is_a_few_replays(cuda, monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(replay(g)))
    found, expected = (generations_in_wind(cuda, compile) for compile in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(replayed) == 4 * 3


def test_a_tensor_that_the_simulator_replaces_at_each_step_is_followed(compilations):
    class Gusts(Wind):
        def step(self, state, action):
            self.tensor = self.tensor + 0.01
            return super().step(state, action)

    policy, returns = nn.Linear(3, 2), []
    for compile in (False, True):
        simulator = Recording(step=Gusts().step, max_steps=20)
        rollouts, optimizer, _ = make(policy, simulator, compile=compile)
        returns.append(rollouts(optimizer.ask()))
    torch.testing.assert_close(*returns, rtol=1e-4, atol=1e-4)


def branching_step(state, action):
    return common.step(state, action if action.isfinite().any() else -action)


def growing_step(state, action):
    new, *rest = common.step(state, action)
    return {**new, "left": new["left"].double()}, *rest


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.kept = [self.bias]

    def forward(self, x):
        return super().forward(x) + self.kept[0]


class Remembering(Recurrent):
    def reset(self):
        self.state = None

    def forward(self, x):
        action, self.state = super().forward(x, self.state)
        return action


@pytest.mark.parametrize(
    ("policy", "step", "reason"),
    [
        (perceptron, branching_step, "[Dd]ata-dependent"),
        (perceptron, growing_step, "changes its shape or dtype"),
        (Listed, common.step, "other than as an attribute"),
        (Remembering, common.step, "keeps its state to itself"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(policy, step, reason):
    with pytest.warns(RuntimeWarning, match=f"eagerly: .*{reason}") as caught:
        assert_plays_as_by_hand(policy(), simulator=Recording(step=step), compile=True)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
