"""One traced step with its kernel, the tensors that go in and out, and the kernel's launches.

A batch is split into launches so that memory is bounded and Ctrl-C is seen. A generation of a
small policy is one launch.
"""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils.torch_private import pytree
from zogx.control.episodes import Batch
from zogx.control.kernel.backends import KERNELS
from zogx.control.kernel.graph import (
    ALL_ROWS,
    WIDE,
    Level,
    Node,
    UnsupportedError,
    Value,
    coded,
    ctype_of,
    ids_of,
)
from zogx.control.kernel.printer import Leaf, Printer
from zogx.control.kernel.recording import Recorder, span_of, tensors_in, view_like
from zogx.control.kernel.tracer import Selections, Tracer, is_by_rows

MOST_STATEMENTS = 6_000  # this many take the compiler some seconds

# Takes a batch through one step, with the second argument entered around its operators.
StepFunction = Callable[[Batch, Any], Batch]


class _Row(NamedTuple):
    dtype: torch.dtype
    shape: list[int]  # with -1 for the rows


class FlatBatch(NamedTuple):
    """A batch's tensors, and all else about it, which a kernel is compiled for."""

    tensors: list[Tensor]
    axes: list[int | None]  # the axis that has the rows, for each tensor
    ended: int  # the place of the batch's `ended` among the tensors
    structure: Any
    others: list[Any]  # for each leaf: a tensor's dtype and a row's shape, or else the leaf

    @staticmethod
    def of(batch: Batch) -> FlatBatch:
        leaves: list[Any] = []
        structure = _flatten(batch, leaves)
        rows = len(batch.ended)
        tensors, axes, others = [], [], []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                shape = list(leaf.shape)
                axes.append(axis := shape.index(rows) if rows in shape else None)
                tensors.append(leaf)
                if axis is not None:
                    shape[axis] = -1
                leaf = _Row(leaf.dtype, shape)
            others.append(leaf)
        ended = next(place for place, x in enumerate(tensors) if x is batch.ended)
        return FlatBatch(tensors, axes, ended, structure, others)

    def is_like(self, other: FlatBatch) -> bool:
        return self.others == other.others and self.structure == other.structure

    def with_tensors(self, tensors: Sequence[Tensor]) -> Batch:
        given = iter(tensors)
        leaves = (next(given) if type(x) is _Row else x for x in self.others)
        return _unflatten(self.structure, leaves)

    def rows(self) -> list[_Row]:
        """Returns one row of each of a kernel's tensors, the last of which flags a failed check."""
        rows = [x for x in self.others if type(x) is _Row] + [_Row(torch.bool, [])]
        return [_Row(x.dtype, [size for size in x.shape if size >= 0]) for x in rows]

    def rows_first(self, rows: int) -> list[Tensor]:
        """Returns the tensors as a kernel reads them: the rows on axis 0, and each contiguous."""
        return [
            x.contiguous().expand(rows, *x.shape)
            if axis is None
            else (x.movedim(axis, 0) if axis else x).contiguous()
            for x, axis in zip(self.tensors, self.axes)
        ]


def _flatten(tree: Any, leaves: list[Any]) -> Any:
    """Appends a pytree's leaves to a list, and returns its structure, to compare or to fill.

    torch's walk would add a twentieth to a small generation, so it only gets the rarer types.
    """
    cls = type(tree)
    if cls is Tensor or tree is None:
        leaves.append(tree)
        return None
    if cls is dict:
        return cls, [_flatten(value, leaves) for value in tree.values()], list(tree)
    if cls is tuple or cls is list or (isinstance(tree, tuple) and hasattr(cls, "_fields")):
        return cls, [_flatten(value, leaves) for value in tree], None
    its_leaves, spec = pytree.tree_flatten(tree)
    leaves += its_leaves
    return spec, [None] * len(its_leaves), None


def _unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    cls, parts, keys = structure
    values = [_unflatten(part, leaves) for part in parts]
    if cls is dict:
        return dict(zip(keys, values))
    if cls is tuple or cls is list:
        return cls(values)
    return cls(*values) if isinstance(cls, type) else cls.unflatten(values)


@contextlib.contextmanager
def _observed_by(mode: Any, rows: int) -> Iterator[None]:
    """Shows the step's operators to a tracer or a recorder in the block, in the same form."""
    with torch.inference_mode(), torch.jit.optimized_execution(False), Selections(rows), mode:
        yield


