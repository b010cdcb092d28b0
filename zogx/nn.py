"""Modules with estimated gradients."""

from zogx._autograd.fenchel_young import FenchelYoungLoss
from zogx._autograd.module import ZeroOrderGradientModule

__all__ = ["FenchelYoungLoss", "ZeroOrderGradientModule"]
