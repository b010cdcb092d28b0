"""The course of an update for the strategies that adapt one sigma for each element.

One kernel pass gives two sums over the directions. The rest is elementwise, in operations that each
round once, and norms in a fixed order. So the number of threads changes no bit.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._base import checks, torch_private
from zogx._kernels.operators import compute_dtype, mark_written
from zogx._search import shaping
from zogx._search.directions import Directions
from zogx._search.options import Options
from zogx._update.updater import Settings, State, Step, Update, Updater

_SUMMED_AT_ONCE = 4096  # torch gives a row of so many to one thread
_SUMMED_IN_PYTHON = 64
Coefficients = tuple[list[float], list[float]]


class Part:
    """A group's parameters of one device and dtype, with their state, as flat vectors."""

    first: Tensor  # the sum of a[k] * z[k]
    second: Tensor  # the sum of b[k] * z[k]**2

    def __init__(self, settings: Settings, state: State, directions: Directions) -> None:
        self.settings, self._state, self._directions = settings, state, directions
        self.params: list[Tensor] = []
        self.leaves: list[int] = []
        self.after: dict[str, Tensor] = {}  # the new state
        self.blocked: Tensor | None = None  # the elements whose move a bound has cut short
        self.moved: Tensor  # the parameters' new values

    def __getitem__(self, name: str) -> Tensor:
        """It may be the state's own memory, and must not be written to."""
        return self._joined([self._state[param][name] for param in self.params])

    @functools.cached_property
    def _is_one_vector(self) -> bool:
        return len(self.params) == 1 and self.params[0].ndim == 1

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0] if self._is_one_vector else torch_private.join_dense(tensors)

    def views(self, flat: Tensor) -> Sequence[Tensor]:
        return [flat] if self._is_one_vector else torch_private.split_dense(flat, self.params)

    def reduce(self, coefficients: Coefficients) -> None:
        size, like = sum(map(Tensor.numel, self.params)), self._state[self.params[0]]["sigma"]
        self.first, self.second = like.new_empty(size), like.new_empty(size)
        out = self.views(self.first), self.views(self.second)
        self._directions.write_both_sums(out, self.leaves, coefficients)

    def move(self, change: Tensor) -> None:
        """A half type carries what its rounding has lost over to the next step."""
        x = self._joined([param.detach() for param in self.params])
        is_half = x.dtype != change.dtype
        exact = x + (change + self["remainder"] if is_half else change)
        self.moved = exact.to(x.dtype) if is_half else exact
        if is_half:
            self.after["remainder"] = (exact - self.moved).nan_to_num(0, 0, 0)
        if self.leaves[0] in self._directions.bounds:
            free = self.moved.clone()
            for view, leaf in zip(self.views(self.moved), self.leaves):
                self._directions.bounds[leaf].clip(view)
            self.blocked = free != self.moved

    def scale_sigma(self, factor: Tensor) -> None:
        """Within limits at which neither it nor its square leaves the dtype's range."""
        least, largest = torch.finfo(factor.dtype).tiny, torch.finfo(self.params[0].dtype).max
        self.after["sigma"] = (self["sigma"] * factor).clamp_(math.sqrt(least), math.sqrt(largest))


def squared_norm(*vectors: Tensor) -> float:
    total = 0.0
    for vector in vectors:
        if len(vector) <= _SUMMED_IN_PYTHON:
            total += math.fsum([x * x for x in vector.tolist()])
            continue
        terms = vector.double().square()
        while len(terms) > _SUMMED_AT_ONCE:
            terms = torch.nn.functional.pad(terms, (0, -len(terms) % _SUMMED_AT_ONCE))
            terms = terms.view(-1, _SUMMED_AT_ONCE).sum(1)
        total += terms.sum().item()
    return total


def by_ranking(losses: list[float], values: Sequence[float]) -> list[float]:
    """Gives the best member the first value, and so on. Members that tie share theirs equally."""
    order, found, done = sorted(range(len(losses)), key=losses.__getitem__), list(values), 0
    if len(set(losses)) == len(losses):
        for member, value in zip(order, values):
            found[member] = value
        return found
    for _, run in itertools.groupby(order, losses.__getitem__):
        tied = list(run)
        share = math.fsum(values[done : done + len(tied)]) / len(tied)
        for member in tied:
            found[member] = share
        done += len(tied)
    return found


