"""Search directions: the finite-difference methods, full-rank and low-rank noise, and bounds.

`Directions` writes perturbed parameters and weighted sums of directions from a seed. But for
`add_rounded`, it raises no version counter, so call `mark_written` after a write to a parameter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils import checks, shards
from zogx.kernels import DISTRIBUTIONS, NONFINITE, SHAPINGS, Purpose


@dataclass(frozen=True)
class Method:
    """The layout of a population: the baseline, if any, and then each direction's points."""

    baseline: int  # 1 if member 0 is the unperturbed point
    sides: int  # points for each direction: +z, and then perhaps -z

    def members(self, directions: int) -> int:
        return self.baseline + self.sides * directions

    def directions(self, members: int) -> int:
        """Returns how many directions have all their points among the first `members` members."""
        return max(members - self.baseline, 0) // self.sides

    def locate(self, member: int) -> tuple[int, int]:
        """Returns the direction and the sign of a member other than the baseline."""
        direction, side = divmod(member - self.baseline, self.sides)
        return direction, -1 if side else 1

    def slopes(self, losses: Tensor, start: int, stop: int) -> Tensor:
        """Returns the finite difference of each direction in [start, stop), undivided by sigma."""
        points = losses[self.baseline :].unflatten(0, (-1, self.sides))[start:stop]
        if self.sides == 2:
            return (points[:, 0] - points[:, 1]) * 0.5
        return points[:, 0] - losses[0] if self.baseline else points[:, 0]


METHODS = {"naive": Method(0, 1), "forward": Method(1, 1), "antithetic": Method(0, 2)}


def method_named(name: str) -> Method:
    return METHODS[checks.choice("method", name, METHODS)]


class Group(NamedTuple):
    """Trained parameters that share a sigma, with their leaf numbers, which select their noise."""

    params: list[Tensor]
    leaves: list[int]
    sigma: float


@dataclass
class Directions:
    """One step's random directions. It stores their seed, and draws them again when needed."""

    method: Method
    seed: int
    distribution: str
    # By leaf. Each element's own sigma, if there are such, replaces its group's.
    sigmas: Mapping[int, Tensor] = field(default_factory=dict, kw_only=True)
    bounds: Mapping[int, Bounds] = field(default_factory=dict, kw_only=True)
    low_rank = 0

    @property
    def largest_draw(self) -> int:
        """An upper bound on the size of any element of a direction."""
        return 7

    def has_factors(self, tensor: Tensor) -> bool:
        return False

    def factors(self, tensor: Tensor, leaf: int, start: int, count: int) -> list[Tensor]:
        """Returns the low-rank factors that `write_part` needs for `count` members from `start`."""
        return []

    def write(self, out: Sequence[Tensor], group: Group, start: int) -> None:
        """Fills the rows of each of `out` with the members from `start` on."""
        if start < self.method.baseline:
            self.write_one([rows[0] for rows in out], group, 0)
            out, start = [rows[1:] for rows in out], 1
        if out and (rows := out[0].shape[0]):
            self._write(out, group, start, rows)

    def write_one(
        self, out: Sequence[Tensor], group: Group, member: int, offsets: Sequence[int] = ()
    ) -> None:
        """Writes one member's values of the group's parameters into `out`.

        `offsets` counts only for the unperturbed baseline; for other members, use `write_part`.
        """
        if member < self.method.baseline:
            with torch.no_grad():
                for target, source in zip(out, group.params):
                    shards.local(target).copy_(shards.local(source))
            self.clip(out, group, offsets)
        elif out:
            self._write(out, group, member, 0)

    def write_part(
        self,
        out: Sequence[Tensor],
        group: Group,
        member: int,
        *,
        rows: int = 0,
        offsets: Sequence[int] = (),
        factors: Sequence[Tensor] = (),
    ) -> None:
        """Writes `rows` members from `member` on. With `rows` = 0, one without an axis for it.

        With `offsets`, the group holds contiguous slices of parameters that begin at those
        elements.
        """
        sigmas = [self.sigmas[leaf] for leaf in group.leaves] if self.sigmas else ()
        sigmas = list(map(run_of, sigmas, group.params, offsets)) if offsets else sigmas
        noise = self.seed, self.distribution, group.leaves, group.sigma
        members = member - self.method.baseline, rows, self.method.sides == 2
        kernels.points(out, group.params, *noise, *members, Purpose.NOISE, offsets, factors, sigmas)
        self.clip(out, group, offsets)

    def clip(self, out: Sequence[Tensor], group: Group, offsets: Sequence[int] = ()) -> None:
        for i, leaf in enumerate(group.leaves if self.bounds else ()):
            if leaf in self.bounds:
                self.bounds[leaf].clip(out[i], *((group.params[i], offsets[i]) if offsets else ()))

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        self.write_part(out, group, start, rows=rows)

    def write_noise(
        self,
        out: Tensor,
        leaf: int,
        first: int,
        purpose: int = Purpose.NOISE,
        scale: float = 1.0,
        mirrored: bool = False,
    ) -> None:
        """Fills the rows of `out` with the directions, or one of their factors, from `first` on."""
        if rows := out.shape[0]:
            noise = self.seed, self.distribution, [leaf]
            kernels.points([out], [], *noise, scale, first, rows, mirrored, purpose)

    def update(
        self,
        group: Group,
        originals: Sequence[Tensor],
        moments: Sequence[Tensor],
        kernel: kernels.Kernel,
        slopes: Tensor,
        enabled: Tensor | None,
    ) -> None:
        """Applies the update rule `kernel` to the parameters, with the estimate from `slopes`.

        It starts from `originals` if they are given. A first 0 in `enabled` skips the step.
        """
        out: Sequence[Tensor] = group.params
        offsets: Sequence[int] = ()
        heights: Sequence[int] = ()
        if shards.any_in(out):
            offsets = shards.offsets(out)
            heights = [whole.shape[0] if whole.ndim else 0 for whole in out]
            out, originals, moments = map(shards.all_local, (out, originals, moments))
        estimate = kernels.signed(self.seed), slopes, 1 / group.sigma, enabled
        source = DISTRIBUTIONS[self.distribution], self.low_rank, group.leaves, offsets, heights
        kernels.update(out, originals, moments, *estimate, *kernel, *source)

    def add_rounded(self, leaf: int, param: Tensor, change: Tensor, rate: float = 1.0) -> None:
        """Adds `rate` times the change to a parameter of a half type, and rounds stochastically.

        That is one step of the kernel's rule for momentum, with the change as the velocity and an
        estimate of 0. It rounds by the step's seed, so all ranks and a resumed run round alike.
        """
        numbers = [-rate, 0.0, 1.0]  # the rate, the decay and the momentum
        rule = kernels.Kernel(kernels.RuleId.MOMENTUM, numbers)
        velocity = change.float().contiguous()
        slopes = torch.zeros(1, device="cpu")
        self.update(Group([param], [leaf], 1.0), [], [velocity], rule, slopes, None)
        kernels.mark_written([param])


