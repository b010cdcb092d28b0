"""A step's statistics, and the warnings for a run that is going nowhere."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from zogx._utils import shards
from zogx.directions import Group
from zogx.optim.inputs import ParamGroups, Weighed

_FIRST_STEPS = 10  # these steps show how large the losses are to begin with
_DIVERGED_RISE = 4  # the mean loss's rise above the first one, in units of that size
_DIVERGED_STEPS = 3  # on end
_JUDGED_STEPS = range(20, 100)  # later on, ties may only mean that the problem is solved
_TIED_SHARE = 0.95
_SAMPLED = 256  # about so many elements of each tensor are compared with sigma
_STEPS_BETWEEN_WAITS = 20  # for losses that are on a GPU


class Stats:
    """Describes one step. Reading it waits for a GPU, if the losses are on one.

    Attributes:
        mean, best, std: Of the finite losses, or NaN if there is none.
        directions: How many were kept.
    """

    def __init__(self, weighed: Weighed, maximize: bool) -> None:
        self._kept, self._losses = weighed.summary, weighed.losses
        self._best = max if maximize else min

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
        return int(self._kept.flatten()[0])

    def __repr__(self) -> str:
        numbers = (f"{name}={getattr(self, name):g}" for name in ("mean", "best", "std"))
        return f"Stats({', '.join(numbers)}, directions={self.directions})"


class Diagnostics:
    """Warns of settings and losses that suggest a mistake, once for each kind of mistake."""

    def __init__(self) -> None:
        self._checked_sigma = math.inf  # or 0, once it has warned
        self._warned: set[str] = set()
        self._unread: list[Tensor] = []  # summaries
        self._seen = 0  # steps, whether or not their losses have been read
        self._steps = 0  # those that were read, and kept a direction
        self._ties = 0.0  # the sum of the steps' shares of tied members
        self._first = math.nan  # the first step's mean loss
        self._scale = 0.0  # the size of the largest loss in the first steps
        self._high = 0  # steps on end whose mean loss was far above the first

    def check_sigma(
        self, param_groups: ParamGroups, dtypes: Mapping[Tensor, torch.dtype], on_gpu: bool
    ) -> None:
        """Warns if sigma rounds away. It checks at first, and whenever sigma has halved.

        `dtypes` has what any parameters are cast to. It does nothing unless `on_gpu` says where
        they are, so that the caller chooses when to wait for a GPU.
        """
        groups = [g for g in param_groups if "sigma" in g and not getattr(g["sigma"], "ndim", 0)]
        least = min([float(group["sigma"]) for group in groups], default=math.inf)
        if not least < self._checked_sigma / 2:
            return
        pairs = [(p, float(g["sigma"])) for g in groups for p in g["params"] if p.requires_grad]
        if any(param.is_cuda for param, _ in pairs) == on_gpu:
            self._checked_sigma = least
            autocast = {
                param: torch.get_autocast_dtype(param.device.type)
                for param, _ in pairs
                if param.dtype == torch.float32 and torch.is_autocast_enabled(param.device.type)
            }
            if problem := _too_small_sigma(pairs, {**autocast, **dtypes}):
                self._checked_sigma = 0
                self._warn("sigma", problem)

    def gradients(self, groups: list[Group]) -> list[tuple[Tensor, Tensor | None]]:
        """Returns each parameter with its gradient in the first steps, for `check_backward`."""
        is_due = self._seen < _FIRST_STEPS
        return [(p, p.grad) for group in groups for p in group.params] if is_due else []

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

    def check_losses(self, summary: Tensor, maximize: bool) -> None:
        """Warns of ties and divergence. Summaries on a GPU are read in batches, some steps late."""
        self._seen += 1
        self._unread.append(summary)
        if (is_cpu := summary.is_cpu) or len(self._unread) == _STEPS_BETWEEN_WAITS:
            unread, self._unread = self._unread, []
            if not is_cpu:  # one copy for all of them
                unread = list(torch.stack([row.to(summary.device) for row in unread]).cpu())
            for kept, mean, largest, ties in map(Tensor.tolist, unread):
                self._check_step(kept, -mean if maximize else mean, largest, ties)

    def _check_step(self, kept: float, level: float, largest: float, ties: float) -> None:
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
        self._ties += ties
        if self._steps in _JUDGED_STEPS and self._ties > _TIED_SHARE * self._steps:
            self._warn(
                "ties",
                f"in {self._steps} steps the members' losses have nearly always tied, so there is"
                " next to nothing to learn from. Raise sigma until they differ.",
            )

    def _check_divergence(self, level: float, largest: float) -> None:
        if not self._scale:
            self._first = level
        is_high = level - self._first > _DIVERGED_RISE * self._scale
        if not is_high and (self._steps <= _FIRST_STEPS or not self._scale):
            self._scale = max(self._scale, largest)
        self._high = self._high + 1 if is_high else 0
        if self._high == _DIVERGED_STEPS:
            self._warn(
                "diverged",
                f"the run has diverged: its mean loss is worse by {level - self._first:.3g} than at"
                f" the start, when no loss was larger than {self._scale:.3g}. Lower lr.",
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _too_small_sigma(
    perturbed: Iterable[tuple[Tensor, float]], dtypes: Mapping[Tensor, torch.dtype]
) -> str | None:
    """Returns a warning if most of the perturbation is lost to rounding.

    It takes each tensor with its sigma, and the dtypes that any of them are cast to.
    """
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    parts = [
        (shards.local(tensor).detach(), sigma, coarsest(tensor, dtypes))
        for tensor, sigma in perturbed
    ]
    parts = [part for part in parts if part[0].numel()]
    lost = [part[0].numel() * _share_lost(*part) for part in parts]
    if 2 * sum(lost) <= sum(part[0].numel() for part in parts):
        return None
    _, sigma, dtype = parts[lost.index(max(lost))]
    return (
        f"sigma={sigma:g} is below the resolution of these {dtype} values, so most"
        " of the perturbation rounds away. Raise sigma, or use a wider dtype."
    )


def coarsest(tensor: Tensor, dtypes: Mapping[Tensor, torch.dtype]) -> torch.dtype:
    """Returns the coarser of a tensor's own dtype and the one that it is cast to."""
    cast = dtypes.get(tensor, tensor.dtype)
    return max(tensor.dtype, cast, key=lambda dtype: torch.finfo(dtype).eps)


def _share_lost(tensor: Tensor, sigma: float, dtype: torch.dtype) -> float:
    """Estimates, from a sample, the fraction of elements that adding sigma leaves unchanged."""
    for axis in range(tensor.ndim):
        step = min(tensor.numel() // _SAMPLED, tensor.shape[axis])
        if step > 1:
            tensor = tensor[(slice(None),) * axis + (slice(None, None, step),)]
    size = tensor.abs().cpu().to(dtype).double()
    return float((((size + sigma).to(dtype) == size) & size.isfinite()).double().mean())
