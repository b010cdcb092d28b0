"""What evolution strategies share: they rank their members, and keep a sigma for each element.

One kernel pass gives two sums over the directions. The rest is elementwise, in operations that each
round once, and norms in a fixed order. So the number of threads changes no bit.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, shards, torch_private
from zogx.directions import Bounds, Directions, Group, Options
from zogx.kernels import compute_dtype, mark_written
from zogx.optim import shaping
from zogx.optim.algorithm import Algorithm, Settings, State, Step, Update
from zogx.optim.optimizer import Optimizer, refuse_keywords, with_shared_keywords
from zogx.optim.parameters import materialised, tensors_of

REFUSED = {
    "method": "the algorithm fixes its members",
    "shaping": "it always ranks the losses",
    "top": "it has weights of its own for the better members",
    "low_rank": "a sigma for each element needs noise for each element",
    "log": "replay knows only SGD and Adam, so save state dicts",
}
LARGEST_EXPONENT = 40.0  # of one step's factor for sigma, which float32 then still holds
_SUMMED_AT_ONCE = 4096  # torch sums a row of this length on one thread
_SUMMED_IN_PYTHON = 64  # up to this length, that is faster than torch
Coefficients = tuple[list[float], list[float]]


class Part:
    """A group's parameters of one device and dtype, with their state, as flat vectors."""

    first: Tensor  # the sum of a[k] * z[k]
    second: Tensor  # the sum of b[k] * z[k]**2
    coefficients: Coefficients  # a and b, with 0 for a direction that is left out

    def __init__(self, settings: Settings, state: State, directions: Directions) -> None:
        self.settings, self._state, self.directions = settings, state, directions
        self.params: list[Tensor] = []
        self.leaves: list[int] = []
        self.after: dict[str, Tensor] = {}  # the new state
        self.blocked: Tensor | None = None  # the elements whose move a bound has cut short
        self.moved: Tensor  # the parameters' new values

    def __getitem__(self, name: str) -> Tensor:
        """Returns a vector of the state. It may be the state's memory, so do not write to it."""
        return self._joined([self._state[param][name] for param in self.params])

    @functools.cached_property
    def _is_one_vector(self) -> bool:
        return len(self.params) == 1 and self.params[0].ndim == 1

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0] if self._is_one_vector else torch_private.join_dense(tensors)

    def views(self, flat: Tensor) -> Sequence[Tensor]:
        return [flat] if self._is_one_vector else torch_private.split_dense(flat, self.params)

    def reduce(self, coefficients: Coefficients) -> None:
        """Computes `first`, the sum of a[k] z[k], and `second`, the sum of b[k] z[k]**2."""
        size, like = sum(map(Tensor.numel, self.params)), self._state[self.params[0]]["sigma"]
        self.first, self.second = like.new_empty(size), like.new_empty(size)
        self.coefficients = coefficients
        out = self.views(self.first), self.views(self.second)
        self.directions.write_both_sums(out, self.leaves, coefficients)

    def move(self, change: Tensor) -> None:
        """Adds to the parameters. A half type keeps what it rounds off for the next step."""
        x = self._joined([param.detach() for param in self.params])
        is_half = x.dtype != change.dtype
        exact = x + (change + self["remainder"] if is_half else change)
        self.moved = exact.to(x.dtype) if is_half else exact
        if is_half:
            self.after["remainder"] = (exact - self.moved).nan_to_num(0, 0, 0)
        if self.leaves[0] in self.directions.bounds:
            free = self.moved.clone()
            for view, leaf in zip(self.views(self.moved), self.leaves):
                self.directions.bounds[leaf].clip(view)
            self.blocked = free != self.moved
        if x.dtype == torch.float16 and (self.moved.isinf() & x.isfinite()).any():
            raise ValueError(
                "this step would take a float16 parameter past 65,504. Nothing has changed. Use"
                " float32 or bfloat16, or give bounds."
            )

    def scale_sigma(self, factor: Tensor) -> None:
        """Multiplies sigma, within limits at which its square stays in the dtype's range."""
        least, largest = torch.finfo(factor.dtype).tiny, torch.finfo(self.params[0].dtype).max
        self.after["sigma"] = (self["sigma"] * factor).clamp_(math.sqrt(least), math.sqrt(largest))


