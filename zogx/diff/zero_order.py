"""TorchOpt's spelling of `zogx.zero_order`. This module can be called, as the decorator itself."""

import sys as _sys
import types as _types

from zogx import nn
from zogx.estimators import zero_order
from zogx.nn import ZeroOrderGradientModule

__all__ = ["ZeroOrderGradientModule", "nn", "zero_order"]


class _CallableModule(_types.ModuleType):
    __call__ = staticmethod(zero_order)


_sys.modules[__name__].__class__ = _CallableModule
