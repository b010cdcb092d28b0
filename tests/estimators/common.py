import torch

import zogx
from tests.helpers import assert_bits

SETTINGS = {"method": "forward", "num_samples": 70, "sigma": 0.1}  # more than one block of points
estimated = zogx.zero_order(**SETTINGS)


class Estimated(zogx.nn.ZeroOrderGradientModule, **SETTINGS):
    """Runs `body(self, *inputs)`, with the given attributes."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def gradients(loss, variables):
    """Of the loss that the function gives, always from the same seed."""
    torch.manual_seed(1)
    return torch.autograd.grad(loss(), variables)


def assert_same_gradients(loss, reference, variables, reference_variables=None):
    expected = gradients(reference, reference_variables or variables)
    assert all(gradient.any() for gradient in expected)
    assert_bits(gradients(loss, variables), expected)
