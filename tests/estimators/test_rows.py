"""With batch_dims, each row has coefficients of its own."""

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import each_method, randn


def rows_of(x):
    return (x.sin() * x.roll(1, -1)).flatten(-2)[..., :5]


@each_method
@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize(
    "distribution", ["normal", "rademacher", torch.distributions.Laplace(0.0, 1.0)]
)
@pytest.mark.parametrize(("rows", "scalar"), [((3,), True), ((3,), False), ((1, 2), False)])
def test_a_row_gets_what_it_would_with_a_cotangent_of_its_own(
    device, method, chunk_size, distribution, rows, scalar
):
    x = randn((*rows, 2, 3), "float64", device).requires_grad_()
    function = (lambda x: rows_of(x).sum(-1)) if scalar else rows_of
    cotangent = torch.randn_like(function(x))

    def gradient(cotangent, **keywords):
        torch.manual_seed(1)
        estimated = zogx.zero_order(
            distribution, method, 0, 7, 0.1, chunk_size=chunk_size, **keywords
        )
        return torch.autograd.grad(estimated(function)(x), x, cotangent)[0]

    by_rows = gradient(cotangent, batch_dims=len(rows), scalar_output=scalar)
    for row in torch.ones(rows).nonzero().tolist():
        alone = torch.zeros_like(cotangent)
        alone[(*row,)] = cotangent[(*row,)]
        torch.testing.assert_close(by_rows[(*row,)], gradient(alone, scalar_output=False)[(*row,)])


def test_a_modules_inputs_go_by_rows_and_its_parameters_get_the_sum(device):
    class Layer(zogx.nn.ZeroOrderGradientModule, method="antithetic", num_samples=9, sigma=0.1):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(4, "float64", device))

        def forward(self, x):
            return (x * self.weight).sin().sum(1)

    def gradients(cotangent):
        torch.manual_seed(1)
        return torch.autograd.grad(layer(x), (layer.weight, x), cotangent)

    layer, x = Layer(), randn((4, 4), "float64", device).requires_grad_()
    layer.scalar_output, cotangent = False, randn(4, "float64", device)
    whole, second = gradients(cotangent), gradients(cotangent * torch.eye(4).to(x)[1])
    layer.scalar_output, layer.batch_dims = True, 1
    by_rows = gradients(cotangent)
    torch.testing.assert_close((by_rows[0], by_rows[1][1]), (whole[0], second[1][1]))


def test_a_nan_stays_in_its_row(device):
    x = torch.tensor([[1.0], [-5.0]], device=device, requires_grad=True)
    root = zogx.zero_order(method="antithetic", sigma=0.01, batch_dims=1)(lambda x: x.sqrt().sum(1))
    root(x).sum().backward()
    assert x.grad.isnan().flatten().tolist() == [False, True]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: (x * y).sum(), r"one loss for each row, but returned shape \[\]"),
        (lambda x, y: x * y, "or pass scalar_output=False"),
        (lambda x, y: x @ y, r"shape \[3\] must begin with the output's rows, \[4\]"),
    ],
)
def test_axes_that_do_not_match_are_refused_at_the_call(function, message):
    x, y = torch.ones(4, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        zogx.zero_order(argnums=(0, 1), batch_dims=1)(function)(x, y)


@pytest.mark.parametrize("rows", [(), (2,)])
def test_a_wide_output_gives_the_closed_form(backend, rows):
    """With Rademacher noise, one pair gives the exact slope of a linear function of one number."""
    torch.set_num_threads(2)
    x, slopes = randn((*rows, 1), "float64", backend), randn(100_001, "float64", backend)
    settings = {"scalar_output": False, "batch_dims": len(rows)}
    layer = zogx.zero_order("rademacher", "antithetic", **settings)(lambda x: x * slopes)
    incoming = randn((*rows, len(slopes)), "float64", backend)
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_()), x, incoming)
    torch.testing.assert_close(gradient, (incoming @ slopes)[..., None])
