"""What zero_order estimates, against closed forms."""

import itertools
import math

import pytest
import torch

import zogx
from tests.helpers import SIGMAS, assert_bits, each_distribution, each_dtype, each_method, randn

each_chunking = pytest.mark.parametrize("chunk_size", [None, 3])
each_difference = pytest.mark.parametrize("method", ["forward", "antithetic"])


def estimate(function, x, *args, seed=0, **settings):
    x = x.detach().requires_grad_()
    generator = torch.Generator().manual_seed(seed)
    zogx.zero_order(generator=generator, **settings)(function)(x, *args).backward()
    return x.grad


def seed_of(number):
    generator = torch.Generator().manual_seed(number)
    return torch.empty((), dtype=torch.int64).random_(-(2**63), None, generator=generator)


def by_formula(function, x, directions, method, sigma):
    weight = {
        "naive": lambda z: function(x + sigma * z) / sigma,
        "forward": lambda z: (function(x + sigma * z) - function(x)) / sigma,
        "antithetic": lambda z: (function(x + sigma * z) - function(x - sigma * z)) / (2 * sigma),
    }[method]
    return sum(weight(z) * z for z in directions) / len(directions)


@each_chunking
@pytest.mark.parametrize(("method", "answer"), [("naive", 63), ("forward", 3), ("antithetic", 3)])
def test_a_linear_function_under_fixed_noise(device, method, answer, chunk_size):
    x = torch.tensor(2.0, dtype=torch.float64, device=device)
    settings = {"method": method, "sigma": 0.1, "num_samples": 4, "chunk_size": chunk_size}
    gradient = estimate(lambda x: 3 * x, x, distribution=lambda _: 1, **settings)
    assert gradient.item() == pytest.approx(answer, rel=1e-13)


@each_method
@each_distribution
@each_chunking
@pytest.mark.parametrize("samples", [1, 70])
def test_the_fused_path_is_the_formula_on_the_streams_noise(
    device, method, distribution, chunk_size, samples
):
    def f(x):
        return (x.sin() * x[0]).sum()

    x = randn((7, 5), "float64", device).t()
    zs = [zogx.noise(x, seed_of(0), sample=k, distribution=distribution) for k in range(samples)]
    settings = {"method": method, "distribution": distribution, "chunk_size": chunk_size}
    gradient = estimate(f, x, sigma=0.3, num_samples=samples, **settings)
    torch.testing.assert_close(gradient, by_formula(f, x, zs, method, 0.3), rtol=0, atol=1e-12)


@each_method
@each_chunking
def test_a_custom_sampler_is_the_formula_on_its_draws(device, method, chunk_size):
    def f(x):
        return x.cos().sum()

    x, laplace = randn(6, "float64", device), torch.distributions.Laplace(0.0, 2.0)
    torch.manual_seed(1)
    zs = [laplace.sample((6,)).to(x) for _ in range(5)]
    torch.manual_seed(1)
    settings = {"method": method, "distribution": laplace, "chunk_size": chunk_size}
    gradient = estimate(f, x, sigma=0.3, num_samples=5, **settings)
    torch.testing.assert_close(gradient, by_formula(f, x, zs, method, 0.3), rtol=0, atol=1e-12)


@each_method
def test_mean_and_variance_on_a_quadratic(device, method):
    # For f = x^2 / 2, one sample is a z + b z^2 + c z^3, and a normal's moments give the rest.
    x, sigma, samples, repeats = 1.5, 0.8, 50, 600
    a, b, c = {
        "naive": (x * x / (2 * sigma), x, sigma / 2),
        "forward": (0, x, sigma / 2),
        "antithetic": (0, x, 0),
    }[method]
    variance = (a * a + 2 * b * b + 15 * c * c + 6 * a * c) / samples
    point = torch.tensor(x, dtype=torch.float64, device=device)
    settings = {"method": method, "sigma": sigma, "num_samples": samples, "chunk_size": 128}
    results = torch.stack(
        [estimate(lambda x: x * x / 2, point, seed=i, **settings) for i in range(repeats)]
    )
    assert abs(results.mean() - x) < SIGMAS * math.sqrt(variance / repeats)
    squares = (results - x) ** 2
    assert abs(squares.mean() - variance) < SIGMAS * squares.std() / math.sqrt(repeats)


