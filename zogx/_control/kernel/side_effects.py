"""Finds out whether a step changes Python's objects, as a counter, a log or NumPy's draws do.

A kernel runs no Python, so such a step has to be played eagerly.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import random
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zogx._base import torch_private

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "zogx"}
_MOST_OBJECTS = 100_000  # the nearest to the function come first
_MOST_BYTES = 1 << 20  # a larger array is taken for a table
_VALUES = int, float, complex, str, bytes, type(None)


def _is_library(module: Any) -> bool:
    name = str(module).partition(".")[0]
    if name not in _LIBRARIES:
        return False
    # A user's file may have the name of a module of Python's, such as `code` or `queue`.
    file = getattr(sys.modules.get(name), "__file__", None)
    return name in ("torch", "numpy", "zogx") or not file or file.startswith(sys.base_prefix)


def _line_of(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_line() -> str:
    """Returns the file and the line of the innermost call that is the user's."""
    frame = sys._getframe()
    while frame.f_back and _is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return _line_of(frame)


def line_of_error(error: BaseException) -> str:
    """Returns " at" and the user's innermost line in an error's traceback, if it has one."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [x for x in frames if not _is_library(x[0].f_globals.get("__name__"))]
    return f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _reach_of(function: types.FunctionType) -> list[Any]:
    """Returns what a function holds, the globals that it names, and what it names in those."""
    found = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if _is_library(function.__globals__.get("__name__")):
        return found
    names, spaces = list(_names_in(function.__code__)), [function.__globals__]
    for space in spaces:
        found += (own := [space[name] for name in names if name in space])
        modules = (x for x in own if isinstance(x, types.ModuleType))
        inner = (vars(x) for x in modules if not _is_library(x.__name__))
        spaces += [x for x in inner if not any(x is known for known in spaces)]
    return found


def _contents(value: Any) -> tuple[Any, list[Any]]:
    """Returns the state that an object keeps outside of other objects, and those objects."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, Tensor):
        return None if value.is_inference() else torch_private.version(value), []
    if isinstance(value, types.FunctionType):
        return None, _reach_of(value)
    if isinstance(value, type):
        is_own = not _is_library(value.__module__)
        return None, [*vars(value).values(), *value.__bases__] if is_own else []
    if isinstance(value, (types.ModuleType, types.FrameType, types.CodeType)):
        return None, []
    if hasattr(type(value), "cache_info"):  # filling a cache changes no result
        return None, [getattr(value, "__wrapped__", None)]
    if isinstance(value, torch.Generator):
        return value.get_state().tolist(), []
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate(), []
    if isinstance(value, itertools.count):
        return repr(value), []
    if numpy and isinstance(value, numpy.ndarray):
        return value.tobytes() if value.nbytes <= _MOST_BYTES else None, []
    if (draws := sys.modules.get("numpy.random")) and isinstance(value, draws.BitGenerator):
        return repr(value.state), []
    if draws and isinstance(value, draws.RandomState):
        return [x.tobytes() if hasattr(x, "tobytes") else x for x in value.get_state()], []
    with contextlib.suppress(Exception):  # reading it first keeps the referents the same
        vars(value)
    is_sized = isinstance(value, (list, dict, set, collections.deque))
    return len(value) if is_sized else None, gc.get_referents(value)


class _Snapshot:
    """All that can be reached from an object, and Python's and NumPy's own generators."""

    def __init__(self, root: Any) -> None:
        generators = [random.random, getattr(sys.modules.get("numpy.random"), "random", None)]
        self._objects = [root, *(getattr(draw, "__self__", None) for draw in generators)]
        self.state: list[Any] = []
        seen = set()
        with torch_private.without_torch_function():
            for value in itertools.islice(self._objects, _MOST_OBJECTS):
                if isinstance(value, _VALUES):
                    self.state.append(value)
                    continue
                self.state.append(id(value))
                if id(value) not in seen:
                    seen.add(id(value))
                    own, others = _contents(value)
                    self.state.append(own)
                    self._objects += others


def changes(root: Any, call: Callable[[], Any], by_line: bool) -> tuple[Any, str | None]:
    """Makes a call. Returns its result, and None if nothing that `root` reaches has changed.

    Otherwise the second is text: with `by_line`, which is slow, the line that changed something.
    """
    before, last, found = _Snapshot(root), "", ""

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal last, found
        if found or _is_library(frame.f_globals.get("__name__")):
            return None
        if _Snapshot(root).state != before.state:
            found = last
        last = _line_of(frame.f_back if event == "return" and frame.f_back else frame)
        return on_line

    tracer = sys.gettrace()
    try:
        if by_line:
            sys.settrace(on_line)
        result = call()
    finally:
        if by_line:
            sys.settrace(tracer)
    return result, None if _Snapshot(root).state == before.state else found or last


class WatchedSimulator:
    """Stands in for a simulator in eager episodes, and ends them once its step has proved pure.

    So a step with side effects is never called more often than the eager loop calls it. One that
    changes something only once, as when it fills a cache, is watched again in the next episodes.
    """

    why_eager = None

    def __init__(self) -> None:
        self.is_pure = False
        self.line: str | None = None  # of a change that has come again
        self._has_changed = False

    def begin(self, simulator: Any) -> None:
        self._step, self._calls = simulator.step, 0

    def step(self, state: Any, action: Any) -> Any:
        call = functools.partial(self._step, state, action)
        self._calls += 1
        if self._calls > 2 or self.line is not None:
            return call()
        result, line = changes(self._step, call, by_line=self._has_changed)
        self.is_pure = line is None and self._calls == 1
        self.line = line if self._has_changed else None
        self._has_changed |= line is not None
        return result

    def is_over(self, state: Any) -> bool:
        return self.is_pure
