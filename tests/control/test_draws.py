"""Draws in a step come from the counter-based stream, in the kernel and in the eager loop."""

import contextlib
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions, nn

import zogx
from tests import reference
from tests.control import common
from tests.helpers import SIGMAS, assert_bits
from zogx.control import Rollouts, Simulator
from zogx.control.draws import Draws, Probe
from zogx.control.simulator import seed_of_draws

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WEIGHTS = [0.1, 0.0, 0.6, 0.3]


def weights_like(x):
    return x.new_tensor(WEIGHTS).expand(len(x), 4)


def poisson(rate):
    return lambda x: torch.poisson(x * rate), stats.poisson(rate)


# name: a draw for each row of a tensor of ones, and its distribution
DRAWS = {
    "randn_like": (torch.randn_like, stats.norm()),
    "randn": (lambda x: torch.randn(3, len(x), device=x.device)[1], stats.norm()),
    "normal": (lambda x: torch.normal(x, 2 * x), stats.norm(1, 2)),
    "normal of numbers": (lambda x: torch.normal(1, 2, x.shape, device=x.device), stats.norm(1, 2)),
    "Normal": (lambda x: distributions.Normal(x, 3.0).rsample(), stats.norm(1, 3)),
    "rand": (lambda x: torch.rand(len(x), 20, device=x.device)[:, 17], stats.uniform()),
    "rand in float64": (lambda x: torch.rand_like(x.double()), stats.uniform()),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 3), stats.uniform(-1, 4)),
    "Uniform": (lambda x: distributions.Uniform(x, 3 * x).sample(), stats.uniform(1, 2)),
    "randint": (lambda x: torch.randint(-2, 5, x.shape, device=x.device), stats.randint(-2, 5)),
    "randint_like": (lambda x: torch.randint_like(x, 3), stats.randint(0, 3)),
    "bernoulli": (lambda x: torch.bernoulli(0.3 * x), stats.bernoulli(0.3)),
    "bernoulli_": (lambda x: x.clone().bernoulli_(0.9), stats.bernoulli(0.9)),
    "Bernoulli": (lambda x: distributions.Bernoulli(0.2 * x).sample(), stats.bernoulli(0.2)),
    "Exponential": (lambda x: distributions.Exponential(2 * x).sample(), stats.expon(0, 0.5)),
    "log_normal_": (lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
    "cauchy_": (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    "multinomial": (
        lambda x: torch.multinomial(5 * weights_like(x), 3, True)[:, 2],
        stats.rv_discrete(values=(range(4), WEIGHTS)),
    ),
    "Categorical": (
        lambda x: distributions.Categorical(weights_like(x)[:, None].repeat(1, 3, 1)).sample()[
            :, 1
        ],
        stats.rv_discrete(values=(range(4), WEIGHTS)),
    ),
    **{f"poisson {rate}": poisson(rate) for rate in (0.0, 0.3, 12.0, 250.0, 260.0, 1e5)},
}


def drawn(draw, rows, device="cpu", step=0):
    listed = Draws.for_trials(53, torch.device(device), None)
    with torch.random.fork_rng(devices=[]), listed.active():
        draw(torch.ones(53, device=device))
    draws = Draws(7, torch.arange(rows), torch.device(device), Probe(53, listed.shapes))
    with draws.active():
        draws.begin(step)
        return draw(torch.ones(rows, device=device)).cpu()


@pytest.mark.parametrize("name", DRAWS)
def test_each_has_its_distribution(device, name):
    (draw, distribution), rows = DRAWS[name], 40_000
    generator, found = torch.get_rng_state(), drawn(draw, rows, device).double().numpy()
    assert generator.equal(torch.get_rng_state())
    for point in distribution.ppf([0.001, 0.05, 0.3, 0.5, 0.8, 0.99]):
        share = distribution.cdf(point)
        assert abs((found <= point).mean() - share) <= SIGMAS * math.sqrt(
            share * (1 - share) / rows
        )


def test_they_are_at_their_addresses_in_the_stream():
    def draw(x):
        return torch.cat([torch.randn(len(x), 9), torch.rand(len(x), 5), torch.randn(len(x), 1)], 1)

    for start, row in enumerate(drawn(draw, 3, step=4).numpy()):
        where = {"seed": 7, "sample": start, "leaf": 4}
        assert_bits(row[:9], reference.noise(count=9, distribution="normal", **where))
        halves = reference.noise(count=10, distribution="uniform", offset=1 << 32, **where)
        low, high = np.round(halves / float.fromhex("0x1.bb67aep-15") + 32767.5).reshape(5, 2).T
        assert_bits(row[9:14], np.float32((low + high % 256 * 65536) / 2**24))
        assert_bits(
            row[14:], reference.noise(count=1, distribution="normal", offset=2 << 32, **where)
        )


def all_draws(x, y):
    """Weighs each draw differently, so that a wrong one shows in the sum."""
    found = [draw(x).double().atan() * (1 + i / 7) for i, (draw, _) in enumerate(DRAWS.values())]
    counts = [DRAWS[name][0](x).double() for name in DRAWS if "poisson" in name]
    return (x, y), sum(found) + sum(counts) + torch.randn(()) + torch.rand(3, device=x.device).sum()


def played(step, device, compile, pairs=4, **keywords):
    policy = nn.Linear(1, 1).to(device)
    rollouts = Rollouts(common.two_numbers(step, 5), policy, compile=compile, **keywords)
    settings = {"sigma": 1e-4, "num_samples": pairs, "maximize": True, "seed": 0}
    optimizer = zogx.optim.SGD(policy.parameters(), 0.0, **settings)
    optimizer.tell(first := rollouts(optimizer.ask()))
    return rollouts, first, rollouts(optimizer.ask())


def test_the_kernel_makes_the_eager_loops_draws(backend):
    (ours, *found), (eager, *expected) = (played(all_draws, backend, c) for c in (True, False))
    found, expected = [*found, ours.play(9)[0]], [*expected, eager.play(9)[0]]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("compile", [False, True])
def test_rows_that_start_alike_meet_the_same_noise(device, compile):
    _, first, second = played(all_draws, device, compile)
    assert_bits(first[::2], first[1::2])
    assert len(torch.cat([first, second]).unique()) == 8
    _, first, second = played(all_draws, device, compile, shared_starts=True)
    assert len(first.unique()) == 1 and first[0] != second[0]


@pytest.mark.parametrize("compile", [False, True])
def test_a_held_out_episode_is_the_same_among_any_others(device, compile):
    def reset(count):
        x, y = torch.randn(4, count)[:2] + torch.rand(count, 3).T[:2] + torch.randn(2)[:, None]
        return torch.stack([x, y, y], 1), torch.zeros(count, 1)

    def step(x, action):
        x = x + torch.randn_like(x)
        return x, action * 0, x.sum(1), x[:, 0] > 2

    policy = nn.Linear(1, 1).to(device)
    rollouts = Rollouts(Simulator(reset, step, max_steps=9), policy, compile=compile)
    returns, lengths = rollouts.play(20)
    for count in (1, 2, 3, 4, 5):
        assert_bits(rollouts.play(count), (returns[:count], lengths[:count]))
    assert len(returns.unique()) == 20


def test_steps_and_draws_are_independent():
    def step(x, y):
        return (x, y), torch.randn_like(x) + torch.randn_like(x)

    rollouts, rows = Rollouts(common.two_numbers(step, 8), nn.Linear(1, 1), compile=True), 20_000
    assert abs(rollouts.play(rows)[0].var() / 16 - 1) < SIGMAS * math.sqrt(2 / rows)


def under_a_mask(x, draw):
    y, mask = x.new_zeros(len(x), 16), torch.arange(len(x)) > 0
    y[mask] = draw(y[mask])
    return y[-1].expand_as(y)


def agents(x):
    choices = distributions.Categorical(logits=x.new_zeros(2, len(x), 1000)).sample()
    return choices.T.double()


# Each gives a row several numbers that must be independent. The batch has 16 rows.
UNCLEAR = {
    "a size of its own": lambda x: torch.randn(16).expand(len(x), 16),
    "rows last": lambda x: torch.randn(16, len(x)).T,
    "rows first": lambda x: torch.randn(len(x), 16),
    "like rows last": lambda x: torch.randn_like(x.expand(16, -1)).T,
    "samples": lambda x: distributions.Normal(x, 1.0).sample((16,)).T,
    "merged axes": lambda x: torch.randn(3 * len(x), 16).view(len(x), 48),
    "masked": lambda x: under_a_mask(x, torch.randn_like),
    "agents": agents,
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", UNCLEAR)
def test_an_axis_as_long_as_the_batch_is_not_taken_for_the_rows(name, compile):
    def step(x, y):
        found = UNCLEAR[name](x)
        return (x, y), (found[:, 0] - found[:, 1]).abs()

    falls_back = compile and name in ("merged axes", "masked")
    with pytest.warns(RuntimeWarning, match="eagerly") if falls_back else contextlib.nullcontext():
        _, returns, _ = played(step, "cpu", compile, pairs=8, shared_starts=True)
    assert (returns > 0).all()
    assert len(returns.unique()) == (16 if name == "merged axes" else 1)


def test_a_step_with_side_effects_keeps_torchs_draws_and_its_count_of_calls():
    def step(x, y):
        calls.append(None)
        return (x, y), torch.randn_like(x)

    calls = []
    _, returns, _ = played(step, "cpu", compile=False)
    assert len(calls) == 2 * 5 and len(returns.unique()) == 8


@pytest.mark.parametrize("compile", [False, True])
def test_noise_that_is_switched_on_later_is_shared_too(compile):
    def step(x, y):
        return (x, y), torch.randn_like(x) if is_noisy else x

    is_noisy = False
    rollouts, optimizer, _ = common.make(
        nn.Linear(1, 1), common.two_numbers(step, 3), compile=compile
    )
    rollouts(population := optimizer.ask())
    is_noisy = True
    rollouts(population)
    assert len(rollouts(population).unique()) == 3 and rollouts.compiled == compile


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_a_helper_under_torch_compile_may_draw(compile):
    def noise(x):
        return torch.randn_like(x)

    def held_out(draw):
        return played(lambda x, y: ((x, y), draw(x)), "cpu", compile)[0].play(3)

    found = held_out(torch.compile(noise, backend="aot_eager"))
    assert_bits(found, held_out(noise))


def test_a_seed_or_a_generator_of_the_users_own_is_honoured():
    def terrain(_):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            return torch.cat([torch.rand(5), torch.rand(5, generator=torch.Generator())])

    assert_bits(drawn(terrain, 5), terrain(None))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.normal_(0, -1),
        lambda x: torch.normal(x, -x),
        lambda x: x.uniform_(2, 1),
        lambda x: torch.randint(3, 3, x.shape),
        lambda x: torch.bernoulli(2 * x),
        lambda x: torch.poisson(-x),
        lambda x: torch.multinomial(0 * weights_like(x), 1),
        lambda x: torch.randn_like(x.long()),
    ],
)
def test_wrong_arguments_raise_as_in_torch(draw):
    for call in (lambda: draw(torch.ones(3)), lambda: drawn(draw, 3)):
        with pytest.raises(RuntimeError):
            call()


def test_torchs_generator_is_used_again_afterwards():
    expected = torch.randn(5, generator=torch.Generator().manual_seed(1))
    drawn(torch.randn_like, 5), torch.manual_seed(1)
    assert_bits(torch.randn(5), expected)


def test_no_two_purposes_share_a_seed():
    seeds = [seed_of_draws(1), seed_of_draws(2), seed_of_draws(None), seed_of_draws(None, 1)]
    assert len({1, 2, *seeds}) == 6
