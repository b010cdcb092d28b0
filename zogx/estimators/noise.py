"""The directions z: they make the points `x + sigma z`, and are summed into the gradient."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from zogx._utils import checks, guards, torch_private
from zogx.directions import METHODS, Directions, Group
from zogx.estimators.objective import Objective
from zogx.estimators.settings import Settings, SymmetryCheck
from zogx.kernels import compute_dtype, mark_written, signed

Point = Sequence[Tensor]  # a value for each variable

_BLOCK_BYTES = 1 << 22  # the memory for one block of points
_SUM_BYTES = 1 << 20  # the noise that is summed at once; another value would change the rounding
_MAX_BLOCK_SIZE = 64
_ALIGNMENT = 64  # elements, so that library kernels treat every point alike
_UNIFORM_VALUES = 1 << 16  # how many values the stream's uniform distribution takes
_UNIFORM_SPACING = float.fromhex("0x1.bb67aep-15")  # between two of them


def write_draws(
    out: Tensor, distribution: str, seed: int, leaf: int, start: int, scores: bool = False
) -> None:
    """Fills the rows of an fp32 or fp64 tensor with the stream's draws from number `start` on.

    Gumbel noise is the uniform noise looked up in a table, as docs/stream.md specifies. With
    `scores`, each Gumbel draw g is replaced by its score 1 - exp(-g).
    """
    source = "uniform" if distribution == "gumbel" else distribution
    Directions(METHODS["naive"], seed, source).write_noise(out, leaf, start)
    if distribution == "gumbel":
        indices = out.mul_(1 / _UNIFORM_SPACING).add_(_UNIFORM_VALUES / 2).long()
        out.copy_(_gumbel_tables(out.device)[int(scores)].take(indices))


@functools.cache
def _gumbel_tables(device: torch.device) -> Tensor:
    """Returns a row of the quantiles, and a row of their scores.

    None lies so near to a tie in fp32 that the last bits of a logarithm could change it.
    """
    logs = [math.log((h + 0.5) / _UNIFORM_VALUES) for h in range(_UNIFORM_VALUES)]
    rows = [[-math.log(-x) for x in logs], [1 + x for x in logs]]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.float32, device=device)


class Noise:
    """The directions of one call, which the fused kernels regenerate from the seed.

    The points are requested in order, a block at a time. Subclasses have other sources of noise.
    """

    def __init__(self, settings: Settings, seed: int, objective: Objective) -> None:
        self._settings = settings
        self._seed = seed
        self._leaves = objective.leaves
        # With batch_dims, each row of an input has separate weights. Parameters get their sum.
        self._has_rows = [settings.batch_dims > 0 and not p for p in objective.is_parameter]
        self._layouts = [
            (x.shape, _dense_strides(x), x.dtype, x.device) for x in objective.variables
        ]
        size = sum(_padded(x) * x.element_size() for x in objective.variables)
        # The number of points in a block, unless the user chose a chunk_size.
        self.block_size = min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_BLOCK_SIZE)

    def generator_state(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the points are made."""
        return contextlib.nullcontext()

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        """Fills axis 0 of each variable's `out` with the points from number `start` on."""
        group = Group(variables, self._leaves, self._settings.sigma * self._settings.noise_scale)
        self._directions(self._seed).write(out, group, start)

    def observe(self, outputs: Tensor, stop: int) -> None:
        """Receives the outputs of the points before `stop`, as soon as they are known."""

    def release_saved(self) -> list[Tensor]:
        """Returns the tensors that `weighted_sum` needs, and drops its references to them.

        Here that is the seed. It is saved with the outputs that belong to it, since a checkpoint
        replaces them by those of a second call, which may have drawn another seed.
        """
        return [torch.full((), signed(self._seed), dtype=torch.int64, device="cpu")]

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """Returns `scale` times the sum of `weights[k] * z[k]`, for each variable."""
        seed = int(saved[0]) % (1 << 64)
        weights = weights * (scale * self._settings.noise_scale)
        summed = weights.flatten(1).sum(1) if weights.ndim > 1 else weights
        gradients = self._empty_gradients()
        fused: dict[int, Tensor] = {}  # by leaf
        for gradient, leaf, has_rows in zip(gradients, self._leaves, self._has_rows):
            if has_rows or self._settings.source == "gumbel":
                self._sum_in_torch(gradient, seed, leaf, weights if has_rows else summed)
            else:
                fused[leaf] = gradient
        if fused:
            self._directions(seed).write_sum(list(fused.values()), list(fused), summed)
        return gradients

    def _directions(self, seed: int) -> Directions:
        return Directions(self._settings.method, seed, str(self._settings.source))

    def _empty_gradients(self) -> list[Tensor]:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self._layouts
        ]

    def _sum_in_torch(self, out: Tensor, seed: int, leaf: int, weights: Tensor) -> None:
        """Sums a few directions at a time. The kernel takes no weights by row, and no scores."""
        total = torch.zeros_like(out, dtype=compute_dtype(out))
        count = max(_SUM_BYTES // max(total.nbytes, 1), 1)
        buffer = total.new_empty((min(count, len(weights)), *out.shape))
        for start in range(0, len(weights), count):
            block = weights[start : start + count].to(total)
            noise = buffer[: len(block)]
            write_draws(noise, str(self._settings.source), seed, leaf, start, scores=True)
            total += noise.mul_(_align_rows(block, noise)).sum(0)
        out.copy_(total)


class GumbelNoise(Noise):
    """Gumbel noise from the stream, which the kernels cannot add to the variables themselves."""

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        first = start - self._settings.method.baseline
        for x, leaf, rows in zip(variables, self._leaves, out):
            noise = rows.new_zeros(rows.shape, dtype=compute_dtype(x))
            if len(drawn := noise[max(-first, 0) :]):  # the baseline's stays 0
                write_draws(drawn, "gumbel", self._seed, leaf, max(first, 0))
            # The buffer raises the version.
            rows.data.copy_(noise.mul_(self._settings.sigma).add_(x))


class SamplerNoise(Noise):
    """Noise from a user's sampler. It cannot be drawn again, so it is stored until it is summed.

    A scalar output gives a direction's weight at once, so only the running sums are stored. Other
    outputs need the incoming gradient, so all draws are saved for the backward pass.
    """

    def __init__(
        self, settings: Settings, seed: int, objective: Objective, symmetry: SymmetryCheck
    ) -> None:
        super().__init__(settings, seed, objective)
        self.block_size = 1  # so that each draw is summed and freed at once
        self._symmetry = symmetry
        self._noted: list[Tensor] = []  # for the check of symmetry
        self._sampler: Any = settings.source
        self._generators = objective.generators
        self._draws: dict[int, list[Tensor]] = {}  # by direction, until it is summed
        self._sums: list[Tensor] = []
        self._summed = 0  # the number of directions in the sums

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        method = self._settings.method
        for row, member in enumerate(range(start, start + len(out[0]))):
            point = variables
            if member >= method.baseline:
                k, sign = method.locate(member)
                if k not in self._draws:
                    self._draws[k] = [self._draw(variable) for variable in variables]
                    self._symmetry.note(self._draws[k], self._noted)
                scale = sign * self._settings.sigma
                point = [x.to(z.dtype).add(z, alpha=scale) for x, z in zip(point, self._draws[k])]
            for rows, value in zip(out, point):
                rows.data[row] = value  # the buffer raises the version

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        sums = saved
        if not self._summed:  # so the draws were saved
            count = len(self._layouts)
            sums = self._zeros()
            for k, weight in enumerate(weights):
                self._add(sums, weight, saved[k * count : (k + 1) * count])
        return [torch.mul(t, scale.to(t), out=x) for t, x in zip(sums, self._empty_gradients())]

    def generator_state(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the sampler off torch's generators while a reentrant checkpoint is recomputed.

        Its first pass ran without gradients and drew nothing, so draws in the second would shift
        the dropout masks of later layers. With `smooth`, both passes draw.
        """
        if not self._settings.smooth and _is_reentrant_recomputation():
            return guards.forked(self._generators, self._seed)
        return contextlib.nullcontext()

    def observe(self, outputs: Tensor, stop: int) -> None:
        if outputs.ndim == 1:
            method = self._settings.method
            first = self._summed
            self._summed = method.directions(stop)
            self._sums = self._sums or self._zeros()
            for k, weight in enumerate(method.slopes(outputs, first, self._summed), first):
                self._add(self._sums, weight, self._draws.pop(k))

    def release_saved(self) -> list[Tensor]:
        self._symmetry.judge(self._noted)
        saved = self._sums or [z for draws in self._draws.values() for z in draws]
        self._sums, self._draws, self._noted = [], {}, []
        return saved

    def _draw(self, variable: Tensor) -> Tensor:
        draw = self._sampler(variable.shape)
        if not isinstance(draw, Tensor):
            draw = torch.tensor(checks.real("a sampler's result", draw), dtype=torch.float64)
        draw = draw.detach().to(variable.device, compute_dtype(variable), copy=True)
        try:
            return draw.expand_as(variable)
        except RuntimeError:
            raise ValueError(
                f"the sampler was asked for shape {list(variable.shape)} and returned"
                f" {list(draw.shape)}, which does not broadcast to it; use a scalar distribution"
            ) from None

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(x, dtype=compute_dtype(x)) for x in self._empty_gradients()]

    def _add(self, sums: Sequence[Tensor], weight: Tensor, draws: Sequence[Tensor]) -> None:
        for total, z, has_rows in zip(sums, draws, self._has_rows):
            total.addcmul_(z, (_align_rows(weight, z) if has_rows else weight.sum()).to(total))


class PointBuffer:
    """Memory for a block of points, which is reused unless the objective kept or altered a point.

    New memory for every block would take longer than a cheap objective does. Only a vectorized
    objective gets that, since it is promised plain, contiguous tensors.
    """

    def __init__(self, variables: list[Tensor], size: int, is_vectorized: bool) -> None:
        self.size = size
        self._is_vectorized = is_vectorized
        self._variables = variables
        self._tensors: list[Tensor] = []
        self._points: list[Point] = []  # views of those
        self._fills = 0  # each of which raises the tensors' versions
        self._usage_when_new = 0, 0, 0

    def fill(self, noise: Noise, start: int, count: int) -> None:
        """Writes `count` points, from number `start` on, into the buffer."""
        is_in_use = self._points and self._usage() != self._usage_when_new
        if is_in_use or self._is_vectorized or not self._tensors:
            self._points, self._tensors = [], []  # frees the old memory first
            self._tensors = list(map(self._allocate, self._variables))
        noise.write_points(self._variables, start, self.stacked(count))
        mark_written(self._tensors)
        self._fills += 1

    def stacked(self, count: int) -> list[Tensor]:
        """Returns a tensor for each variable, with the points along axis 0."""
        return self._tensors if count == self.size else [x[:count] for x in self._tensors]

    def points(self, count: int) -> list[Point]:
        """Returns the points one by one, each as a view for each variable."""
        if not self._points:
            self._points = list(zip(*(x.unbind() for x in self._tensors)))
            self._usage_when_new = self._usage()
        return self._points[:count]

    def _allocate(self, x: Tensor) -> Tensor:
        if self._is_vectorized:
            return x.new_empty((self.size, *x.shape))
        return x.new_empty_strided((self.size, *x.shape), (_padded(x), *_dense_strides(x)))

    def _usage(self) -> tuple[int, int, int]:
        """Counts references to the views, tensors that share their memory, and others' writes."""
        return (
            sum(map(sys.getrefcount, itertools.chain.from_iterable(self._points))),
            sum(map(torch_private.memory_users, self._tensors)),
            sum(map(torch_private.version, self._tensors)) - self._fills * len(self._tensors),
        )


def _is_reentrant_recomputation() -> bool:
    """Returns whether this is inside a backward pass, and not in a non-reentrant checkpoint."""
    if not ModuleTracker().is_bw:
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return True
    except RuntimeError:  # such hooks are set, and a non-reentrant checkpoint works through them
        return False


def _padded(tensor: Tensor) -> int:
    """Returns the number of elements, rounded up to the alignment."""
    return -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _align_rows(weights: Tensor, noise: Tensor) -> Tensor:
    """Appends axes to the weights, so that they broadcast over each row of the noise."""
    return weights.reshape(*weights.shape, *[1] * (noise.ndim - weights.ndim))
