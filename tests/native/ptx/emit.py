"""A PTX module to a C++ file."""

import itertools

from tests.native.ptx import floats, integers, movement
from tests.native.ptx.parse import Block, Instruction, Label, Refused, parse
from tests.native.ptx.scope import FLOATS, Place, Scope, Uses, literal, storage

FOR_FLOATS = movement.INSTRUCTIONS | integers.INSTRUCTIONS | floats.INSTRUCTIONS
FOR_OTHERS = movement.INSTRUCTIONS | floats.INSTRUCTIONS | integers.INSTRUCTIONS


def statement(op, scope):
    table = FOR_FLOATS if op.modifiers and op.modifiers[-1] in FLOATS else FOR_OTHERS
    try:
        if op.name not in table:
            raise Refused("unknown instruction")
        code = table[op.name](op, scope)
        if op.modifiers:
            raise Refused(f"unknown modifier .{op.modifiers[0]}")
        return f"if ({scope.read(op.guard, 'pred')}) {{ {code} }}" if op.guard else code
    except (Refused, ValueError) as problem:  # the second, from a wrong number of operands
        raise Refused(f"line {op.line}: {' '.join(op.text.split())}: {problem}") from problem


def addressed_names(block):
    """The names whose address the block may take."""
    for step in block.steps:
        if isinstance(step, Block):
            yield from addressed_names(step)
        elif isinstance(step, Instruction) and step.name in ("mov", "cvta"):
            yield step.operands[-1].partition("+")[0]


def signature(function):
    count = 0 if function.is_kernel else len(function.results + function.parameters)
    arguments = ", ".join(f"char* argument{i}" for i in range(count))
    return f"static void function_{function.name}({arguments})"


class Translation:
    def __init__(self, module):
        self.numbers, self.definitions, self.uses = itertools.count(), [], {}
        self.places = {variable.name: self.define(variable) for variable in module.variables}

    def define(self, variable, space=None):
        name, values = f"variable{next(self.numbers)}", ""
        if variable.values:
            items = ", ".join(literal(value, variable.kind) for value in variable.values)
            self.definitions.append(
                f"static {storage(variable.kind)} {name}_values[] = {{{items}}};"
            )
            values = f", {name}_values, sizeof {name}_values"
        self.definitions.append(
            f'static Variable {name}("{variable.name}", k{(space or variable.space).title()}, '
            f"{variable.size}, {variable.alignment}{values});"
        )
        return Place(name, variable)

    def block(self, block, outer, head):
        """Yields its statements. What it declares goes to `head`, so that no jump passes it."""
        places = {}
        for variable in block.variables:
            if variable.space == "param":
                place = Place(f"passed{next(self.numbers)}", variable, has_address=False)
                head.append(f"alignas(16) char {place.name}[{variable.size}];")
            else:
                place = self.define(variable)
                if variable.space == "local":
                    head.append(f"{place.name}.fill(nullptr);")
            places[variable.name] = place
        scope = Scope(block, places, outer.uses, f"_{next(self.numbers)}", outer)
        for step in block.steps:
            if isinstance(step, Block):
                yield from self.block(step, scope, head)
            elif isinstance(step, Label):
                yield f"{scope.label(step.name)}:;"
            else:
                yield statement(step, scope)

    def function(self, function):
        places, head, addressed = self.places, [], set(addressed_names(function.body))
        for i, variable in enumerate(function.results + function.parameters):
            if function.is_kernel:
                places[variable.name] = self.define(variable)
            elif variable.name in addressed:
                places[variable.name] = self.define(variable, "argument")
                head.append(f"{places[variable.name].name}.fill(argument{i});")
            else:
                places[variable.name] = Place(f"argument{i}", variable, has_address=False)
        uses = self.uses[function.name] = Uses()
        body = list(self.block(function.body, Scope(Block(), places, uses, ""), head))
        registers = [f"{kind} {name};" for name, kind in uses.registers.items()]
        return "\n".join([signature(function) + " {", *registers, *head, *body, "}"])

    def shared_of(self, name, callers=()):
        if name not in self.uses:
            raise Refused(f"a call of {name}, which the module does not define")
        if name in callers:
            raise Refused(f"{name} is recursive")
        inner = (self.shared_of(callee, (*callers, name)) for callee in self.uses[name].callees)
        return self.uses[name].shared.union(*inner)

    def kernel(self, function):
        parameters = "".join(f"&{self.places[p.name].name}, " for p in function.parameters)
        shared = "".join(f"&{name}, " for name in sorted(self.shared_of(function.name)))
        name = f"kernel{next(self.numbers)}"
        return (
            f"static Variable* {name}_parameters[] = {{{parameters}nullptr}};\n"
            f"static Variable* {name}_shared[] = {{{shared}nullptr}};\n"
            f'static Kernel {name}("{function.name}", function_{function.name}, '
            f"{function.max_threads}, {name}_parameters, {name}_shared);"
        )


def translate(text):
    module = parse(text)
    translation = Translation(module)
    functions = [translation.function(function) for function in module.functions]
    kernels = [translation.kernel(function) for function in module.functions if function.is_kernel]
    prototypes = [signature(function) + ";" for function in module.functions]
    parts = [*translation.definitions, *prototypes, *functions, *kernels]
    return "\n".join(['#include "machine.h"', "namespace ptx {", *parts, "}\n"])
