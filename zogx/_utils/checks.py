"""Checks of arguments. Each error names the value and what would do instead."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

FLOATING = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    text = repr(value)
    return f"{text if len(text) <= 60 else text[:57] + '...'} ({type(value).__name__})"


def integer(name: str, value: Any, low: int = 0, bits: int = 63) -> int:
    """Returns the value as an int, and raises unless it is in [low, 2**bits)."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int, but is {describe(value)}")
        value = operator.index(value)
    if not low <= value < 1 << bits:
        raise ValueError(f"{name} is {value}; it must be at least {low} and below 2**{bits}")
    return value


def optional_count(name: str, value: Any, bits: int = 31) -> int | None:
    return None if value is None else integer(name, value, 1, bits)


def real(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor):
        if value.ndim == 0 and not value.is_complex():
            return float(value.detach())
    elif isinstance(value, (float, numbers.Real)) and not isinstance(value, bool):
        return float(value)
    raise TypeError(f"{name} must be a real number, but is {describe(value)}")


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    number = real(name, value)
    if not (math.isfinite(number) and (number > 0 or (or_zero and number == 0))):
        bound = "at least 0" if or_zero else "above 0"
        raise ValueError(f"{name} is {number}; it must be finite and {bound}")
    return number


def setting(name: str, value: Any, *, or_zero: bool = True) -> float:
    """Returns a hyperparameter as a float. It raises if that is negative or beyond float32."""
    if type(value) is float and (1e-37 <= value <= 1e38 or (or_zero and value == 0)):
        return value
    number = positive(name, value, or_zero=or_zero)
    if number > 1e38 or (number < 1e-37 and not or_zero):
        raise ValueError(f"{name} is {number}; it must lie in the range of float32")
    return number


def broadcasts(name: str, value: torch.Tensor, param: torch.Tensor) -> None:
    pairs = zip(reversed(value.shape), reversed(param.shape))
    if value.ndim > param.ndim or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} has shape {list(value.shape)}, which does not broadcast to a parameter of"
            f" shape {list(param.shape)}; give that parameter a group of its own"
        )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {describe(value)}")
    return value


def choice(name: str, value: Any, options: Collection[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in options:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(map(repr, options))}")
    return value


def is_plain_operand(x: Any) -> bool:
    """Returns whether this is a tensor of no other class, which the kernels take as it is."""
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and (x.is_cpu or x.is_cuda)
    return is_plain and x.dtype in FLOATING and x.layout is torch.strided and not x.is_nested


def kernel_operands(
    name: str, values: Iterable[Any], skip: Callable[[torch.Tensor], bool] = lambda _: False
) -> None:
    """Raises for a value that the kernels cannot take, in more detail than their own errors.

    Tensors that `skip` picks never reach the kernels, so their dtype, layout and device are free.
    """
    for index, value in enumerate(values):
        if is_plain_operand(value):
            continue
        if not isinstance(value, torch.Tensor):
            hint = "; wrap it in list()" if isinstance(value, Iterable) else ""
            raise TypeError(
                f"{name} must be a tensor or a pytree of tensors, but holds {describe(value)}{hint}"
            ) from None
        where = f"tensor {index} of {name}"
        if hasattr(value, "to_local"):
            raise TypeError(
                f"{where} is a DTensor, which this does not take; use its full_tensor()"
            ) from None
        if skip(value):
            continue
        if value.dtype not in FLOATING:
            raise TypeError(
                f"{where} has dtype {value.dtype}; convert it to float32, float64, bfloat16 or"
                " float16"
            ) from None
        if value.layout != torch.strided or value.is_nested:
            kind = "is nested" if value.is_nested else f"has layout {value.layout}"
            raise ValueError(
                f"{where} {kind}; pass a dense tensor, from .to_dense() or .unbind()"
            ) from None
        if value.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{where} is on the {value.device.type} device, for which zogx has no kernels; move"
                " it to the CPU or a CUDA device"
            ) from None


def is_library(module: Any) -> bool:
    """Returns whether a module's name is one of Python's, torch's, NumPy's or zogx's."""
    name = str(module).partition(".")[0]
    if name not in sys.stdlib_module_names:
        return name in ("torch", "numpy", "zogx")
    # A user's file may have the name of a module of Python's, such as `code` or `queue`.
    file = getattr(sys.modules.get(name), "__file__", None)
    return not file or file.startswith(sys.base_prefix)
