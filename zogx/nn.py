"""Modules with estimated gradients."""

from zogx.estimators.fenchel_young import FenchelYoungLoss
from zogx.estimators.module import ZeroOrderGradientModule

__all__ = ["FenchelYoungLoss", "ZeroOrderGradientModule"]
