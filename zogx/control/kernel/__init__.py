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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.control import purity
from zogx.control.draws import Draws
from zogx.control.episodes import Actor, Batch, Episodes, Outcome
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.program import Flat, Job, Program, Tick, Weights, play
from zogx.control.kernel.recording import by_memory
from zogx.control.purity import Snapshot, Watch, probe_of
from zogx.population import Population
from zogx.population.batched import RefusalError

_MOST_PROGRAMS = 3  # for an episode's first steps, which may differ, and for all later ones
_MOST_COUNTED_ROWS = 4096
_MOST_IN_A_ROW = 8  # generations that each need a new kernel
# The numbers of rows to trace and to compare with. None may be the length of another axis.
_TRACED_ROWS, _COMPARED_ROWS = (7, 11, 13, 17, 19, 23, 29), (37, 41, 43, 47, 53, 59, 61)


class _SideEffectError(Exception):
    """A step that was pure has changed something, as it may once its owner has set a flag."""


class Compiled:
    """Traces, compiles and checks the kernels of one `Rollouts`.

    `why_eager` is set once episodes have been played eagerly because no kernel can play them.
    """

    is_hidden_from_snapshots = True

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.why_eager: str | None = None
        self._programs: list[Program] = []
        self._params: list[Tensor] = []  # those that a member may have its own values of
        self._changed: list[set[int]] = [set() for _ in range(_MOST_PROGRAMS)]
        self._arguments: list[list[Tensor | int]] = []  # of each program
        self._snapshot: Snapshot | None = None  # from when those were recorded
        self._modes: Any = None
        self._counts: set[int] = set()  # of rows, on which the step is known to do the same
        self._builds_in_a_row = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"_actor": self._actor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Compiled.__init__(self, state["_actor"])

    @property
    def is_ready(self) -> bool:
        return bool(self._programs) and not self.why_eager

    def play(
        self,
        watch: Watch,
        population: Population | None,
        per_member: int,
        eagerly: Callable[[Episodes], Outcome],
        episodes: Episodes,
    ) -> Outcome:
        """Plays a batch. Without a population, the policy has its own weights.

        A new kernel is laid out for `per_member` episodes of each member.
        """
        why = self.why_eager or episodes.loop.simulator.why_eager
        if not why and self._actor.has_reset:
            why = "the policy keeps its state to itself; return (outputs, state)"
        while not (outcome := watch.first(eagerly, episodes, for_kernel=not why)) and not why:
            try:
                advance = functools.partial(self._advance, population, per_member, episodes)
                return episodes.play(advance)
            except _SideEffectError:
                watch.look_again()
            except RefusalError:  # the caller is inside of members(), which hides the weights
                return watch.eagerly(eagerly, episodes)
            except UnsupportedError as error:
                why = str(error)
            self._programs, self._snapshot = [], None
            gc.collect()  # the tracer's views of the weights would slow `members()` down
        outcome = outcome or watch.eagerly(eagerly, episodes)  # it raises the user's own error
        self.why_eager = why or (None if watch.line is None else _impure(watch.line))
        return outcome

    def _advance(
        self,
        population: Population | None,
        per_member: int,
        episodes: Episodes,
        batch: Batch,
        steps: int,
    ) -> tuple[Batch, int]:
        trained = [*self._actor.parameters(), *(population.params if population else ())]
        params = list(dict.fromkeys([*self._params, *(p for p in trained if p.requires_grad)]))
        flat, rows = Flat.of(batch), len(batch.ended)
        is_alike = bool(self._programs) and flat.is_like(self._programs[0].before)
        if is_alike and len(params) == len(self._params) and self._is_current(episodes):
            self._builds_in_a_row = 0
        else:
            self._params, self._programs, self._snapshot, self._counts = params, [], None, set()
            self._build(episodes, batch, per_member)
            if not self._is_current(episodes):
                raise UnsupportedError("the step does something else at each call")

        turn, programs = episodes.turn, self._programs
        if (count := min(rows, _MOST_COUNTED_ROWS)) not in self._counts:
            draws = Draws.for_trials(count, batch.ended.device, self._probe)
            with _refusing_errors():
                programs[0].refuse_counting(self._tick(episodes, draws), batch.some_rows(count))
            self._counts.add(count)
        if population:
            weights = _of_members(population, turn.members.start, params)
            per_member = rows // len(turn.members)
        else:
            weights, per_member = Weights(lambda _: params, 0), programs[0].kernel.pack
        starts = turn.starts[turn.rows].to(batch.ended.device, non_blocking=True)
        job = Job(flat.rows_first(rows), per_member, weights, episodes.draws_seed, starts)
        return play(programs, self._arguments, job, steps), steps

    def _tick(self, episodes: Episodes, draws: Draws) -> Tick:
        def tick(batch: Batch, mode: Any) -> Batch:
            with draws.replacing_torchs(), mode:
                draws.begin(0)
                return episodes.loop.tick(self._actor.act, self._scalings, batch)

        return tick

    def _is_current(self, episodes: Episodes) -> bool:
        """Returns whether the kernels still fit the step, and brings their arguments up to date.

        Recording the step takes as long as a small generation. So it is left out while nothing
        that the step can reach has changed.
        """
        with torch.inference_mode():  # in which the kept tensors may have been made
            for place, (shift, scale) in episodes.scalings.items():
                self._scalings[place][0].copy_(shift)
                self._scalings[place][1].copy_(scale)
        step, device, snapshot = episodes.loop.simulator.step, episodes.loop.device, self._snapshot
        modes = step, torch.get_default_dtype(), torch.is_autocast_enabled(device.type)
        if not snapshot or modes != self._modes or snapshot.has_changed():
            snapshot = Snapshot(self._actor.policy, step, but=self._params)
        elif snapshot.is_whole:
            return True

        self._snapshot, generators = None, Snapshot(*purity.generators())
        tick, records = self._tick(episodes, self._draws), []
        with contextlib.suppress(Exception):  # the traced rows may no longer suit the step
            records = [program.record(tick) for program in self._programs]
        if snapshot.has_changed() or generators.has_changed():
            raise _SideEffectError
        for program, record, changed in zip(self._programs, records, self._changed):
            if (positions := program.differences(record)) != set():
                changed |= positions or set()
                return False
        self._arguments = [program.arguments(x) for program, x in zip(self._programs, records)]
        self._snapshot, self._modes = snapshot if records else None, modes
        return bool(records)

    def _build(self, episodes: Episodes, batch: Batch, per_member: int) -> None:
        self._builds_in_a_row += 1
        if self._builds_in_a_row > _MOST_IN_A_ROW:
            raise UnsupportedError("the step's operators or shapes change in every generation")
        leaves = [x for x in pytree.tree_leaves(batch) if isinstance(x, Tensor)]
        sizes = {size for x in leaves for size in x.shape[1:]}
        sizes |= {size for param in self._actor.parameters() for size in param.shape}
        few, more = (
            batch.some_rows(next((n for n in counts if n not in sizes), counts[0]))
            for counts in (_TRACED_ROWS, _COMPARED_ROWS)
        )
        with _refusing_errors():
            self._refuse_side_effects(episodes, few)
        self._probe = probe_of(episodes)
        self._draws, draws = (
            Draws.for_trials(len(x.ended), x.ended.device, self._probe) for x in (few, more)
        )
        self._scalings = pytree.tree_map(torch.clone, episodes.scalings)
        tick = self._tick(episodes, self._draws)
        with _refusing_errors():
            programs = [Program(tick, few, self._params, self._changed[0])]
            while not programs[-1].is_steady:
                if len(programs) == _MOST_PROGRAMS:
                    raise UnsupportedError("the state changes its shape or dtype at each step")
                changed = self._changed[len(programs)]
                programs.append(Program(tick, programs[-1].result, self._params, changed))
            expected = Reference(episodes.tick, more, self._params, draws, programs)
            for program, rows in zip(programs, expected.batches):
                program.refuse_counting(self._tick(episodes, draws), rows)
            records = [program.record(tick) for program in programs]
        for program in programs:
            program.compile(per_member)
        expected.compare([program.arguments(record) for program, record in zip(programs, records)])
        self._programs = programs

    def _refuse_side_effects(self, episodes: Episodes, batch: Batch) -> None:
        def call() -> None:
            episodes.tick(batch.copy())

        root = self._actor.policy, episodes.loop.simulator.step
        for by_line in (False, True):  # the first call may fill a cache
            if (line := purity.changes(root, call, by_line)[1]) is None:
                return
        raise UnsupportedError(_impure(line))


