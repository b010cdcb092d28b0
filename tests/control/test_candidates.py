"""rollouts(weights): a matrix with a row for each candidate."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.control.common import Recurrent, make, noisy_step, one_episode, perceptron, reset, step
from tests.helpers import assert_bits
from zogx.control import Rollouts, Simulator, swingup

both_ways = pytest.mark.parametrize("compile", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix_for(policy, count=5):
    flat = zogx.get_flat_params(policy)
    return flat + 0.2 * torch.randn(count, len(flat), device=flat.device)


def by_hand(policy, weights, first, shift=0, scale=1):
    """Each candidate alone, in a copy of the policy, from the first candidate's starts."""
    policy, episodes, returns = copy.deepcopy(policy), len(first["x"]) // len(weights), []
    for row in weights:
        zogx.set_flat_params(policy, row)
        starts = ({k: x[e : e + 1] for k, x in first.items()} for e in range(episodes))
        returns.append(np.mean([one_episode(policy, x, shift, scale)[0] for x in starts]))
    return returns


def frozen():
    return perceptron().requires_grad_(False)


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(3, 2))


def transposed():
    policy = perceptron()
    policy[0].weight.data = policy[0].weight.data.T.contiguous().T
    return policy


@both_ways
@pytest.mark.parametrize("build", [perceptron, Recurrent, frozen, tied, transposed])
def test_each_row_plays_as_it_would_alone(build, compile, device):
    policy = build().to(device)
    simulator = make(nn.Linear(1, 1))[2]
    rollouts = Rollouts(simulator, policy, episodes=3, compile=compile)
    before = zogx.get_flat_params(policy)
    for count in (5, 1, 2):
        returns = rollouts(weights := matrix_for(policy, count))
        expected = by_hand(policy, weights, simulator.firsts[-1])
        np.testing.assert_allclose(returns.cpu(), expected, rtol=1e-4, atol=1e-4)
        assert returns.device == weights.device and rollouts.last.lengths.shape == (count, 3)
    assert_bits(zogx.get_flat_params(policy), before)
    assert rollouts.compiled == compile


@both_ways
def test_it_uses_the_normaliser_and_changes_nothing(compile):
    policy = perceptron()
    policy[0].bias.requires_grad_(False)  # the optimizer leaves it, and a matrix does not
    rollouts, optimizer, simulator = make(policy, compile=compile, alive_bonus=0.5)
    optimizer.tell(rollouts(optimizer.ask()))
    population, state = optimizer.ask(), rollouts.state_dict()
    returns = rollouts(weights := matrix_for(policy))
    export = rollouts.export()
    expected = by_hand(
        policy, weights, simulator.firsts[-1], export.shift.numpy(), export.scale.numpy()
    )
    np.testing.assert_allclose(returns + 0.5 * rollouts.last.lengths[:, 0], expected, atol=1e-4)
    torch.testing.assert_close(rollouts.state_dict(), state, rtol=0, atol=0)

    fresh = Rollouts(simulator, policy, alive_bonus=0.5)
    fresh.load_state_dict(state)
    torch.testing.assert_close(rollouts(population), fresh(population), rtol=1e-4, atol=1e-4)


def test_rows_that_cannot_be_batched_play_one_at_a_time():
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.weight.norm()

    rollouts, _, simulator = make(policy := Centred(3, 2))
    before = zogx.get_flat_params(policy)
    with pytest.warns(RuntimeWarning, match="one at a time") as caught:
        returns = rollouts(weights := matrix_for(policy))
    first = {key: x.repeat_interleave(5, 0) for key, x in simulator.firsts[-1].items()}
    np.testing.assert_allclose(returns, by_hand(policy, weights, first), atol=1e-4)
    assert_bits(zogx.get_flat_params(policy), before)
    assert caught[0].filename == __file__


def test_a_first_matrix_of_zeros_hides_no_policy_that_mixes_its_rows():
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    rollouts = Rollouts(Simulator(reset, step), policy := Mixing(3, 2), episodes=3)
    with pytest.warns(RuntimeWarning, match="one at a time"):
        rollouts(torch.zeros(4, 8))
    weights = matrix_for(policy)
    assert_bits(rollouts(weights, 0), torch.cat([rollouts(row[None], 0) for row in weights]))


