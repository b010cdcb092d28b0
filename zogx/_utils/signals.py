"""Defers Ctrl-C while zogx changes weights or torch's modes, and allows it in the user's code.

A `try` with `finally` is not enough, since Ctrl-C may come on any of its lines. So inside
`deferred()`, the signal's Python handler is wrapped in one that looks at a flag. SIGTERM and
SIGALRM are treated alike, where they have a handler in Python.
"""

from __future__ import annotations

import _signal  # the signal module's wrappers convert to enums, which is slow
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for any platform's struct sigaction, which is only copied
_pending: dict[int, Callable[[], Any]] = {}  # for each deferred signal, the call of its handler


class _Flag(threading.local):
    """Each thread has its own flag. Python runs handlers on the main thread, so that one counts."""

    defers = False


_flag = _Flag()


def _handle(original: Callable[..., Any], number: int, frame: Any) -> None:
    if _flag.defers:
        _pending[number] = functools.partial(original, number, frame)
    else:
        original(number, frame)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def handle_pending() -> None:
    """Runs the handlers of the signals that were deferred. Ctrl-C's raises KeyboardInterrupt."""
    if _pending and _is_main_thread():
        try:
            _pending.popitem()[1]()
        finally:
            handle_pending()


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


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A block whose signals wait for its end, or for the next `allowed()` inside it."""
    before, wrappers = _flag.defers, {}
    try:
        _flag.defers = True
        for number in _SIGNALS if _is_main_thread() else ():
            handler = _signal.getsignal(number)
            if callable(handler) and getattr(handler, "func", None) is not _handle:
                wrappers[number] = functools.partial(_handle, handler)
                _set_python_handler(number, wrappers[number])
        yield
    finally:
        try:
            for number, wrapper in reversed(wrappers.items()):
                if _signal.getsignal(number) is wrapper:  # unless the user has set another since
                    _set_python_handler(number, wrapper.args[0])
        finally:
            _flag.defers = before
            if not before:
                handle_pending()


class allowed:
    """A block for the user's code inside `deferred()`, in which signals are handled at once.

    It is no generator, since one that a signal abandons would set the flag when it is collected.
    """

    def __enter__(self) -> None:
        handle_pending()
        self._before = _flag.defers
        _flag.defers = False

    def __exit__(self, *_: object) -> None:
        _flag.defers = self._before
