"""Prints a step's graph as C++ that plays whole episodes, for the CPU and for a GPU alike.

All that differs between the two is in the headers of csrc/episode/.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from zogx.control.kernel.graph import Graph, Level, Node, Run

_STORED = {torch.float32: "float", torch.float64: "double", torch.bool: "bool"}
_BYTES = {"F": 4, "B": 4, "D": 8, "Q": 8}


class Leaf(NamedTuple):
    """A tensor of the batch, as the carries that hold one of its rows: one array, or singles."""

    carries: list[Node]
    dtype: torch.dtype


def _stored(dtype: torch.dtype) -> str:
    return _STORED.get(dtype) or f"{str(dtype).removeprefix('torch.')}_t"


def _literal(node: Node) -> str:
    number = node.detail
    if node.ctype == "B":
        return f"splat({str(number).lower()})"
    if node.ctype == "Q":
        return f"splat(int64_t({number % (1 << 64) if number < 0 else number}ull))"
    bits = torch.tensor(number, dtype=torch.float64, device="cpu").view(torch.int64).item()
    text = number.hex() if math.isfinite(number) else f"bit_cast<double>({bits % (1 << 64)}ull)"
    return f"splat({'float' if node.ctype == 'F' else 'double'}({text}))"


def _applied(function: str, operands: Sequence[str]) -> str:
    if function[0].isalpha():
        return f"{function}({', '.join(operands)})"
    return f" {function} ".join(operands) if len(operands) > 1 else function + operands[0]


def _block_key(node: Node) -> tuple[bool, bool]:
    return node.op == "layer", node.size > 0


class Printer:
    """Prints the nodes that the batch's next values need.

    The kernel's buffers are `inputs`, `outputs` and `sources`, in that order. `updates` maps each
    carry of the outputs to its next value. The loop stops when `ended` is true in all rows.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Leaf],
        outputs: Sequence[Leaf],
        updates: dict[Node, Node],
        ended: Node,
    ) -> None:
        self._inputs, self._outputs, self._ended = inputs, outputs, ended
        self._updates = {carry: new for carry, new in updates.items() if new is not carry}
        needed = {*updates, *updates.values()}
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(run.node for run in node.inputs)
        self._nodes = [node for node in graph.nodes if node in needed and node.op != "literal"]
        self._names = {node: f"v{number}" for number, node in enumerate(self._nodes)}
        self.sources = [node for node in self._nodes if node.op == "source"]
        self.buffers = len(inputs) + len(outputs) + len(self.sources)

        # A layer works on all of a pack's episodes at once. Any other block is a loop over them,
        # and a value that outlives its block is kept for each. Single values have separate
        # blocks, so that the processor can fill one episode's waits with the next one's work.
        step = [n for n in self._nodes if n.level == Level.STEP and n.op != "carry"]
        self._blocks = [list(nodes) for _, nodes in itertools.groupby(step, _block_key)]
        if not self._blocks or self._blocks[-1][0].op == "layer":
            self._blocks.append([])
        block_of: dict[Node | None, int] = {}
        block_of |= {node: i for i, block in enumerate(self._blocks) for node in block}
        # None stands for the update of the carries, which is in the last block.
        self._users: dict[Node, list[Node | None]] = {node: [] for node in needed}
        for node in self._nodes:
            for run in node.inputs:
                self._users[run.node].append(node)
        for new in self._updates.values():
            self._users[new].append(None)
        last = len(self._blocks) - 1
        self._kept = {node for node in self._nodes if node.op == "carry"}
        for node in step:
            users_blocks = {block_of.get(user, last) for user in self._users[node]}
            if node.op == "layer" or users_blocks - {block_of[node]}:
                self._kept.add(node)
        self._unstored: set[Node] = set()  # arrays that are only needed in their own loop
        self._body = "\n".join(self._function())

    def _elements(self, node: Node) -> int:
        return node.detail[1] * node.detail[2] if node.op == "matrix" else max(node.size, 1)

    def _bytes(self, nodes: Iterable[Node]) -> int:
        return sum(self._elements(node) * _BYTES[node.ctype] for node in nodes)

    @property
    def matrix_bytes(self) -> int:
        """The size of one member's matrices."""
        return self._bytes(node for node in self._nodes if node.op == "matrix")

    def products(self, split: int) -> int:
        """Returns the words in a member's matrices, with their outputs padded to a split."""
        matrices = (node for node in self._nodes if node.op == "matrix")
        return sum(
            -(-n.detail[1] // split) * split * n.detail[2] * _BYTES[n.ctype] // 4 for n in matrices
        )

    @property
    def singles(self) -> int:
        """How many of a step's operations are on single values, which a row's lanes repeat."""
        nodes = [node for block in self._blocks for node in block]
        by_element = sum(n.size for n in nodes if n.op in ("join", "draw"))
        by_element += sum(n.detail[1] for n in nodes if n.op == "fold")
        return by_element + sum(not n.size for n in nodes)

    def array_bytes(self, pack: int) -> int:
        """Returns the size of a member's arrays, when it plays `pack` episodes side by side."""
        arrays = [n for n in self._nodes if n.size and n.op != "source" and n not in self._unstored]
        kept = self._bytes(node for node in arrays if node in self._kept)
        return self._bytes(arrays) + (pack - 1) * kept

    @property
    def work(self) -> int:
        """About how many operations a row takes in a step."""
        nodes = (node for block in self._blocks for node in block)
        return sum(self._elements(n.inputs[0].node if n.op == "layer" else n) for n in nodes)

    @property
    def statements(self) -> int:
        """The size of the source. A loop takes the compiler as long as several statements do."""
        return self._body.count("\n") + 4 * self._body.count("ZOGX_FOR")

    def source(self, pack: int, split: int) -> str:
        """Returns the kernel. csrc/episode/job.h explains the arguments."""
        settings = {"PACK": pack, "SPLIT": split, "BUFFERS": self.buffers}
        head = "".join(f"#define ZOGX_{name} {value}\n" for name, value in settings.items())
        return (
            f'{head}#include "episode/primitives.h"\n\nnamespace zogx::episode {{\n'
            f"ZOGX_INLINE void play(const Job& job, const Group& group) {{\n{self._body}\n}}\n}}\n"
            "ZOGX_KERNEL(zogx::episode::play)\n"
        )

    def _function(self) -> Iterator[str]:
        first = len(self._inputs) + len(self._outputs)
        for buffer, node in enumerate(self.sources, first):
            reader = f"Reader<{node.ctype}, {_stored(node.detail[1])}>"
            yield f"const {reader} {self._names[node]}(job.buffers[{buffer}], group, -1);"
        yield from self._statements(
            [node for node in self._nodes if node.level < Level.STEP and node.op != "source"]
        )
        for node in self._nodes:
            if node in self._kept:
                yield f"{_type(node)} {self._names[node]}[kPack];"
        yield "ZOGX_FOR(e, kPack) {"
        for buffer, (carries, dtype) in enumerate(self._inputs):
            if used := [node for node in carries if node in self._names]:
                reader = f"Reader<{used[0].ctype}, {_stored(dtype)}>"
                yield f"const {reader} in{buffer}(job.buffers[{buffer}], group, e);"
            for node in used:
                name, element = self._name(node), node.detail[1]
                yield (
                    f"read({name}, in{buffer});"
                    if node.size
                    else f"{name} = get(in{buffer}, {element});"
                )
        yield "}"
        yield "for (int64_t step = job.first_step; step < job.last_step; ++step) {"
        yield "B goes_on = splat(false);"
        for block in self._blocks:
            is_layers = bool(block) and block[0].op == "layer"
            yield "{" if is_layers else "ZOGX_FOR(e, kPack) {"
            yield from self._statements(block)
            if block is self._blocks[-1]:
                yield from self._update()
            yield "}"
        yield "if (!any_in_group(goes_on)) break;"
        yield "}"
        yield "ZOGX_FOR(e, kPack) {"
        for buffer, (carries, dtype) in enumerate(self._outputs, len(self._inputs)):
            for element, node in enumerate(carries):
                place = f"job.buffers[{buffer}], group, e, {element}"
                yield f"write<{_stored(dtype)}>({place}, {self._name(node)});"
        yield "}"

    def _update(self) -> Iterator[str]:
        """Assigns the carries. It reads all before it writes any, since one may become another."""
        values = {}
        for carry, new in self._updates.items():
            values[carry] = self._name(new)
            if new.op == "carry":
                values[carry] = f"next_{self._names[carry]}"
                yield f"const auto {values[carry]} = {self._name(new)};"
        for carry, value in values.items():
            yield f"{self._name(carry)} = {value};"
        ended = self._name(self._ended)
        yield f"goes_on = goes_on | select({ended}, splat(false), group.is_real[e]);"

    def _name(self, node: Node) -> str:
        if node.op == "literal":
            return _literal(node)
        return self._names[node] + "[e]" * (node in self._kept)

    def _statements(self, nodes: list[Node]) -> Iterator[str]:
        loop: list[Node] = []  # neighbouring operations on each element share one loop
        for node in nodes:
            is_loop = node.op == "call" and node.size > 0
            in_step = all(run[1:] == (0, 1) for run in node.inputs if run.node in loop)
            if loop and not (is_loop and node.size == loop[0].size and in_step):
                yield from self._loop(loop)
                loop = []
            if is_loop:
                loop.append(node)
            else:
                yield from self._statement(node)
        yield from self._loop(loop)

    def _declared(self, node: Node) -> str:
        return "" if node in self._kept else f"{_type(node)} {self._names[node]}; "

    def _part(self, run: Run, size: int) -> str:
        name = self._name(run.node)
        return f"part_of<{size}>({name}, {run.start}, {run.stride}, k)" if run.node.size else name

    def _loop(self, loop: list[Node]) -> Iterator[str]:
        if not loop:
            return
        size = loop[0].size
        stored = [node for node in loop if any(user not in loop for user in self._users[node])]
        self._unstored.update(set(loop).difference(stored))
        yield f"{''.join(map(self._declared, stored))}ZOGX_FOR(k, parts({size})) {{"
        for node in loop:
            operands = [
                f"{self._names[run.node]}_k" if run.node in loop else self._part(run, size)
                for run in node.inputs
            ]
            yield f"const {node.ctype} {self._names[node]}_k = {_applied(node.detail, operands)};"
            if node in stored:
                yield f"{self._name(node)}.part[k] = {self._names[node]}_k;"
        yield "}"

    def _statement(self, node: Node) -> Iterator[str]:
        name, inputs = self._name(node), [self._name(run.node) for run in node.inputs]
        _, start, stride = node.inputs[0] if node.inputs else (None, 0, 0)
        begun = name if node in self._kept else f"{node.ctype} {name}"
        if node.op == "call":
            yield f"{begun} = {_applied(node.detail, inputs)};"
        elif node.op == "get":
            yield f"{begun} = get({inputs[0]}, {start});"
        elif node.op == "take":
            yield f"{begun} = take({inputs[0]}, {start}, {stride}, {inputs[1]});"
        elif node.op == "fold":
            function, count = node.detail
            signature = f"[]({node.ctype} a, {node.ctype} b) -> {node.ctype}"
            combine = f"{signature} {{ return {_applied(function, 'ab')}; }}"
            yield f"{begun} = fold<{count}>({inputs[0]}, {start}, {stride}, {combine});"
        elif node.op == "draw":
            distribution, number, is_shared = node.detail
            its_start = "same_start(~0u)" if is_shared else "group.start[e]"
            arguments = f"{name}, job.seed, {its_start}, step, {number}"
            yield f"{self._declared(node)}{distribution}({arguments});"
        elif node.op == "matrix":
            down, outputs, columns = node.detail
            matrix = f"Matrix<{node.ctype}, {outputs}, {columns}>"
            yield f"const {matrix} {name}({inputs[0]}, {start}, {stride}, {down});"
        elif node.op == "layer":
            x = node.inputs[1]
            rows, on = ("kPack", "") if node in self._kept else (1, "&")
            arguments = f"{on}{self._names[node]}, {inputs[0]}, {on}{self._names[x.node]}"
            yield f"{self._declared(node)}layer<{rows}>({arguments}, {x.start}, {x.stride});"
        else:
            yield from self._join(node)

    def _join(self, node: Node) -> Iterator[str]:
        name, size = self._name(node), node.size
        if len(node.inputs) == 1:
            part = self._part(node.inputs[0], size)
            yield f"{self._declared(node)}ZOGX_FOR(k, parts({size})) {name}.part[k] = {part};"
            return
        yield self._declared(node)
        offsets = itertools.accumulate((0, *node.detail))
        for run, count, at in zip(node.inputs, node.detail, offsets):
            value = self._name(run.node)
            if run.node.size:
                value = f"get({value}, {run.start} + i * {run.stride})"
            loop = f"ZOGX_FOR(i, {count}) put({name}, {at} + i, {value});"
            yield loop if count > 1 else f"put({name}, {at}, {value});"


def _type(node: Node) -> str:
    return f"Array<{node.ctype}, {node.size}>" if node.size else node.ctype
