"""compile=True: plays episodes in a kernel, for as long as that gives what the eager loop would.

This file traces, compiles and checks the kernels of a `Rollouts`. Its parts are:

recording.py  lists a step's operators, and keeps what each tensor holds in terms of the graph
tracer.py     follows those operators, and decomposes them until each has a rule
rules.py      turns operators into the graph's primitives
rewrites.py   decomposes the operators that torch does not
graph.py      has the primitives, and `Value`, which builds them for all elements of a tensor
printer.py    prints the graph as C++, over csrc/episode/
backends.py   compiles that source for the CPU or a GPU, caches it, and launches it
program.py    holds a traced step with its kernel, and splits a batch into launches
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.control import purity
from zogx.control.candidates import random_stacks, varied, weights_of
from zogx.control.draws import Draws
from zogx.control.episodes import Actor, Batch, Episodes, Outcome
from zogx.control.extras import Extras
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.program import FlatBatch, Job, Program, StepFunction, play
from zogx.control.kernel.recording import by_storage, tensors_in, view_like
from zogx.control.purity import Play, Snapshot, Watch
from zogx.population import Population
from zogx.population.batched import RefusalError

_MOST_PROGRAMS = 3  # for an episode's first steps, which may differ, and for all later ones
_MOST_COUNTED_ROWS = 4096  # the most rows on which a step is recorded, to see if it counts them
_MOST_BUILDS_IN_A_ROW = 8
# The numbers of rows to trace and to compare with. None may be the length of another axis.
_TRACED_ROWS = 7, 11, 13, 17, 19, 23, 29
_COMPARED_ROWS = 37, 41, 43, 47, 53, 59, 61
_COMPARED_MEMBERS, _COMPARED_STEPS = 2, 4
_TOLERANCE = 1e-3  # relative to a value's size plus its tensor's typical size
_MOST_ROWS_OFF = 1  # rounding may tip a comparison, after which that row goes another way


class _SideEffectError(Exception):
    """A step that was pure has changed something, as it may once the user has set a flag."""


class Compiled:
    """Traces, compiles and checks the kernels of one `Rollouts`.

    `why_eager` is set once episodes have been played eagerly because no kernel can play them.
    """

    is_hidden_from_snapshots = True
    eager_warning = "compile=True is ignored, and the episodes run eagerly"

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.why_eager: str | None = None
        self._programs: list[Program] = []
        self._params: list[Tensor] = []  # those whose values may differ between members
        # For each program, the operators whose numbers have changed since it was first traced.
        self._changed: list[set[int]] = [set() for _ in range(_MOST_PROGRAMS)]
        self._arguments: list[list[Tensor | int]] = []  # one list for each program
        self._snapshot: Snapshot | None = None  # from when those were recorded
        self._modes: Any = None  # the step, the default dtype and autocast at that time
        self._row_counts: set[int] = set()  # on which the step is known to do the same
        self._builds_in_a_row = 0
        self._extras: dict[str, Tensor] = {}  # those of the traced step, for their shapes

    def __getstate__(self) -> dict[str, Any]:
        return {"_actor": self._actor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Compiled.__init__(self, state["_actor"])

    @property
    def is_ready(self) -> bool:
        return bool(self._programs) and not self.why_eager

    def play(
        self,
        episodes: Episodes,
        play_eagerly: Play,
        watch: Watch,
        population: Population | None,
        per_member: int,
    ) -> Outcome:
        """Plays a batch in the kernel, or else eagerly.

        Without a population, the policy has its unperturbed weights. A new kernel is laid out for
        `per_member` episodes of each member.
        """
        why = self.why_eager or episodes.simulator.why_eager
        if not why and self._actor.has_reset:
            why = "the policy keeps its state to itself; return (outputs, state)"
        while not (outcome := watch.check(episodes, play_eagerly, for_kernel=not why)) and not why:
            try:
                advance = functools.partial(self._advance, population, per_member, episodes)
                return episodes.play(advance)
            except _SideEffectError:
                watch.note_side_effect()
            except RefusalError:  # the caller is inside of members(), which hides the weights
                return watch.play_checked(episodes, play_eagerly)
            except UnsupportedError as error:
                why = str(error)
            self._programs, self._snapshot = [], None
            gc.collect()  # the tracer's views of the weights would slow `members()` down
        # If the step itself is at fault, the eager loop raises its error with the user's traceback.
        outcome = outcome or watch.play_checked(episodes, play_eagerly)
        self.why_eager = why or (None if watch.line is None else _why_impure(watch.line))
        return outcome

    def _advance(
        self,
        population: Population | None,
        per_member: int,
        episodes: Episodes,
        batch: Batch,
        steps: int,
    ) -> tuple[Batch, int]:
        """Plays all steps in the kernel, which it first builds if none fits."""
        trained = [param for param in self._actor.parameters() if param.requires_grad]
        differing, rows = varied(population), len(batch.ended)
        params = list(dict.fromkeys([*self._params, *trained, *differing]))
        flat = FlatBatch.of(self._with_extras(batch))
        is_alike = bool(self._programs) and flat.is_like(self._programs[0].before)
        if is_alike and len(params) == len(self._params) and self._is_current(episodes):
            self._builds_in_a_row = 0
        else:
            self._params = params
            self._build(episodes, batch, per_member)
            if not self._is_current(episodes):
                raise UnsupportedError("the step does something else at each call")
            flat = FlatBatch.of(self._with_extras(batch))

        plan, first = episodes.plan, self._programs[0]
        if (count := min(rows, _MOST_COUNTED_ROWS)) not in self._row_counts:
            draws = Draws.for_trials(count, batch.ended.device, self._probe)
            with _errors_as_refusals():
                counted = self._with_extras(batch.with_rows(count))
                first.refuse_counting(self._step(episodes, draws), counted)
            self._row_counts.add(count)
        weights = functools.partial(weights_of, population, plan.members.start, params)
        size = sum(param.nbytes for param in differing)
        per_member = rows // len(plan.members) if population else first.kernel.pack
        starts = plan.starts[plan.rows].to(batch.ended.device, non_blocking=True)
        job = Job(flat.rows_first(rows), per_member, starts, episodes.draws_seed, weights, size)
        return play(self._programs, self._arguments, job, steps), steps

    def _with_extras(self, batch: Batch) -> Batch:
        """Gives a new batch the extras that its first step would, so that one kernel fits all."""
        return batch._replace(extras=Extras.zeros(self._extras, len(batch.ended)))

    def _step(self, episodes: Episodes, draws: Draws) -> StepFunction:
        def step(batch: Batch, mode: Any) -> Batch:
            with draws.active(), mode:
                return episodes.step(batch, self._scalings)

        return step

    def _is_current(self, episodes: Episodes) -> bool:
        """Returns whether the kernels still fit the step, and brings their arguments up to date.

        Recording the step takes as long as a small generation. So it is left out while nothing
        that the step can reach has changed.
        """
        with torch.inference_mode():  # the kept tensors may be inference tensors
            for place, (shift, scale) in episodes.scalings.items():
                self._scalings[place][0].copy_(shift)
                self._scalings[place][1].copy_(scale)
        snapshot, users_step = self._snapshot, episodes.simulator.step
        has_autocast = torch.is_autocast_enabled(episodes.device.type)
        modes = users_step, torch.get_default_dtype(), has_autocast
        if not snapshot or modes != self._modes or snapshot.has_changed():
            snapshot = Snapshot(self._actor.policy, users_step, ignore=self._params)
        elif snapshot.is_complete:
            return True

        self._snapshot = None
        generators, records = Snapshot(*purity.generators()), []
        with contextlib.suppress(Exception):  # the traced rows may no longer suit the step
            records = [x.record(self._step(episodes, self._draws)) for x in self._programs]
        if snapshot.has_changed() or generators.has_changed():
            raise _SideEffectError
        for program, record, changed in zip(self._programs, records, self._changed):
            if (positions := program.differences(record)) != set():
                changed |= positions or set()
                return False
        self._arguments = [program.arguments(x) for program, x in zip(self._programs, records)]
        if records:
            self._snapshot, self._modes = snapshot, modes
        return bool(records)

    def _build(self, episodes: Episodes, batch: Batch, per_member: int) -> None:
        """Traces and compiles the step, and keeps the kernels if they agree with the eager loop."""
        self._programs, self._snapshot, self._row_counts = [], None, set()
        self._builds_in_a_row += 1
        if self._builds_in_a_row > _MOST_BUILDS_IN_A_ROW:
            raise UnsupportedError("the step's operators or shapes change in every generation")
        sizes = {size for x in tensors_in(pytree.tree_leaves(batch)) for size in x.shape[1:]}
        sizes |= {size for param in self._actor.parameters() for size in param.shape}
        traced, compared = (
            batch.with_rows(next((n for n in counts if n not in sizes), counts[0]))
            for counts in (_TRACED_ROWS, _COMPARED_ROWS)
        )
        with _errors_as_refusals():
            self._extras = self._extras_if_pure(episodes, traced)
        traced, compared = map(self._with_extras, (traced, compared))
        self._probe = purity.probe_of(episodes)
        self._draws, draws = (
            Draws.for_trials(len(x.ended), x.ended.device, self._probe) for x in (traced, compared)
        )
        self._scalings = pytree.tree_map(torch.clone, episodes.scalings)
        step = self._step(episodes, self._draws)
        with _errors_as_refusals():
            programs = [Program(step, traced, self._params, self._changed[0])]
            while not programs[-1].is_steady:
                if len(programs) == _MOST_PROGRAMS:
                    raise UnsupportedError("the state changes its shape or dtype at each step")
                changed = self._changed[len(programs)]
                programs.append(Program(step, programs[-1].result, self._params, changed))
            reference = _Reference(episodes, compared, self._params, draws)
            for program, rows in zip(programs, reference.batches):
                program.refuse_counting(self._step(episodes, draws), rows)
            records = [program.record(step) for program in programs]
        for program in programs:
            program.compile(per_member)
        reference.compare(programs, [program.arguments(x) for program, x in zip(programs, records)])
        self._programs = programs

    def _extras_if_pure(self, episodes: Episodes, batch: Batch) -> dict[str, Tensor]:
        """Returns a step's extras, and refuses side effects. `Watch` has not seen the policy's."""

        def call() -> Batch:
            return episodes.step(batch.copy(), episodes.scalings)

        root = self._actor.policy, episodes.simulator.step
        for by_line in (False, True):  # the first call may fill a cache
            result, line = purity.find_side_effect(root, call, by_line)
            if line is None:
                return result.extras.final
        raise UnsupportedError(_why_impure(line))


@contextlib.contextmanager
def _errors_as_refusals() -> Iterator[None]:
    """Turns a trial call's error into a refusal, as when a step reads rows that `reset` kept."""
    try:
        yield
    except (UnsupportedError, RefusalError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"tracing the step on a few rows of its own raises {purity.described(error)}"
        ) from error


