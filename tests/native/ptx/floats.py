"""Floating-point instructions, and conversions. Each function returns C++ statements."""

from tests.native.ptx.parse import Refused, width
from tests.native.ptx.scope import FLOATS, INTEGERS, storage

# The operands that each takes, and the function in machine.h that it is.
ROUNDED = {
    "add": (2, "add"),
    "sub": (2, "subtract"),
    "mul": (2, "multiply"),
    "div": (2, "divide"),
    "fma": (3, "fused"),
    "mad": (3, "fused"),
    "sqrt": (1, "root"),
    "rcp": (1, "reciprocal"),
}
APPROXIMATE = {
    "div": (2, "divide"),
    "rcp": (1, "reciprocal"),
    "rsqrt": (1, "reciprocal_root"),
    "lg2": (1, "logarithm"),
    "ex2": (1, "power_of_two"),
}
EXACT = {"neg": (1, "-"), "abs": (1, "magnitude"), "min": (2, "least"), "max": (2, "greatest")}
CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0}) != 0",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
    "normal": "__builtin_isnormal({0}) || {0} == 0",  # PTX counts the zeros as normal
    "subnormal": "__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0",
}
HALVES = ["f16", "bf16"]
PAIRS = ["f16x2", "bf16x2"]
ROUNDINGS = {"rn": "kNearest", "rz": "kTowardZero", "rm": "kDown", "rp": "kUp"}
WHOLE_ROUNDINGS = {f"{name}i": mode for name, mode in ROUNDINGS.items()}


def apply(op, scope, kind, count, function):
    operands = scope.sources(op, *[kind] * count)
    flushes = kind == "f32" and op.take("ftz")
    value = f"{function}({', '.join(f'flush({x})' if flushes else x for x in operands)})"
    if flushes:
        value = f"flush({value})"
    if kind == "f32" and op.take("sat"):
        value = f"saturate({value})"
    return scope.result(op, kind, value)


def rounded(op, scope):
    if "approx" in op.modifiers and op.name in APPROXIMATE:
        return approximate(op, scope)
    if op.name in ("add", "mul", "fma") and (mode := op.take("rz", "rm", "rp")):
        count, function = ROUNDED[op.name]
        return apply(op, scope, op.need("f32"), count, f"{function}_toward<{ROUNDINGS[mode]}>")
    if not op.take("rn"):
        raise Refused("only .rn has known bits: without it, ptxas may fuse or approximate")
    return apply(op, scope, op.need(*FLOATS), *ROUNDED[op.name])


def exact(op, scope):
    count, function = EXACT[op.name]
    if count == 2 and op.take("NaN"):
        function += "_or_nan"
    return apply(op, scope, op.need(*FLOATS), count, function)


def approximate(op, scope):
    """Correctly rounded, which a GPU's is not: code must not depend on its last bits."""
    op.need("approx")
    if op.name in ("rcp", "rsqrt") and op.take("f64"):
        op.need("ftz")
        return apply(op, scope, "f64", 1, f"coarse_{APPROXIMATE[op.name][1]}")
    return apply(op, scope, op.need("f32"), *APPROXIMATE[op.name])


def copy_sign(op, scope):
    kind = op.need(*FLOATS)
    sign, size = scope.sources(op, kind, kind)
    return scope.result(op, kind, f"__builtin_copysign{'f' * (kind == 'f32')}({size}, {sign})")


def classify(op, scope):
    test, kind = CLASSES[op.need(*CLASSES)], op.need(*FLOATS)
    return scope.result(op, "pred", test.format(*scope.sources(op, kind)))


def limits(kind):
    bits = width(kind) - (kind[0] == "s")
    return f"{-(2**bits) if kind[0] == 's' else 0}.0L, {2**bits - 1}.0L"


def to_float(op, value, source, target):
    if source == target:
        if whole := op.take(*WHOLE_ROUNDINGS):
            value = f"round_whole({value}, {WHOLE_ROUNDINGS[whole]})"
        mode = "rn"
    elif source not in INTEGERS and width(source) < width(target):
        op.take("rn")
        return f"({target}){value}"
    else:
        mode = op.need(*ROUNDINGS)
    if target in HALVES:
        return f"to_{target}({value}, {ROUNDINGS[mode]})"
    if mode != "rn":
        value = f"round_to_{target}({value}, {ROUNDINGS[mode]})"
    return f"({target}){value}" if source in INTEGERS else f"canonical(({target}){value})"


def convert(op, scope):
    """Goes by way of `long double` where it must, which holds every value of every type."""
    target = op.need(*INTEGERS, *FLOATS, *HALVES, *PAIRS)
    if target in PAIRS:
        source, mode = op.need("f32"), ROUNDINGS[op.need("rn", "rz")]
        high, low = (f"to_{target[:-2]}({x}, {mode})" for x in scope.sources(op, source, source))
        return scope.result(op, target, f"(u32){high} << 16 | {low}")

    source = op.need(*INTEGERS, *FLOATS, *HALVES)
    (value,) = scope.sources(op, source)
    if source in INTEGERS and target in INTEGERS:
        return scope.result(
            op, target, f"clamp({value}, {limits(target)})" if op.take("sat") else value
        )

    flushes = "f32" in (source, target) and op.take("ftz")
    if source in HALVES:
        value = f"from_{source}({value})"
    elif flushes and source == "f32":
        value = f"flush({value})"
    if target in INTEGERS:
        op.take("sat")  # it always saturates
        mode = WHOLE_ROUNDINGS[op.need(*WHOLE_ROUNDINGS)]
        nan = f"1ull << {width(target) - 1}" if source == "f64" or width(target) == 64 else "0"
        whole = f"({storage(target)})clamp(round_whole({value}, {mode}), {limits(target)})"
        return scope.result(op, target, f"{value} != {value} ? {nan} : {whole}")

    value = to_float(op, value, source, target)
    if target == "f32" and flushes:
        value = f"flush({value})"
    if target == "f32" and op.take("sat"):
        value = f"saturate({value})"
    return scope.result(op, target, value)


# Where a name is also an integer instruction's, these are for the types in FLOATS.
INSTRUCTIONS = {
    **dict.fromkeys(APPROXIMATE, approximate),
    **dict.fromkeys(ROUNDED, rounded),
    **dict.fromkeys(EXACT, exact),
    "copysign": copy_sign,
    "testp": classify,
    "cvt": convert,
}
