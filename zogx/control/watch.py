"""Finds out whether a step may be called out of turn, and which axis of its draws has the rows.

Tracing a step, and telling a draw's rows from another axis of the same length, both take calls on
a few rows of their own. A step with side effects must not get those. So the first step is played
for real, and the episodes only start again if it has changed nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from zogx.control.draws import Draws, Probe
from zogx.control.episodes import Episodes
from zogx.control.kernel import side_effects
from zogx.control.turns import Outcome

_PROBED_ROWS = 53  # a length that no other axis is likely to have


class _Watched:
    """Stands in for a simulator, and ends the episodes after a first step that has proved pure."""

    why_eager = None

    def __init__(
        self, step: Callable[..., Any], has_changed: bool, stops: Callable[[], bool]
    ) -> None:
        self._step, self._stops, self._calls = step, stops, 0
        self.has_changed, self.is_pure, self.has_stopped = has_changed, False, False
        self.line: str | None = None  # of a change that has come again

    def step(self, state: Any, action: Any) -> Any:
        call = functools.partial(self._step, state, action)
        self._calls += 1
        if self._calls > 2 or self.is_pure or self.line is not None:
            return call()
        result, line = side_effects.changes(self._step, call, by_line=self.has_changed)
        self.is_pure = line is None and self._calls == 1
        self.has_stopped = self.is_pure and self._stops()
        self.line = line if self.has_changed else None
        self.has_changed |= line is not None
        return result

    def is_over(self, state: Any) -> bool:
        return self.has_stopped


class Watch:
    """What one `Rollouts` knows of its step.

    A step that changes something only once, as when it fills a cache, is watched again in the
    next episodes. If the change comes again, `line` says where.
    """

    is_hidden_from_snapshots = True

    def __init__(self) -> None:
        self.line: str | None = None
        self._probe: Probe | None = None
        self._is_due, self._has_changed = True, False

    def look_again(self) -> None:
        """Notes that the step has changed something outside of the episodes that are watched."""
        self._is_due = self._has_changed = True

    def first(
        self, eagerly: Callable[[Episodes], Outcome], episodes: Episodes, for_kernel: bool
    ) -> Outcome | None:
        """Returns None if the episodes are still to be played, and then gives them the probe."""
        simulator = episodes.loop.simulator
        if self._is_due and not simulator.why_eager:

            def stops() -> bool:
                return for_kernel or bool(own.draws.shapes)

            watched = _Watched(simulator.step, self._has_changed and self.line is None, stops)
            outcome = eagerly(own := episodes.on(watched))
            self._has_changed, self._probe = watched.has_changed, None
            if not watched.has_stopped:
                self.line = watched.line if self.line is None else self.line
                self._is_due = not watched.is_pure and (for_kernel or bool(own.first_draws))
                return outcome
            self.line, self._is_due, self._probe = None, False, probe_of(episodes)
        episodes.probe = self._probe
        return None

    def play(self, eagerly: Callable[[Episodes], Outcome], episodes: Episodes) -> Outcome:
        return self.first(eagerly, episodes, False) or self.eagerly(eagerly, episodes)

    def eagerly(self, eagerly: Callable[[Episodes], Outcome], episodes: Episodes) -> Outcome:
        """Plays episodes that have the probe, and notes if the step now makes other draws."""
        outcome = eagerly(episodes)
        self._is_due |= episodes.first_draws != len(self._probe.shapes if self._probe else ())
        return outcome


def probe_of(episodes: Episodes) -> Probe:
    """Lists the draws of a step that is known to be pure."""
    batch = episodes.first_batch().some_rows(_PROBED_ROWS)
    draws = Draws.for_trials(_PROBED_ROWS, episodes.loop.device, None)
    # The step may work on the real batch alone. Its later draws are then left to torch.
    with episodes.seeded(), draws.replacing_torchs(), contextlib.suppress(Exception):
        episodes.tick(batch)
    return Probe(_PROBED_ROWS, draws.shapes)