def _why_impure(line: str | None) -> str:
    return (
        f"{line or 'the step'} changes something that is not in the state, such as a counter, a"
        " list, or Python's or NumPy's generator"
    )


class _Reference:
    """Plays a few steps eagerly, for a few members with random weights, to compare kernels with.

    `batches` has the last member's batch before each step.
    """

    def __init__(
        self, episodes: Episodes, first: Batch, params: Sequence[Tensor], draws: Draws
    ) -> None:
        self._starts, self._first = draws.starts, FlatBatch.of(first)
        self._stacks = random_stacks(params, _COMPARED_MEMBERS)
        self._results = []
        for member in range(_COMPARED_MEMBERS):
            batch, self.batches = first.copy(), []
            weights = _OtherWeights(params, [stack[member] for stack in self._stacks])
            for step in range(_COMPARED_STEPS):
                self.batches.append(batch.copy())
                with draws.active(step), weights:
                    batch = episodes.step(batch, episodes.scalings)
            self._results.append(FlatBatch.of(batch))

    def compare(self, programs: list[Program], arguments: list[list[Tensor | int]]) -> None:
        """Raises unless the programs give what the eager loop gave."""
        rows = len(self._starts)
        tensors = [torch.cat([x] * _COMPARED_MEMBERS) for x in self._first.rows_first(rows)]
        starts = self._starts.repeat(_COMPARED_MEMBERS).to(tensors[0].device)
        job = Job(tensors, rows, starts, 0, lambda m: [x[m.start : m.stop] for x in self._stacks])
        actual = play(programs, arguments, job, _COMPARED_STEPS)
        if not self._results[0].is_like(programs[-1].after):
            raise UnsupportedError("the state's shape depends on the number of rows or the step")
        by_tensor = zip(*(result.rows_first(rows) for result in self._results))
        expected = self._results[0].with_tensors([torch.cat(parts) for parts in by_tensor])

        # The state, the observation and the hidden state of a row that has ended do not count.
        is_off = _rows_that_differ(actual[:3], expected[:3]) & ~expected.ended
        is_off |= _rows_that_differ(actual[3:], expected[3:])
        if (count := int(is_off.sum())) > _MOST_ROWS_OFF:
            raise UnsupportedError(
                f"after {_COMPARED_STEPS} steps, the kernel differs from the eager loop in {count}"
                f" of {len(is_off)} rows"
            )


