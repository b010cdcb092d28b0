"""What a step's losses were like, and the warnings for a run that is going nowhere."""

from __future__ import annotations

import functools
import math
import operator
import warnings

from torch import Tensor

_FIRST_STEPS = 10  # which show how large the losses are to begin with
_DIVERGED = 4, 3  # so many times that above the first mean, for so many steps on end
_JUDGED_STEPS = range(20, 100)  # later on, ties may only mean that the problem is solved
_TIED_SHARE = 0.95


class Stats:
    """Describes one step. Reading it waits for a GPU, if the losses are on one.

    Attributes:
        mean, best, std: Of the finite losses, or NaN if there is none.
        directions: How many were kept.
    """

    def __init__(self, losses: Tensor, kept: Tensor, maximize: bool) -> None:
        self._losses = losses.tolist() if losses.is_cpu else losses.clone()
        self._kept, self._best = kept, max if maximize else min

    @functools.cached_property
    def _finite(self) -> list[float]:
        losses = self._losses if isinstance(self._losses, list) else self._losses.tolist()
        return [float(loss) for loss in losses if math.isfinite(loss)] or [math.nan]

    @property
    def mean(self) -> float:
        return math.fsum(loss / len(self._finite) for loss in self._finite)

    @property
    def best(self) -> float:
        return self._best(self._finite)

    @property
    def std(self) -> float:
        mean = self.mean
        return math.hypot(*(loss - mean for loss in self._finite)) / math.sqrt(len(self._finite))

    @property
    def directions(self) -> int:
        return int(self._kept)

    def __repr__(self) -> str:
        numbers = (f"{name}={getattr(self, name):g}" for name in ("mean", "best", "std"))
        return f"Stats({', '.join(numbers)}, directions={self.directions})"


class Health:
    """Looks at the steps whose losses are on the host. It gives each of its warnings once."""

    def __init__(self) -> None:
        self.is_silent = False
        self._warned: set[str] = set()
        self._steps = self._ties = self._pairs = self._high = 0
        self._first, self._scale = math.nan, 0.0

    def see(self, losses: Tensor, mean: Tensor, kept: Tensor, maximize: bool) -> None:
        if self.is_silent or not losses.is_cpu:
            return
        if not kept.item():
            return self._warn(
                "empty",
                "this step kept no direction, and so changed nothing: its losses are not finite, or"
                " so large that the estimate would overflow, or method='forward' lost its baseline."
                " Mend the objective, or lower lr and sigma.",
            )
        self._steps += 1
        self._see_level(-mean.item() if maximize else mean.item(), losses)
        if self._steps in range(_JUDGED_STEPS.stop):
            self._see_ties(losses.tolist())

    def _see_level(self, level: float, losses: Tensor) -> None:
        if not self._scale:
            self._first = level
        is_high = level - self._first > _DIVERGED[0] * self._scale
        if not is_high and (self._steps <= _FIRST_STEPS or not self._scale):
            self._scale = max(self._scale, *map(abs, filter(math.isfinite, losses.tolist())))
        self._high = self._high + 1 if is_high else 0
        if self._high == _DIVERGED[1]:
            self._warn(
                "diverged",
                f"the run has diverged: its mean loss is worse by {level - self._first:.3g} than at"
                f" the start, when no loss was larger than {self._scale:.3g}. Lower lr.",
            )

    def _see_ties(self, losses: list[float]) -> None:
        self._ties += sum(map(operator.eq, losses, losses[1:]))
        self._pairs += len(losses) - 1
        if self._steps in _JUDGED_STEPS and self._ties > _TIED_SHARE * self._pairs:
            self._warn(
                "ties",
                f"in {self._steps} steps the members' losses have nearly always tied, so there is"
                " next to nothing to learn from. Raise sigma until they differ.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
