"""Training without backpropagation, on fused kernels whose noise is never stored."""

from zogx._autograd.function import zero_order
from zogx._autograd.settings import Samplable
from zogx._noise import accumulate, noise, perturb

__version__ = "0.1.0"

__all__ = ["Samplable", "accumulate", "noise", "perturb", "zero_order"]