class Program:
    """Traces a step from a batch of a few rows. `result` is that batch after the step.

    If the step gives a batch like the one that it takes, it `is_steady`, and the kernel can repeat
    it. After the batch's tensors, the kernel has one more, which says where a check has failed.
    """

    def __init__(
        self, step: StepFunction, batch: Batch, params: Sequence[Tensor], changed: Collection[int]
    ) -> None:
        self.before, self._params = FlatBatch.of(batch), params
        self._rows, self._device = len(batch.ended), batch.ended.device
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in self.before.tensors]
        tracer = Tracer(tensors, params, self._rows, changed)
        inputs = [_carried(tracer, number, x) for number, x in enumerate(self.before.rows())]
        with torch.device("cpu"):  # the twins are there, whatever the default device
            for x, axis, leaf in zip(tensors, self.before.axes, inputs):
                tracer.assign(x, self._value_of(tracer, leaf, x, axis))
        start = self.before.with_tensors(tensors)
        self.result = step(start, _observed_by(tracer.tracing(), self._rows))
        self.after = FlatBatch.of(self.result)
        self._results = self.after.rows()
        self.is_steady = self.after.is_like(self.before)
        self._needs, self._fixed = tracer.needs, tracer.fixed
        self._locations, self._arithmetic = tracer.locations, tracer.arithmetic
        self.has_checks = bool(tracer.graph.checks)
        self._writes = any(map(tracer.is_written, tensors))
        with torch.device("cpu"):
            self._printer = self._printed(tracer, inputs, start)
        if self._printer.statements > MOST_STATEMENTS:
            raise UnsupportedError(
                f"the step has {self._printer.statements:,} operations in a row, and the most that"
                f" are compiled is {MOST_STATEMENTS:,}"
            )
        self.work = self._printer.work
        first = self.record(step)
        self._entries = first.entries
        self._refuse_differences(first, self.record(step))

    def _value_of(self, tracer: Tracer, leaf: Leaf, x: Tensor, axis: int | None) -> Value:
        """Returns the twin of a tensor of the batch, whose rows are on this axis."""
        ids = torch.tensor([n.first + i for n in leaf.carries for i in range(n.size or 1)]).long()
        if axis is None:
            return Value(tracer.graph, coded(ids, ALL_ROWS).view(x.shape), x.dtype)
        codes = coded(ids, torch.arange(self._rows)[:, None]).view(x.movedim(axis, 0).shape)
        return Value(tracer.graph, codes.movedim(0, axis), x.dtype)

    def _printed(self, tracer: Tracer, inputs: list[Leaf], start: Batch) -> Printer:
        """Finds each carry's next value, and prints the part of the graph that those need."""
        graph, after, outputs = tracer.graph, self.after, inputs
        if not self.is_steady:
            outputs = [_carried(tracer, *row) for row in enumerate(self._results, len(inputs))]
        for x in after.tensors:  # the step may return a tensor from outside as it is
            tracer.described(x)
        _refuse_shared_writes(tracer, start, self.result)
        next_ids = []
        for x, axis in zip(after.tensors, after.axes):
            codes = tracer.value(x).codes
            codes = codes.expand(2, *x.shape) if axis is None else codes.movedim(axis, 0)
            if not is_by_rows(codes):
                raise UnsupportedError(
                    f"{tracer.suspect or 'the step'} mixes the rows, or tells them by their place"
                )
            next_ids.append(ids_of(codes[0]).reshape(-1).tolist())

        def flag(node: Node) -> Value:
            return Value(graph, coded(torch.tensor(node.first), ALL_ROWS), torch.bool)

        failed = flag(inputs[-1].carries[0])
        had_ended = flag(inputs[self.before.ended].carries[0])
        for check in graph.checks:  # a row that has ended may hold anything
            failed = failed | ~(flag(check) | had_ended)
        next_ids.append([int(ids_of(failed.codes))])

        updates: dict[Node, Node] = {}
        for ids, (carries, _) in zip(next_ids, outputs):
            if len(ids) < WIDE:
                updates |= {carry: graph.single(id).node for carry, id in zip(carries, ids)}
            else:
                node, *place = graph.array(ids)
                is_whole = node.size == len(ids) and place == [0, 1]
                updates[carries[0]] = node if is_whole else graph.joined(ids)
        return Printer(graph, inputs, outputs, updates, outputs[after.ended].carries[0])

    def record(self, step: StepFunction, batch: FlatBatch | None = None) -> Recorder:
        """Records the step as it is now, on the rows that were traced or on another batch."""
        flat = batch or self.before
        tensors = [x.clone() for x in flat.tensors] if self._writes or batch else flat.tensors
        recorder = Recorder(self._needs, tensors, self._params)
        result = step(flat.with_tensors(tensors), _observed_by(recorder, len(tensors[flat.ended])))
        leaves, structure = pytree.tree_flatten(result)
        recorder.entries.append((None, structure, *map(recorder.described, leaves)))
        return recorder

    def differences(self, record: Recorder) -> set[int] | None:
        """Returns the positions of the operators that differ from the traced step's.

        It is None if the two do not even have the same operators.
        """
        if record.entries == self._entries:
            return set()
        if [entry[0] for entry in record.entries] != [entry[0] for entry in self._entries]:
            return None
        return {i for i, entry in enumerate(record.entries) if entry != self._entries[i]}

    def _first_location(self, positions: Collection[int] | None) -> str:
        return (*self._locations, "the step")[min(positions) if positions else -1]

    def _refuse_differences(self, first: Recorder, second: Recorder) -> None:
        """Refuses a step that gets other numbers each time, from what no snapshot can see."""
        if (positions := self.differences(second)) == set():
            positions = _other_sources(first, second)
        if positions != set():
            raise UnsupportedError(
                f"{self._first_location(positions)} gets other numbers at each step"
            )

    def refuse_counting(self, step: StepFunction, batch: Batch) -> None:
        """Refuses a step that computes with the number of its rows, given a batch of more."""
        record = self.record(step, FlatBatch.of(batch))
        if (positions := self.differences(record)) is not None:
            positions = {
                i
                for i in positions & self._arithmetic
                if _numbers(record.entries[i]) != _numbers(self._entries[i])
            }
            positions |= _other_sources(self.record(step), record)
        if positions != set():
            raise UnsupportedError(
                f"{self._first_location(positions)} depends on the number of rows"
            )

    def compile(self, episodes: int) -> None:
        """Makes `kernel`, with a layout for this many episodes of each member."""
        if self._device.type not in KERNELS:
            raise UnsupportedError(f"there is no kernel for the {self._device.type} device")
        self.kernel = KERNELS[self._device.type](self._printer, episodes, self._device)
        self._sources = [node.detail for node in self._printer.sources]
        self._fixed = {key: x.to(self._device) for key, x in self._fixed.items()}
        del self._printer

    def arguments(self, record: Recorder) -> list[Tensor | int]:
        """Returns what the kernel reads besides the batch: tensors, and parameters by number."""
        arguments: list[Tensor | int] = []
        for key, dtype in self._sources:
            if key[0] == "param":
                arguments.append(key[1])
            elif key[0] == "number":
                arguments.append(
                    torch.full((), record.sources[key], dtype=dtype, device=self._device)
                )
            else:
                x = self._fixed[key] if key[0] == "fixed" else record.sources[key]
                # A copy must keep the strides, which the kernel has built in.
                arguments.append(x if x.device == self._device else span_of(x).to(self._device))
        return arguments

    def strided(self, argument: Tensor | int, weights: Sequence[Tensor]) -> tuple[Tensor, int]:
        """Returns an argument's tensor, and its stride from one member to the next."""
        if isinstance(argument, Tensor):
            return argument, 0
        x, param = weights[argument], self._params[argument]
        return x.contiguous().to(self._device), param.numel() if x.ndim > param.ndim else 0

    def empty_results(self, rows: int) -> list[Tensor]:
        return [
            torch.empty((rows, *x.shape), dtype=x.dtype, device=self._device) for x in self._results
        ]

    def launch(
        self,
        tensors: Sequence[Tensor],
        arguments: Sequence[tuple[Tensor, int]],
        rows: range,
        steps: range,
        job: Job,
    ) -> None:
        """Plays some steps of some rows, which begin with a member's first.

        `tensors` are the batch's before those steps and after them. Each argument comes with its
        stride from one member to the next. The words are those of csrc/episode/job.h.
        """
        words = [len(rows), job.episodes, steps.start, steps.stop, kernels.signed(job.seed)]
        words.append(job.starts.data_ptr() + 8 * rows.start)
        for x in tensors:
            stride = x.stride(0)
            words += x.data_ptr() + rows.start * stride * x.itemsize, stride
        for x, stride in arguments:
            words += x.data_ptr(), stride
        packs = -(-len(rows) // job.episodes) * -(-job.episodes // self.kernel.pack)
        self.kernel.launch(array.array("q", words), packs)


def _carried(tracer: Tracer, number: int, row: _Row) -> Leaf:
    """Makes the nodes that hold one row of a tensor from step to step."""
    try:
        ctype, count = ctype_of(row.dtype), math.prod(row.shape)
    except UnsupportedError as error:
        raise UnsupportedError(f"the kernel {error}") from None
    sizes = [count] if count >= WIDE else [0] * count
    add = tracer.graph.add
    nodes = [add("carry", ctype, size, (), (number, i), Level.STEP) for i, size in enumerate(sizes)]
    return Leaf(nodes, row.dtype)


def _refuse_shared_writes(tracer: Tracer, before: Batch, after: Batch) -> None:
    """Refuses a write to memory that two tensors of the state share. A kernel keeps them apart."""
    old, new = (tensors_in(pytree.tree_leaves((x.state, x.hidden))) for x in (before, after))
    if not any(map(tracer.is_written, old)):
        return
    users: dict[int, Tensor] = {}  # for each element of a storage, the tensors that hold it
    for x in new:
        codes, offset, is_outside = tracer.storage_of(x)
        counts = users.setdefault(id(codes), torch.full_like(codes, int(is_outside)))
        places = view_like(torch.arange(len(codes)), x, offset)
        counts += places.reshape(-1).bincount(minlength=len(codes))
    for place, x in enumerate(new):
        is_written = len(old) != len(new) or tracer.is_written(old[place])
        if is_written and (users[id(tracer.storage_of(x).codes)] > 1).any():
            raise UnsupportedError(
                "the step writes in place to a tensor of its state that shares memory with another;"
                " return a clone"
            )


def _other_sources(first: Recorder, second: Recorder) -> set[int]:
    """Returns the operators whose numbers, or whose tensors of one shape, differ in two records."""
    return {
        first.first_uses[key[1]] if key[0] == "tensor" else key[1]
        for key, a in first.sources.items()
        if getattr(a, "shape", ()) == getattr(b := second.sources.get(key, a), "shape", ())
        and not _are_equal(a, b)
    }


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, Tensor):
        return a is b or repr(a) == repr(b)
    return bool(((a == b) | ((a != a) & (b != b))).all())