@dataclass
class LowRankDirections(Directions):
    """Directions in which each matrix moves by A @ B.T / sqrt(low_rank), and the rest as usual.

    A factor is held as [direction, rank, length].
    """

    low_rank: int = 1

    @property
    def largest_draw(self) -> int:
        return super().largest_draw ** 2 * self.low_rank

    def has_factors(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2

    def factors(self, tensor: Tensor, leaf: int, start: int, count: int) -> list[Tensor]:
        if not self.has_factors(tensor):
            return []
        (first, _), (last, _) = self.method.locate(start), self.method.locate(start + count - 1)
        shapes = [(last + 1 - first, self.low_rank, length) for length in tensor.shape]
        left, right = (torch.empty(s, dtype=torch.float32, device=tensor.device) for s in shapes)
        self.write_noise(left, leaf, first, Purpose.LEFT_FACTOR)
        self.write_noise(right, leaf, first, Purpose.RIGHT_FACTOR)
        return [left, right]

    def member_factors(
        self, matrix: Tensor, leaf: int, sigma: float, members: range
    ) -> list[Tensor]:
        """Returns each member's left and right factor in fp32. left.T @ right is its change."""
        first, sides = members.start - self.method.baseline, self.method.sides
        shapes = [(len(members), self.low_rank, length) for length in matrix.shape]
        left, right = both = [matrix.new_empty(shape, dtype=torch.float32) for shape in shapes]
        if first < 0:
            left[0] = right[0] = 0
            left, right, first = left[1:], right[1:], 0
        scale = sigma / math.sqrt(self.low_rank)
        self.write_noise(left, leaf, first, Purpose.LEFT_FACTOR, scale, mirrored=sides == 2)
        for side in range(sides):  # both members of a pair have the same right factor
            self.write_noise(
                right[side::sides], leaf, (first + side) // sides, Purpose.RIGHT_FACTOR
            )
        return both

    def _write(self, out: Sequence[Tensor], group: Group, start: int, rows: int) -> None:
        full, full_out = Group([], [], group.sigma), []
        for target, param, leaf in zip(out, group.params, group.leaves):
            if factors := self.factors(param, leaf, start, max(rows, 1)):
                matrix = Group([param], [leaf], group.sigma)
                self.write_part([target], matrix, start, rows=rows, factors=factors)
            else:
                full.params.append(param)
                full.leaves.append(leaf)
                full_out.append(target)
        if full_out:
            self.write_part(full_out, full, start, rows=rows)


def directions_for(
    method: Method,
    seed: int,
    distribution: str,
    low_rank: int | None,
    bounds: Mapping[int, Bounds],
) -> Directions:
    if low_rank is None:
        return Directions(method, seed, distribution, bounds=bounds)
    if bounds:
        refuse_bounds(low_rank)
    return LowRankDirections(method, seed, distribution, low_rank)


def refuse_bounds(low_rank: int | None) -> None:
    if low_rank is not None:
        raise ValueError(
            f"bounds cannot be combined with low_rank={low_rank}, since a clipped matrix is no"
            " product of factors; leave out one of them"
        )


@dataclass
class Options:
    """The settings that hold for a whole optimizer, and that its state dict restores."""

    num_samples: int
    method: str
    distribution: str
    maximize: bool
    nonfinite: str
    top: int | None
    shaping: str | None
    low_rank: int | None

    def __post_init__(self) -> None:
        self.num_samples = checks.integer("num_samples", self.num_samples, 1, bits=24)
        method = method_named(self.method)
        checks.choice("distribution", self.distribution, DISTRIBUTIONS)
        checks.flag("maximize", self.maximize)
        checks.choice("nonfinite", self.nonfinite, NONFINITE)
        checks.choice("shaping", self.shaping, SHAPINGS)
        self.top = checks.optional_count("top", self.top)
        self.low_rank = checks.optional_count("low_rank", self.low_rank, bits=16)
        if self.top is not None and self.top > self.num_samples:
            raise ValueError(f"top is {self.top}; it cannot pass num_samples={self.num_samples}")
        if self.shaping and method.members(self.top or self.num_samples) == 1:
            raise ValueError(
                f"shaping={self.shaping!r} compares members, and these settings keep only one;"
                " raise num_samples or top, or choose another method"
            )

    @property
    def estimator(self) -> Method:
        return METHODS[self.method]

    @property
    def members(self) -> int:
        return self.estimator.members(self.num_samples)


Side = float | Tensor  # the lower or upper side of a group's bounds


def checked(bounds: Any, params: Sequence[Tensor]) -> tuple[Side, Side]:
    """Checks `bounds`, and returns both sides as floats or tensors. None becomes an infinity."""
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (low, high), but is {checks.describe(bounds)}")
    low, high = _side(bounds[0], -math.inf), _side(bounds[1], math.inf)
    for side in (low, high):
        if isinstance(side, Tensor):
            shards.refuse(params, "a tensor in bounds", "give numbers")
            for param in params:
                checks.broadcasts("bounds", side, param)
    if isinstance(low, Tensor) and isinstance(high, Tensor):
        high = high.to(low.device)
    if not torch.as_tensor((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise ValueError(f"bounds is {checks.describe(bounds)}; each low must be at most its high")
    return low, high


def _side(value: Any, missing: float) -> Side:
    if value is None:
        return missing
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return checks.real("each of bounds", value)


class Bounds:
    """One parameter's lower and upper bound, rounded to its dtype."""

    def __init__(self, sides: tuple[Side, Side], param: Tensor) -> None:
        self._sides: list[Any] = list(sides)
        self._flat: list[Tensor] = []
        largest = torch.finfo(param.dtype).max
        if any(isinstance(side, Tensor) for side in sides):
            wide = (torch.as_tensor(side, dtype=torch.float64) for side in sides)
            self._sides = [side.to(param.device, param.dtype).expand_as(param) for side in wide]
        else:  # clamp refuses a finite number that the dtype does not reach
            self._sides = [x if abs(x) <= largest else x * math.inf for x in self._sides]

    def clip(self, values: Tensor, run: Tensor | None = None, offset: int = 0) -> Tensor:
        """Clamps `values` to the bounds, in place.

        For only a contiguous slice of the parameter, `run` gives its shape and `offset` its start.
        """
        sides = self._sides
        if run is not None and isinstance(sides[0], Tensor):
            self._flat = self._flat or [side.reshape(-1) for side in sides]
            sides = [run_of(side, run, offset) for side in self._flat]
        with torch.inference_mode():  # this mode may write to any tensor
            shards.local(values).clamp_(*sides)
        return values


def run_of(whole: Tensor, run: Tensor, offset: int) -> Tensor:
    """Returns a view of `whole`'s row-major elements from `offset` on, in the shape of `run`."""
    return whole.view(-1)[offset : offset + run.numel()].view(run.shape)


def by_leaf(
    bounds: Sequence[Any], groups: Sequence[tuple[list[Tensor], list[int], float]]
) -> dict[int, Bounds]:
    """Maps each bounded parameter's leaf to its `Bounds`, given `checked` for each group."""
    return {
        leaf: Bounds(sides, param)
        for sides, (params, leaves, _) in zip(bounds, groups)
        if sides is not None
        for param, leaf in zip(params, leaves)
    }
