"""Minimises a function of one vector, with restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._algorithms.pgpe import PGPE
from zogx._algorithms.sep_cma import SepCMA
from zogx._algorithms.snes import SNES
from zogx._base import checks
from zogx._kernels.noise import draw_seed
from zogx._optim import losses
from zogx._optim.optimizer import Optimizer, silence
from zogx._optim.strategy import default_members
from zogx._search.bounds import Bounds
from zogx._search.bounds import checked as checked_bounds

_GROWTH = 1.25  # of the population at a restart; doubling leaves room for too few of them
_SIGMA_PER_SPEED = 15  # the length of PGPE's sigma, in its longest steps


@dataclasses.dataclass
class Result:
    """What `minimize` has found, under SciPy's names."""

    x: Any
    fun: float
    nfev: int
    nit: int
    message: str


def minimize(
    fn: Callable[[Any], Any],
    x0: Any,
    sigma: Any,
    *,
    method: str = "sep-cma",
    bounds: tuple[Any, Any] | None = None,
    max_evaluations: int | None = None,
    target: float | None = None,
    vectorized: bool = False,
    seed: int | None = None,
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Searches for the point at which ``fn`` is least, from its values alone.

    When the search has collapsed or stalled, it starts again with a larger population. A value
    that is NaN, infinite or None counts as the worst.

    Args:
        fn: Takes a point like ``x0``, and returns a number. A list becomes a NumPy array.
        x0: Where to start.
        sigma: The first steps' size, as a number or for each element. About a quarter of the range
            in which you expect the minimum.
        method: ``"sep-cma"``, ``"snes"`` or ``"pgpe"``.
        bounds: ``(low, high)``, each a number or for each element. No point outside them is
            evaluated.
        max_evaluations: By default, 1,000 * (n + 10) for n elements.
        target: Stop at a value that is no greater.
        vectorized: ``fn`` takes many points along a new axis 0, and returns a value for each.
        seed: By default, drawn from torch's generator.
        callback: Gets the result so far after each generation, and stops the search by returning
            True.
        progress: Show a progress bar, which needs tqdm.

    Returns:
        The best point evaluated as ``x``, its value ``fun``, the evaluations ``nfev``, the
        generations ``nit``, and a ``message`` that says why the search ended.

    Example:
        >>> result = zogx.minimize(lambda x: (x - 3).abs().sum(), torch.zeros(4), 1.0, target=1e-4)
        >>> result.x.round(decimals=3), result.message
        (tensor([3., 3., 3., 3.]), 'the target was reached')
    """
    checks.choice("method", method, ("sep-cma", "snes", "pgpe"))
    for name, function in (("fn", fn), ("callback", callback or fn)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is {checks.describe(function)}")
    start = _as_tensor("x0", x0)
    if not (start.numel() and start.isfinite().all()):
        raise ValueError(f"x0 is {checks.describe(x0)}; it must hold finite numbers, at least one")
    sigma = _as_tensor("sigma", sigma) if hasattr(sigma, "__len__") else sigma
    if bounds is not None:
        Bounds(_checked_bounds(bounds, start), start).clip(start)
    budget = checks.optional_count("max_evaluations", max_evaluations, 63)
    seed = draw_seed() if seed is None else checks.integer("seed", seed, 0, 64)
    search = _Search(
        _Function(fn, isinstance(x0, Tensor), checks.flag("vectorized", vectorized)),
        budget or 1000 * (start.numel() + 10),
        -math.inf if target is None else checks.real("target", target),
        callback,
    )

    def optimizer_for(x: Tensor, restarts: int) -> Optimizer:
        # Twice the published population finds more in the end, and its generations cost less.
        members = default_members(x.numel()) << (search.budget >= 500 * x.numel())
        members = math.ceil(members * _GROWTH**restarts)
        own = {"sigma": sigma, "seed": (seed + (restarts << 40)) % (1 << 64), "bounds": bounds}
        own["nonfinite"] = "worst"
        if method == "pgpe":
            return PGPE([x], 0.0, sigma_lr=0.5, num_samples=members // 2, **own)
        return (SNES if method == "snes" else SepCMA)([x], num_samples=members, **own)

    with _progress_bar(search.budget, checks.flag("progress", progress)) as search.bar:
        return search.run(start, optimizer_for)


def _as_tensor(name: str, values: Any) -> Tensor:
    """Returns a floating copy, which is fp64 unless the values have another floating type."""
    try:
        if isinstance(values, Tensor):
            tensor = values.detach().clone(memory_format=torch.contiguous_format)
        elif hasattr(values, "dtype"):
            tensor = torch.tensor(values.copy(), device="cpu")
        else:
            tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError, AttributeError):
        tensor = None
    if tensor is None or tensor.is_complex():
        raise TypeError(
            f"{name} is {checks.describe(values)}; give real numbers, in a tensor, array or list"
        )
    return tensor if tensor.is_floating_point() else tensor.double()


def _checked_bounds(bounds: Any, start: Tensor) -> Any:
    """Checks the bounds, and refuses a form that could be read in two ways.

    SciPy's pair for each element would pass for (low, high) where there are two elements.
    """
    if not (isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds)):
        low, high = checked_bounds(bounds, [start])
        if not torch.as_tensor(low == high).all():
            return low, high
    raise ValueError(
        f"bounds is {checks.describe(bounds)}; give (low, high) with room between them. For a list"
        " with a pair for each element, as SciPy takes, pass tuple(zip(*bounds))."
    )


def _progress_bar(total: int, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'zogx[examples]'") from error
    return tqdm(total=total, unit_scale=True)


@dataclasses.dataclass
class _Function:
    fn: Callable[[Any], Any]
    takes_tensors: bool
    vectorized: bool

    def converted(self, points: Tensor) -> Any:
        return points if self.takes_tensors else points.numpy()

    def __call__(self, points: Tensor) -> list[float]:
        """Evaluates points. Values that are not finite come back as infinity."""
        given = self.converted(points.clone())  # the function may write to them
        told = self._at_once(given) if self.vectorized else [self.fn(point) for point in given]
        values = [
            x if isinstance(x, float) else float(losses.told_loss(x, "fn's value")) for x in told
        ]
        return [float(x) if math.isfinite(x) else math.inf for x in values]

    def _at_once(self, points: Any) -> Sequence[Any]:
        told = self.fn(points)
        if getattr(told, "shape", None) == (len(points), 1):
            told = told[:, 0]
        values = told.tolist() if hasattr(told, "tolist") else told
        if not isinstance(values, (list, tuple)) or len(values) != len(points):
            raise ValueError(
                f"fn returned {checks.describe(told)} for {len(points)} points; with"
                " vectorized=True it must return one value for each"
            )
        return values


class _Search:
    def __init__(
        self, function: _Function, budget: int, target: float, callback: Callable[..., Any] | None
    ) -> None:
        self._function, self.budget, self._target = function, budget, target
        self._callback, self._is_stopped = callback, False
        self._best, self._evaluations, self._generations = math.inf, 0, 0
        self.bar: Any = None

    def run(self, start: Tensor, optimizer_for: Callable[[Tensor, int], Optimizer]) -> Result:
        self._x, restarts = start, 0
        while True:
            with torch.inference_mode(False):
                x = start.clone().requires_grad_()
            silence(optimizer := optimizer_for(x, restarts))
            if not restarts:  # only now, when all arguments have been checked
                self._evaluate(start[None])
            self._descend(optimizer, x)
            if self._reason():
                return self._result()
            restarts += 1

    def _descend(self, optimizer: Optimizer, x: Tensor) -> None:
        """Runs the strategy from one start until it stops, and then evaluates its centre."""
        sigma, centre = optimizer.state[x]["sigma"], x.detach()
        rule = _StoppingRule(centre, sigma, len(optimizer.ask()), self._best)
        while not self._reason():
            if isinstance(optimizer, PGPE):
                speed = math.hypot(*sigma.flatten().tolist()) / _SIGMA_PER_SPEED
                optimizer.param_groups[0].update(lr=0.75 * speed, max_speed=max(speed, 1e-37))
            population, room = optimizer.ask(), self.budget - self._evaluations - 1
            if room < len(population):
                if room:
                    self._evaluate(population.stack(0, room)[0])
                break
            values = self._evaluate(population.stack()[0])
            optimizer.tell(values)
            self._generations += 1
            self._is_stopped = bool(self._callback and self._callback(self._result()))
            if rule.has_ended(values):
                break
        if not self._reason() and centre.isfinite().all():
            self._evaluate(centre[None])

    def _evaluate(self, points: Tensor) -> list[float]:
        values = self._function(points)
        self._evaluations += len(values)
        if (least := min(values)) < self._best:
            self._best, self._x = least, points[values.index(least)].clone()
        if self.bar is not None:
            self.bar.set_postfix_str(f"best {self._best:.6g}", refresh=False)
            self.bar.update(len(values))
        return values

    def _reason(self) -> str:
        if self._best <= self._target:
            return "the target was reached"
        if self._is_stopped:
            return "the callback stopped the search"
        if self._evaluations < self.budget:
            return ""
        failed = "" if self._best < math.inf else ", and none of them was finite"
        return f"max_evaluations was reached{failed}"

    def _result(self) -> Result:
        x, message = self._function.converted(self._x.clone()), self._reason() or "in progress"
        return Result(x, self._best, self._evaluations, self._generations, message)


class _StoppingRule:
    """Tells when a run has nothing more to find."""

    def __init__(self, centre: Tensor, sigma: Tensor, members: int, record: float) -> None:
        """Starts a run's history. `record` is the least value of the runs before."""
        self._centre, self._sigma, self._record = centre, sigma, record
        self._window = 10 + math.ceil(30 * centre.numel() / members)
        self._bests: list[float] = []

    def has_ended(self, values: list[float]) -> bool:
        self._bests.append(min(values))
        if len(self._bests) % 10:
            return False
        if torch.equal((self._centre + self._sigma / 4).to(self._centre.dtype), self._centre):
            return True  # the steps round away
        window, bests = self._window, self._bests
        if len(bests) < window:
            return False
        recent = bests[-window:]
        if not max(*recent, *values) - min(recent) > 1e-12 * abs(min(recent)):
            return True  # the values are flat
        if max(recent) - min(recent) < 0.1 * (min(recent) - self._record):
            return True  # it is settling above the record
        if len(bests) < 4 * window:
            return False
        before, now = _median(bests[-3 * window : -2 * window]), _median(recent)
        return not now < before


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
