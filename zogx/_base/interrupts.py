"""Defers Ctrl-C while zogx changes weights or torch's modes, and allows it in the user's code.

A `try` with `finally` is not enough, since Ctrl-C may come on any of its lines, and come again. So
for the length of a call, the signal's Python handler is wrapped in one that looks at the stack. The
innermost marked frame says whether the signal is handled now or later. SIGTERM and SIGALRM are
treated alike, where they have a handler in Python.
"""

from __future__ import annotations

import _signal  # the signal module's wrappers convert to enums, which is slow
import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_SIGNALS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for any platform's struct sigaction, which is only copied

_defers: dict[CodeType, bool] = {}  # for each marked function, whether it defers signals
_pending: dict[int, Callable[[], Any]] = {}  # for each deferred signal, the call of its handler


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _DeferringHandler:
    """Calls a signal's original handler, at once or when interrupts are next allowed."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, number: int, interrupted: FrameType | None) -> None:
        frame = interrupted
        while frame and frame.f_code not in _defers:
            frame = frame.f_back
        if frame and _defers[frame.f_code]:
            _pending[number] = lambda: self.original(number, interrupted)
        else:
            _pending.pop(number, None)
            self.original(number, interrupted)


def _set_python_handler(number: int, handler: Callable[..., Any]) -> None:
    """Sets the function that Python calls for a signal, and keeps what the system calls.

    `signal.signal` alone overwrites both. That would drop a handler that was installed in C, as
    faulthandler's is, and the flags that `signal.siginterrupt` and asyncio set.
    """
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:  # the new handler may raise at once
        _sigaction(number, action, None)


def _wrap_handlers() -> dict[int, _DeferringHandler]:
    """Wraps the Python handlers that no enclosing call has wrapped, and returns the wrappers."""
    wrappers = {}
    for number in _SIGNALS:
        handler = _signal.getsignal(number)
        if callable(handler) and type(handler) is not _DeferringHandler and _is_main_thread():
            _pending.pop(number, None)
            wrappers[number] = _DeferringHandler(handler)
            _set_python_handler(number, wrappers[number])
    return wrappers


def _unwrap_handlers(wrappers: dict[int, _DeferringHandler]) -> None:
    """Restores the handlers, unless the user has set others since, and runs the pending ones."""
    for number, wrapper in reversed(wrappers.items()):
        if _signal.getsignal(number) is wrapper:
            _set_python_handler(number, wrapper.original)
    if wrappers and _pending:
        allow_interrupts()


def defers_interrupts(function: Function) -> Function:
    """Marks a function as one that defers interrupts, even when the user's code calls it."""
    _defers[function.__code__] = True
    return function


@defers_interrupts
def defer_interrupts(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function, deferring interrupts but in `allow_interrupts` or a module's call."""
    wrappers = _wrap_handlers()
    try:
        return function(*args)
    finally:
        _unwrap_handlers(wrappers)


def allow_interrupts(function: Callable[..., Result] | None = None, *args: Any) -> Any:
    """Handles any deferred interrupt, and then calls the function with interrupts allowed."""
    if _pending and _is_main_thread():
        try:
            _pending.popitem()[1]()
        finally:
            allow_interrupts()
    return function(*args) if function else None


class Block:
    """Wraps a context manager, so that interrupts are deferred while it is entered and left."""

    def __init__(self, inner: AbstractContextManager[Any]) -> None:
        self._inner = inner

    @defers_interrupts
    def __enter__(self) -> None:
        wrappers = _wrap_handlers()
        try:
            self._inner.__enter__()
        except BaseException:
            _unwrap_handlers(wrappers)
            raise
        self._wrappers = wrappers
        try:
            allow_interrupts()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    @defers_interrupts
    def __exit__(self, *error: Any) -> None:
        try:
            self._inner.__exit__(*error)
        finally:
            _unwrap_handlers(self._wrappers)

    def __call__(self, function: Function) -> Function:
        """Decorates a function, as the result of `contextlib.contextmanager` does."""
        return self._inner(function)  # type: ignore[operator]


_defers[allow_interrupts.__code__] = _defers[torch.nn.Module.__call__.__code__] = False
defers_interrupts(
    torch.overrides.handle_torch_function
)  # it takes a mode off torch's stack for a while
