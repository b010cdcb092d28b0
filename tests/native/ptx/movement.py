"""Instructions that move data or control. Each function returns C++ statements."""

import re

from tests.native.ptx.parse import Refused, split, width
from tests.native.ptx.scope import FLOATS, INTEGERS, storage

SPACES = ["global", "shared", "shared::cta", "local", "const", "param", "param::entry"]
CACHE_HINTS = [
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak", "volatile"),
    *(f"L1::{hint}" for hint in ("evict_unchanged", "no_allocate")),
    *(f"L{level}::evict_{when}" for level in (1, 2) for when in ("normal", "first", "last")),
    *(f"L2::{size}B" for size in (64, 128, 256)),
]
ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")


def take_space(op):
    return (op.take(*SPACES) or "generic").split("::")[0]


def move(op, scope):
    kind = op.need(*INTEGERS, *FLOATS, "pred")
    target, source = op.operands
    if "{" not in target + source:
        return scope.write(target, kind, scope.read(source, kind))
    parts = split(target if "{" in target else source)
    bits = width(kind) // len(parts)
    if "{" in source:
        shifted = (f"(u64){scope.read(x, f'b{bits}')} << {bits * i}" for i, x in enumerate(parts))
        return scope.write(target, kind, " | ".join(shifted))
    writes = (scope.write(x, f"b{bits}", f"whole >> {bits * i}") for i, x in enumerate(parts))
    return f"{{ u64 whole = {scope.read(source, kind)}; {''.join(writes)} }}"


def convert_address(op, scope):
    sign, space, kind = "-" if op.take("to") else "+", op.need(*SPACES), op.need("u64")
    (address,) = scope.sources(op, kind)
    return scope.result(op, kind, address if space == "global" else f"{address} {sign} kWindow")


def locate(op, scope, operand, space, size):
    """A pointer to the bytes, checked: here if it is a parameter by name, or else when it runs."""
    if not (match := ADDRESS.fullmatch(operand)):
        raise Refused(f"unknown address {operand}")
    base, offset, writes = match[1], int(match[2] or "0", 0), op.name == "st"
    place = scope.place(base)
    if place and space == place.variable.space == "param" and not (writes and place.has_address):
        if not 0 <= offset <= place.variable.size - size:
            raise Refused(f"out of bounds of {base}")
        if offset % size or place.variable.alignment % size:
            raise Refused(f"misaligned in {base}")
        return f"({place.bytes} + {offset})"
    address = f"{scope.read(base, 'u64')} + {offset}"
    if (register := scope.register(base)) and width(register[1]) == 32:
        address = f"(u32)({address})"
    elif place and space == "generic" and place.variable.space != "global":
        address += " + kWindow"
    return f"access(k{space.title()}, {address}, {size}, {int(writes)}, {op.line})"


def transfer(op, scope):
    space, kind = take_space(op), op.need(*INTEGERS, *FLOATS)
    count = int((op.take("v2", "v4") or "v1")[1])
    while op.take(*CACHE_HINTS):
        pass
    values, address = op.operands if op.name == "ld" else reversed(op.operands)
    pointer = locate(op, scope, address, space, count * width(kind) // 8)
    items = zip(range(count), split(values), strict=True)
    if op.name == "ld":
        moves = (scope.write(value, kind, f"at[{i}]") for i, value in items)
    else:
        moves = (f"at[{i}] = {scope.read(value, kind)};" for i, value in items)
    return f"{{ auto* at = ({storage(kind)}*){pointer}; {''.join(moves)} }}"


def branch(op, scope):
    op.take("uni")
    (target,) = op.operands
    return f"goto {scope.label(target)};"


def branch_by_index(op, scope):
    op.need("idx"), op.take("uni")
    index, table = op.operands
    targets = next(
        s.block.branch_targets[table] for s in scope.chain() if table in s.block.branch_targets
    )
    cases = "".join(f"case {i}: goto {scope.label(target)};" for i, target in enumerate(targets))
    beyond = f'default: trap("a branch past its table", {op.line});'
    return f"switch ({scope.read(index, 'u32')}) {{ {cases} {beyond} }}"


def call(op, scope):
    op.take("uni")
    (callee,) = (operand for operand in op.operands if operand[0] != "(")
    scope.uses.callees.add(callee)
    places = [scope.place(name) for x in op.operands if x[0] == "(" for name in split(x)]
    if None in places:
        raise Refused("an argument is not a parameter")
    return f"function_{callee}({', '.join(place.bytes for place in places)});"


def leave(op, scope):
    op.take("uni")
    return {"ret": "return;", "exit": "exit_thread();", "trap": f'trap("a trap", {op.line});'}[
        op.name
    ]


def barrier(op, scope):
    if op.take("warp"):
        op.need("sync")
        (mask,) = op.operands
        return f"sync_warp({scope.read(mask, 'u32')}, {op.line});"
    op.take("cta"), op.take("aligned")
    reduces = op.need("sync", "red") == "red"
    if (op.operands[1:-1] if reduces else op.operands) != ["0"]:
        raise Refused("only the barrier of the whole block is known")
    if not reduces:
        return f"sync_block(false, {op.line});"
    mode = op.need("popc", "or", "and")
    kind, choice = op.need("u32" if mode == "popc" else "pred"), scope.read(op.operands[2], "pred")
    count = f"sync_block({'!' * (mode == 'and')}{choice}, {op.line})"
    return scope.result(op, kind, count + {"popc": "", "or": " != 0", "and": " == 0"}[mode])


def shuffle(op, scope):
    op.need("sync")
    mode, kind = op.need("idx", "bfly", "up", "down"), op.need("b32")
    operands = ", ".join(scope.sources(op, *[kind] * 4))
    target, _, in_range = op.operands[0].partition("|")
    writes = scope.write(target, kind, "got.value") + scope.write(
        in_range or "_", "pred", "got.in_range"
    )
    return f"{{ Shuffled got = shuffle(kShuffle{mode.title()}, {operands}, {op.line}); {writes} }}"


def vote(op, scope):
    op.need("sync")
    mode = op.need("ballot", "any", "all")
    kind = op.need("b32" if mode == "ballot" else "pred")
    choice, mask = scope.sources(op, "pred", "u32")
    votes = f"ballot({'!' * (mode == 'all')}{choice}, {mask}, {op.line})"
    return scope.result(op, kind, votes + {"ballot": "", "any": " != 0", "all": " == 0"}[mode])


INSTRUCTIONS = {
    "mov": move,
    "cvta": convert_address,
    "ld": transfer,
    "st": transfer,
    "bra": branch,
    "brx": branch_by_index,
    "call": call,
    "ret": leave,
    "exit": leave,
    "trap": leave,
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
}
