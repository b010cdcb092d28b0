"""A readers-writer lock for modules, since a call with a gradient replaces their parameters."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from zogx._utils import signals

_SECONDS_TO_WARNING = 60.0


class _Lock(NamedTuple):
    thread: int
    modules: set[int]
    exclusive: bool


_held: list[_Lock] = []
_changed = threading.Condition()


def run_locked(modules: Sequence[nn.Module], exclusive: bool, work: Callable[[], Any]) -> Any:
    """Runs `work` while it holds the modules' lock, which is reentrant. Ctrl-C must be deferred.

    Calls that are not exclusive, as under no_grad, do not wait for each other.
    """
    lock = _Lock(threading.get_ident(), set(map(id, modules)), exclusive)
    deadline = time.monotonic() + _SECONDS_TO_WARNING
    with _changed:
        while _must_wait(lock):
            _changed.wait(0.05)
            signals.allow_interrupts()
            if time.monotonic() > deadline:
                deadline = float("inf")
                warnings.warn(
                    f"{type(modules[0]).__name__} has waited {_SECONDS_TO_WARNING:g} s for another"
                    " thread to finish with it. If that thread is waiting for this one, as when"
                    " forward hands a zero-order module to a pool, call the module on that thread.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        _held.append(lock)
    try:
        return work()
    finally:
        with _changed:
            _held.remove(lock)
            _changed.notify_all()


def _must_wait(lock: _Lock) -> bool:
    rivals = [other for other in _held if not lock.modules.isdisjoint(other.modules)]
    # Two threads that both upgrade from a shared lock to an exclusive one would deadlock.
    needs_it_alone = lock.exclusive and all(other.thread != lock.thread for other in rivals)
    return any(needs_it_alone or other.exclusive for other in rivals if other.thread != lock.thread)
