"""Finds out whether a step changes Python's objects, as a counter, a log or NumPy's draws do.

A kernel runs no Python, so such a step has to be played eagerly.
"""

from __future__ import annotations

import functools
import random
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from zogx._control.kernel.snapshot import Snapshot, is_library


def _line_of(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_line() -> str:
    """Returns the file and the line of the innermost call that is the user's."""
    frame = sys._getframe()
    while frame.f_back and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return _line_of(frame)


def line_of_error(error: BaseException) -> str:
    """Returns " at" and the user's innermost line in an error's traceback, if it has one."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [x for x in frames if not is_library(x[0].f_globals.get("__name__"))]
    return f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""


def changes(root: Any, call: Callable[[], Any], by_line: bool) -> tuple[Any, str | None]:
    """Makes a call. Returns its result, and None if nothing that `root` reaches has changed.

    Otherwise the second is text: with `by_line`, which is slow, the line that changed something.
    """
    generators = random.random, getattr(sys.modules.get("numpy.random"), "random", None)
    before = Snapshot(root, *(getattr(draw, "__self__", None) for draw in generators))
    last = found = ""

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal last, found
        if found or is_library(frame.f_globals.get("__name__")):
            return None
        if before.has_changed():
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
    return result, found or last if before.has_changed() else None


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
