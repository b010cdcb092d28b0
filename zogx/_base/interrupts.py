"""Holds Ctrl-C back while zogx changes weights or torch's modes, and lets it into users' code.

A `try` with `finally` is not enough, since Ctrl-C may come on any of its lines, and come again. So
a handler of ours looks at the stack. If the innermost marked frame is a sheltered one, it keeps the
signal for later.
"""

from __future__ import annotations

import _signal  # the signal module's own functions, whose wrappers take a twentieth of a small step
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Handler:
    """Takes the place of the present handler, until `remove`."""

    def __init__(self) -> None:
        self._held: list[FrameType | None] = []
        self._before = _signal.getsignal(_signal.SIGINT)
        if callable(self._before) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, self)

    def __call__(self, number: int, interrupted: FrameType | None) -> None:
        frame = interrupted
        while frame and frame.f_code not in _IS_SHELTERED:
            frame = frame.f_back
        if frame and _IS_SHELTERED[frame.f_code]:
            self._held = [interrupted]
        else:
            self._before(number, interrupted)

    def deliver(self) -> None:
        if isinstance(self._before, _Handler):
            self._before.deliver()
        if self._held:
            self._before(_signal.SIGINT, self._held.pop())

    def remove(self) -> None:
        if _signal.getsignal(_signal.SIGINT) is self:
            _signal.signal(_signal.SIGINT, self._before)
        if self._held:
            self._before(_signal.SIGINT, self._held.pop())


def sheltered(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function that Ctrl-C cannot enter, except through `exposed`."""
    handler = _Handler()
    try:
        return function(*args)
    finally:
        handler.remove()


def exposed(function: Callable[..., Result] | None = None, *args: Any) -> Any:
    """Lets in a Ctrl-C that is waiting, and then any that comes while the function runs."""
    handler = _signal.getsignal(_signal.SIGINT)
    if isinstance(handler, _Handler) and threading.current_thread() is threading.main_thread():
        handler.deliver()
    return function(*args) if function else None


class Block:
    """A context manager that is sheltered while it is entered and left, and exposed in between."""

    def __init__(self, inner: AbstractContextManager[Any]) -> None:
        self._inner = inner

    def __enter__(self) -> None:
        handler = _Handler()
        with ExitStack() as stack:
            stack.callback(handler.remove)
            stack.enter_context(self._inner)
            handler.deliver()
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


_IS_SHELTERED = {f.__code__: True for f in (sheltered, Block.__enter__, Block.__exit__)}
_IS_SHELTERED[exposed.__code__] = False
