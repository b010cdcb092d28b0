"""The operators that become the graph's primitives directly. Each rule returns a result's twin.

An elementwise operator has a formula, which matches torch at the edges, as for NaN and signed
zeros. It gets tensors and numbers as values of one dtype, and its other arguments as they are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.control.kernel.graph import (
    ALL_ROWS,
    Level,
    UnsupportedError,
    Value,
    arange,
    coded,
    codes_of,
    ctype_of,
    ids_of,
    index_get,
    index_put,
    masked_put,
    matmul,
)
from zogx.control.kernel.recording import NUMBERS, Twins

Formula = Callable[..., Value]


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
    """Raises x to a power. Small whole exponents are products, as in torch."""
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


def _rounded(function: str) -> Formula:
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


def _shift(shift: Callable[[Value, Value], Value], to_the_right: bool) -> Formula:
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


def _function(name: str) -> Formula:
    return lambda x, *others: x.call(name, *others)


_FUNCTIONS = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10"
    " log1p erf erfc lgamma sqrt atan2 hypot copysign poisson"
)

# The operands have the result's dtype.
ARITHMETIC: dict[str, Formula] = {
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
PREDICATES: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "signbit": lambda x: (x.like(1).call("copysign", x) if x.is_real else x) < 0,
}

# The operands are truth values.
LOGIC: dict[str, Formula] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}


class Call(NamedTuple):
    """An operator that torch has just run. It `is_outermost` if the step itself has called it."""

    twins: Twins
    op: Any  # with all of its overloads
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor
    is_outermost: bool

    def operand(self, place: int, dtype: torch.dtype | None = None) -> Any:
        """Returns a tensor or a number as a value of a dtype, by default that of the result."""
        x = (*self.args, *self.kwargs.values())[place]
        dtype = dtype or self.result.dtype
        if type(x) in NUMBERS:
            return self.twins.number(x, dtype, place if self.is_outermost else None)
        return self.read(x, dtype) if isinstance(x, Tensor) else x

    def read(self, tensor: Tensor, dtype: torch.dtype) -> Value:
        ctype_of(tensor.dtype)  # raises for a dtype that the kernel lacks
        return self.twins.value(tensor).to(dtype)

    def literal(self, number: Any) -> Value:
        return self.twins.graph.literal(number, self.result.dtype)


def _elementwise(rule: Formula, dtype: torch.dtype | None, call: Call) -> Value:
    count = len(call.args)
    operands = [call.operand(place, dtype) for place in range(count + len(call.kwargs))]
    return rule(*operands[:count], **dict(zip(call.kwargs, operands[count:])))


def _predicate(rule: Formula, call: Call) -> Value:
    return _elementwise(rule, torch.result_type(call.args[0], call.args[-1]), call)


def _where(call: Call) -> Value:
    if len(call.args) == 1:
        raise UnsupportedError("has a size that depends on values; give it three arguments")
    return call.operand(1).where(call.operand(0, torch.bool), call.operand(2))


def _all_true(call: Call) -> Value:
    call.operand(0).require()
    return call.literal(True)


def _move(call: Call) -> Value:
    """Runs the operator on the codes as float64, which holds them and suits every operator."""

    def codes(x: Tensor) -> Tensor:
        return call.read(x, call.result.dtype).codes.double()

    args, gap = call.args, call.literal(0)
    if call.op is torch.ops.aten.constant_pad_nd and args[2:]:
        args, gap = args[:2], call.operand(2)
    moved = call.op(*pytree.tree_map_only(Tensor, codes, args), **call.kwargs)
    return gap.with_codes(moved.long().where(moved != 0, gap.codes))


def _fold(function: str, empty: int, call: Call) -> Value:
    x = call.operand(0, torch.bool if function in ("&", "|") else None)
    codes = x.codes.reshape(x.codes.shape or (1,))
    dims = call.args[1] if call.args[1:] else call.kwargs.get("dim")
    if dims == [] and function in ("&", "|"):  # for the other functions, that means all axes
        return x
    dims = [dims] if isinstance(dims, int) else list(dims or range(codes.ndim))
    codes = codes.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    return x.with_codes(x.with_codes(codes).fold(function, empty).codes.reshape(call.result.shape))


def _indices(call: Call, may_mask: bool) -> list[Any]:
    """Returns an index that is the same in each step as it is, and the twin of any other."""
    twins, given = call.twins, call.args[1]
    indices: list[Any] = []
    for place, index in enumerate(given, 1):
        if index is None:
            indices.append(None)
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        is_steady = is_mask or not twins.is_changed or twins.level(index) == Level.LITERAL
        if is_steady and twins.build_in(index):
            indices += index.cpu().nonzero().unbind(1) if is_mask else [index.cpu()]
        elif is_mask and not (may_mask and place == len(given)):
            raise UnsupportedError("has a size that depends on a mask; use torch.where")
        else:
            indices.append(call.read(index, torch.bool if is_mask else torch.int64))
    return indices


def _index_put(call: Call) -> Value:
    x, indices = call.operand(0), _indices(call, may_mask=True)
    new = call.operand(2)
    accumulate = any(call.args[3:4])
    if isinstance(last := indices[-1], Value) and last.dtype == torch.bool:
        return masked_put(last, indices, x, new, accumulate)
    sizes = [size for size, i in zip(x.codes.shape, indices) if isinstance(i, Value)]
    count = call.twins.literals(arange(math.prod(sizes))) if sizes else None
    return index_put(x, indices, new, accumulate, count)


def _draw(call: Call) -> Value:
    graph = call.twins.graph
    rows, *_, number, is_normal, size, _ = call.args
    detail = "normal" if is_normal else "uniform", number, rows is None
    codes = codes_of(graph.add("draw", "F", size, detail=detail, level=Level.STEP))
    owners = ALL_ROWS if rows is None else arange(len(rows))[:, None]
    return Value(graph, coded(ids_of(codes), owners), torch.float32)


Rule = Callable[[Call], Value]


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# The result of each of these is one number throughout.
FILLS = {
    **_named(
        "zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted"
        " new_empty_strided",
        lambda call: call.literal(0),
    ),
    **_named("ones ones_like new_ones", lambda call: call.literal(1)),
    **_named(
        "full full_like new_full fill scalar_tensor", lambda call: call.operand(len(call.args) - 1)
    ),
}

RULES: dict[str, Rule] = {
    **FILLS,
    **{
        name: functools.partial(_elementwise, rule, dtype)
        for rules, dtype in ((ARITHMETIC, None), (LOGIC, torch.bool))
        for name, rule in rules.items()
    },
    **{name: functools.partial(_predicate, rule) for name, rule in PREDICATES.items()},
    **_named("clone to _to_copy contiguous lift_fresh", lambda call: call.operand(0)),
    "copy": lambda call: call.operand(1),
    "where": _where,
    "masked_fill": lambda call: call.operand(2).where(call.operand(1, torch.bool), call.operand(0)),
    torch_private.ALL_TRUE.overloadpacket.__name__: _all_true,
    # These only move elements about, and may put a number between them.
    **_named(
        "cat stack roll flip repeat tril triu diag_embed block_diag constant_pad_nd"
        " reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d"
        " replication_pad3d slice_scatter select_scatter diagonal_scatter",
        _move,
    ),
    "sum": functools.partial(_fold, "+", 0),
    "prod": functools.partial(_fold, "*", 1),
    "amax": functools.partial(_fold, "maximum", 0),
    "amin": functools.partial(_fold, "minimum", 0),
    "any": functools.partial(_fold, "|", 0),
    "all": functools.partial(_fold, "&", 1),
    "bmm": lambda call: matmul(call.operand(0), call.operand(1)),
    **_named("index _unsafe_index", lambda call: index_get(call.operand(0), _indices(call, False))),
    **_named("index_put _unsafe_index_put", _index_put),
    "draw": _draw,
}