@contextlib.contextmanager
def _refusing_errors() -> Iterator[None]:
    """A step may work on the real batch alone, as one does that reads rows which `reset` kept."""
    try:
        yield
    except (UnsupportedError, RefusalError):
        raise
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"tracing the step on a few rows of its own raises {type(error).__name__}"
            f"{purity.line_of_error(error)}: {message}"
        ) from error


def _impure(line: str | None) -> str:
    return (
        f"{line or 'the step'} changes something that is not in the state, such as a counter, a"
        " list, or Python's or NumPy's generator"
    )


def _of_members(population: Population, first: int, params: Sequence[Tensor]) -> Weights:
    def stacks(members: range) -> list[Tensor]:
        drawn = population.stack(first + members.start, first + members.stop)
        own = dict(zip(population.params, drawn))
        return [own[param] if param in own and param.requires_grad else param for param in params]

    return Weights(stacks, sum(p.nbytes for p in population.params if p.requires_grad))


_MEMBERS, _STEPS = 2, 4
_TOLERANCE = 1e-3  # of a value, plus its tensor's typical size
_MOST_ROWS_OFF = 1  # rounding may tip a comparison, after which that row goes another way


class _OtherWeights(torch_private.DispatchMode):
    """Gives operators other values of the parameters, however the step gets hold of them."""

    def __init__(self, params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        super().__init__()
        self._memories = {}
        for address, numbers in by_memory(params).items():
            storage = params[numbers[0]].untyped_storage().clone()
            memory = self._memories[address] = params[numbers[0]].new_empty(0).set_(storage)
            for number in numbers:
                self._like(memory, params[number]).copy_(values[number])

    @staticmethod
    def _like(memory: Tensor, x: Tensor) -> Tensor:
        return memory.as_strided(x.shape, x.stride(), x.storage_offset())

    def _replaced(self, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._replaced(item) for item in x]
        is_tensor = isinstance(x, Tensor) and x.numel()
        memory = self._memories.get(x.untyped_storage().data_ptr()) if is_tensor else None
        return x if memory is None else self._like(memory, x)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(
            *self._replaced(args), **{k: self._replaced(v) for k, v in (kwargs or {}).items()}
        )


class Reference:
    """Plays a batch eagerly with each of a few members. `batches` has one's, step by step."""

    def __init__(
        self,
        tick: Callable[[Batch], Batch],
        batch: Batch,
        params: Sequence[Tensor],
        draws: Draws,
        programs: Sequence[Program],
    ) -> None:
        self._draws, self._programs, self._first = draws, programs, Flat.of(batch)
        generator = torch.Generator().manual_seed(0)
        self._stacks = []
        for param in params:  # a weight keeps its sign, since it may be a scale
            noise = torch.randn((_MEMBERS, *param.shape), generator=generator, device="cpu")
            noise = noise.to(param)
            self._stacks.append((param * (0.3 * noise).exp()).where(param != 0, 0.1 * noise))
        self._last = []
        for member in range(_MEMBERS):
            own, self.batches = batch.copy(), []
            weights = _OtherWeights(params, [stack[member] for stack in self._stacks])
            for step in range(_STEPS):
                self.batches.append(own.copy())
                with draws.replacing_torchs(), weights:
                    draws.begin(step)
                    own = tick(own)
            self._last.append(own)

    def compare(self, arguments: Sequence[list[Tensor | int]]) -> None:
        """Raises unless the programs give the same."""
        rows = len(self._draws.starts)
        tensors = [torch.cat([x] * _MEMBERS) for x in self._first.rows_first(rows)]
        starts = self._draws.starts.repeat(_MEMBERS).to(tensors[0].device)
        weights = Weights(lambda own: [x[own.start : own.stop] for x in self._stacks], 0)
        found = play(self._programs, arguments, Job(tensors, rows, weights, 0, starts), _STEPS)
        flats = [Flat.of(batch) for batch in self._last]
        if not flats[0].is_like(self._programs[-1].after):
            raise UnsupportedError("the state's shape depends on the number of rows or the step")
        parts = zip(*(flat.rows_first(rows) for flat in flats))
        expected = flats[0].with_tensors([torch.cat(own) for own in parts])

        # Of a row that has ended, only the results count.
        is_off = _differ(found[:3], expected[:3]) & ~expected.ended | _differ(
            found[3:], expected[3:]
        )
        if (count := int(is_off.sum())) > _MOST_ROWS_OFF:
            raise UnsupportedError(
                f"after {_STEPS} steps, the kernel differs from the eager loop in {count} of"
                f" {len(is_off)} rows"
            )


def _differ(found: Any, expected: Any) -> Tensor:
    """Returns which rows differ in some tensor."""
    flags = []
    for a, b in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected)):
        if isinstance(a, Tensor) and a.numel():
            is_close = a == b
            if a.is_floating_point():
                typical = b.nan_to_num(0, 0, 0).abs().mean().item()
                is_close = a.isclose(b, _TOLERANCE, _TOLERANCE * typical + 1e-6, equal_nan=True)
            flags.append(~is_close.reshape(len(a), -1).all(1))
    return torch.stack(flags).any(0)