def size_of(parts: list[Part]) -> int:
    """Returns the number of trained elements, and at least 1."""
    return max(sum(part.first.numel() for part in parts), 1)


def default_members(size: int) -> int:
    """Returns CMA-ES's usual population for so many elements."""
    return 4 + int(3 * math.log(max(size, 1)))


@functools.lru_cache(16)
def log_weights(count: int, middle: float) -> list[float]:
    """Returns weights for the ranks i that fall as ln(middle) - ln(i) to zero, and add up to 1."""
    weights = [max(math.log(middle) - math.log(i), 0.0) for i in range(1, count + 1)]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def dot(a: Tensor, b: Tensor) -> float:
    """Returns a dot product in float64, summed in an order that no number of threads changes."""
    if len(a) <= _SUMMED_IN_PYTHON:
        return math.fsum(map(operator.mul, a.tolist(), b.tolist()))
    return dot_on_device(a, b).item()


def dot_on_device(a: Tensor, b: Tensor) -> Tensor:
    """Returns such a dot product as a tensor, and so does not wait for a GPU."""
    terms = a.double() * b
    while len(terms) > _SUMMED_AT_ONCE:
        terms = torch.nn.functional.pad(terms, (0, -len(terms) % _SUMMED_AT_ONCE))
        terms = terms.view(-1, _SUMMED_AT_ONCE).sum(1)
    return terms.sum()


def squared_norm(*vectors: Tensor) -> float:
    total = 0.0
    for vector in vectors:  # not `sum`, whose rounding depends on Python's version
        total += dot(vector, vector)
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


class Strategy(Algorithm):
    """Base class of evolution strategies, which update from two weighted sums of the noise."""

    method: str  # "antithetic" if the members come in mirrored pairs, and else "naive"
    vectors: tuple[str, ...] = ()  # the state's tensors other than sigma; they start at zero
    optional_state = ("remainder",)  # of half types

    def __init__(self) -> None:
        self._first_sigmas: list[Any] = []

    @staticmethod
    def defaults(size: int) -> dict[str, Any]:
        """Returns the settings of a group that follow from the number of trained elements."""
        return {}

    def coefficients(self, losses: Tensor) -> Coefficients:
        """Returns each kept direction's a[k] and b[k] for `Part.reduce`, from the finite losses."""
        raise NotImplementedError

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        """Moves each part and scales its sigma, and puts its new state vectors into `after`."""
        raise NotImplementedError

    def settings(self, group: Settings) -> dict[str, Any]:
        return {}

    def check(self, group: Settings) -> None:
        super().check(group)
        sigma = group["sigma"]
        if not isinstance(sigma, Tensor):
            checks.setting("sigma", sigma, or_zero=False)
            return
        if sigma.is_complex() or not ((sigma > 0) & sigma.isfinite()).all():
            raise ValueError(f"sigma is {sigma!r:.60}; each element must be finite and above 0")
        for param in group.get("params", ()):
            if isinstance(param, Tensor) and param.requires_grad:
                checks.broadcasts("sigma", sigma, param)

    def sigma(self, group: Settings) -> float:
        return 1.0  # each element's own is in the state

    def state_names(self, group: Settings) -> Sequence[str]:
        return "sigma", *self.vectors

    def reset(self) -> None:
        self._first_sigmas = []

    def initialize(self, param_groups: Sequence[Settings], state: State) -> None:
        self._first_sigmas = self._first_sigmas or [group["sigma"] for group in param_groups]
        for group, first in zip(param_groups, self._first_sigmas):
            now = group["sigma"]
            if now is not first and (
                isinstance(now, Tensor) or isinstance(first, Tensor) or now != first
            ):
                raise ValueError(
                    f"{self.name} adapts sigma itself, so a group's 'sigma' is only its first"
                    " value; to change it, write to optimizer.state[p]['sigma']"
                )
            for param in group["params"]:
                if param.requires_grad:
                    _fill(state[param], param, self.state_names(group), first)

    def distribution(
        self,
        param_groups: Sequence[Settings],
        groups: Sequence[Group],
        state: State,
        options: Options,
        seed: int,
        bounds: Mapping[int, Bounds],
    ) -> Directions:
        sigmas = {leaf: state[p]["sigma"] for g in groups for p, leaf in zip(g.params, g.leaves)}
        source = options.estimator, seed, options.distribution
        return Directions(*source, sigmas=sigmas, bounds=bounds)

    def update(self, step: Step) -> Update:
        return StrategyUpdate(self, step)


