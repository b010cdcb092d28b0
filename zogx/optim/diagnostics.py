"""A step's statistics, and the warnings for a run that is going nowhere."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zogx._utils import signals, torch_private
from zogx._utils.resolution import ResolutionCheck
from zogx.optim.parameters import ParamGroups
from zogx.population.evaluator import Draw, Evaluator

_FIRST_STEPS = 10  # which show how large the losses are to begin with
_DIVERGED = 4, 3  # so many times that above the first mean, for so many steps on end
_JUDGED_STEPS = range(20, 100)  # later on, ties may only mean that the problem is solved
_TIED_SHARE = 0.95
_STEPS_BETWEEN_WAITS = 20  # for losses that are on a GPU


class Stats:
    """Describes one step. Reading it waits for a GPU, if the losses are on one.

    Attributes:
        mean, best, std: Of the finite losses, or NaN if there is none.
        directions: How many were kept.
    """

    def __init__(self, losses: Tensor, kept: Tensor, maximize: bool) -> None:
        self._kept, self._best = kept, max if maximize else min
        self._losses = losses.clone()

    @functools.cached_property
    def _finite(self) -> list[float]:
        return list(filter(math.isfinite, self._losses.tolist())) or [math.nan]

    @property
    def mean(self) -> float:
        count = len(self._finite)
        return math.fsum([loss / count for loss in self._finite])

    @property
    def best(self) -> float:
        return float(self._best(self._finite))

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


def summarise(losses: Tensor, kept: Tensor, mean: Tensor, in_full: bool) -> Tensor:
    """Returns the few numbers that the host needs of a step, on the device of its losses.

    They are the count of kept directions and the mean loss. In full, they go on with the size of
    the largest finite loss, and the share of the members that tie with the next one.
    """
    numbers = [kept, mean]
    if in_full:
        losses = losses.double()
        numbers.append(losses.nan_to_num(0, 0, 0).abs_().max())
        numbers.append((losses[1:] == losses[:-1]).mean(dtype=torch.float64))
    return torch.stack(numbers)


class Diagnostics:
    """Warns of settings and losses that suggest a mistake, once for each kind."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._resolution = evaluator, ResolutionCheck()
        self._autocast: torch.dtype | None = None  # that the members were seen to run under
        self._is_autocast_checked = False
        self._warned: set[str] = set()
        self._unread: list[Tensor] = []  # summaries
        self._seen = 0  # steps, whether or not their losses have been read
        self._steps = self._high = 0
        self._ties = 0.0  # the sum of the steps' shares
        self._first, self._scale = math.nan, 0.0

    def check_sigma(self, param_groups: ParamGroups, on_gpu: bool) -> None:
        """Warns if sigma rounds away. It looks only if `on_gpu` says where the parameters are."""
        if not self._seen:
            self._note_autocast()
        is_new = bool(self._autocast) and not self._is_autocast_checked
        if is_new and self._resolution.is_due(0):  # unless it has warned already
            self._resolution, self._is_autocast_checked = ResolutionCheck(), True
        scalar = [g for g in param_groups if "sigma" in g and not getattr(g["sigma"], "ndim", 0)]
        if scalar and self._resolution.is_due(min([float(group["sigma"]) for group in scalar])):
            pairs = [(p, float(group["sigma"])) for group in scalar for p in group["params"]]
            pairs = [pair for pair in pairs if pair[0].requires_grad]
            cast = {
                p: self._autocast for p, _ in pairs if self._autocast and p.dtype == torch.float32
            }
            if is_new or any(param.is_cuda for param, _ in pairs) == on_gpu:
                self._resolution(pairs, cast | self._evaluator.dtypes)

    @signals.defers_interrupts
    def _note_autocast(self, *_: object) -> None:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                self._autocast = torch.get_autocast_dtype(kind)

    def watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps the closure in the first step, to see whether it turns autocast on."""
        return closure if self._seen else lambda: self._noting_autocast(closure)

    def gradients(self, draw: Draw) -> list[tuple[Tensor, Tensor | None]]:
        """Returns each parameter with its gradient in the first steps, for `check_backward`."""
        is_due = self._seen < _FIRST_STEPS
        return [(p, p.grad) for group in draw.groups for p in group.params] if is_due else []

    def check_backward(self, before: list[tuple[Tensor, Tensor | None]]) -> None:
        """Warns if the closure has made a gradient since `gradients` was called."""
        if any(param.grad is not None and param.grad is not grad for param, grad in before):
            self._warn(
                "backward",
                "the closure called backward(), which zogx does not need: that costs a backward"
                " pass for each member, and memory for the gradients. Only return the loss. In"
                " Lightning, add zogx.integrations.lightning.ForwardOnly to the module's bases,"
                " or set automatic_optimization = False and call step(closure) yourself.",
            )

    def _noting_autocast(self, closure: Callable[[], Any]) -> Any:
        """Notes the dtype of any autocast that the closure turns on, when it calls a module."""

        def run() -> Any:
            with torch_private.before_module_calls(self._note_autocast):
                return signals.allow_interrupts(closure)

        return signals.defer_interrupts(run)

    @property
    def needs_full_summary(self) -> bool:
        return self._steps < _JUDGED_STEPS.stop or not self._scale

    def check_losses(self, summary: Tensor, maximize: bool) -> None:
        """Warns of ties and divergence. Summaries on a GPU are read in batches, some steps late."""
        self._seen += 1
        self._unread.append(summary)
        if summary.is_cpu or len(self._unread) == _STEPS_BETWEEN_WAITS:
            unread, self._unread = self._unread, []
            if not summary.is_cpu:  # one copy for all of them
                unread = list(torch.stack([row.to(summary.device) for row in unread]).cpu())
            for kept, mean, *rest in map(Tensor.tolist, unread):
                self._check_step(kept, -mean if maximize else mean, *rest)

    def _check_step(self, kept: float, level: float, largest: float = 0, ties: float = 0) -> None:
        """Checks one step. `level` is its mean loss, with the sign that makes less better."""
        if not kept:
            return self._warn(
                "empty",
                "a step kept no direction, and so changed nothing: its losses are not finite, or"
                " so large that the estimate would overflow, or method='forward' lost its baseline."
                " Mend the objective, or lower lr and sigma.",
            )
        self._steps += 1
        self._check_divergence(level, largest)
        if self._steps < _JUDGED_STEPS.stop:
            self._check_ties(ties)

    def _check_divergence(self, level: float, largest: float) -> None:
        if not self._scale:
            self._first = level
        is_high = level - self._first > _DIVERGED[0] * self._scale
        if not is_high and (self._steps <= _FIRST_STEPS or not self._scale):
            self._scale = max(self._scale, largest)
        self._high = self._high + 1 if is_high else 0
        if self._high == _DIVERGED[1]:
            self._warn(
                "diverged",
                f"the run has diverged: its mean loss is worse by {level - self._first:.3g} than at"
                f" the start, when no loss was larger than {self._scale:.3g}. Lower lr.",
            )

    def _check_ties(self, share: float) -> None:
        self._ties += share
        if self._steps in _JUDGED_STEPS and self._ties > _TIED_SHARE * self._steps:
            self._warn(
                "ties",
                f"in {self._steps} steps the members' losses have nearly always tied, so there is"
                " next to nothing to learn from. Raise sigma until they differ.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
