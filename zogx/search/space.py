"""The user's variables, with their bounds and scales, and the plain vector that a search moves."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks

_FORMS = "(low, high) as two arrays or tensors, or scipy.optimize.Bounds(low, high)"
# The widest bounds that set sigma: in units of the start's size, and for a logarithmic variable.
_WIDEST, _WIDEST_LOG = 1001, 15.1 * math.log(10)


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


def _for_each(name: str, values: Any, start: Tensor) -> Tensor:
    """Returns a number, or one for each element, as a flat fp64 vector."""
    tensor = _as_tensor(name, values)
    tensor = tensor.view_as(start) if tensor.shape == (start.numel(),) else tensor
    try:
        tensor = tensor.expand_as(start)
    except RuntimeError:
        raise ValueError(
            f"{name} has values of shape {list(tensor.shape)}, and x0 the shape"
            f" {list(start.shape)}; give a number, or one for each element"
        ) from None
    return tensor.to(start.device, torch.float64).flatten().clone()


def _side(values: Any, missing: float, start: Tensor) -> Tensor:
    def filled(value: Any) -> Any:
        if isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == object:  # noqa: E721
            return list(map(filled, value))
        return missing if value is None else value

    return _for_each("bounds", filled(values), start)


def _is_plain_pair(value: Any) -> bool:
    is_pair = isinstance(value, (list, tuple)) and len(value) == 2
    return is_pair and all(side is None or isinstance(side, numbers.Real) for side in value)


def _sides(bounds: Any, start: Tensor) -> tuple[Tensor, Tensor]:
    """Reads (low, high), or a pair for each element. For two elements, both readings may fit."""

    def read(low: Any, high: Any) -> tuple[Tensor, Tensor]:
        return _side(low, -math.inf, start), _side(high, math.inf, start)

    if bounds is None or hasattr(bounds, "lb"):
        return read(getattr(bounds, "lb", None), getattr(bounds, "ub", None))
    is_table = getattr(bounds, "shape", None) == (start.numel(), 2)
    bounds = bounds.tolist() if is_table else bounds
    try:
        length = len(bounds)
    except TypeError:
        length = 0
    has_pairs = length == start.numel() and all(map(_is_plain_pair, bounds))
    readings = [read(*zip(*bounds))] if has_pairs else []
    # A list of tuples is SciPy's way to write pairs, and two equal sides would leave no room.
    is_list_of_tuples = has_pairs and isinstance(bounds, list) and isinstance(bounds[0], tuple)
    if length == 2 and not (is_list_of_tuples or (has_pairs and bounds[0] == bounds[1])):
        readings.append(read(*bounds))
    if not readings:
        raise TypeError(
            f"bounds is {checks.describe(bounds)}; give a pair for each of the {start.numel()}"
            f" elements, or {_FORMS}"
        )
    fitting = [(low, high) for low, high in readings if (low <= high).all() and (low < high).any()]
    if len(fitting) == 2 and not all(map(torch.equal, *fitting)):
        raise ValueError(
            f"bounds is {checks.describe(bounds)}, which may be a pair for each element or (low,"
            f" high); give {_FORMS}"
        )
    return (fitting or readings)[0]


def _mask_of(name: str, indices: Any, start: Tensor) -> Tensor:
    mask = torch.zeros(start.numel(), dtype=torch.bool, device=start.device)
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    if listed is not None and not isinstance(listed, (list, tuple, range, set)):
        raise TypeError(f"{name} is {checks.describe(indices)}; give a list of indices")
    for index in listed or ():
        if not -len(mask) <= checks.integer(f"each of {name}", index, -(1 << 62)) < len(mask):
            raise ValueError(f"{name} has the index {index}, but x0 has {len(mask)} elements")
        mask[index] = True
    return mask


def _rounded_inwards(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns finite bounds that the dtype can hold: within the given ones, if it has any there."""
    largest = torch.finfo(dtype).max
    first, last = (side.clamp(-largest, largest).to(dtype) for side in (low, high))
    up = first.where(first >= low, first.nextafter(last))
    down = last.where(last <= high, last.nextafter(first))
    return up.double(), down.maximum(up).double()


def _refuse(wrong: Tensor, message: str, *shown: Tensor) -> None:
    """Raises for the first wrong element, with its values from `shown` in the message."""
    if wrong.any():
        at = int(wrong.nonzero()[0])
        raise ValueError(f"element {at} " + message.format(*(f"{x[at]:g}" for x in shown)))


