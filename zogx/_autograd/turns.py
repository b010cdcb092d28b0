"""Makes threads take turns at a module, since an evaluation replaces its parameters."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from zogx._base import interrupts

_SECONDS_TO_WARNING = 60.0


class _Turn(NamedTuple):
    thread: int
    modules: set[int]
    replaces: bool


_turns: list[_Turn] = []
_changed = threading.Condition()


def take(modules: Sequence[nn.Module], replaces: bool, work: Callable[[], Any]) -> Any:
    """Does the work once no other thread is in the way. The caller must be sheltered.

    Turns that replace no parameters, as under no_grad, do not wait for each other.
    """
    turn = _Turn(threading.get_ident(), set(map(id, modules)), replaces)
    deadline = time.monotonic() + _SECONDS_TO_WARNING
    with _changed:
        while _must_wait(turn):
            _changed.wait(0.05)
            interrupts.exposed()
            if time.monotonic() > deadline:
                deadline = float("inf")
                warnings.warn(
                    f"{type(modules[0]).__name__} has waited {_SECONDS_TO_WARNING:g} s for another"
                    " thread to finish with it. If that thread is waiting for this one, as when"
                    " forward hands a zero-order module to a pool, call the module on that thread.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        _turns.append(turn)
    try:
        return work()
    finally:
        with _changed:
            _turns.remove(turn)
            _changed.notify_all()


def _must_wait(turn: _Turn) -> bool:
    rivals = [other for other in _turns if not turn.modules.isdisjoint(other.modules)]
    # Two threads that both go on from reading to replacing would wait for each other for ever.
    needs_it_alone = turn.replaces and all(other.thread != turn.thread for other in rivals)
    return any(needs_it_alone or other.replaces for other in rivals if other.thread != turn.thread)