class Strategy(Updater):
    """A subclass gives the two sums' coefficients, and makes the new state from those sums."""

    method: str
    vectors: tuple[str, ...] = ()  # its state beside sigma, which starts at zero

    def __init__(self) -> None:
        self._first_sigmas: list[Any] = []

    def coefficients(self, losses: list[float]) -> Coefficients:
        """For each direction that is kept, from its members' finite losses."""
        raise NotImplementedError

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        """Calls `move` and `scale_sigma` of each part, and puts its vectors into `after`."""
        raise NotImplementedError

    def check(self, group: Settings) -> None:
        sigma = group["sigma"]
        if not isinstance(sigma, Tensor):
            checks.setting("sigma", sigma, or_zero=False)
            return
        _check_sigma("sigma", sigma)
        for param in group.get("params", ()):
            if isinstance(param, Tensor) and param.requires_grad:
                checks.broadcasts("sigma", sigma, param)

    def sigma(self, group: Settings) -> float:
        return 1.0

    def start_over(self) -> None:
        self._first_sigmas = []

    def sigmas(self, param_groups: Sequence[Settings], state: State) -> dict[int, Tensor]:
        self._first_sigmas = self._first_sigmas or [group["sigma"] for group in param_groups]
        found, leaves = {}, itertools.count()
        for group, first in zip(param_groups, self._first_sigmas):
            if (now := group["sigma"]) is not first and (isinstance(now, Tensor) or now != first):
                raise ValueError(
                    f"{self.name} adapts sigma itself, so a group's 'sigma' is only its first"
                    " value; to change it, write to optimizer.state[p]['sigma']"
                )
            for param, leaf in zip(group["params"], leaves):
                if param.requires_grad:
                    found[leaf] = self._filled(state[param], param, first)["sigma"]
        return found

    def _filled(self, own: dict[str, Any], param: Tensor, first_sigma: Any) -> dict[str, Any]:
        """It follows its parameter to another device or dtype."""
        dtype, device = compute_dtype(param), param.device
        for name in ("sigma", *self.vectors, *(["remainder"] * (dtype != param.dtype))):
            old = own.get(name)
            if name == "sigma" and old is not None and not isinstance(old, Tensor):
                first_sigma, old = checks.setting("sigma", old, or_zero=False), None
            if old is not None and old.shape != param.shape:
                raise ValueError(
                    f"{name} has shape {list(old.shape)}, and its parameter {list(param.shape)};"
                    " give it that shape, or make a new optimizer"
                )
            if old is None or (old.dtype, old.device) != (dtype, device) or not old.is_contiguous():
                value = (first_sigma if name == "sigma" else 0) if old is None else old
                with torch.inference_mode(False), torch.no_grad():
                    own[name] = torch.empty(param.shape, dtype=dtype, device=device)
                    own[name][...] = value.to(device) if isinstance(value, Tensor) else float(value)
        own.setdefault("step", 0)
        return own

    def prepare(self, step: Step) -> Update:
        for settings in step.settings:
            self.check({**settings, "sigma": 1.0})
        return _AdaptiveUpdate(self, step)


def _check_sigma(name: str, sigma: Tensor) -> None:
    if sigma.is_complex() or not ((sigma > 0) & sigma.isfinite()).all():
        raise ValueError(f"{name} is {sigma!r:.60}; each element must be finite and above 0")


class _AdaptiveUpdate(Update):
    def __init__(self, strategy: Strategy, step: Step) -> None:
        self._strategy, self._step = strategy, step
        parts: dict[tuple[int, torch.device, torch.dtype], Part] = {}
        for number, (group, settings) in enumerate(zip(step.groups, step.settings)):
            for param, leaf in zip(group.params, group.leaves):
                if (key := (number, param.device, param.dtype)) not in parts:
                    parts[key] = Part(settings, step.state, step.directions)
                parts[key].params.append(param)
                parts[key].leaves.append(leaf)
        self._parts = list(parts.values())
        self._writes: tuple[list[Tensor], list[Tensor]] = [], []

    def settings(self) -> list[dict[str, Any]]:
        def numbers(group: Mapping[str, Any]) -> dict[str, Any]:
            return {name: x for name, x in sorted(group.items()) if isinstance(x, (int, float))}

        return list(map(numbers, self._step.settings))

    def weigh(self, losses: Tensor, options: Options) -> shaping.Weighed:
        weighed, sides = shaping.weigh(losses, options, math.inf), options.estimator.sides
        values = [-x if options.maximize else x for x in losses.tolist()]
        self._kept: Sequence[int] = range(options.num_samples)
        if not all(map(math.isfinite, values)):
            worst = max(filter(math.isfinite, values), default=math.nan)
            if options.nonfinite == "worst":
                values = [x if math.isfinite(x) else worst for x in values]
            points = [values[k * sides : (k + 1) * sides] for k in self._kept]
            self._kept = [k for k in self._kept if all(map(math.isfinite, points[k]))]
            values = [x for k in self._kept for x in points[k]]
        self._losses, self._count = values, options.num_samples
        # A ranking needs two members.
        return weighed if len(values) > 1 else weighed._replace(kept=weighed.kept * 0)

    def take(self, weighed: shaping.Weighed) -> None:
        if not weighed.kept:
            return
        own = every = self._strategy.coefficients(self._losses)
        if len(self._kept) < self._count:
            a, b = (dict(zip(self._kept, values)) for values in own)
            every = (
                [a.get(k, 0.0) for k in range(self._count)],
                [b.get(k, 0.0) for k in range(self._count)],
            )
        for part in self._parts:
            part.reduce(every)
        state, (targets, values) = self._step.state, self._writes
        step = 1 + max(state[param]["step"] for part in self._parts for param in part.params)
        self._strategy.advance(self._parts, own, step)
        for part in self._parts:
            targets += part.params
            values += part.views(part.moved)
            for name, flat in part.after.items():
                targets += [state[param][name] for param in part.params]
                values += part.views(flat)

    def apply(self) -> None:
        if self._writes[0]:
            with torch.inference_mode():  # which may write to any tensor
                torch_private.copy_all(*self._writes)
            for part in self._parts:
                mark_written(part.params)
                for param in part.params:
                    self._step.state[param]["step"] += 1
            torch.clear_autocast_cache()
