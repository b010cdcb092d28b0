"""Minimises a function: `Search` asks for points and is told their values, and `minimize` loops.

A search is a series of runs, which plan.py chooses: a survey of random points, a quasi-Newton
descent (quasi_newton.py), and evolution strategies (evolution.py). They move a plain vector, which
space.py maps to the user's variables.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import checks
from zogx._utils.torch_private import pytree
from zogx.kernels import draw_seed
from zogx.optim.inputs import told_loss
from zogx.optim.state_dict import check_format
from zogx.search.evolution import Evolution, upgraded
from zogx.search.plan import METHODS, Plan, Run
from zogx.search.space import Space

_FORMAT = 2
_MOST_REPEATS = 200  # the most evaluations of a noisy function's final point
_TRIALS = 8  # evaluations of a point suspected of failing often; it passes if at most one fails
# What format 1 lacked, with the values that a search begins with.
_SINCE_FORMAT_2: dict[str, Any] = {
    "failures": 0,
    "batch": None,  # the purpose and points of a batch whose values are only partly told
    "told": (),  # that batch's values so far
    "suspect": None,  # the point to try several times next
    "spare": None,  # the last such point that passed, with its values
    "mostly_fails": False,  # whether most evaluations failed when the result was last measured
}


@dataclasses.dataclass
class Result:
    """Holds what a search has found, under SciPy's names.

    `stderr` is the standard error of `fun`, and `failures` counts the values that were not finite.
    """

    x: Any
    fun: float
    nfev: int
    nit: int
    message: str
    stderr: float = 0.0
    failures: int = 0


def _checked_values(told: Any, count: int) -> list[float]:
    """Returns the values of `count` points as floats. Any that is not finite becomes infinity."""
    values = told[:, 0] if getattr(told, "shape", None) == (count, 1) else told
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, (list, tuple)) or len(values) != count:
        raise ValueError(f"got {checks.describe(told)} for {count} points; give one value for each")
    numbers = (x if isinstance(x, float) else told_loss(x, "fn's value") for x in values)
    return [float(x) if math.isfinite(x) else math.inf for x in numbers]


def _outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """Turns inference mode off in the block, so that its tensors can be written to later."""
    is_on = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_on else contextlib.nullcontext()


def _mean(values: list[float]) -> float:
    return sum(value / len(values) for value in values)  # dividing first avoids an overflow


def _mostly_failed(values: list[float]) -> bool:
    return values.count(math.inf) > len(values) / 2


class Search:
    """Searches for the point at which a function is least, by ``ask`` and ``tell``.

    When a run has converged or stalled, the search starts another with a larger population, until
    it is ``done``. A value that is NaN, infinite or None is a failure, and counts as the worst.

    Args:
        x0: Where to start: a tensor, an array or a list. Points come as tensors for a tensor, and
            else as NumPy arrays.
        sigma: The first steps' size, as a number or for each element: about a quarter of the range
            in which you expect the minimum. By default it is a quarter of the bounds' range. Where
            they are open or loose, it is half of the start's size, or 1. For a logarithmic variable
            it applies to the natural logarithm.
        method: ``"auto"`` begins with quasi-Newton steps, after some random points if the budget is
            small, and goes on with a strategy that suits the size. The strategies are ``"cma"``,
            ``"lm-ma"``, ``"sep-cma"``, ``"snes"`` and ``"pgpe"``.
        bounds: ``(low, high)``, each a number or for each element; a pair for each element; or
            ``scipy.optimize.Bounds``. None is an open side. No point outside them is evaluated.
        integer, log_scale: The indices of the variables that are whole numbers, and of the positive
            ones that are searched by their logarithm.
        noisy: Whether the function gives different values at the same point. By default the search
            finds out, by evaluating some points twice.
        population: The most points that ``ask`` gives at once, and the size of the first strategy's
            generations. A larger batch takes several rounds of ``ask`` and ``tell``.
        xtol, ftol: End once a strategy's steps are shorter than ``xtol`` in each element, or its
            recent values lie within ``ftol``, and do not restart. For a logarithmic variable,
            ``xtol`` applies to the natural logarithm.
        max_evaluations: By default, 1,000 * (n + 10) for n elements.
        target: End at a value that is no greater.
        seed: By default, drawn from torch's generator.

    Example:
        >>> search = zogx.Search(torch.zeros(3), bounds=(-5, 5), integer=[0], target=0.02, seed=0)
        >>> while not search.done:
        ...     search.tell([(x - 2.1).square().sum() for x in search.ask()])
        >>> search.result.x[0].item(), search.result.message
        (2.0, 'the target was reached')
    """

    def __init__(
        self,
        x0: Any,
        sigma: Any = None,
        *,
        method: str = "auto",
        bounds: Any = None,
        integer: Any = None,
        log_scale: Any = None,
        noisy: bool | None = None,
        population: int | None = None,
        xtol: float | None = None,
        ftol: float | None = None,
        max_evaluations: int | None = None,
        target: float | None = None,
        seed: int | None = None,
    ) -> None:
        checks.choice("method", method, METHODS)
        with _outside_inference_mode():
            space = self._space = Space(x0, sigma, bounds, integer, log_scale)
        budget = checks.optional_count("max_evaluations", max_evaluations, 63)
        self.max_evaluations = budget or 1000 * (space.first.numel() + 10)
        population = None if population is None else checks.integer("population", population, 2, 24)
        self._plan = Plan(space, method, population, self.max_evaluations)
        self._tolerances = [
            None if value is None else checks.positive(name, value)
            for name, value in (("xtol", xtol), ("ftol", ftol))
        ]
        self._target = -math.inf if target is None else checks.real("target", target)
        self._checks_noise = noisy is None
        self._settings = {**space.described(), "method": method, "population": population}
        self._state: dict[str, Any] = {
            "seed": draw_seed() if seed is None else checks.integer("seed", seed, 0, 64),
            "noisy": noisy is not None and checks.flag("noisy", noisy),
            **{"x": space.first[0], "fun": math.inf, "stderr": 0.0, "nfev": 0, "nit": 0},
            "stage": "start",  # then "run", "between" two runs, or "measure" for a noisy centre
            "recipe": None,  # the settings from which the plan rebuilds the current run
            "record": math.inf,  # the least value of the earlier runs
            "at_start": [],  # the values at the starting point
            "checked": 0,  # nfev when the best point was last evaluated again
            "check_is_due": False,
            "ending": None,  # the message, if neither the target nor the budget ends the search
            **_SINCE_FORMAT_2,
        }
        self._run: Run | None = None
        self._asked: tuple[str, Tensor] | None = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _state=_SINCE_FORMAT_2 | fields["_state"])

    @property
    def done(self) -> bool:
        """Whether the search has ended. The result's ``message`` says why."""
        return bool(self._reason())

    def _reason(self) -> str:
        """Returns why the search has ended, or "" if it has not."""
        state = self._state
        is_known = math.isfinite(state["stderr"]) if state["noisy"] else not state["check_is_due"]
        is_in_doubt = state["batch"] or state["mostly_fails"] or state["suspect"] is not None
        if state["fun"] <= self._target and is_known and not is_in_doubt:
            return "the target was reached"
        if state["nfev"] >= self.max_evaluations:
            failed = "" if state["fun"] < math.inf else ", and none of them was finite"
            return state["ending"] or f"max_evaluations was reached{failed}"
        return state["ending"] if state["ending"] and state["stage"] != "measure" else ""

    @property
    def result(self) -> Result:
        """The best point evaluated as ``x``, with ``fun``, ``nfev``, ``nit`` and a ``message``.

        ``failures`` counts the evaluations that failed. For a noisy function, ``x`` is the
        strategy's centre, or a member if the centre mostly fails. ``fun`` is the mean of fresh
        values there, with the standard error ``stderr``; until the end it is a single value.
        """
        state, message = self._state, self._reason() or "in progress"
        x = self._space.for_user(state["x"])
        if state["mostly_fails"]:
            message += ", but most evaluations at x failed"
        figures = {name: state[name] for name in ("fun", "nfev", "nit", "stderr", "failures")}
        return Result(x, message=message, **figures)

    def ask(self) -> Any:
        """Returns a varying number of points along axis 0, and the same ones until ``tell``."""
        if self._asked is None:
            if reason := self._reason():
                raise RuntimeError(f"the search is done, since {reason}; read its result")
            with _outside_inference_mode():
                self._asked = self._state["batch"] or self._next_points()
        return self._space.for_user(self._untold())

    def _untold(self) -> Tensor:
        """Returns the batch's next points, as many as the population and the budget allow."""
        assert self._asked
        state = self._state
        told, room = len(state["told"]), self.max_evaluations - state["nfev"]
        return self._asked[1][told : told + min(self._settings["population"] or room, room)]

    def _next_points(self) -> tuple[str, Tensor]:
        """Returns what the next points are for, and the points."""
        state, space, run = self._state, self._space, self._run
        room = self.max_evaluations - state["nfev"]
        if run is None:
            return "start", space.first.repeat_interleave(min(1 + self._checks_noise, room), 0)
        if state["check_is_due"]:
            return "check", state["x"][None]
        repeats = min(max(self.max_evaluations // 10, 2), _MOST_REPEATS)
        if state["noisy"] and (state["stage"] == "measure" or room - repeats <= run.size):
            count = min(repeats, room) if state["stage"] == "measure" else room
            return "measure", space.points(run.centre.repeat(count, 1))
        if state["suspect"] is not None:
            return "trial", state["suspect"][None].repeat_interleave(min(_TRIALS, room), 0)
        if state["stage"] == "between":
            return "between", space.points(run.centre[None])
        if state["noisy"]:  # with the centre, so that the result is never a lucky draw
            return "run", space.points(torch.cat([run.ask(), run.centre[None]]))
        if room <= run.size:
            return "last", space.points(torch.cat([run.ask()[: room - 1], run.centre[None]]))
        return "run", space.points(run.ask())

    def tell(self, values: Any) -> None:
        """Takes a value for each point of ``ask``. If it raises, nothing has changed."""
        if self._asked is None:
            raise RuntimeError("tell() needs an ask() first, and each ask() takes one tell()")
        numbers = _checked_values(values, len(self._untold()))
        with guards.signals_deferred(), _outside_inference_mode():
            self._tell(numbers)

    def _evaluate(self, fn: Callable[[Any], Any]) -> None:
        """Calls fn on each of the next points, and tells the values so far even if it raises."""
        values: list[float] = []
        try:
            for point in self.ask():
                values += _checked_values([fn(point)], 1)
        finally:
            if values:
                with guards.signals_deferred(), _outside_inference_mode():
                    self._tell(values)

    def _tell(self, values: list[float]) -> None:
        """Counts the batch's next values, and acts on the batch once it has them all."""
        assert self._asked
        purpose, points = self._asked
        state, self._asked = self._state, None
        state["nfev"] += len(values)
        state["failures"] += values.count(math.inf)
        values = [*state["told"], *values]
        best_before = state["fun"]
        if not state["noisy"] and (least := min(values)) < best_before:
            state["x"], state["fun"] = points[values.index(least)].clone(), least
        if len(values) < len(points):
            state["batch"], state["told"] = (purpose, points), values
            return
        state |= {"batch": None, "told": ()}
        was_noisy = state["noisy"]
        if purpose == "check" or (purpose == "start" and self._checks_noise):
            before = best_before if purpose == "check" else values[0]
            state["noisy"] = was_noisy or self._differ(before, values[-1])
            state["checked"] = state["nfev"]
        self._note_noise_and_failures(purpose, points, values)

        if purpose == "start":
            state["at_start"] = values
            self._begin(*self._plan.first(values[0], state["noisy"], state["seed"]))
        elif purpose == "between" or state["noisy"] != was_noisy:
            self._restart()
        elif purpose == "measure":
            state["stage"] = "run"
            if state["mostly_fails"] and state["spare"]:
                self._estimate(*state["spare"])
            least = state["fun"] - 3 * state["stderr"] * math.sqrt(len(values))
            # Where failures are common, the start may have worked only by luck.
            if least > max(state["at_start"]) and state["failures"] < state["nfev"] / 4:
                self._estimate(self._space.first[0], state["at_start"])  # the start was better
        elif purpose == "run":
            self._advance(values[:-1] if state["noisy"] else values)
        state["check_is_due"] = self._needs_a_check(purpose)

    def _note_noise_and_failures(self, purpose: str, points: Tensor, values: list[float]) -> None:
        """Updates a noisy function's result, and picks a point to try again after a failure."""
        state = self._state
        state["suspect"] = None
        if purpose == "trial":
            if values.count(math.inf) <= len(values) / _TRIALS:
                state["spare"] = points[0].clone(), values
            elif _mostly_failed(values):
                state["noisy"] = state["mostly_fails"] = True
        elif state["noisy"]:
            self._estimate(points[-1], values if purpose in ("start", "measure") else values[-1:])
            if purpose == "run" and values[-1] == math.inf > min(values):
                state["suspect"] = points[values.index(min(values))].clone()
        elif purpose == "check" and values[0] == math.inf:
            state["suspect"] = state["x"]

    def _differ(self, first: float, second: float) -> bool:
        """Returns whether two values differ by more than the rounding of a reordered sum."""
        tolerance = 1e-9 if self._space.dtype == torch.float64 else 1e-6
        return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=tolerance)

    def _needs_a_check(self, purpose: str) -> bool:
        """Returns whether to evaluate the best point again, since its value may be a lucky draw."""
        state = self._state
        if not self._checks_noise or state["noisy"] or purpose in ("start", "check", "trial"):
            return False
        has_doubled = isinstance(self._run, Evolution) and state["nfev"] >= 2 * state["checked"]
        is_due = has_doubled or purpose == "between" or state["fun"] <= self._target
        return is_due and state["fun"] < math.inf and state["nfev"] < self.max_evaluations

    def _estimate(self, point: Tensor, values: list[float]) -> None:
        """Makes a noisy function's result the mean of those values that did not fail."""
        self._state["mostly_fails"] = len(values) > 2 and _mostly_failed(values)
        if finite := list(filter(math.isfinite, values)):
            mean, count = _mean(finite), len(finite)
            divisor = math.sqrt(count * (count - 1)) if count > 2 else math.nan
            error = math.hypot(*((value - mean) / divisor for value in finite))
            self._state |= {"x": point.clone(), "fun": mean, "stderr": error}

    def _advance(self, values: list[float]) -> None:
        """Tells the run its values, and decides whether it goes on."""
        state, run = self._state, self._run
        assert run
        run.tell(values)
        state["nit"] += 1
        if not isinstance(run, Evolution):
            state["stage"] = "between" if run.state["ended"] else "run"
        elif name := run.is_within(*self._tolerances):
            self._end(f"{name} was reached")
        elif not state["noisy"]:
            reason = run.reason_to_end(state["record"])
            if reason == "flat" and any(self._tolerances):
                self._end("the values stopped changing")
            elif reason:
                state["stage"] = "between"
        elif run.has_run_away():
            self._end("the function seems to have no minimum")
        elif _mean(run.state["medians"][-5:]) <= self._target:
            state["stage"] = "measure"
        elif run.is_lost_in_noise():
            self._restart()

    def _restart(self) -> None:
        state = self._state
        assert self._run
        # A descent's local minimum is no reason to give up on the first run of a strategy.
        state["record"] = state["fun"] if isinstance(self._run, Evolution) else math.inf
        restarts = state["recipe"]["restarts"]
        self._begin(*self._plan.after(self._run, restarts, state["noisy"], state["seed"]))

    def _begin(self, recipe: dict[str, Any], run: Run) -> None:
        self._state |= {"recipe": recipe, "stage": "run"}
        self._run = run

    def _end(self, message: str) -> None:
        """Ends the search, once a noisy function's centre has been measured."""
        self._state["ending"] = message
        if self._state["noisy"] and self._run:
            self._state["stage"] = "measure"

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of all progress, as tensors and plain values, for ``torch.save``."""
        run = self._run and self._run.state
        saved = {"format": _FORMAT, "settings": self._settings, "state": self._state, "run": run}
        saved["tolerances"] = self._tolerances
        return pytree.tree_map_only(Tensor, Tensor.clone, saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes a search that was made with the same start, bounds, variables and method.

        ``max_evaluations``, ``target`` and the tolerances stay as this one has them.
        """
        if not isinstance(state_dict, Mapping) or "format" not in state_dict:
            raise ValueError(f"state_dict is {checks.describe(state_dict)}; pass a Search's own")
        check_format("this state dict", state_dict["format"], _FORMAT)
        try:
            with _outside_inference_mode():
                vars(self).update(self._read(dict(state_dict)))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"this state dict is damaged ({error!r}); load another one") from error
        self._asked = None

    def _read(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Checks a saved search against this one, and returns the attributes that resume it."""
        space = copy.copy(self._space)
        saved = pytree.tree_map_only(Tensor, lambda x: x.to(space.start.device, copy=True), saved)
        if space.has_default_sigma:  # an earlier release may have had another default
            space.sigma = saved["settings"]["sigma"]
        settings = self._settings | space.described()
        plan = Plan(space, settings["method"], settings["population"], self.max_evaluations)
        for name, current in settings.items():
            earlier = saved["settings"][name]
            is_tensor = isinstance(current, Tensor)
            if not (torch.equal(current, earlier) if is_tensor else current == earlier):
                raise ValueError(f"the saved search had another {name}; make this one as that was")
        stored = (_SINCE_FORMAT_2 if saved["format"] == 1 else {}) | saved["state"]
        state, run = {name: stored[name] for name in self._state}, None
        if saved["tolerances"] != self._tolerances:
            state["ending"] = None
        if state["recipe"]:
            run = plan.make_run(state["recipe"], state["seed"], space.start, space.sigma)
            run_state = upgraded(saved["run"])
            run.state = {name: run_state[name] for name in run.state}
        return {"_space": space, "_settings": settings, "_plan": plan, "_state": state, "_run": run}


def minimize(
    fn: Callable[[Any], Any],
    x0: Any,
    sigma: Any = None,
    *,
    method: str = "auto",
    bounds: Any = None,
    integer: Any = None,
    log_scale: Any = None,
    noisy: bool | None = None,
    population: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    max_evaluations: int | None = None,
    target: float | None = None,
    vectorized: bool = False,
    seed: int | None = None,
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Searches for the point at which ``fn`` is least, from its values alone.

    It is a loop over :class:`Search`, which describes the other arguments and the result.
    On Ctrl-C, or an error in ``fn`` or ``callback``, the exception has the result so far as its
    ``result``.

    Args:
        fn: Takes a point like ``x0``, and returns a number, or None where it fails.
        vectorized: ``fn`` takes many points along a new axis 0, and returns a value for each.
        callback: Gets the result so far after each generation, or each batch of a descent, and
            stops the search by returning True.
        progress: Show a progress bar, which needs tqdm.

    Example:
        >>> result = zogx.minimize(lambda x: (x - 3).abs().sum(), torch.zeros(4), 1.0, target=1e-4)
        >>> result.x.round(decimals=3), result.message
        (tensor([3., 3., 3., 3.]), 'the target was reached')
    """
    for name, function in (("fn", fn), ("callback", callback or fn)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is {checks.describe(function)}")
    checks.flag("vectorized", vectorized)
    variables = {"bounds": bounds, "integer": integer, "log_scale": log_scale, "noisy": noisy}
    limits: dict[str, Any] = {"xtol": xtol, "ftol": ftol, "target": target}
    limits["max_evaluations"] = max_evaluations
    search = Search(
        x0, sigma, method=method, population=population, seed=seed, **variables, **limits
    )
    try:
        with _progress_bar(search.max_evaluations, checks.flag("progress", progress)) as bar:
            seen = 0
            while not search.done:
                if vectorized:
                    search.tell(fn(search.ask()))
                else:
                    search._evaluate(fn)
                if bar is not None:
                    bar.set_postfix_str(f"best {search.result.fun:.6g}", refresh=False)
                    bar.update(search.result.nfev - bar.n)
                if callback and (result := search.result).nit > seen:
                    seen = result.nit
                    if callback(result):
                        search._end("the callback stopped the search")
    except BaseException as error:
        _attach_result(search.result, error)
        raise
    return search.result


def _attach_result(result: Result, error: BaseException) -> None:
    """Gives the exception the result, and a note that its traceback shows from Python 3.11 on."""
    result.message = f"{type(error).__name__} stopped the search"
    if isinstance(getattr(error, "result", result), Result):  # keep an unrelated `result`
        vars(error)["result"] = result
    if result.nfev:
        vars(error).setdefault("__notes__", []).append(f"zogx.minimize had found {result}")


def _progress_bar(total: int, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'zogx[examples]'") from error
    return tqdm(total=total, unit_scale=True)
