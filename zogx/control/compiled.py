"""compile=True: plays episodes in a kernel, for as long as that gives what the eager loop would."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils.torch_private import pytree
from zogx.control.actor import Actor
from zogx.control.draws import Draws
from zogx.control.episodes import Batch, Episodes
from zogx.control.kernel import side_effects, verification
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.program import Flat, Program, Tick
from zogx.control.kernel.schedule import Job, Weights, play
from zogx.control.kernel.snapshot import Snapshot
from zogx.control.turns import Outcome
from zogx.control.watch import Watch, probe_of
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

        self._snapshot, generators = None, Snapshot(*side_effects.generators())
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
            expected = verification.Reference(episodes.tick, more, self._params, draws, programs)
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
            if (line := side_effects.changes(root, call, by_line)[1]) is None:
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
            f"{side_effects.line_of_error(error)}: {message}"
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
