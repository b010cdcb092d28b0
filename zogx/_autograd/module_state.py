"""Runs code that uses modules as a function of their parameters, in the state that a call found."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from zogx._autograd import turns, writes
from zogx._base import checks, torch_private, trees

Slot = tuple[Any, str]  # a table, such as a module's __dict__, and a name in it
_ABSENT = object()

# The module whose forward is being evaluated, and those around it. Calls of these are plain ones.
running: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("zogx", default=())


def parts_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(part): part for module in modules for part in module.modules()}.values())


class ModuleState:
    """What modules hold at one moment, apart from their parameters."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.parts = parts
        self.training = [part.training for part in parts]
        self.attributes = [vars(part).copy() for part in parts]
        self.buffer_tables = [dict(torch_private.buffer_table(part).items()) for part in parts]
        self.buffers = _distinct(self.buffer_tables)
        self.copies = [buffer.detach().clone() for buffer in self.buffers]
        self.loose_tensors = _distinct(self.attributes)  # neither parameters nor buffers
        self.watch = writes.Watch(self.loose_tensors)
        self._versions = list(map(writes.version, self.buffers))

    def has_changed(self) -> bool:
        """Whether a buffer or a loose tensor has been written, replaced or added since."""
        written = self.watch.written() or self._versions != list(map(writes.version, self.buffers))
        return bool(written) or any(map(self._has_new_tensor, range(len(self.parts))))

    def _has_new_tensor(self, i: int) -> bool:
        part, before = self.parts[i], self.attributes[i] | self.buffer_tables[i]
        now = *vars(part).items(), *torch_private.buffer_table(part).items()
        return any(x is not before.get(name) and isinstance(x, Tensor) for name, x in now)

    def attributes_to_restore(self) -> list[tuple[Slot, Any]]:
        """The tensors, and beside a new tensor all that changed, such as its flag `ready`."""
        found = []
        for i, (part, before) in enumerate(zip(self.parts, self.attributes)):
            has_new_tensor = self._has_new_tensor(i)
            for name, now in vars(part).items():
                old = before.get(name, _ABSENT)
                if isinstance(old, Tensor) or (has_new_tensor and now is not old):
                    found.append(((vars(part), name), old))
        return found


