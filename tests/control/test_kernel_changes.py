"""The kernel follows what the user changes in the step or the policy between generations."""

import os

import pytest
import torch
from torch import nn

import zogx
from tests.control import common
from tests.control.common import Recording, make
from zogx.control import Rollouts, Simulator

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


STRENGTH = 1.0


class Wind:
    """A simulator that reads what its owner changes between generations, and never ends."""

    gusts = 0.0

    def __init__(self, device):
        self.number, self.tensor = 0.0, torch.zeros((), device=device)
        self.table, self.order = torch.ones(2, device=device), torch.arange(2, device=device)
        self.settings = {"drag": [0.8], "calm": False}

    def step(self, state, action):
        push = (self.table * 2).sqrt() * float(self.tensor) + self.number + self.gusts + self.tensor
        action = action[:, self.order] * (0.3 * STRENGTH)
        x = self.settings["drag"][0] * state["x"] + (
            action if self.settings["calm"] else action + push
        )
        state = {"x": x, "left": state["left"]}
        return state, common.observed(state), -x.square().sum(1), state["left"] < 0


CHANGES = {
    "a number": lambda wind, _: setattr(wind, "number", wind.number + 0.1),
    "a global": lambda _, patch: patch.setitem(globals(), "STRENGTH", STRENGTH * 0.9),
    "a class": lambda _, patch: patch.setattr(Wind, "gusts", Wind.gusts + 0.1),
    "a list": lambda wind, _: wind.settings["drag"].insert(0, wind.settings["drag"][0] * 0.9),
    "a flag": lambda wind, _: wind.settings.update(calm=not wind.settings["calm"]),
    "a new tensor": lambda wind, _: setattr(wind, "tensor", wind.tensor + 0.1),
    "a tensor in place": lambda wind, _: wind.tensor.add_(0.1),
    "a tensor's data": lambda wind, _: wind.table.data.mul_(1.5),
    "an index": lambda wind, _: wind.order.copy_(wind.order.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_generations_is_picked_up(device, change, monkeypatch, compilations):
    (wind := Wind(device)).tensor += 0.2
    policy, simulator = nn.Linear(3, 2).to(device), Recording(step=wind.step, max_steps=6)
    ours, eager = (make(policy, simulator, normalize=False, compile=c) for c in (True, False))
    population, last = ours[1].ask(), 0
    for _ in range(3):
        for _ in range(2):
            returns = ours[0](population)
            torch.testing.assert_close(returns, eager[0](population), rtol=1e-4, atol=1e-4)
        assert (returns - last).abs().min() > 1e-3
        last = returns
        CHANGES[change](wind, monkeypatch)
    assert len(compilations) <= (3 if change == "a flag" else 2)


def test_a_number_from_outside_of_python_is_picked_up(tmp_path, monkeypatch):
    def from_file(x, y):
        return (x, y), x * float(file.read_text())

    def from_environment(x, y):
        return (x, y), x * float(os.getenv("ZOGX_TEST_NUMBER"))

    file = tmp_path / "number"
    for step in (from_file, from_environment):
        rollouts, optimizer, _ = make(nn.Linear(1, 1), common.two_numbers(step, 3), compile=True)
        for number in (2, 2, 2, 3, 5):
            file.write_text(str(number)), monkeypatch.setenv("ZOGX_TEST_NUMBER", str(number))
            assert rollouts(optimizer.ask()).tolist() == [3 * number] * 6


def test_a_policy_that_is_changed_is_traced_again():
    policy = nn.Sequential(nn.Linear(3, 2))
    ours, eager = (make(policy, normalize=False, compile=c)[0] for c in (True, False))
    for change in (
        lambda: None,
        lambda: policy.append(nn.Tanh()),
        lambda: policy[0].bias.requires_grad_(False).add_(1),
        lambda: policy[0].bias.add_(1),
        lambda: policy.__setitem__(0, nn.Linear(3, 2)),
        lambda: policy[0].register_forward_hook(lambda *given: given[2] * 2),
        policy.double,
    ):
        change()
        population = zogx.optim.SGD(policy.parameters(), 0.1, sigma=0.1, maximize=True).ask()
        found, expected = ([own(population), *own.play(3)] for own in (ours, eager))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_simulator_that_reads_the_weights_gets_each_members_own():
    policy = nn.Linear(1, 1)
    simulator = common.two_numbers(lambda x, y: ((x, y), x * policy.weight.sum()), 3)
    rollouts, optimizer, _ = make(policy, simulator, compile=True)
    for _ in range(2):
        returns = rollouts(population := optimizer.ask())
        torch.testing.assert_close(returns.float(), 3 * population.stack()[0].sum((1, 2)))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("episodes", [2, 3])
def test_a_goal_that_reset_keeps_is_that_of_the_episodes(compile, episodes):
    class Seeker:
        def reset(self, count):
            self.goal = torch.randn(2)
            return None, self.goal.expand(count, 2)

        def step(self, state, action):
            error = (action - self.goal).square().sum(1)
            return None, self.goal.expand_as(action), -error, error < 0

    seeker, policy = Seeker(), nn.Linear(2, 2, bias=False)
    nn.init.eye_(policy.weight)
    simulator = Simulator(seeker.reset, seeker.step, max_steps=5)
    keywords = {"normalize": False, "shared_starts": True, "episodes": episodes, "compile": compile}
    rollouts = Rollouts(simulator, policy, **keywords)
    optimizer = zogx.optim.SGD(policy.parameters(), 0.0, sigma=1e-5, num_samples=2, maximize=True)
    for _ in range(3):
        assert rollouts.evaluate(episodes) == 0
        assert optimizer.tell(rollouts(optimizer.ask())).abs() < 1e-6


def test_a_step_may_read_its_own_rollouts():
    def step(x, y):
        return (x, y), x * rollouts.steps

    rollouts, optimizer, _ = make(nn.Linear(1, 1), common.two_numbers(step, 3), compile=True)
    assert [rollouts(optimizer.ask())[0] for _ in range(4)] == [0, 54, 108, 162]
