"""TorchOpt's spellings."""

from zogx.diff import zero_order
from zogx.nn import ZeroOrderGradientModule

__all__ = ["ZeroOrderGradientModule", "zero_order"]
