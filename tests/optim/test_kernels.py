"""The update and stack kernels, against torch's optimizers and the reference's bits."""

import itertools
import math

import numpy as np
import pytest
import torch

import zogx
from tests import reference
from tests.helpers import SIGMAS, assert_bits, each_distribution, each_dtype, each_method, values
from tests.optim.common import given_losses, moments, parameters, twins

RULES = {
    "sgd": ("SGD", torch.optim.SGD, {"weight_decay": 0.1}),
    "momentum": ("SGD", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "adam": ("Adam", torch.optim.AdamW, {"betas": (0.5, 0.75), "eps": 1e-3, "weight_decay": 0.1}),
}
each_rule = pytest.mark.parametrize("rule", RULES)


@each_rule
@each_method
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_step_is_accumulate_and_then_torchs_optimizer(device, rule, method, dtype):
    name, theirs, keywords = RULES[rule]
    params = parameters(device, dtype)
    copies = twins(params)

    def groups(p):
        return [{"params": p[:1]}, {"params": p[1:], "lr": 0.3, "sigma": 2.0, "weight_decay": 0}]

    ours = getattr(zogx.optim, name)(
        groups(params), 0.1, sigma=0.5, method=method, num_samples=40, **keywords
    )
    theirs = theirs(groups(copies), 0.1, **keywords)
    for step in range(6):
        f, seed = given_losses(ours, step).double(), ours.ask().seed
        slopes = {"naive": lambda f: f, "forward": lambda f: f[1:] - f[0]}.get(
            method, lambda f: (f[::2] - f[1::2]) / 2
        )(f)
        for leaf, (copy, sigma) in enumerate(zip(copies, (0.5, 2.0))):
            copy.grad = zogx.accumulate(
                torch.zeros_like(copy), seed, slopes / sigma / 40, leaves=[leaf]
            )
        theirs.step()
        ours.tell(f)
    torch.testing.assert_close(params, copies)
    assert all(param.grad is None for param in params)


@each_rule
@each_dtype
@pytest.mark.parametrize(
    ("distribution", "rank"),
    [
        ("normal", None),
        ("rademacher", None),
        pytest.param("uniform", 3, marks=pytest.mark.sanitized),
    ],
)
def test_updates_have_the_references_bits(backend, rule, dtype, distribution, rank):
    params = parameters(backend, dtype, [(70, 90), (130,), (3, 4, 5)])
    params[0].data = params[0].data.t()
    params[1].data *= 1e-5  # subnormal in fp16
    name, _, keywords = RULES[rule]
    settings = {"num_samples": 64, "distribution": distribution, "low_rank": rank, "seed": 5}
    optimizer = getattr(zogx.optim, name)(params, 2.0**-14, sigma=0.5, **settings, **keywords)
    xs = [values(p) for p in params]
    states = [[np.zeros_like(x)] * list(RULES).index(rule) for x in xs]
    for step in (1, 2):
        f, seed = given_losses(optimizer, step).double().numpy(), reference.step_seed(5, step - 1)
        assert optimizer.ask().seed == seed
        optimizer.tell(f)
        lr = 2.0**-14
        adam = lr / (1 - 0.5**step), 1 - lr * 0.1, 0.5, 0.75, 1 / math.sqrt(1 - 0.75**step), 1e-3
        for leaf, p in enumerate(params):

            def draw(k, p=p, seed=seed, leaf=leaf):
                if rank and p.ndim == 2:
                    return reference.low_rank_noise(p.shape, rank, seed, k, distribution, leaf)
                return reference.noise(p.numel(), seed, k, distribution, leaf)

            gradient = reference.weighted_sum((f[::2] - f[1::2]) / 64, draw, p.numel(), dtype)
            coefficients = adam if rule == "adam" else (lr, 0.1, 0.9)
            x, states[leaf] = reference.apply_rule(
                rule, coefficients, xs[leaf], gradient, states[leaf]
            )
            xs[leaf] = reference.rounded_randomly(x, dtype, seed, leaf)
    assert_bits(params, xs)
    assert_bits(moments(optimizer), [moment for state in states for moment in state])


@each_dtype
@each_method
@each_distribution
def test_stack_has_the_bits_of_perturb(backend, dtype, method, distribution):
    params = parameters(backend, dtype, [(70, 90), (), (0, 3), (5,)])
    params[0].data = params[0].data.t()
    settings = {"method": method, "distribution": distribution, "num_samples": 4}
    population = zogx.optim.SGD(params, 0.1, sigma=0.3, **settings).ask()
    members = [params] if method == "forward" else []
    for k in range(4):
        for scale in (0.3, -0.3) if method == "antithetic" else (0.3,):
            members.append(
                zogx.perturb(params, population.seed, scale, sample=k, distribution=distribution)
            )
    expected = [torch.stack(rows).detach() for rows in zip(*members)]
    assert len(population) == len(members)
    for start, stop in ((0, None), (0, 1), (1, 2), (1, 4), (2, 2), (3, None)):
        assert_bits(population.stack(start, stop), [rows[start:stop] for rows in expected])


@each_dtype
@pytest.mark.parametrize("rank", [1, 5])
def test_low_rank_members_have_the_references_bits(backend, dtype, rank):
    params = parameters(backend, dtype, [(9,), (70, 90)])
    population = zogx.optim.SGD(params, 0.1, sigma=0.3, num_samples=2, low_rank=rank).ask()
    vectors, matrices = population.stack(1, 4)
    for row, (k, scale) in enumerate([(0, -0.3), (1, 0.3), (1, -0.3)]):
        z = reference.low_rank_noise((70, 90), rank, population.seed, k, leaf=1)
        assert_bits(matrices[row], reference.perturb(values(params[1]), scale, z, dtype))
        assert_bits(vectors[row], zogx.perturb(params[0], population.seed, scale, sample=k))


@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 1), ("float16", 1), ("float16", 2**-16)])
def test_small_updates_are_not_rounded_away(device, dtype, start):
    x = torch.nn.Parameter(
        torch.full((100_000,), start, dtype=getattr(torch, dtype), device=device)
    )
    optimizer = zogx.optim.SGD([x], 1e-4, sigma=0.1, weight_decay=1.0)
    for _ in range(1000):
        optimizer.ask()
        optimizer.tell([0.0, 0.0])
    wide = x.detach().double() / start
    assert abs(wide.mean() - (1 - 1e-4) ** 1000) < SIGMAS * wide.std() / math.sqrt(len(wide))


def test_an_infinite_weight_stays_as_it_is(device):
    x = torch.nn.Parameter(torch.tensor([-math.inf, 1.0], device=device))
    for kind, decay in itertools.product((zogx.optim.SGD, zogx.optim.Adam), (0, 0.1, 10)):
        kind([x], 0.1, sigma=0.1, weight_decay=decay).step(lambda: x[1])
    assert x[0] == -math.inf and -9 < x[1] < 1