def _fill(own: dict[str, Any], param: Tensor, names: Sequence[str], first_sigma: Any) -> None:
    """Creates a parameter's state, or moves it to the parameter's present device and dtype."""
    dtype, device = compute_dtype(param), param.device
    for name in (*names, *(["remainder"] * (dtype != param.dtype))):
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


class StrategyUpdate(Update):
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

    def compute(self, losses: Tensor, options: Options) -> shaping.Weighed:
        weighed, count = shaping.unweighed(losses, options), options.num_samples
        values, finite = (
            -losses.double() if options.maximize else losses.double(),
            weighed.kept.item(),
        )
        kept: Sequence[int] = range(count)
        if 0 < finite < len(values):
            is_finite = values.isfinite()
            if options.nonfinite == "worst":
                values = values.where(is_finite, values[is_finite].max())
            else:
                is_kept = is_finite.view(count, -1).all(1)
                kept = is_kept.nonzero()[:, 0].tolist()
                values = values.reshape(count, -1)[is_kept].flatten()
        if len(values) < 2 or not finite:  # a ranking needs two members
            return weighed._replace(kept=weighed.kept * 0)

        own = every = self._strategy.coefficients(values)
        if len(kept) < count:
            a, b = (dict(zip(kept, coefficients)) for coefficients in own)
            every = [a.get(k, 0.0) for k in range(count)], [b.get(k, 0.0) for k in range(count)]
        self._advance(own, every)
        return weighed._replace(kept=weighed.kept.new_full((), len(kept)))

    def _advance(self, own: Coefficients, every: Coefficients) -> None:
        """Computes the new state. `own` covers the directions that are kept, and `every` all."""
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


class StrategyOptimizer(Optimizer):
    """The optimizer of a `Strategy`. One with more settings has a constructor of its own."""

    _algorithm: type[Strategy]

    @with_shared_keywords(but=REFUSED)
    def __init__(
        self,
        params: Iterable[Any],
        *,
        sigma: float | Tensor,
        num_samples: int | None = None,
        **keywords: Any,
    ) -> None:
        self._set_up(params, {"sigma": sigma}, num_samples, keywords)

    def _set_up(
        self, params: Any, defaults: Settings, num_samples: int | None, keywords: dict[str, Any]
    ) -> None:
        """Refuses what no strategy takes, chooses the number of members, and constructs."""
        refuse_keywords(self, keywords, REFUSED)
        if keywords.get("distribution") == "rademacher":
            raise ValueError(
                "distribution is 'rademacher', whose squares are all 1 and cannot adapt sigma;"
                " choose 'normal' or 'uniform'"
            )
        params, method = materialised(params), self._algorithm.method
        shards.refuse(tensors_of(params), type(self).__name__, "use SGD, Adam or ZeroOrder")
        size = sum(param.numel() for param in tensors_of(params) if param.requires_grad)
        if num_samples is None:
            num_samples = default_members(size) // (1 if method == "naive" else 2)
        checks.integer("num_samples", num_samples, 2 if method == "naive" else 1, bits=24)
        keywords |= {"num_samples": num_samples, "method": method, "shaping": "rank"}
        super().__init__(params, {**defaults, **self._algorithm.defaults(size)}, **keywords)
