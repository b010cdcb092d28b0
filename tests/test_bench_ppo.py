"""The race with PPO: its clock, its scores and its rule, and the environments that PPO gets."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from bench.results import ppo, ppo_search
from examples import legged
from tests.helpers import SIGMAS
from zogx.control import Simulator


@pytest.fixture
def peer():
    from bench.peers import ppo

    return ppo


def test_the_clock_counts_a_compilers_time():
    before = ppo.cpu_seconds()
    code = "import time\nwhile time.process_time() < 0.2: pass"
    subprocess.run([sys.executable, "-S", "-c", code], check=True)
    assert ppo.cpu_seconds() - before > 0.19


def test_the_policy_is_copied_with_the_clock_stopped(monkeypatch):
    clock, policy = [0.0], nn.Linear(1, 1)

    def slow_export():
        clock[0] += 100
        return policy

    def training():
        while True:
            clock[0] += 1
            nn.init.constant_(policy.bias, clock[0] % 100)
            yield slow_export

    monkeypatch.setattr(ppo, "cpu_seconds", lambda: clock[0])
    copies = ppo.copies_on_the_way(training(), seconds=6, gap=2)
    assert [(seconds, copy.bias.item()) for seconds, copy in copies] == [
        (seconds, seconds) for seconds in (1, 3, 5, 6)
    ]


def test_each_policy_is_scored_with_its_own_weights():
    def step(x, action):
        return x, x, action[:, 0], x[:, 0] < 0

    simulator = Simulator(lambda count: (torch.ones(count, 1),) * 2, step, max_steps=3)
    policies = [nn.Linear(1, 1) for _ in range(3)]
    expected = [3 * (policy.weight + policy.bias).item() for policy in policies]
    found = ppo.scores(ppo.Task(lambda: simulator, 1, seconds=1), policies)
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_weaker_side_sets_the_target_and_each_side_gets_its_quickest():
    runs = {
        "strong": [("late", [[(1, 0), (9, 500)]]), ("early", [[(2, 101), (9, 120)]])],
        "weak": [
            ("lucky once", [[(1, 120), (9, 120)], [(1, 0), (9, 0)]]),
            ("steady", [[(1, 0), (8, 105), (9, 90)], [(1, 0), (9, 115)]]),
        ],
    }
    chosen = ppo_search.decide(10, runs)
    assert chosen["best"] == {"strong": 500, "weak": 110} and chosen["target"] == 100
    assert chosen["settings"] == {"strong": "early", "weak": "steady"}


@pytest.mark.parametrize("name", ppo.TASKS)
def test_the_stored_settings_are_among_those_of_the_search(name):
    stored = json.loads(ppo.CHOSEN.read_text())[name]["settings"]
    for who in ppo.TASKS[name].contenders:
        values = ppo_search.values_of(name, who)
        for settings in (stored[who], ppo_search.first_of(name, who)):
            assert settings.keys() == values.keys()
            assert all(value in values[key] for key, value in settings.items())


@pytest.mark.slow
def test_a_row_restarts_from_a_new_start_when_it_ends_or_runs_out_of_time(peer):
    def reset(count):
        state = {"start": torch.rand(count, dtype=torch.float64), "age": torch.zeros(count)}
        return state, torch.stack(list(state.values()), 1)

    def step(state, action):
        state = state | {"age": state["age"] + 1}
        return state, torch.stack(list(state.values()), 1), state["age"], action[:, 0] > 0

    environments = peer.TorchEnvironments(Simulator(reset, step, actions=1, max_steps=3), 4)
    environments.ages.zero_()
    starts = environments.observe()[:, 0].tolist()
    for _ in range(50):
        before, action = environments.observe(), torch.randn(4, 1) - 0.5
        kept, done, is_old = before.clone(), action[:, 0] > 0, before[:, 1] == 2
        reward, ended, timed_out = environments.step(action)
        after = environments.observe()
        assert before.equal(kept) and reward.equal(before[:, 1].float() + 1)
        assert ended.equal(done | is_old) and timed_out.equal(is_old & ~done)
        assert after[:, 1].equal((before[:, 1] + 1) * ~ended)
        assert after[~ended, 0].equal(before[~ended, 0])
        starts += after[ended, 0].tolist()
    assert len(set(starts)) == len(starts) > 64


@pytest.mark.slow
def test_ppos_robot_is_the_one_that_zogx_plays(peer, monkeypatch):
    def reset(data):
        data.qpos[:, 7:] += 0.1
        data.qvel += 0.2

    monkeypatch.setattr(legged, "reset", reset)
    simulator, environments = legged.simulator(), ppo.environments_for(ppo.TASKS["legged"], 3)
    for _ in range(2):  # the second episode follows a time-out
        state, observation = simulator.reset(3)
        environments.ages.fill_(legged.MAX_STEPS - 5)
        for _ in range(5):
            torch.testing.assert_close(environments.observe(), observation)
            action = 0.2 * torch.randn(3, legged.ACTIONS)
            state, observation, reward, *_ = simulator.step(state, action)
            torch.testing.assert_close(environments.step(action)[0], reward)


@pytest.mark.slow
def test_choices_are_torchs_categorical_distributions(peer):
    count, choices = 20_000, peer.Choices(15, options=5)
    logits = torch.randn(2, 1, 15).repeat(1, count, 1)
    old, new = (torch.distributions.OneHotCategorical(logits=x.view(-1, 3, 5)) for x in logits)
    choices.update(logits[0])
    sample, old_params = choices.sample(), choices.params
    error = (old.variance[0] / count).sqrt()
    assert ((sample.view(-1, 3, 5).mean(0) - old.mean[0]).abs() < SIGMAS * error).all()
    torch.testing.assert_close(choices.log_prob(sample), old.log_prob(sample.view(-1, 3, 5)).sum(1))
    torch.testing.assert_close(choices.entropy, old.entropy().sum(1))
    choices.update(logits[1])
    expected = torch.distributions.kl_divergence(old, new).sum(1)
    torch.testing.assert_close(choices.kl_divergence(old_params, choices.params), expected)


@pytest.mark.slow
@pytest.mark.parametrize("who", ppo.TASKS["warehouse"].contenders)
def test_each_side_learns_the_warehouse_with_its_stored_settings(who):
    task, chosen = ppo.TASKS["warehouse"], json.loads(ppo.CHOSEN.read_text())["warehouse"]
    training = ppo.CONTENDERS[who](task._replace(seconds=1e9), chosen["settings"][who])
    for _ in range(60):
        policy = next(training)
    assert ppo.scores(task, [policy()])[0] > (chosen["idle"] + chosen["target"]) / 2


@pytest.mark.slow
def test_evosax_learns_on_physics_that_carry_over_to_the_torch_swingup():
    task, chosen = ppo.TASKS["swingup"], json.loads(ppo.CHOSEN.read_text())["swingup"]
    torch.manual_seed(0)
    training = ppo.evosax(task, ppo_search.first_of("swingup", ppo.EVOSAX))
    for _ in range(200):
        policy = next(training)
    assert ppo.scores(task, [policy()])[0] > (chosen["idle"] + chosen["target"]) / 2