def _numbers(entry: tuple[Any, ...]) -> list[str]:
    """Returns the Python numbers in a record's entry, which has them as text."""
    return [part for part in entry if isinstance(part, str)]


class Job(NamedTuple):
    """The episodes that `play` gives to the kernels."""

    tensors: list[Tensor]  # the batch's tensors, with their rows first
    episodes: int  # the rows of each member
    starts: Tensor
    seed: int  # the seed of the random draws
    # Returns each parameter with some members on a new axis 0, or as it is if they all share it.
    weights: Callable[[range], Sequence[Tensor]]
    member_bytes: int = 0


def play(
    programs: Sequence[Program], arguments: Sequence[list[Tensor | int]], job: Job, steps: int
) -> Batch:
    """Plays all rows to their end, or for `steps` steps. Each program but the last takes one."""
    programs = programs[:steps]
    last = programs[-1]
    rows, episodes = len(job.starts), job.episodes
    members = -(-rows // episodes)
    batches = [[*job.tensors, job.starts.new_zeros((), dtype=torch.bool).expand(rows)]]
    batches += [program.empty_results(rows) for program in programs]

    chunk_size, launch_steps = _launch_size(last, job, members, steps)
    for first in range(0, members, chunk_size):
        chunk = range(first, min(first + chunk_size, members))
        its_rows = range(chunk.start * episodes, min(chunk.stop * episodes, rows))
        if first and job.starts.is_cuda:  # Ctrl-C could not recall the launches that are queued
            torch.cuda.current_stream(job.starts.device).synchronize()
        weights = job.weights(chunk)
        for number, program in enumerate(programs):
            inputs = [program.strided(x, weights) for x in arguments[number]]
            before, after = batches[number : number + 2]
            stop = steps if program is last else number + 1
            for step in range(number, stop, launch_steps):
                if step > number and after[last.after.ended][its_rows.start : its_rows.stop].all():
                    break
                tensors = [*(before if step == number else after), *after]
                its_steps = range(step, min(step + launch_steps, stop))
                program.launch(tensors, inputs, its_rows, its_steps, job)
    *tensors, failed = batches[-1]
    if any(program.has_checks for program in programs) and failed.any():
        raise UnsupportedError("an index, a divisor or a distribution's argument is out of range")
    return last.after.with_tensors(tensors)


def _launch_size(program: Program, job: Job, members: int, steps: int) -> tuple[int, int]:
    """Returns how many members and how many steps one launch takes."""
    kernel, work = program.kernel, program.work * job.episodes
    fitting = kernel.weight_bytes // max(job.member_bytes, 1)
    chunk_size = int(min(kernel.work // (work * steps), fitting))
    least = min(kernel.least_members, 16 * fitting) or 1
    chunk_size = max(chunk_size // least, 1) * least
    return chunk_size, max(int(kernel.work // (work * min(chunk_size, members))), 16)
