"""Helpers for tensor subclasses, such as quantised weights."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from zogx._utils import shards

_PLAIN = {Tensor, torch.nn.Parameter}


def is_quantised(tensor: Tensor) -> bool:
    return getattr(type(tensor), "dequantize", Tensor.dequantize) is not Tensor.dequantize


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether a tensor's class handles operators itself, so kernels cannot write to it."""
    return type(shards.local(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__


def values_of(tensor: Tensor) -> Tensor:
    """Returns the values as a plain tensor, outside of autograd."""
    tensor = tensor.detach()
    return tensor.dequantize() if is_quantised(tensor) else tensor


def subclassed(tensors: list[Tensor]) -> Iterable[tuple[int, Tensor]]:
    """Returns the tensors of other classes than Tensor and Parameter, with their positions."""
    if _PLAIN.issuperset(map(type, tensors)):
        return ()
    return [(i, tensor) for i, tensor in enumerate(tensors) if type(tensor) not in _PLAIN]
