"""Finds out whether a step is pure, which means that it changes no Python object.

A kernel runs no Python, so a step with a counter, a log or NumPy's draws has to run eagerly. Nor
may such a step get the extra calls, on a few rows, that trace it or find the rows in its draws.
So the first step is played for real, and the episodes only start again if it has changed nothing.

`Snapshot` remembers the objects, `find_side_effect` compares them around one call, and `Watch`
does so for the first step of real episodes.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import itertools
import operator
import os
import random
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.checks import is_library
from zogx.control.draws import Draws, Probe
from zogx.control.episodes import Episodes, Outcome

Play = Callable[[Episodes], Outcome]

_PROBED_ROWS = 53  # a length that no other axis is likely to have
_MOST_OBJECTS = 100_000  # the nearest to the step come first
_MOST_BYTES = 4 << 20  # the largest array or tensor whose values are remembered
# Nothing in these changes, or nothing that a call reads.
_VALUES: tuple[type, ...] = (
    *(int, float, complex, str, bytes, range, slice, type(None), type(...)),
    *(types.CodeType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    *(torch.dtype, torch.device, torch.Size, torch.fx.Graph, torch.jit.ScriptFunction),
)
_MACHINERY = "_abc_data", "_tuplegetter"  # internal types of abstract classes and named tuples
_CONTAINERS = list, dict, set, frozenset, tuple, collections.deque
# Classes written in C whose objects hold nothing but other objects.
_TRANSPARENT = {*_CONTAINERS, object, collections.OrderedDict, collections.defaultdict, property}
_TRANSPARENT |= {types.CellType, types.MethodType, types.SimpleNamespace, types.MappingProxyType}
_TRANSPARENT |= {functools.partial, staticmethod, classmethod}
_IMMUTABLE_TYPE = 1 << 8  # a flag of Python's built-in classes

# The libraries whose functions depend on their arguments alone, and the built-ins that do not.
_PURE = {
    *("torch", "numpy", "zogx"),
    *("abc", "argparse", "builtins", "collections", "_collections", "copy", "dataclasses", "enum"),
    *("functools", "itertools", "math", "operator", "_operator", "types", "typing"),
}
_IMPURE_NAMES = {"open", "input", "eval", "exec", "globals", "__import__", "load", "loadtxt"}


def _is_impure(module: Any) -> bool:
    return is_library(module) and str(module).partition(".")[0] not in _PURE


def _is_written_in_c(cls: type) -> bool:
    has_c_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return has_c_constructor or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _reader_of(value: Any) -> Callable[[], Any] | None:
    """Returns a function for the state that a generator or an array keeps in C."""
    numpy, draws = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().tolist()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if isinstance(value, itertools.count):
        return value.__repr__
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.nbytes <= _MOST_BYTES:
        return None if value.dtype.hasobject else value.tobytes
    if draws and isinstance(value, draws.BitGenerator):
        return lambda: repr(value.state)
    if draws and isinstance(value, draws.RandomState):
        return lambda: [x.tobytes() if hasattr(x, "tobytes") else x for x in value.get_state()]
    return None


class Snapshot:
    """Remembers all that the roots reach through attributes, containers, closures and globals.

    If it `is_complete`, nothing that it met can read anything else, such as a clock, a file or an
    extension's memory. The values of the tensors in `ignore` may change. So may zogx's records of
    the step, whose classes have the attribute `is_hidden_from_snapshots`.
    """

    def __init__(self, *roots: Any, ignore: Collection[Tensor] = ()) -> None:
        self.is_complete = True
        self.has_iterator = False  # an iterator's position cannot be seen
        self._ignored = set(map(id, ignore))
        self._holders: list[Any] = []  # the objects that hold others
        self._spaces: list[dict[str, Any]] = []  # modules' dicts, one for each of the names
        self._names: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._tensors: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        queue, seen = list(roots), set()
        with torch_private.without_torch_function():
            for value in itertools.islice(queue, _MOST_OBJECTS):
                is_fixed = isinstance(value, _VALUES) or type(value).__name__ in _MACHINERY
                is_fixed = is_fixed or hasattr(type(value), "is_hidden_from_snapshots")
                if not is_fixed and id(value) not in seen:
                    seen.add(id(value))
                    queue += self._visit(value)
            self.is_complete &= len(queue) <= _MOST_OBJECTS
            self._sized = [
                x for x in self._holders if type(x) in _TRANSPARENT.intersection(_CONTAINERS)
            ]
            self._dicts = [x for x in self._holders if type(x) in (dict, collections.OrderedDict)]
            self._objects, self._values = self._read()

    def _read(self) -> tuple[list[Any], list[Any]]:
        """Returns what must stay the same object, and what must stay equal."""
        objects = gc.get_referents(*self._holders)
        objects += map(dict.get, self._spaces, self._names)
        objects += itertools.chain.from_iterable(self._dicts)
        values = [*map(len, self._sized), *(read() for read in self._readers)]
        return objects, values + [(x.shape, x.dtype) for x in self._tensors]

    def has_changed(self) -> bool:
        with torch_private.without_torch_function():
            objects, values = self._read()
            if len(objects) != len(self._objects) or values != self._values:
                return True
            if any(map(operator.is_not, objects, self._objects)):
                return True
            pairs = [(x, copy) for x, copy in self._copies if not (x.is_cpu and x.equal(copy))]
            flags = [((x != copy) & ((x == x) | (copy == copy))).any() for x, copy in pairs]
            return bool(functools.reduce(operator.or_, flags, False))  # one wait for a GPU

    def _visit(self, value: Any) -> list[Any]:
        """Remembers an object, and returns those that it leads to."""
        cls = type(value)
        if isinstance(value, Tensor):
            self._visit_tensor(value)
            return []
        if isinstance(value, types.ModuleType):  # any name in it may be read
            self.is_complete &= value.__name__.partition(".")[0] in _PURE
            return []
        if isinstance(value, types.FunctionType):
            self._holders.append(value)
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            return [*held, *self._globals_of(value)]
        if isinstance(value, type):
            self.is_complete &= not _is_impure(value.__module__)
            if is_library(value.__module__):
                return []
            return [*gc.get_referents(vars(value)), *value.__bases__]
        if hasattr(cls, "cache_info"):  # filling a cache changes no result, but emptying it may
            self.is_complete = False
            return [getattr(value, "__wrapped__", None)]
        if read := _reader_of(value):
            self._readers.append(read)
            return []
        if isinstance(value, types.BuiltinFunctionType) and value.__module__:
            self.is_complete &= is_library(value.__module__) and not _is_impure(value.__module__)
            return []
        if isinstance(value, types.FrameType):
            self.is_complete = False
            return []
        self.has_iterator |= isinstance(value, Iterator)
        if isinstance(value, weakref.ref):
            return [value()]
        is_bound = isinstance(value, (types.BuiltinFunctionType, types.MethodDescriptorType))
        in_c = {base for base in cls.__mro__ if _is_written_in_c(base)}
        self.is_complete &= is_bound or in_c <= _TRANSPARENT
        with contextlib.suppress(Exception):  # this makes the dict, which changes the referents
            vars(value)
        self._holders.append(value)
        return [*gc.get_referents(value), cls]

    def _visit_tensor(self, x: Tensor) -> None:
        self._tensors.append(x)
        if id(x) in self._ignored:
            return
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if is_plain and x.nbytes <= _MOST_BYTES and not x.is_meta:
            self._copies.append((x, x.detach().clone()))  # a write through `.data` has no version
            self._readers.append(x.data_ptr)
        else:
            self.is_complete = False
        if not x.is_inference():
            self._readers.append(functools.partial(torch_private.version, x))

    def _globals_of(self, function: types.FunctionType) -> list[Any]:
        """Returns the globals that a function names, and what it names in the user's modules."""
        if is_library(module := function.__globals__.get("__name__")):
            self.is_complete &= not _is_impure(module)
            return []
        codes = list(_codes_in(function.__code__))
        names = list({name: None for code in codes for name in code.co_names})
        imports = any(dis.opmap["IMPORT_NAME"] in code.co_code[::2] for code in codes)
        self.is_complete &= not imports and _IMPURE_NAMES.isdisjoint(names)
        reached, spaces = [], [function.__globals__]
        for space in spaces:
            self._spaces += [space] * len(names)
            self._names += names
            reached += (values := list(map(space.get, names)))
            modules = (x for x in values if isinstance(x, types.ModuleType))
            inner = (vars(x) for x in modules if not is_library(x.__name__))
            spaces += [x for x in inner if not any(x is known for known in spaces)]
        return reached