class ModuleFunction:
    """An `objective.Function` of (parameters, buffers, *args, **kwargs).

    `function` takes only the last two, and reads the others from the modules. `prepare` takes the
    same, and repeats what happened to the modules between `state` and the call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: ModuleState,
        owner: nn.Module | None = None,
        prepare: Callable[..., None] | None = None,
    ) -> None:
        self._function, self._prepare, self._owner = function, prepare, owner
        self._state: Any = state  # until the first evaluation, since it holds tensors
        self._parts, self._training = state.parts, state.training
        tables = [torch_private.parameter_table(part) for part in state.parts]
        self.parameters: Sequence[Tensor] = _distinct(tables)
        self.buffers: Sequence[Tensor] = state.copies
        self._parameter_slots, self._parameter_places = _slots(tables, tables, self.parameters)
        tables = [torch_private.buffer_table(part) for part in state.parts]
        self._buffer_slots, self._buffer_places = _slots(tables, state.buffer_tables, state.buffers)
        statistics = {
            id(buffer)
            for part, table in zip(state.parts, state.buffer_tables)
            if table and hasattr(part, "track_running_stats")
            for buffer in table.values()
        }
        self._statistics = [i for i, x in enumerate(state.buffers) if id(x) in statistics]

    def first(self, parameters: list[Tensor], _: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = _read(self._parameter_slots)
        _write(self._parameter_slots, _pick(parameters, self._parameter_places))
        output = self._function(*args, **kwargs)
        _write(self._parameter_slots, before)
        self._note_attributes(self._state)
        return output

    def calling(self, work: Callable[[], Any]) -> Any:
        """Does the work that includes `first`. The caller is sheltered, and has its turn."""
        try:
            return self._restoring(self._parameter_slots, work)
        finally:
            self._state, self.buffers = None, ()  # autograd keeps what backward needs

    def _note_attributes(self, state: ModuleState) -> None:
        originals = {}
        for i in state.watch.written():
            if i in state.watch.copies:
                originals[id(state.loose_tensors[i])] = state.watch.copies[i]
            else:
                warnings.warn(
                    f"forward wrote to an attribute, {checks.describe(state.loose_tensors[i])},"
                    " which perturbed evaluations will write to as well. Unless it is scratch"
                    " space, the gradient is wrong; register it with register_buffer().",
                    RuntimeWarning,
                    stacklevel=2,
                )
        found = state.attributes_to_restore()
        self._slots = [*self._parameter_slots, *self._buffer_slots, *(slot for slot, _ in found)]
        self._attributes = [(originals.get(id(x), x), id(x) in originals) for _, x in found]

    def again(
        self, parameters: list[Tensor], buffers: list[Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        point: list[Any] = []
        copies = [buffer.clone() for buffer in buffers]
        if torch_private.functorch.maybe_current_level() is not None:  # perhaps under vmap
            point = [*parameters, *trees.flatten((args, kwargs))[0]]
            for i in self._statistics:
                copies[i] = writes.copy_of(buffers[i], point)
        values = _pick(parameters, self._parameter_places) + _pick(copies, self._buffer_places)
        values += [writes.copy_of(x, point) if written else x for x, written in self._attributes]
        _write(self._slots, values)
        if self._prepare:
            self._prepare(*args, **kwargs)
        output = self._function(*args, **kwargs)
        _write(self._slots, self._between)  # a custom sampler may read the module
        return output

    def repeating(self, work: Callable[[], Any]) -> Any:
        def in_the_calls_state() -> Any:
            self._between = _read(self._slots)
            modes = [part.training for part in self._parts]
            try:
                _set_training(self._parts, self._training)
                return self._restoring(self._slots, work)
            finally:
                _set_training(self._parts, modes)
                self._between = []

        return turns.take(self._parts, True, in_the_calls_state)

    def _restoring(self, slots: list[Slot], work: Callable[[], Any]) -> Any:
        """An evaluation may stop on any line, so it is this that puts the modules right."""
        before = _read(slots)
        token = running.set((*running.get(), id(self._owner)))
        try:
            return work()
        finally:
            running.reset(token)
            _write(slots, before)


def _distinct(tables: Iterable[Any]) -> list[Tensor]:
    values = (value for table in tables for value in table.values())
    return list({id(value): value for value in values if isinstance(value, Tensor)}.values())


def _slots(
    tables: list[Any], contents: list[Any], tensors: Sequence[Tensor]
) -> tuple[list[Slot], list[int]]:
    """Each slot, and which of the tensors it holds, or -1 for None. A tied one has several."""
    place_of = {id(tensor): place for place, tensor in enumerate(tensors)}
    found = [(table, *item) for table, held in zip(tables, contents) for item in held.items()]
    return [(t, name) for t, name, _ in found], [place_of.get(id(x), -1) for _, _, x in found]


def _pick(tensors: list[Tensor], places: list[int]) -> list[Any]:
    return [None if place < 0 else tensors[place] for place in places]


def _read(slots: list[Slot]) -> list[Any]:
    # A scripted module's tables have no `get`.
    return [table[name] if name in table else _ABSENT for table, name in slots]  # noqa: SIM401


def _write(slots: list[Slot], values: list[Any]) -> None:
    for (table, name), value in zip(slots, values):
        if value is _ABSENT:
            table.pop(name, None)
        else:
            table[name] = value


def _set_training(parts: list[nn.Module], modes: list[bool]) -> None:
    for part, mode in zip(parts, modes):
        if part.training != mode:
            part.training = mode
