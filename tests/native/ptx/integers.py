"""Integer and logical instructions, and comparisons. Each function returns C++ statements."""

from tests.native.ptx.parse import Refused, width
from tests.native.ptx.scope import FLOATS, INTEGERS

FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "cnot": "!{0}",
}
ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS = {name: f"{{0}} {sign} {{1}}" for name, sign in ORDERED.items()}
INTEGER_COMPARISONS = COMPARISONS | {"ne": "{0} != {1}"}
UNSIGNED_COMPARISONS = INTEGER_COMPARISONS | {
    alias: COMPARISONS[name]
    for alias, name in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()
}
FLOAT_COMPARISONS = COMPARISONS | {
    "ne": "{0} < {1} || {0} > {1}",
    "equ": "!({0} < {1} || {0} > {1})",
    "neu": "{0} != {1}",
    "ltu": "!({0} >= {1})",
    "leu": "!({0} > {1})",
    "gtu": "!({0} <= {1})",
    "geu": "!({0} < {1})",
    "num": "{0} == {0} && {1} == {1}",
    "nan": "{0} != {0} || {1} != {1}",
}


def with_carry(op, scope):
    """`addc`, `subc` and `madc` read the carry or borrow, and the modifier `cc` writes it."""
    kind, scope.uses.registers["carry"] = op.need("u32"), "u32"
    if op.name.startswith("mad"):
        x, y, b = scope.sources(op, kind, kind, kind)
        a = f"(u32)((u64){x} * {y} >> {32 * (op.need('lo', 'hi') == 'hi')})"
    else:
        a, b = scope.sources(op, kind, kind)
    terms = [f"(u64){a}", b, *["carry"] * op.name.endswith("c")]
    total = (" - " if op.name.startswith("sub") else " + ").join(terms)
    keeps = "carry = total >> 32 & 1;" * bool(op.take("cc"))
    return f"{{ u64 total = {total}; {scope.result(op, kind, 'total')} {keeps} }}"


def formula(op, scope):
    if op.name in ("add", "sub") and "cc" in op.modifiers:
        return with_carry(op, scope)
    kind = op.need(*INTEGERS, "pred")
    text = "!{0}" if (op.name, kind) == ("not", "pred") else FORMULAS[op.name]
    return scope.result(op, kind, text.format(*scope.sources(op, *[kind] * (1 + ("{1}" in text)))))


def multiply(op, scope):
    if op.name == "mad" and "cc" in op.modifiers:
        return with_carry(op, scope)
    part, kind = op.need("lo", "hi", "wide"), op.need(*INTEGERS)
    double = f"{kind[0]}{2 * width(kind)}"
    result = double if part == "wide" else kind
    a, b, *addend = scope.sources(op, kind, kind, *[result] * (op.name == "mad"))
    product = {
        "lo": f"{a} * {b}",
        "hi": f"(({double}){a} * {b} >> {width(kind)})",
        "wide": f"({double}){a} * {b}",
    }[part]
    return scope.result(op, result, " + ".join([product, *addend]))


def divide(op, scope):
    """Nothing traps on a GPU. A division by zero has no stated result, and gives all ones."""
    kind = op.need(*INTEGERS)
    a, b = scope.sources(op, kind, kind)
    value, by_minus_one = (f"{a} / {b}", f"-{a}") if op.name == "div" else (f"{a} % {b}", "0")
    if kind[0] == "s":
        value = f"{b} == -1 ? {by_minus_one} : {value}"
    return scope.result(op, kind, f"{b} == 0 ? -1 : {value}")


def shift(op, scope):
    kind = op.need(*INTEGERS)
    a, count = scope.sources(op, kind, "u32")
    value = f"{a} {'<<' if op.name == 'shl' else '>>'} {count}"
    beyond = f"{a} >> {width(kind) - 1}" if op.name == "shr" and kind[0] == "s" else "0"
    return scope.result(op, kind, f"{count} < {width(kind)} ? {value} : {beyond}")