class Space:
    """Maps a search's vectors to the user's points.

    A vector is flat and fp64. It has the logarithm of a logarithmic variable, leaves an integer
    unrounded, and lacks the elements that their bounds fix. `start`, `sigma`, `low` and `high` are
    such vectors.
    """

    has_default_sigma = False

    def __init__(self, x0: Any, sigma: Any, bounds: Any, integer: Any, log_scale: Any) -> None:
        given = _as_tensor("x0", x0)
        if not (given.numel() and given.isfinite().all()):
            raise ValueError(
                f"x0 is {checks.describe(x0)}; it must hold finite numbers, at least one"
            )
        self._shape, self.dtype, self._is_tensor = given.shape, given.dtype, isinstance(x0, Tensor)
        whole, logs = _mask_of("integer", integer, given), _mask_of("log_scale", log_scale, given)
        low, high = _sides(bounds, given)
        is_empty = ~(low <= high) | (low == math.inf) | (high == -math.inf)
        _refuse(is_empty, "has the bounds {} and {}, with no point between them", low, high)
        is_empty = whole & (low.ceil() > high.floor())
        _refuse(
            is_empty, "is an integer, and there is none between its bounds {} and {}", low, high
        )
        start = given.flatten().double()
        for what, values in (("starts at", start), ("ends at", high), ("begins at", low)):
            # An open lower side, or one of 0, only says again that the variable is positive.
            is_wrong = (values < 0) & values.isfinite() if values is low else values <= 0
            _refuse(
                logs & is_wrong, f"is logarithmic, so must be positive, but {what} {{}}", values
            )

        least = torch.where(whole, 1.0, torch.full_like(low, torch.finfo(self.dtype).tiny))
        low = low.where(~logs, low.maximum(least))
        low, high = low.where(~whole, low.ceil()), high.where(~whole, high.floor())
        low, high = _rounded_inwards(low, high, self.dtype)
        start = start.where(~whole, start.round()).clamp(low, high)
        if not (free := low < high).any():
            raise ValueError(f"bounds is {checks.describe(bounds)}; leave room in some element")
        self.first = start.to(self.dtype).view(1, *self._shape)
        self._full, self._limits, self._free = start, (low, high), free
        self._whole, self._logs = whole[free], logs[free]
        self.has_integers, self._has_logs = bool(self._whole.any()), bool(self._logs.any())
        self._is_plain = bool(free.all()) and not (self.has_integers or self._has_logs)

        # An integer at a bound is as likely as any other. An open side stays open as a logarithm.
        high = high.where(high < torch.finfo(self.dtype).max, math.inf)
        low = low.where(low > torch.finfo(self.dtype).min, -math.inf)
        low = low.where(~logs | whole | (low > least), 0)
        self.start, self.low, self.high = (
            values.where(~logs, values.log())[free]
            for values in (start, low - whole / 2, high + whole / 2)
        )
        self.has_bounds = bool(self.low.isfinite().any() or self.high.isfinite().any())
        self.sigma = self._sigma(sigma, given)

    def _sigma(self, sigma: Any, given: Tensor) -> Tensor:
        width = self.high - self.low
        if sigma is None:
            self.has_default_sigma = True
            size = self.start.abs()
            # What rounding left of a 0 is no scale, nor are bounds that only rule out the absurd.
            zero = 10 * min(torch.finfo(self.dtype).eps, 1e-7) * min(float(size.max()), 1)
            by_start = (size / 2).where((size > zero) & ~self._logs, 1)
            widest = (_WIDEST * size.clamp(min=1)).where(~self._logs, _WIDEST_LOG)
            sigma = (width / 4).where(width <= widest, by_start)
        else:
            for_each = _for_each("sigma", sigma, given)
            if not ((for_each > 0) & for_each.isfinite()).all():
                raise ValueError(f"sigma is {sigma!r:.60}; it must be finite and above 0")
            sigma = for_each[self._free]
        return sigma.maximum(self.unit(self.start) / 2).minimum(width / 2)

    def unit(self, centre: Tensor) -> Tensor:
        """Returns the distance between neighbouring integers there, and 0 for real variables."""
        return self._whole * (-centre.clamp(min=0)).exp().where(self._logs, 1)

    def points(self, vectors: Tensor) -> Tensor:
        """Takes vectors within the bounds along axis 0, and returns points of x0's shape."""
        if not self._is_plain:
            values = vectors.where(~self._logs, vectors.exp())
            vectors = self._full.repeat(len(vectors), 1)
            vectors[:, self._free] = values.where(~self._whole, values.round())
            vectors = vectors.clamp_(*self._limits)
        elif self.dtype != torch.float64:  # which may overflow
            vectors = vectors.clamp(*self._limits)
        return vectors.to(self.dtype).view(-1, *self._shape)

    def for_user(self, points: Tensor) -> Any:
        """Returns a tensor or an array, like x0. It is a copy, since the user may write to it."""
        return points.clone() if self._is_tensor else points.numpy().copy()

    def described(self) -> dict[str, Any]:
        """Returns all that a resumed search has to share with the saved one."""
        vectors = {"x0": self._full, "sigma": self.sigma, "bounds": torch.stack(self._limits)}
        form = {"shape of x0": list(self._shape), "dtype of x0": str(self.dtype)}
        return {**form, **vectors, "integer": self._whole, "log_scale": self._logs}


class Fold:
    """Maps all vectors smoothly into the bounds, for a strategy that knows nothing of them.

    It mirrors at each bound, and rounds the corner with a parabola. A minimum on a bound is then a
    smooth one, where clipping would leave a kink beside a plateau.
    """

    def __init__(self, space: Space) -> None:
        self._low, self._high = space.low, space.high
        self._margin = (space.sigma / 2).minimum((space.high - space.low) / 4)
        self._from, self._to = space.low - self._margin, space.high + self._margin
        self._is_closed = (self._to - self._from).isfinite()
        self.widest = (self._to - self._from) / 3  # beyond which the members say nothing

    def __call__(self, vectors: Tensor) -> Tensor:
        start, stop, margin = self._from, self._to, self._margin
        is_far = self._is_closed & ((vectors < 2 * start - stop) | (vectors > 2 * stop - start))
        x = ((vectors - start) % (2 * (stop - start)) + start).where(is_far, vectors)
        x = x.minimum(2 * stop - x)
        x = x.maximum(2 * start - x)
        near_low = (self._low + margin - x).clamp_(min=0)
        near_high = (x - self._high + margin).clamp_(min=0)
        x = x + (near_low.square_() - near_high.square_()) / (4 * margin)
        return x.clamp_(self._low, self._high)

    def inverse(self, vector: Tensor) -> Tensor:
        for bound, edge, sign in ((self._low, self._from, 1), (self._high, self._to, -1)):
            gap = (sign * (vector - bound)).clamp(min=0)
            on_parabola = edge + sign * (4 * self._margin * gap).sqrt()
            vector = vector.where(gap >= self._margin, on_parabola)
        return vector
