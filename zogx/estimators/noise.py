"""The directions z: they make the points `x + sigma z`, and are summed into the gradient."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, random_state, torch_private
from zogx.directions import Directions, Group
from zogx.estimators import gumbel
from zogx.estimators.objective import Objective
from zogx.estimators.settings import Settings
from zogx.estimators.symmetry import SymmetryCheck
from zogx.kernels import compute_dtype, mark_written, signed

_BLOCK_BYTES = 1 << 22  # of points
_SUM_BYTES = 1 << 20  # of noise that is summed at once; another value would change the rounding
_MAX_BLOCK_SIZE = 64
_ALIGNMENT = 64  # elements, so that library kernels treat every point alike


class Noise:
    """The directions of one call. The points are requested in order, a block at a time."""

    block_size = 1  # points, unless the user chose a chunk_size

    def __init__(self, settings: Settings, seed: int, objective: Objective) -> None:
        self._settings = settings
        self._seed = seed
        # With batch_dims, each row of an input has its own weights. Parameters get their sum.
        self._has_rows = [settings.batch_dims > 0 and not p for p in objective.is_parameter]
        self._layouts = [
            (x.shape, _dense_strides(x), x.dtype, x.device) for x in objective.variables
        ]

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        """Fills axis 0 of each variable's `out` with the points from number `start` on."""
        raise NotImplementedError

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """Returns `scale` times the sum of `weights[k] * z[k]`, for each variable."""
        raise NotImplementedError

    def generator_state(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the points are made."""
        return contextlib.nullcontext()

    def observe(self, outputs: Tensor, stop: int) -> None:
        """Receives the outputs of the points before `stop`, as soon as they are known."""

    def release_saved(self) -> list[Tensor]:
        """Returns the tensors that `weighted_sum` needs, and drops its references to them."""
        raise NotImplementedError

    def _empty_gradients(self) -> list[Tensor]:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self._layouts
        ]


class StreamNoise(Noise):
    """Noise from the fused kernels, which is regenerated from the seed and never stored."""

    def __init__(self, settings: Settings, seed: int, objective: Objective) -> None:
        super().__init__(settings, seed, objective)
        self._leaves = objective.leaves
        size = sum(_padded(x) * x.element_size() for x in objective.variables)
        self.block_size = min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_BLOCK_SIZE)

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        sigma = self._settings.sigma * self._settings.noise_scale
        self._directions(self._seed).write(out, Group(variables, self._leaves, sigma), start)

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        weights, out = weights * (scale * self._settings.noise_scale), self._empty_gradients()
        shared = [i for i, has_rows in enumerate(self._has_rows) if not has_rows]
        summed = weights.flatten(1).sum(1) if weights.ndim > 1 else weights
        directions = self._directions(_saved_seed(saved))
        directions.write_sum([out[i] for i in shared], [self._leaves[i] for i in shared], summed)
        for gradient, leaf in itertools.compress(zip(out, self._leaves), self._has_rows):
            _write_sum_by_rows(gradient, directions.write_noise, leaf, weights)
        return out

    def release_saved(self) -> list[Tensor]:
        """Returns the seed, to be saved with the outputs that belong to it.

        A checkpoint replaces both by those of a second call, which may have drawn another seed.
        """
        return [torch.full((), signed(self._seed), dtype=torch.int64, device="cpu")]

    def _directions(self, seed: int) -> Directions:
        return Directions(self._settings.method, seed, str(self._settings.source))


class GumbelNoise(StreamNoise):
    """Gumbel noise from the stream. The gradient sums each draw's score, and not the draw."""

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        first = start - self._settings.method.baseline
        for x, leaf, rows in zip(variables, self._leaves, out):
            noise = rows.new_zeros(rows.shape, dtype=compute_dtype(x))
            if len(drawn := noise[max(-first, 0) :]):  # the baseline's stays 0
                gumbel.write(self._seed, drawn, leaf, max(first, 0))
            rows.data.copy_(noise.mul_(self._settings.sigma).add_(x))  # the buffer marks the write

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        weights, out = weights * scale, self._empty_gradients()
        write = functools.partial(gumbel.write, _saved_seed(saved), scores=True)
        summed = weights.reshape(len(weights), -1).sum(1)
        for gradient, leaf, has_rows in zip(out, self._leaves, self._has_rows):
            _write_sum_by_rows(gradient, write, leaf, weights if has_rows else summed)
        return out


def _saved_seed(saved: Sequence[Tensor]) -> int:
    return int(saved[0]) % (1 << 64)


def _write_sum_by_rows(
    out: Tensor, write_noise: Callable[..., None], leaf: int, weights: Tensor
) -> None:
    """Sums a few directions at a time in torch, since the kernel takes no weights by row."""
    total = torch.zeros_like(out, dtype=compute_dtype(out))
    count = max(_SUM_BYTES // max(total.nbytes, 1), 1)
    noise = total.new_empty((min(count, len(weights)), *out.shape))
    for start in range(0, len(weights), count):
        own = _align_rows(weights[start : start + count].to(total), noise)
        write_noise(noise[: len(own)], leaf, start)
        total += noise[: len(own)].mul_(own).sum(0)
    out.copy_(total)


class SamplerNoise(Noise):
    """Noise from a user's sampler. It cannot be drawn again, so it is stored until it is summed.

    A scalar output gives a direction's weight at once, so only the running sums are stored. Other
    outputs need the incoming gradient, so all draws are saved for the backward pass.
    """

    def __init__(
        self, settings: Settings, seed: int, objective: Objective, symmetry: SymmetryCheck
    ) -> None:
        super().__init__(settings, seed, objective)
        self._symmetry = symmetry
        self._noted: list[Tensor] = []
        self._sampler: Any = settings.source
        self._generators = objective.generators
        self._draws: dict[int, list[Tensor]] = {}
        self._sums: list[Tensor] = []
        self._summed = 0  # directions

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
                rows.data[row] = value  # the buffer marks the write

    def weighted_sum(self, weights: Tensor, scale: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        sums, count = saved, len(self._layouts)
        if not self._summed:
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
            return random_state.forked(self._generators, self._seed)
        return contextlib.nullcontext()

    def observe(self, outputs: Tensor, stop: int) -> None:
        if outputs.ndim == 1:
            method, first = self._settings.method, self._summed
            self._sums, self._summed = self._sums or self._zeros(), method.directions(stop)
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

    New memory for every block would take longer than a cheap objective does.
    """

    def __init__(self, variables: list[Tensor], size: int, is_plain: bool) -> None:
        """If it `is_plain`, each block is new and contiguous, for a vectorized objective."""
        self.size, self._is_plain = size, is_plain
        self._variables = variables
        self._tensors: list[Tensor] = []
        self._points: list[tuple[Tensor, ...]] = []  # views of those
        self._own_writes = 0
        self._own_usage = 0, 0, 0

    def fill(self, count: int, write: Callable[[list[Tensor]], None]) -> None:
        """Lets `write` put so many new points into the buffer."""
        is_used = self._is_plain or (self._points and self._usage() != self._own_usage)
        if is_used or not self._tensors:
            self._allocate()
        write(self.stacked(count))
        mark_written(self._tensors)
        self._own_writes += len(self._tensors)

    def stacked(self, count: int) -> list[Tensor]:
        """Returns a tensor for each variable, with the points along axis 0."""
        return self._tensors if count == self.size else [x[:count] for x in self._tensors]

    def points(self, count: int) -> list[tuple[Tensor, ...]]:
        """Returns the points one by one, each as a view for each variable."""
        if not self._points:
            self._points = list(zip(*(x.unbind() for x in self._tensors)))
            self._own_usage = self._usage()
        return self._points[:count]

    def _allocate(self) -> None:
        self._points, self._tensors = [], []  # frees the old memory first
        for x in self._variables:
            strides = _padded(x), *_dense_strides(x)
            shape = self.size, *x.shape
            self._tensors.append(
                x.new_empty(shape) if self._is_plain else x.new_empty_strided(shape, strides)
            )

    def _usage(self) -> tuple[int, int, int]:
        """Counts references to the views, tensors that share their memory, and others' writes."""
        return (
            sum(map(sys.getrefcount, itertools.chain.from_iterable(self._points))),
            sum(map(torch_private.memory_users, self._tensors)),
            sum(map(torch_private.version, self._tensors)) - self._own_writes,
        )


def refuse_sigma_that_rounds_away(variable: Tensor, sigma: float) -> None:
    """Raises if adding sigma leaves any finite element as it is, since its gradient would be 0."""
    if not variable.numel():
        return
    low, high = variable.aminmax()
    largest = max(-low.item(), high.item())
    if not math.isfinite(largest):
        largest = variable.nan_to_num(0, 0, 0).abs().max().item()
    info = torch.finfo(variable.dtype)
    spacing = math.ldexp(info.eps, math.frexp(max(largest, info.tiny))[1] - 1)
    if sigma < spacing / 2:
        raise ValueError(
            f"sigma={sigma:g} rounds away in {checks.describe(variable)}, which has an element of"
            f" size {largest:g}, so that element's gradient would be lost. Raise sigma to at least"
            f" {spacing:g}, or use a wider dtype. If the element is a mask, make it infinite."
        )


def _is_reentrant_recomputation() -> bool:
    """Returns whether this is inside a backward pass, and not in a non-reentrant checkpoint."""
    if torch_private.backward_pass_id() < 0:
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return True
    except RuntimeError:  # such hooks are set, and a non-reentrant checkpoint works through them
        return False


def _padded(tensor: Tensor) -> int:
    return -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _align_rows(weights: Tensor, noise: Tensor) -> Tensor:
    """Appends axes to the weights, so that they broadcast over each row of the noise."""
    return weights.reshape(*weights.shape, *[1] * (noise.ndim - weights.ndim))
