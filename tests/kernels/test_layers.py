"""The kernels for many members' layers, against the same in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zogx
from tests.helpers import assert_bits, each_distribution, each_dtype, each_method, randn
from zogx import kernels

EPS = torch.finfo(torch.float32).eps


def operands(members, rows, inputs, outputs, transposed, device):
    x, bias = (
        torch.randn(members, *shape, device=device) for shape in ((rows, inputs), (1, outputs))
    )
    weight = torch.randn(members, inputs, outputs, device=device)
    return x, weight.mT.contiguous().mT if transposed else weight, bias


@pytest.mark.sanitized
@pytest.mark.parametrize("transposed", [False, True])
def test_each_shape_agrees_to_rounding(backend, transposed):
    for rows, inputs, outputs in itertools.product(
        (1, 4, 7), (0, 1, 5, 16, 37), (1, 3, 17, 32, 150)
    ):
        x, weight, bias = operands(3, rows, inputs, outputs, transposed, backend)
        for shift in (None, bias, bias[:1]):
            exact = x.double() @ weight.double() + (0 if shift is None else shift)
            bound = (inputs + 4) * EPS * (x.abs() @ weight.abs() + bias.abs().amax() + 1)
            found = kernels.layer(x, weight, shift)
            assert found.shape == exact.shape and ((found - exact).abs() <= bound).all()


def test_a_members_result_is_the_same_for_any_members_and_threads(backend):
    x, weight, bias = operands(700, 4, 33, 33, False, backend)
    expected = kernels.layer(x, weight, bias)
    for threads, part in ((1, slice(None)), (2, slice(None)), (1, slice(3, 4))):
        torch.set_num_threads(threads)
        assert_bits(kernels.layer(x[part], weight[part], bias[part]), expected[part])


def test_inputs_and_biases_may_have_any_strides(backend):
    x, weight, _ = operands(3, 5, 40, 40, True, backend)
    bias = torch.randn(3, 40, 5, device=backend).mT
    for inputs, matrices in ((x.mT.contiguous().mT, weight), (x[:1].expand_as(x), weight.mT)):
        found = kernels.layer(inputs, matrices, bias)
        torch.testing.assert_close(found, inputs @ matrices + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        ((3,), (1, 3, 4), None),
        ((2, 1, 3), (2, 1, 4), None),
        ((2, 1, 3), (3, 3, 4), None),
        ((2, 1, 3), (2, 3, 4), (2, 1, 3)),
    ],
)
def test_what_does_not_fit_is_refused(x, weight, bias):
    with pytest.raises((ValueError, RuntimeError), match="Nothing was written"):
        kernels.layer(torch.ones(x), torch.ones(weight), bias and torch.ones(bias))


@pytest.mark.parametrize(("rows", "calls"), [(4, 2), (17, 0)])
def test_members_uses_it_for_small_layers(device, monkeypatch, rows, calls):
    seen, apply = [], kernels.layer
    monkeypatch.setattr(kernels, "layer", lambda *given: seen.append(1) or apply(*given))
    model = nn.Sequential(nn.Linear(5, 32), nn.Linear(32, 1)).to(device)
    population = zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, num_samples=2).ask()
    x = torch.randn(4 * rows, 5, device=device)
    population.verify(model, x)
    seen.clear()
    with population.members(rows=rows):
        found = model(x)
    with population.member(3):
        torch.testing.assert_close(found[-rows:], model(x[-rows:]))
    assert len(seen) == calls


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_members_keeps_the_derivatives_of_its_inputs():
    layer, x = nn.Linear(2, 1), torch.randn(4, 2, requires_grad=True)
    population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.1, num_samples=2).ask()
    weights, dual = population.stack()[0][:, 0], torch.autograd.forward_ad
    with population.members():
        with torch.enable_grad():
            torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x)[0], weights)
        with dual.dual_level():
            tangent = dual.unpack_dual(layer(dual.make_dual(x.detach(), torch.ones(4, 2)))).tangent
    torch.testing.assert_close(tangent[:, 0], weights.sum(1))


@pytest.mark.sanitized
@pytest.mark.parametrize("width", [1, 7, 64, 1001])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_norms_agree_to_rounding_at_any_offset(backend, width, offset):
    x = randn((6, 5, width), device=backend).mT.contiguous().mT + offset
    scale, shift = randn((2, 3, width), device=backend)
    by_row = [t.double().repeat_interleave(2, 0)[:, None] for t in (scale, shift)]
    exact = F.layer_norm(x.double(), [width], eps=1e-3) * by_row[0] + by_row[1]
    close = {"check_dtype": False, "rtol": 0, "atol": 200 * EPS}  # outputs reach about 15
    torch.testing.assert_close(kernels.norm(x, scale, shift, True, 1e-3), exact, **close)
    exact = F.rms_norm(x.double(), [width], eps=1e-3) * by_row[0]
    torch.testing.assert_close(kernels.norm(x, scale, None, False, 1e-3), exact, **close)


class Product(nn.Module):
    """A layer whose matrix is stored as nn.Linear's is, or as GPT-2's is."""

    def __init__(self, inputs, outputs, transposed):
        super().__init__()
        self.weight = nn.Parameter(torch.randn((outputs, inputs)[:: -1 if transposed else 1]) / 8)
        self.bias, self.transposed = nn.Parameter(torch.randn(outputs)), transposed

    def forward(self, x):
        return F.linear(x, self.weight.t() if self.transposed else self.weight, self.bias)


def low_rank_layer(device, dtype, sizes=(37, 21), transposed=False, **settings):
    layer = Product(*sizes, transposed).to(device, getattr(torch, dtype))
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "sigma": 0.5}]
    population = zogx.optim.SGD(groups, 0.1, sigma=0.25, **{"num_samples": 3, **settings}).ask()
    population.verify(layer, randn((len(population), sizes[0]), dtype, device))
    return layer, population


def assert_as_with_whole_matrices(layer, population, x, start=0, stop=None):
    """Compares with each member's matrix in float64, up to the rounding of the layer's dtype."""
    weights, biases = (stack.double() for stack in population.stack(start, stop))
    weights = weights if layer.transposed else weights.mT
    with population.members(start, stop, rows=len(x) // len(weights)):
        found = layer(x)
    vectors = x.double().view(len(weights), -1, x.shape[-1])
    exact = torch.baddbmm(biases[:, None], vectors, weights).view(found.shape)
    size = (vectors.abs() @ (weights.abs() + layer.weight.abs().max())).view(found.shape) + 8
    # A member's matrix has its products of factors in float32, whatever its dtype.
    assert ((found - exact).abs() <= 2 * max(torch.finfo(x.dtype).eps, EPS) * size).all()
    assert (found - layer(x)).abs().mean() > 0.1


@pytest.mark.sanitized
@each_dtype
@each_distribution
@pytest.mark.parametrize(("rank", "transposed"), [(1, False), (3, True), (4, False)])
def test_the_low_rank_kernel_adds_each_members_noise(
    backend, monkeypatch, dtype, distribution, rank, transposed
):
    settings = {"low_rank": rank, "distribution": distribution}
    layer, population = low_rank_layer(backend, dtype, transposed=transposed, **settings)
    monkeypatch.setattr(zogx.directions.LowRankDirections, "member_factors", pytest.fail)
    assert_as_with_whole_matrices(layer, population, randn((12, 3, 37), dtype, backend))


@each_method
@pytest.mark.parametrize("rank", [2, 5])  # the second is past the kernel's limit
@pytest.mark.parametrize(("start", "stop"), [(0, 2), (1, 2), (1, 3)])
def test_any_run_of_low_rank_members_with_many_rows(device, method, rank, start, stop):
    layer, population = low_rank_layer(
        device, "float32", (1030, 2100), low_rank=rank, method=method
    )
    x = randn((70 * (stop - start), 1030), device=device)
    assert_as_with_whole_matrices(layer, population, x, start, stop)


@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_a_low_rank_layer_may_be_partly_frozen(device, trained):
    layer = Product(9, 5, False).to(device).requires_grad_(False)
    getattr(layer, trained).requires_grad_()
    population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.5, low_rank=1).ask()
    assert_as_with_whole_matrices(layer, population, randn((4, 9), device=device))


def test_a_members_low_rank_terms_are_the_same_for_any_members_and_threads(backend):
    x, before = randn((2, 600, 300), device=backend)

    def added(first, stop):
        out, part = before[2 * first : 2 * stop].clone(), x[2 * first : 2 * stop]
        kernels.add_low_rank(out, part, 7, 0, 2, 2, first, stop - first, 1, 0.1, False, 2, 0.1)
        return out

    expected = added(0, 300)
    for threads, first, stop in ((1, 0, 300), (2, 0, 300), (1, 3, 4), (2, 5, 208)):
        torch.set_num_threads(threads)
        assert_bits(added(first, stop), expected[2 * first : 2 * stop])


@pytest.mark.parametrize("rank", [None, 1])
def test_noise_that_is_first_read_under_a_transform_is_plain(device, rank):
    layer = nn.Linear(3, 2).to(device)
    population = zogx.optim.SGD(layer.parameters(), 0.1, sigma=0.5, low_rank=rank).ask()
    x, (weights, _) = randn((2, 3), device=device), population.stack()
    population.verify(layer, x)
    with population.members():
        gradient = torch.func.grad(lambda x: layer(x).sum())(x)
    torch.testing.assert_close(gradient, weights.sum(1))