@both_ways
def test_the_seed_picks_the_starts_and_the_noise_of_all_rows(compile):
    policy = perceptron()
    simulator = Simulator(reset, noisy_step)
    rollouts = Rollouts(simulator, policy, episodes=4, max_steps=6, compile=compile)
    weights = matrix_for(policy, 3)[[0, 1, 2, 0]]
    returns = rollouts(weights, seed=7)
    assert returns[0] == returns[3] and len(returns.unique()) == 3
    seventh = rollouts.last.returns[0]
    torch.testing.assert_close(rollouts(weights[1:3], 7), returns[1:3], rtol=1e-5, atol=0)
    rollouts(weights, seed=8)
    assert not torch.isin(rollouts.last.returns[0], seventh).any()
    assert rollouts(weights)[0] != rollouts(weights)[0]
    draws = [(torch.manual_seed(1), rollouts(weights))[1] for _ in range(2)]
    assert_bits(*draws)


def test_the_returns_are_of_the_weights_kind():
    rollouts, _, _ = make(policy := perceptron())
    weights = matrix_for(policy)
    expected, array = rollouts(weights, 0), weights.double().numpy()
    locked = array.copy()
    locked.flags.writeable = False
    for given in (array, locked, np.asfortranarray(array), list(array), array.tolist()):
        returns = rollouts(given, 0)
        assert type(returns) is np.ndarray
        np.testing.assert_array_equal(returns, expected)
    np.testing.assert_allclose(rollouts(array[::-1], 0)[::-1], expected, rtol=1e-6)
    for given in (list(weights), weights.clone().requires_grad_()):
        assert_bits(rollouts(given, 0), expected)
    assert rollouts(array[:0]).shape == (0,) and rollouts.last.lengths.shape == (0, 1)


@both_ways
def test_a_candidate_that_diverges_gets_nan(compile):
    rollouts, _, _ = make(policy := perceptron(), compile=compile)
    weights = matrix_for(policy)
    expected = rollouts(weights, 0)
    weights[1], weights[3, -1] = 1e30, torch.nan
    expected[[1, 3]] = torch.nan
    torch.testing.assert_close(rollouts(weights, 0), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (torch.zeros(4, 9), ValueError, r"shape \[4, 9\].* 8 parameter.*\[candidates, 8\]"),
        (np.zeros(8), ValueError, r"shape \[8\]"),
        (np.zeros((2, 8, 1)), ValueError, r"shape \[2, 8, 1\]"),
        ([np.zeros(8), np.zeros(7)], ValueError, "row 1 of weights has 7"),
        (np.zeros((2, 8), complex), TypeError, "complex128"),
        (None, TypeError, "optimizer.ask.*or a matrix"),
        ("weights", TypeError, "optimizer.ask.*or a matrix"),
    ],
)
def test_a_matrix_that_does_not_fit_is_refused(weights, error, message):
    rollouts, _, simulator = make(nn.Linear(3, 2))
    with pytest.raises(error, match=message):
        rollouts(weights)
    assert rollouts.last is None and not simulator.firsts


def test_a_seed_is_only_for_a_matrix():
    rollouts, optimizer, _ = make(nn.Linear(3, 2))
    with pytest.raises(ValueError, match="seed is 1, but a population"):
        rollouts(optimizer.ask(), seed=1)
    with pytest.raises(ValueError, match="seed"):
        rollouts(torch.zeros(2, 8), seed=-1)


def test_it_pickles_after_a_matrix():
    rollouts = Rollouts(Simulator(reset, step), policy := perceptron())
    returns = rollouts(weights := matrix_for(policy), 3)
    assert_bits(pickle.loads(pickle.dumps(rollouts))(weights, 3), returns)


def test_a_search_trains_through_the_kernel():
    rollouts = Rollouts(swingup(), policy := nn.Linear(5, 1), episodes=4, compile=True)
    before = rollouts.evaluate()
    search = zogx.Search(zogx.get_flat_params(policy), sigma=1.0, max_evaluations=1000, seed=0)
    while not search.done:
        search.tell(-rollouts(search.ask(), seed=0))
    zogx.set_flat_params(policy, search.result.x)
    assert rollouts.compiled and rollouts.evaluate() > before + 20
