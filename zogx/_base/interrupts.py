"""Holds Ctrl-C back while zogx changes weights or torch's modes, and lets it into users' code.

A `try` with `finally` is not enough, since Ctrl-C may come on any of its lines, and come again. So
a handler of ours looks at the stack. If the innermost marked frame is a sheltered one, it keeps the
signal for later. SIGTERM and SIGALRM are treated alike, where they have a handler in Python.
"""

from __future__ import annotations

import _signal  # the signal module's own functions, whose wrappers take a twentieth of a small step
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_SIGNALS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM
_is_sheltered: dict[CodeType, bool] = {}
_held: dict[int, Callable[[], Any]] = {}  # by signal, the call of its own handler


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Handler:
    """Stands in front of a signal's own handler."""

    def __init__(self, own: Callable[..., Any]) -> None:
        self.own = own

    def __call__(self, number: int, interrupted: FrameType | None) -> None:
        frame = interrupted
        while frame and frame.f_code not in _is_sheltered:
            frame = frame.f_back
        if frame and _is_sheltered[frame.f_code]:
            _held[number] = lambda: self.own(number, interrupted)
        else:
            _held.pop(number, None)
            self.own(number, interrupted)


def _install() -> dict[int, _Handler]:
    installed = {}
    for number in _SIGNALS if _is_main_thread() else ():
        own = _signal.getsignal(number)
        if callable(own) and type(own) is not _Handler:
            _held.pop(number, None)
            installed[number] = _Handler(own)
            _signal.signal(number, installed[number])
    return installed


def _remove(installed: dict[int, _Handler]) -> None:
    for number, handler in reversed(installed.items()):
        if _signal.getsignal(number) is handler:
            _signal.signal(number, handler.own)
    if installed:
        exposed()


def shelter(function: Function) -> Function:
    """Marks a function that torch calls back, so that it is sheltered even inside users' code."""
    _is_sheltered[function.__code__] = True
    return function


@shelter
def sheltered(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function that Ctrl-C cannot enter, except through `exposed` or a module's call."""
    installed = _install()
    try:
        return function(*args)
    finally:
        _remove(installed)


def exposed(function: Callable[..., Result] | None = None, *args: Any) -> Any:
    """Lets in a Ctrl-C that is waiting, and then any that comes while the function runs."""
    if _held and _is_main_thread():
        try:
            _held.popitem()[1]()
        finally:
            exposed()
    return function(*args) if function else None


class Block:
    """A context manager that is sheltered while it is entered and left, and exposed in between."""

    def __init__(self, inner: AbstractContextManager[Any]) -> None:
        self._inner = inner

    @shelter
    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.callback(_remove, _install())
            stack.enter_context(self._inner)
            exposed()
            self._stack = stack.pop_all()

    @shelter
    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def __call__(self, function: Function) -> Function:
        """As a decorator, like what `contextlib.contextmanager` gives."""
        return self._inner(function)  # type: ignore[operator]


_is_sheltered[exposed.__code__] = _is_sheltered[torch.nn.Module.__call__.__code__] = False
shelter(torch.overrides.handle_torch_function)  # it takes a mode off torch's stack for a while