def _is_users(frame: types.FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def _line_of(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_line() -> str:
    """Returns the file and the line of the innermost call that is the user's."""
    frame = sys._getframe()
    while frame.f_back and not _is_users(frame):
        frame = frame.f_back
    return _line_of(frame)


def line_of_error(error: BaseException) -> str:
    """Returns " at" and the user's innermost line in an error's traceback, if it has one."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f" at {frame.f_code.co_filename}:{line}" for frame, line in frames if _is_users(frame)]
    return lines[-1] if lines else ""


def described(error: BaseException) -> str:
    """Returns an error's type, the user's line if there is one, and its message's first line."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{line_of_error(error)}: {message}"


def generators() -> list[Any]:
    """Returns the generators behind `random.random` and `numpy.random.random`."""
    draws = random.random, getattr(sys.modules.get("numpy.random"), "random", None)
    return [getattr(draw, "__self__", None) for draw in draws]


def find_side_effect(root: Any, call: Callable[[], Any], by_line: bool) -> tuple[Any, str | None]:
    """Makes a call, and returns its result with None if nothing that `root` reaches has changed.

    Otherwise a string replaces None. With `by_line`, which is slow, it names the line at fault.
    """
    before = Snapshot(root, *generators())
    last_line = culprit = ""
    unseen: str | None = None

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal last_line, culprit
        if culprit or not _is_users(frame):
            return None
        if before.has_changed():
            culprit = last_line
        last_line = _line_of(frame.f_back if event == "return" and frame.f_back else frame)
        return on_line

    def on_call(frame: types.FrameType, event: str, function: Any) -> None:
        """Notes what leaves no trace: a new generator's seed, and an iterator's advance."""
        nonlocal unseen
        if event == "c_call" and unseen is None:
            advances = function is next and before.has_iterator and _is_users(frame)
            if advances or function is os.urandom:
                unseen = users_line()

    with contextlib.ExitStack() as undo:
        if by_line:
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(on_line)
        if sys.getprofile() is None:  # a profiler could not be put back
            undo.callback(sys.setprofile, None)
            sys.setprofile(on_call)
        result = call()
    return result, culprit or last_line if before.has_changed() else unseen


class _WatchedSimulator:
    """Stands in for a simulator, and checks its first two steps for side effects.

    If the first is pure and `should_stop()`, it ends the episodes there.
    """

    why_eager = None

    def __init__(
        self, step: Callable[..., Any], has_changed: bool, should_stop: Callable[[], bool]
    ) -> None:
        self._step, self._should_stop = step, should_stop
        self._calls = 0
        self.has_changed = has_changed
        self.is_pure = self.has_stopped = False
        self.line: str | None = None  # of a side effect that was not the first

    def step(self, state: Any, action: Any) -> Any:
        call = functools.partial(self._step, state, action)
        self._calls += 1
        if self._calls > 2 or self.is_pure or self.line is not None:
            return call()
        result, line = find_side_effect(self._step, call, by_line=self.has_changed)
        self.is_pure = line is None and self._calls == 1
        self.has_stopped = self.is_pure and self._should_stop()
        self.line = line if self.has_changed else None
        self.has_changed |= line is not None
        return result

    def is_over(self, state: Any) -> bool:
        return self.has_stopped


class Watch:
    """Keeps what one `Rollouts` knows of its step: whether it is pure, and the shapes of its draws.

    A step that changes something only once, as when it fills a cache, is watched again in the
    next episodes. If the change comes again, `line` says where.
    """

    is_hidden_from_snapshots = True

    def __init__(self) -> None:
        self.line: str | None = None
        self._probe: Probe | None = None
        self._needs_check = True
        self._has_changed = False

    def note_side_effect(self) -> None:
        """Has the next episodes checked, since the step has changed something outside of them."""
        self._needs_check = self._has_changed = True

    def play(self, episodes: Episodes, play_eagerly: Play) -> Outcome:
        """Plays episodes without a kernel."""
        outcome = self.check(episodes, play_eagerly, for_kernel=False)
        return outcome or self.play_checked(episodes, play_eagerly)

    def check(self, episodes: Episodes, play_eagerly: Play, for_kernel: bool) -> Outcome | None:
        """Watches the first step, if that is due. Returns the outcome if the episodes went on.

        They stop after a pure step, if a kernel or the step's draws need extra calls of it. Then,
        or if no check is due, they get the probe, and are still to be played.
        """
        if self._needs_check and not episodes.simulator.why_eager:
            watched = _WatchedSimulator(
                episodes.simulator.step,
                has_changed=self._has_changed and self.line is None,
                should_stop=lambda: for_kernel or bool(trial.draws.shapes),
            )
            trial = episodes.with_simulator(watched)
            outcome = play_eagerly(trial)
            self._has_changed, self._probe = watched.has_changed, None
            if not watched.has_stopped:
                self.line = watched.line if self.line is None else self.line
                needs_calls = for_kernel or trial.draws_in_first_step > 0
                self._needs_check = needs_calls and not watched.is_pure
                return outcome
            self.line, self._needs_check = None, False
            self._probe = probe_of(episodes)
        episodes.probe = self._probe
        return None

    def play_checked(self, episodes: Episodes, play_eagerly: Play) -> Outcome:
        """Plays episodes that have passed `check`, and notes if the step now makes other draws."""
        outcome = play_eagerly(episodes)
        probed = len(self._probe.shapes) if self._probe else 0
        self._needs_check |= episodes.draws_in_first_step != probed
        return outcome


def probe_of(episodes: Episodes) -> Probe:
    """Lists the draws of a step that is known to be pure."""
    batch = episodes.first_batch().with_rows(_PROBED_ROWS)
    draws = Draws.for_trials(_PROBED_ROWS, episodes.device, None)
    # The step may work on the real batch alone. Its later draws are then left to torch.
    with episodes.seeded(), draws.active(), contextlib.suppress(Exception):
        episodes.step(batch, episodes.scalings)
    return Probe(_PROBED_ROWS, draws.shapes)