def _rows_that_differ(actual: Any, expected: Any) -> Tensor:
    flags = []
    for a, b in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected)):
        if isinstance(a, Tensor) and a.numel():
            is_close = a == b
            if a.is_floating_point():
                typical = b.nan_to_num(0, 0, 0).abs().mean().item()
                is_close = a.isclose(b, _TOLERANCE, _TOLERANCE * typical + 1e-6, equal_nan=True)
            flags.append(~is_close.reshape(len(a), -1).all(1))
    return torch.stack(flags).any(0)


class _OtherWeights(torch_private.DispatchMode):
    """Gives operators other values of the parameters, however the step gets hold of them."""

    def __init__(self, params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        super().__init__()
        self._copies = {}  # copies of the parameters' storages, by address
        for address, numbers in by_storage(params).items():
            storage = params[numbers[0]].untyped_storage().clone()
            copy = self._copies[address] = params[numbers[0]].new_empty(0).set_(storage)
            for number in numbers:
                view_like(copy, params[number]).copy_(values[number])

    def _replaced(self, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._replaced(item) for item in x]
        is_tensor = isinstance(x, Tensor) and x.numel()
        copy = self._copies.get(x.untyped_storage().data_ptr()) if is_tensor else None
        return x if copy is None else view_like(copy, x)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self._replaced(x) for name, x in (kwargs or {}).items()}
        return op(*self._replaced(args), **kwargs)
