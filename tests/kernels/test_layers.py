"""The kernel for many members' small layers, against the same in float64."""

import itertools

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits
from zogx.population import by_rows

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
            found = by_rows.layer_kernel(x, weight, shift)
            assert found.shape == exact.shape and ((found - exact).abs() <= bound).all()


def test_a_members_result_is_the_same_for_any_members_and_threads(backend):
    x, weight, bias = operands(700, 4, 33, 33, False, backend)
    expected = by_rows.layer_kernel(x, weight, bias)
    for threads, part in ((1, slice(None)), (2, slice(None)), (1, slice(3, 4))):
        torch.set_num_threads(threads)
        assert_bits(by_rows.layer_kernel(x[part], weight[part], bias[part]), expected[part])


def test_inputs_and_biases_may_have_any_strides(backend):
    x, weight, _ = operands(3, 5, 40, 40, True, backend)
    bias = torch.randn(3, 40, 5, device=backend).mT
    for inputs, matrices in ((x.mT.contiguous().mT, weight), (x[:1].expand_as(x), weight.mT)):
        found = by_rows.layer_kernel(inputs, matrices, bias)
        torch.testing.assert_close(found, inputs @ matrices + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        ((2, 3), (2, 3, 4), None),
        ((2, 1, 3), (2, 1, 4), None),
        ((2, 1, 3), (1, 3, 4), None),
        ((2, 1, 3), (2, 3, 4), (2, 1, 3)),
    ],
)
def test_what_does_not_fit_is_refused(x, weight, bias):
    with pytest.raises((ValueError, RuntimeError), match="Nothing was written"):
        by_rows.layer_kernel(torch.ones(x), torch.ones(weight), bias and torch.ones(bias))


@pytest.mark.parametrize(("rows", "calls"), [(4, 2), (17, 0)])
def test_members_uses_it_for_small_layers(device, monkeypatch, rows, calls):
    seen, apply = [], by_rows.layer_kernel
    monkeypatch.setattr(by_rows, "layer_kernel", lambda *given: seen.append(1) or apply(*given))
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
