"""torch's elementwise operators, in the kernel's primitives and with torch's results at the edges.

A rule gets the operator's tensors and numbers as values of one dtype, and its other arguments as
they are. What has no rule here goes through torch's decompositions.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from zogx.control.kernel.graph import UnsupportedError, Value, ids_of

Rule = Callable[..., Value]


def _quotient(a: Value, b: Value) -> Value:
    """Divides integers, and rounds toward zero."""
    (b != 0).require()
    return a.call("quotient", b).wrapped()


def _fmod(a: Value, b: Value) -> Value:
    return a.call("fmod", b) if a.is_real else a - _quotient(a, b) * b


def _signs_differ(rest: Value, b: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    return (rest + b).where(_signs_differ(rest, b), rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    whole = (a - rest) / b if a.is_real else _quotient(a, b)
    whole = (whole - 1).where(_signs_differ(rest, b), whole)
    if not a.is_real:
        return whole
    floor = whole.call("floor")
    floor = (floor + 1).where(whole - floor > 0.5, floor)
    return (a / b).where(b == 0, floor.where(whole != 0, a.like(0).call("copysign", a / b)))


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return (a / b).call("trunc") if a.is_real else _quotient(a, b)
    return _floor_divide(a, b) if rounding_mode else a / b


def _number(x: Value) -> Any:
    """Returns the number that a value is fixed at, or None."""
    node = x.graph.element(int(ids_of(x.codes))).node if not x.codes.ndim else None
    return node.detail if node and node.op == "literal" else None


def _power(x: Value, exponent: Value) -> Value:
    """Small whole exponents are products, as in torch."""
    n = _number(exponent)
    if n in (0.5, -0.5):
        return x.call("sqrt") if n > 0 else 1 / x.call("sqrt")
    if x.is_real and n in (-1, -2):
        return 1 / _power(x, x.like(-n))
    if n in range(1, 9):
        half = _power(x, x.like(n // 2)) if n > 1 else x
        return x if n == 1 else half * half * x if n % 2 else half * half
    if x.is_real:
        return x.call("pow", exponent)
    result, base = x.like(1), x
    for bit in range(6 if n is None else int(n).bit_length()):
        result, x = (result * x).where((exponent >> bit) & 1 != 0, result), x * x
    if n is None:
        (exponent < 64).require()
    return result.where((exponent >= 0) | (abs(base) == 1), 0)


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _rounded(function: str) -> Rule:
    return lambda x: x.call(function) if x.is_real else x


def _round(x: Value, decimals: Any = None) -> Value:
    if decimals is None:
        return _rounded("round")(x)
    if (digits := _number(decimals)) is None:
        raise UnsupportedError("has a number of decimals that changes")
    scale = 10.0 ** abs(digits)
    return (x * scale).call("round") / scale if digits >= 0 else (x / scale).call("round") * scale


def _lerp(a: Value, b: Value, weight: Value) -> Value:
    return (a + weight * (b - a)).where(abs(weight) < 0.5, b - (b - a) * (1 - weight))


def _is_finite(x: Value) -> Value:
    return abs(x) < math.inf if x.is_real else x == x


def _is_infinite(x: Value) -> Value:
    return abs(x) == math.inf if x.is_real else x != x


def _nan_to_num(x: Value, nan: Any = 0, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.is_real:
        return x
    most = torch.finfo(x.dtype).max
    nan, high, low = (
        x.like(default if given is None else given)
        for given, default in ((nan, 0), (posinf, most), (neginf, -most))
    )
    if _number(nan) is None or not _number(nan) == _number(high) == _number(low):
        nan = high.where(x > 0, low.where(x < 0, nan))
    return x.where(_is_finite(x), nan)


def _shift(shift: Callable[[Value, Value], Value], to_the_right: bool) -> Rule:
    def rule(x: Value, by: Value) -> Value:
        is_valid = (by >= 0) & (by < torch.iinfo(x.dtype).bits)
        return shift(x, by & 63).where(is_valid, x >> 63 if to_the_right else 0)

    return rule


def _times(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).call("exp"))


def _sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _function(name: str) -> Rule:
    return lambda x, *others: x.call(name, *others)


_FUNCTIONS = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10"
    " log1p erf erfc lgamma sqrt atan2 hypot copysign poisson"
)

# The operands have the result's dtype.
ARITHMETIC: dict[str, Rule] = {
    **{name: _function(name) for name in _FUNCTIONS.split()},
    **{name: _rounded(name) for name in ("floor", "ceil", "trunc")},
    "add": lambda a, b, alpha=None: a + _times(b, alpha),
    "sub": lambda a, b, alpha=None: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _times(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "round": _round,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + (-x).call("exp")),
    "relu": lambda x: x.like(0).where(x < 0, x),
    "minimum": Value.minimum,
    "maximum": Value.maximum,
    "fmin": lambda a, b: a.where((a < b) | (b != b), b),
    "fmax": lambda a, b: a.where((a > b) | (b != b), b),
    "clamp": _clamp,
    "clamp_min": Value.maximum,
    "clamp_max": Value.minimum,
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=None: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value=None: x + _times(a, value) / b,
    "nan_to_num": _nan_to_num,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift(operator.lshift, False)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift(operator.rshift, True)),
}
# torch would decompose these other names, but then a number in them could not be an argument.
_ALIASES = {"clip": "clamp", "multiply": "mul", "subtract": "sub"}
_ALIASES |= {"divide": "div", "true_divide": "div"}
ARITHMETIC |= {alias: ARITHMETIC[name] for alias, name in _ALIASES.items()}

# The operands have their common dtype, and the result is a truth value.
PREDICATES: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "signbit": lambda x: (x.like(1).call("copysign", x) if x.is_real else x) < 0,
}

# The operands are truth values.
LOGIC: dict[str, Rule] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
