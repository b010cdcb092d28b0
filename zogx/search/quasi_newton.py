"""L-BFGS on finite differences, which asks for its points, and gives up where it stops gaining."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from zogx.search.space import Space

_POINTS_AT_ONCE = 64  # so that the memory is linear in the size
_MOST_PAIRS, _PAIRS_IF_LARGE = 200, 30
_TRIALS, _LINE_TOLERANCE = 8, 0.25  # along a line
_LEAST_GAIN = 1e-6  # as a fraction of the gain that the gradient predicted
_QUICK_GAIN = 0.01  # a descent may overrun its budget while iterations gain this share of the value
_COARSE = 3e-4  # the finite differences' width, for a function that computes in float32


class QuasiNewton:
    """One descent. It works in units of sigma, and its `state` has all that changes.

    Each iteration asks for a gradient's points, and then for single points along a line. Those are
    cheap beside a gradient, so the line is searched more exactly than is usual.
    """

    def __init__(self, space: Space, start: Tensor, value: float, budget: float) -> None:
        self._space, self._scale, self._budget = space, space.sigma, budget
        self._low, self._high = space.low / self._scale, space.high / self._scale
        self._eps = torch.finfo(space.dtype).eps
        x = start / self._scale
        self._memory = _MOST_PAIRS if len(x) <= _MOST_PAIRS else _PAIRS_IF_LARGE
        self.state: dict[str, Any] = {"x": x, "value": value, "gradient": None, "step": None}
        self.state |= {"s": x.new_zeros(0, len(x)), "y": x.new_zeros(0, len(x))}
        self.state |= {"width": math.sqrt(self._eps), "sides": 1, "found": [], "line": None}
        self.state |= {"evaluations": 0, "iterations": 0, "ended": None}

    @property
    def centre(self) -> Tensor:
        return self._vectors(self.state["x"])

    @property
    def size(self) -> int:
        """The number of points that `ask` gives."""
        state = self.state
        left = state["sides"] * len(state["x"]) - len(state["found"])
        return 1 if state["line"] else min(left, _POINTS_AT_ONCE)

    def _vectors(self, x: Tensor) -> Tensor:
        space, vectors = self._space, x * self._scale
        return vectors.clamp_(space.low, space.high) if space.has_bounds else vectors

    def _within(self, x: Tensor) -> Tensor:
        return x.clamp(self._low, self._high) if self._space.has_bounds else x

    def _shifts(self) -> Tensor:
        """Returns how far each element moves for its differences, as [side, element]."""
        x = self.state["x"]
        h = x.abs().clamp_(min=1).mul_(self.state["width"])
        if self.state["sides"] == 2:
            return self._within(x + torch.stack([h, -h])) - x
        h = h.where(x + h <= self._high, -h) if self._space.has_bounds else h
        return (self._within(x + h) - x)[None]

    def ask(self) -> Tensor:
        x, line = self.state["x"], self.state["line"]
        if line:
            return self._vectors(x.add(line["direction"], alpha=line["next"]))[None]
        first = len(self.state["found"])
        at = torch.arange(first, first + self.size, device=x.device)[:, None]
        points = x.repeat(len(at), 1).scatter_add_(1, at % len(x), self._shifts().take(at))
        return self._vectors(points)

    def tell(self, values: list[float]) -> None:
        state = self.state
        state["evaluations"] += len(values)
        if state["line"]:
            self._tell_line(values[0])
            return
        state["found"] += values
        if not self.size:
            self._tell_gradient()

    def _tell_gradient(self) -> None:
        state, x, shifts = self.state, self.state["x"], self._shifts()
        values = x.new_tensor(state["found"]).view_as(shifts)
        state["found"] = []
        if state["sides"] == 2:
            gradient = (values[0] - values[1]) / (shifts[0] - shifts[1])
        else:
            gradient = (values[0] - state["value"]) / shifts[0]
        if not math.isfinite(gradient.sum()):
            state["ended"] = "rough"
            return
        free = None
        if self._space.has_bounds:  # an element that presses against its bound stays there
            free = ~(((x <= self._low) & (gradient > 0)) | ((x >= self._high) & (gradient < 0)))
        if state["step"] is not None:
            change = gradient - state["gradient"]
            change = change if free is None else change * (free | (state["step"] != 0))
            self._remember(state["step"], change)
        state["gradient"], state["step"] = gradient, None
        gradient = gradient if free is None else gradient * free
        direction = -self.times_inverse_hessian(gradient[:, None])[:, 0]
        direction = direction if free is None else direction * free
        slope, longest = float(direction @ gradient), float(direction.abs().max())
        if slope < 0 and math.isfinite(slope):
            first = min(1, 2 / longest) if len(state["s"]) else 1 / longest
            state["line"] = {"direction": direction, "slope": slope, "next": first, "trials": []}
        else:
            self._stalled()

    def _remember(self, step: Tensor, change: Tensor) -> None:
        if step @ change > 1e-10 * step.norm() * change.norm():  # the curvature condition
            for name, new in (("s", step), ("y", change)):
                self.state[name] = torch.cat([self.state[name][1 - self._memory :], new[None]])

    def times_inverse_hessian(self, columns: Tensor) -> Tensor:
        """Does the two loops of L-BFGS as two triangular solves."""
        s, y = self.state["s"], self.state["y"]
        if not len(s):
            return columns
        products = s @ y.T
        first = torch.linalg.solve_triangular(products, s @ columns, upper=True)
        # Where no step has gone, it assumes the least curvature that it has seen. BFGS mends a step
        # that is too long in one iteration, and one that is too short only in many.
        rest = (columns - y.T @ first) * (s.square().sum(1) / products.diagonal()).max()
        wanted = products.diagonal()[:, None] * first - y @ rest
        return rest + s.T @ torch.linalg.solve_triangular(products.T, wanted, upper=False)

    def is_rotated(self) -> bool:
        """Returns whether the curvature that it has seen is far from a diagonal one."""
        s, y = (self.state[name] / self.state["y"].norm(dim=1, keepdim=True) for name in "sy")
        diagonal = ((s * y).sum(0) / s.square().sum(0)).nan_to_num()
        return len(s) >= 5 and bool((y - diagonal * s).square().sum() > 0.1 * len(s))

    def _tell_line(self, value: float) -> None:
        """Tries the least point of a parabola, until that is where the best trial is."""
        state, line = self.state, self.state["line"]
        line["trials"].append([line["next"], value])
        trials = sorted([[0.0, state["value"]], *line["trials"]])
        at = min(range(len(trials)), key=lambda i: trials[i][1])
        best, least = trials[at]
        if len(line["trials"]) < _TRIALS:
            line["next"] = _next_trial(trials, at, line["slope"])
            if not (best and abs(line["next"] - best) < _LINE_TOLERANCE * best):
                return
        state["line"], gain = None, state["value"] - least
        if best:
            moved = self._within(state["x"].add(line["direction"], alpha=best))
            state["step"], state["x"], state["value"] = moved - state["x"], moved, least
            state["iterations"] += 1
        expected = -line["slope"] * min(line["trials"][0][0], 1)
        if state["evaluations"] > self._budget and gain < _QUICK_GAIN * abs(least):
            state["ended"] = "slow"
        elif gain <= max(100 * self._eps * abs(least), _LEAST_GAIN * expected):
            self._stalled()

    def _stalled(self) -> None:
        """Tries other differences once: coarser ones at the start, and central ones later on."""
        state = self.state
        state["step"] = None
        if state["iterations"] < 2 and state["width"] < _COARSE:
            state["width"] = _COARSE
        elif state["iterations"] >= 2 and state["sides"] == 1:
            state["sides"] = 2
        else:
            state["ended"] = "stalled"


def _next_trial(trials: list[list[float]], at: int, slope: float) -> float:
    """Returns the next distance to try, from sorted (distance, value) pairs whose best is `at`."""
    if 0 < at < len(trials) - 1 and math.isfinite(trials[at + 1][1]):
        (a, fa), (b, fb), (c, fc) = trials[at - 1 : at + 2]
        left, right = (b - a) * (fc - fb), (c - b) * (fa - fb)
        if left + right > 0:
            return b + ((c - b) * right - (b - a) * left) / (2 * (left + right))
    distance, value = trials[at or 1]
    excess = value - trials[0][1] - slope * distance
    wanted = -slope * distance * distance / (2 * excess) if excess > 0 else math.inf
    if not at:
        return min(max(wanted, distance / 30), distance / 2)
    return min(wanted, 10 * distance) if at == len(trials) - 1 else distance