def funnel_shift(op, scope):
    side, mode, kind = op.need("l", "r"), op.need("wrap", "clamp"), op.need("b32")
    low, high, count = scope.sources(op, kind, kind, kind)
    count = f"({count} & 31)" if mode == "wrap" else f"({count} < 32 ? {count} : 32)"
    both = f"((u64){high} << 32 | {low})"
    return scope.result(
        op, kind, f"{both} << {count} >> 32" if side == "l" else f"{both} >> {count}"
    )


def permute(op, scope):
    kind = op.need("b32")
    return scope.result(op, kind, f"permute({', '.join(scope.sources(op, kind, kind, kind))})")


def look_up(op, scope):
    kind = op.need("b32")
    return scope.result(op, kind, f"look_up({', '.join(scope.sources(op, *[kind] * 4))})")


def extract_field(op, scope):
    kind = op.need("u32", "s32", "u64", "s64")
    operands = ", ".join(scope.sources(op, kind, "u32", "u32"))
    return scope.result(
        op, kind, f"extract_field({operands}, {width(kind)}, {int(kind[0] == 's')})"
    )


def insert_field(op, scope):
    kind = op.need("b32", "b64")
    operands = ", ".join(scope.sources(op, kind, kind, "u32", "u32"))
    return scope.result(op, kind, f"insert_field({operands})")


def count_bits(op, scope):
    kind = op.need("b32", "b64")
    (a,) = scope.sources(op, kind)
    zeros = f"{a} ? __builtin_clzll({a}) - {64 - width(kind)} : {width(kind)}"
    return scope.result(op, "u32", zeros if op.name == "clz" else f"__builtin_popcountll({a})")


def find_top_bit(op, scope):
    as_shift, kind = op.take("shiftamt"), op.need("u32", "u64")
    (a,) = scope.sources(op, kind)
    top = f"(63 - __builtin_clzll({a}))"
    return scope.result(op, "u32", f"!{a} ? -1 : {f'{width(kind) - 1} - ' * bool(as_shift)}{top}")


def reverse_bits(op, scope):
    kind = op.need("b32", "b64")
    (a,) = scope.sources(op, kind)
    return scope.result(op, kind, f"reverse_bits({a}) >> {64 - width(kind)}")


def select(op, scope):
    kind = op.need(*INTEGERS, *FLOATS)
    a, b, condition = scope.sources(op, kind, kind, "pred")
    return scope.result(op, kind, f"{condition} ? {a} : {b}")


def compare(op, scope):
    kind, joint = op.need(*INTEGERS, *FLOATS), op.take("and", "or", "xor")
    a, b, *other = scope.sources(op, kind, kind, *["pred"] * bool(joint))
    if kind == "f32" and op.take("ftz"):
        a, b = f"flush({a})", f"flush({b})"
    table = {"f": FLOAT_COMPARISONS, "s": INTEGER_COMPARISONS}.get(kind[0], UNSIGNED_COMPARISONS)
    holds = f"({table[op.need(*table)].format(a, b)})"
    values = [FORMULAS[joint].format(x, *other) if joint else x for x in (holds, f"!{holds}")]
    match op.operands[0].split("|"):
        case [only]:
            return scope.write(only, "pred", values[0])
        case [first, second]:
            writes = scope.write(first, "pred", "yes") + scope.write(second, "pred", "no")
            return f"{{ u32 yes = {values[0]}, no = {values[1]}; {writes} }}"
    raise Refused("too many results")


INSTRUCTIONS = dict.fromkeys(FORMULAS, formula) | {
    **dict.fromkeys(("addc", "subc", "madc"), with_carry),
    "mul": multiply,
    "mad": multiply,
    "div": divide,
    "rem": divide,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "prmt": permute,
    "lop3": look_up,
    "bfe": extract_field,
    "bfi": insert_field,
    "clz": count_bits,
    "popc": count_bits,
    "bfind": find_top_bit,
    "brev": reverse_bits,
    "selp": select,
    "setp": compare,
}
