"""PTX text to functions, variables and instructions."""

import re
from dataclasses import dataclass, field


class Refused(Exception):
    """The PTX holds something whose meaning on a GPU is not known here."""


def width(kind):
    """The bits of a type such as `u32` or `bf16x2`."""
    return 32 if kind.endswith("x2") or kind == "pred" else int(kind.lstrip("bfsu"))


@dataclass
class Variable:
    space: str
    name: str
    kind: str
    size: int
    alignment: int
    values: list


@dataclass
class Instruction:
    line: int
    text: str
    guard: str | None
    name: str
    modifiers: list
    operands: list

    def take(self, *choices):
        """Removes and returns the first modifier among `choices`. Any left untaken is refused."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices):
        if found := self.take(*choices):
            return found
        raise Refused(f"it needs one of the modifiers {', '.join(choices)}")


@dataclass
class Label:
    name: str


@dataclass
class Block:
    """What stands between two braces."""

    steps: list = field(default_factory=list)  # instructions, labels and blocks
    registers: dict = field(default_factory=dict)  # name: type, with `%r<>` for a numbered family
    variables: list = field(default_factory=list)
    branch_targets: dict = field(default_factory=dict)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list
    parameters: list
    max_threads: int
    body: Block


@dataclass
class Module:
    variables: list
    functions: list


VARIABLE = re.compile(
    r"(?:\.(?:visible|weak)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<kind>[bfsu]\d+)\s+"
    r"(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d+)\])?(?:\s*=\s*\{?(?P<values>[^{}]*)\}?)?"
)
FUNCTION = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)?\.(?P<sort>entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?"
    r"(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;])"
)
PREAMBLE = re.compile(r"\.version [\d.]+|\.target sm_\d+|\.address_size 64")
HINTS = re.compile(r"\.(?:minnctapersm|maxnreg)\s+\d+|\.noreturn")
MAX_THREADS = re.compile(r"\.maxntid\s+(\d+)(?:,\s*(\d+))?(?:,\s*(\d+))?")
STATEMENT = re.compile(r"([^;]*);")
LABEL = re.compile(r"([\w$]+)\s*:(?!:)(?:\s*\.branchtargets([^;]*);)?")
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([a-z][\w.:]*)(.*)", re.S)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")
OPEN, CLOSE, SPACE = re.compile(r"\{"), re.compile(r"\}"), re.compile(r"\s*")


class Reader:
    def __init__(self, text):
        self.text, self.at, self.line = re.sub(r"//.*", "", text), 0, 1
        self.advance(0)

    def advance(self, to):
        to = SPACE.match(self.text, to).end()
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read(self, pattern):
        if match := pattern.match(self.text, self.at):
            self.advance(match.end())
        return match

    def statement(self):
        if match := self.read(STATEMENT):
            return match[1].strip()
        raise Refused(f"line {self.line}: a statement has no end")


def split(items):
    """The items of `{a, b}`, `(a, b)` or `a, b`."""
    return items.strip("{}()").replace(",", " ").split()


def parse_variable(text):
    if not (match := VARIABLE.fullmatch(text.strip())):
        raise Refused(f"unknown declaration: {text}")
    element = width(match["kind"]) // 8
    size, alignment = element * int(match["count"] or 1), int(match["alignment"] or element)
    values = split(match["values"] or "")
    return Variable(match["space"], match["name"], match["kind"], size, alignment, values)


def parse_instruction(line, text):
    if not (match := INSTRUCTION.fullmatch(text)):
        raise Refused(f"line {line}: unknown statement: {text}")
    name, *modifiers = match[2].split(".")
    operands = OPERAND.findall("".join(match[3].split()))
    return Instruction(line, text, match[1], name, modifiers, operands)


def parse_block(reader):
    block = Block()
    while not reader.read(CLOSE):
        if reader.read(OPEN):
            block.steps.append(parse_block(reader))
        elif label := reader.read(LABEL):
            if label[2]:
                block.branch_targets[label[1]] = split(label[2])
            else:
                block.steps.append(Label(label[1]))
        else:
            line, text = reader.line, reader.statement()
            if registers := REGISTERS.fullmatch(text):
                for name in split(registers[2]):
                    block.registers[re.sub(r"<\d+>", "<>", name)] = registers[1]
            elif text.startswith(".pragma") or not text:
                continue
            elif text.startswith("."):
                block.variables.append(parse_variable(text))
            else:
                block.steps.append(parse_instruction(line, text))
    return block


def parse_function(head, reader):
    directives, max_threads = HINTS.sub("", head["directives"]).strip(), 1024
    if limit := MAX_THREADS.fullmatch(directives):
        x, y, z = map(int, limit.groups(1))
        max_threads = min(x * y * z, max_threads)
    elif directives:
        raise Refused(f"unknown directive: {directives}")
    results, parameters = (
        [parse_variable(text) for text in (head[part] or "").split(",") if text.strip()]
        for part in ("results", "parameters")
    )
    is_kernel = head["sort"] == "entry"
    return Function(head["name"], is_kernel, results, parameters, max_threads, parse_block(reader))


def parse(text):
    reader, module = Reader(text), Module([], [])
    while reader.at < len(reader.text):
        if head := reader.read(FUNCTION):
            if head["end"] == "{":
                module.functions.append(parse_function(head, reader))
        elif not reader.read(PREAMBLE):
            module.variables.append(parse_variable(reader.statement()))
    return module
