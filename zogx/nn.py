"""Modules with estimated gradients."""

from zogx._autograd.module import ZeroOrderGradientModule

__all__ = ["ZeroOrderGradientModule"]