def assert_near(gradient, expected, samples):
    """For a linear function and normal noise, entry i has the variance |g|^2 + g_i^2."""
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    error = ((expected.square().sum() + expected.square()) / samples).sqrt()
    assert ((gradient.cpu() - expected).abs() < SIGMAS * error).all(), gradient


@each_difference
def test_sigma_cancels_on_a_linear_function(device, method):
    slope = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, device=device)
    small, large = (
        estimate(slope.dot, torch.ones_like(slope), method=method, sigma=sigma, num_samples=2000)
        for sigma in (0.01, 1.0)
    )
    torch.testing.assert_close(small, large)
    assert_near(small, slope, 2000)


@each_dtype
def test_the_objective_sees_its_own_dtype_and_sums_are_wide(device, dtype):
    x, seen = torch.ones((), dtype=getattr(torch, dtype), device=device), set()

    def f(x):
        seen.add(x.dtype)
        return 3 * x

    gradient = estimate(f, x, method="antithetic", sigma=0.1, num_samples=5000)
    assert seen == {x.dtype} == {gradient.dtype}
    assert_near(gradient, 3.0, 5000)


@each_difference
def test_losses_keep_their_precision(device, method):
    x = torch.zeros(1, device=device)
    settings = {"method": method, "distribution": "rademacher", "sigma": 2**-10}
    assert estimate(lambda x: 2.0**30 + 3 * x.double().sum(), x, **settings) == 3
    assert estimate(lambda x: (x.sum() * 1024 * 40_000).half(), x, **settings) == 1024 * 40_000


@each_chunking
def test_an_output_that_is_a_view(device, chunk_size):
    x = torch.ones(3, device=device)
    settings = {"method": "antithetic", "num_samples": 3000, "chunk_size": chunk_size and 500}
    assert_near(estimate(lambda x: x[0], x, **settings), [1, 0, 0], 3000)
    zogx.zero_order()(lambda x: x[0])(x).zero_()
    assert x[0] == 1


@each_difference
@each_chunking
@pytest.mark.parametrize("distribution", ["normal", torch.randn])
def test_dropout_cancels(device, method, chunk_size, distribution):
    def f(x):
        return torch.dropout(torch.ones(100, device=device), 0.5, True).cumsum(0).sum()

    settings = {"method": method, "chunk_size": chunk_size, "distribution": distribution}
    gradient = estimate(f, torch.ones(4, device=device), num_samples=5, **settings)
    assert gradient.tolist() == [0] * 4


def test_a_scalar_normal_is_fused_and_not_rescaled(device):
    x, settings = randn(5, "float64", device), {"method": "antithetic", "num_samples": 3}
    plain = estimate(torch.sum, x, **settings)
    for scale in (1.0, 2.0):
        normal = torch.distributions.Normal(0, scale)
        scaled = estimate(torch.sum, x, distribution=normal, **settings)
        torch.testing.assert_close(scaled, scale**2 * plain)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("what", ["sigma", "scale"])
def test_a_tensor_that_sets_the_noises_size_is_read_in_each_call(what, vectorized):
    size, x = torch.tensor(1.0), torch.zeros(3)
    normal = torch.distributions.Normal(0, size)
    given = {"sigma": size} if what == "sigma" else {"distribution": normal}
    settings = {"method": "antithetic", "scalar_output": False, "vectorized": vectorized}
    distance = zogx.zero_order(smooth=True, **settings, **given)(torch.abs)
    torch.manual_seed(0)
    first = distance(x)
    size.mul_(0.25)
    torch.manual_seed(0)
    assert first.min() > 0 and torch.equal(distance(x), first / 4)


