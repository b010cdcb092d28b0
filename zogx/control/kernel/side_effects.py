"""Finds out whether a step changes Python's objects, as a counter, a log or NumPy's draws do.

A kernel runs no Python, so such a step has to be played eagerly.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from zogx._utils.checks import is_library
from zogx.control.kernel.snapshot import Snapshot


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


def generators() -> list[Any]:
    """Returns the generators behind `random.random` and `numpy.random.random`."""
    draws = random.random, getattr(sys.modules.get("numpy.random"), "random", None)
    return [getattr(draw, "__self__", None) for draw in draws]


def changes(root: Any, call: Callable[[], Any], by_line: bool) -> tuple[Any, str | None]:
    """Makes a call. Returns its result, and None if nothing that `root` reaches has changed.

    Otherwise the second is text: with `by_line`, which is slow, the line that changed something.
    """
    before = Snapshot(root, *generators())
    last = found = ""
    unseen: str | None = None

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal last, found
        if found or is_library(frame.f_globals.get("__name__")):
            return None
        if before.has_changed():
            found = last
        last = _line_of(frame.f_back if event == "return" and frame.f_back else frame)
        return on_line

    def on_call(frame: types.FrameType, event: str, function: Any) -> None:
        """Notes what leaves no trace: a new generator's seed, and an iterator's advance."""
        nonlocal unseen
        if event == "c_call" and unseen is None:
            is_users = not is_library(frame.f_globals.get("__name__"))
            if function is os.urandom or (function is next and is_users and before.has_iterator):
                unseen = users_line()

    with contextlib.ExitStack() as undo:
        if by_line:
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(on_line)
        if sys.getprofile() is None:  # a profiler could not be put back
            undo.callback(sys.setprofile, None)
            sys.setprofile(on_call)
        result = call()
    return result, found or last if before.has_changed() else unseen
