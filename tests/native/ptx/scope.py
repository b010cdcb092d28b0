"""Names and operands to C++ expressions."""

import re
from dataclasses import dataclass, field

from tests.native.ptx.parse import Label, Refused, width

INTEGERS = [f"{sign}{bits}" for sign in "bus" for bits in (8, 16, 32, 64)]
FLOATS = ["f32", "f64"]
SPECIAL = re.compile(r"%(n?tid|n?ctaid)\.[xyz]|%laneid")
INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|0b[01]+|[1-9]\d*|0))U?")
FLOAT = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
DECIMAL = re.compile(r"-?\d+\.\d*(?:[eE][-+]?\d+)?")


def storage(kind):
    """The type in machine.h that holds a PTX type. Halves and predicates are kept as bits."""
    return kind if kind in FLOATS or kind[0] == "s" else f"u{width(kind)}"


def reinterpret(value, source, target):
    """Integers are cut or extended, and floats keep their bits."""
    if source == target:
        return value
    if source not in FLOATS and target not in FLOATS:
        return f"({target}){value}"
    if width(source) != width(target):
        raise Refused(f"{source} is used as {target}")
    return f"__builtin_bit_cast({target}, {value})"


def literal(text, kind):
    if match := INTEGER.fullmatch(text):
        if kind in FLOATS:
            raise Refused(f"the integer {text} is used as {kind}")
        return f"({storage(kind)}){int(match[1], 0) % 2**64}ull"
    if match := FLOAT.fullmatch(text):
        bits = 32 if match[1] else 64
        return reinterpret(f"(u{bits})0x{match[1] or match[2]}", f"u{bits}", storage(kind))
    if DECIMAL.fullmatch(text) and kind in FLOATS:
        return f"({kind}){text}"
    raise Refused(f"unknown operand {text}")


@dataclass
class Place:
    """A variable in C++: a `Variable` of machine.h, or else plain bytes that have no address."""

    name: str
    variable: object
    has_address: bool = True

    @property
    def bytes(self):
        return f"{self.name}.bytes()" if self.has_address else self.name


@dataclass
class Uses:
    """What a function turns out to need."""

    registers: dict = field(default_factory=dict)
    shared: set = field(default_factory=set)
    callees: set = field(default_factory=set)


class Scope:
    """The names of one block. `suffix` sets them apart from those of the function's others."""

    def __init__(self, block, places, uses, suffix, outer=None):
        self.block, self.places, self.uses = block, places, uses
        self.suffix, self.outer = suffix, outer
        self.labels = {step.name for step in block.steps if isinstance(step, Label)}

    def chain(self):
        scope = self
        while scope:
            yield scope
            scope = scope.outer

    def register(self, name):
        """Its C++ name and type, or None."""
        family = name.rstrip("0123456789") + "<>"
        for scope in self.chain():
            if kind := scope.block.registers.get(name) or scope.block.registers.get(family):
                unique = name.replace("%", "_") + scope.suffix
                self.uses.registers[unique] = storage(kind)
                return unique, storage(kind)
        return None

    def place(self, name):
        place = next((scope.places[name] for scope in self.chain() if name in scope.places), None)
        if place and place.variable.space == "shared":
            self.uses.shared.add(place.name)
        return place

    def label(self, name):
        for scope in self.chain():
            if name in scope.labels:
                return name + scope.suffix
        raise Refused(f"unknown label {name}")

    def read(self, operand, kind):
        if operand.startswith("!") and kind == "pred":
            return "!" + self.read(operand[1:], kind)
        if register := self.register(operand):
            return reinterpret(*register, storage(kind))
        if SPECIAL.fullmatch(operand):
            return reinterpret(f"position.{operand[1:]}", "u32", storage(kind))
        name, _, offset = operand.partition("+")
        if (place := self.place(name)) and place.has_address:
            return reinterpret(f"({place.name}.address + {int(offset or 0)})", "u64", storage(kind))
        if kind == "pred":
            return f"({literal(operand, kind)} != 0)"
        return literal("32" if operand == "WARP_SZ" else operand, kind)

    def sources(self, instruction, *kinds):
        """All operands but the first."""
        pairs = zip(instruction.operands[1:], kinds, strict=True)
        return [self.read(operand, kind) for operand, kind in pairs]

    def write(self, operand, kind, value):
        if operand == "_":
            return ""
        if not (register := self.register(operand)):
            raise Refused(f"unknown register {operand}")
        name, held = register
        return f"{name} = {reinterpret(f'({storage(kind)})({value})', storage(kind), held)};"

    def result(self, instruction, kind, value):
        return self.write(instruction.operands[0], kind, value)