@each_method
@each_chunking
def test_vector_jacobian_products(device, method, chunk_size):
    def f(x):
        return x.sort().values.view(2, 3)

    x, cotangent = randn(6, "float64", device), randn((2, 3), "float64", device)
    settings = {"method": method, "num_samples": 9, "sigma": 0.5, "chunk_size": chunk_size}
    expected = estimate(lambda x: (f(x) * cotangent).sum(), x, **settings)
    generator = torch.Generator().manual_seed(0)
    layer = zogx.zero_order(generator=generator, scalar_output=False, **settings)(f)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x.requires_grad_()), x, cotangent)[0], expected
    )


def test_integer_and_masked_outputs(device):
    settings = {"method": "antithetic", "num_samples": 200, "scalar_output": False}
    x = torch.tensor([0.0, 0.1], device=device, requires_grad=True)
    ranks = zogx.zero_order(**settings)(lambda x: x.argsort().argsort())(x)
    assert ranks.tolist() == [0.0, 1.0]
    (gradient,) = torch.autograd.grad(ranks[0], x)
    assert gradient[0] > 0 > gradient[1]
    mask = torch.tensor([0, -math.inf], device=device)
    (gradient,) = torch.autograd.grad(zogx.zero_order(**settings)(mask.add)(x)[0], x)
    assert_near(gradient, [1, 0], 200)


@each_method
def test_the_incoming_gradient_scales_and_a_second_backward_repeats(device, method):
    x = randn(9, device=device).requires_grad_()
    loss = zogx.zero_order(method=method, num_samples=4)(torch.linalg.norm)(x)
    first, second, scaled = (
        torch.autograd.grad(factor * loss, x, retain_graph=True)[0] for factor in (1, 1, -4)
    )
    assert_bits([second, scaled], [first, -4 * first])


def test_how_tensors_are_numbered(device):
    a, b, c = (torch.zeros(4, device=device, requires_grad=True) for _ in range(3))
    frozen, count, seen = torch.zeros(4, device=device), torch.tensor(3), []

    @zogx.zero_order(argnums=(2, 0), generator=torch.Generator().manual_seed(0))
    def f(first, middle, last, *, key):
        seen.append([t.clone() for t in (*first, middle, last["z"], last["a"][1], key)])
        assert last["a"][2] == "text" and last["a"][0] == 3
        return first[1].sum()

    f((frozen, b, a), c, {"z": a, "a": [count, frozen, "text"]}, key=c).backward()
    z_a, z_b = zogx.noise([a, b], seed_of(0), leaves=[0, 4])
    assert_bits(seen[1], [frozen, z_b, z_a, c, z_a, frozen, c])
    assert_bits([a.grad, b.grad], [z_b.sum() * z_a, z_b.sum() * z_b])
    assert c.grad is None


def test_a_sampler_is_called_by_sample_and_then_by_leaf(device):
    shapes, counter = [], itertools.count(1)

    class Counting:
        def sample(self, sample_shape):
            shapes.append(sample_shape)
            return torch.tensor(next(counter))  # an integer, on the CPU, to be broadcast

    params = [torch.zeros(shape, device=device, requires_grad=True) for shape in ((2,), (1, 3))]
    f = zogx.zero_order(Counting(), "antithetic", num_samples=2)(lambda p: p[0][0])
    f(params).backward()
    assert shapes == [(2,), (1, 3)] * 2
    assert [p.grad.tolist() for p in params] == [[(1 + 9) / 2] * 2, [[(2 + 12) / 2] * 3]]


def test_mixed_dtypes_devices_and_an_empty_leaf(device):
    params = [randn(3, "bfloat16", device), randn(2, "float64"), randn(0, device=device)]
    f = zogx.zero_order("rademacher", "antithetic")(lambda p: 2 * p[1][0])
    gradients = torch.autograd.grad(f([p.requires_grad_() for p in params]), params)
    assert [g.abs().tolist() for g in gradients] == [[2] * 3, pytest.approx([2] * 2), []]


@each_method
def test_a_nan_loss_gives_a_nan_gradient(device, method):
    x = torch.zeros(3, device=device)
    assert estimate(lambda x: x.sqrt().sum(), x, method=method, num_samples=9).isnan().all()
