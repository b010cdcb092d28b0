"""The directions z: they make the points `x + sigma z`, and are summed into the gradient."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from zogx import guards, kernels
from zogx._utils import checks, torch_private
from zogx.estimators.settings import Settings, SymmetryCheck
from zogx.kernels import compute_dtype, mark_written

Point = Sequence[Tensor]  # a value for each variable

_BLOCK_BYTES = 1 << 22  # the memory for one block of points
_MAX_BLOCK_SIZE = 128
_ALIGNMENT = 64  # elements, so that library kernels treat every point alike


class Noise:
    """The directions of one call, which the fused kernels regenerate from the seed.

    The points are requested in order, a block at a time. A subclass has another source of noise.
    """

    def __init__(
        self,
        settings: Settings,
        seed: Tensor,
        variables: list[Tensor],
        leaves: list[int],
        is_parameter: list[bool],
    ) -> None:
        self._settings, self._seed, self._leaves = settings, seed, leaves
        # With batch_dims, each row of an input has separate weights. Parameters get their sum.
        self._has_rows = [settings.batch_dims > 0 and not p for p in is_parameter]
        self._layouts = [(x.shape, _dense_strides(x), x.dtype, x.device) for x in variables]

    def block_size(self) -> int:
        """Returns the number of points in a block, unless the user chose a chunk_size."""
        size = sum([_padded(shape) * dtype.itemsize for shape, _, dtype, _ in self._layouts])
        return min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_BLOCK_SIZE)

    def generator_state(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the points are made."""
        return contextlib.nullcontext()

    def write_points(self, variables: list[Tensor], start: int, out: list[Tensor]) -> None:
        """Fills axis 0 of each variable's `out` with the points from number `start` on."""
        settings = self._settings
        if start < settings.method.baseline:
            torch_private.copy_all([rows[0] for rows in out], variables)
            out, start = [rows[1:] for rows in out], 1
        if rows := out[0].shape[0]:
            noise = int(self._seed.item()), str(settings.source), self._leaves
            scale, first = settings.sigma * settings.noise_scale, start - settings.method.baseline
            kernels.points(out, variables, *noise, scale, first, rows, settings.method.sides == 2)

    def observe(self, outputs: Tensor, stop: int) -> None:
        """Receives the outputs of the points before `stop`, as soon as they are known."""

    def release_saved(self) -> list[Tensor]:
        """Returns the tensors that `gradients` needs, and drops its references to them.

        Here that is the seed. It is saved with the outputs that belong to it, since a checkpoint
        replaces them by those of a second call, which may have drawn another seed.
        """
        return [self._seed]

    def gradients(self, incoming: Tensor, outputs: Tensor, *saved: Tensor) -> list[Tensor]:
        """Returns the sum of the directions with their weights, for each variable."""
        source, weights = str(self._settings.source), self._weights(incoming, outputs)
        summed = (
            weights.flatten(1).sum(1) if weights.ndim > 1 and not all(self._has_rows) else weights
        )
        gradients = self._empty_gradients()
        together: dict[int, Tensor] = {}  # by leaf
        for gradient, leaf, has_rows in zip(gradients, self._leaves, self._has_rows):
            number, table = kernels.source(source, gradient, scores=True)
            if has_rows or table is not None:
                chosen = (weights if has_rows else summed).to(gradient.device)
                kernels.row_sums(gradient, *saved, chosen, number, leaf, table)
            else:
                together[leaf] = gradient
        if together:
            out, leaves = list(together.values()), list(together)
            kernels.sums(out, 0, *saved, [], summed, 0, number, leaves, (), True)
        return gradients

    def _weights(self, incoming: Tensor, outputs: Tensor) -> Tensor:
        """Returns the weight of each direction, and with batch_dims of each of its rows."""
        settings, method = self._settings, self._settings.method
        scale = settings.sigma * settings.num_samples, settings.noise_scale
        return kernels.slopes(
            outputs, incoming, method.baseline, method.sides, settings.batch_dims, *scale
        )

    def _empty_gradients(self) -> list[Tensor]:
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self._layouts
        ]


class SamplerNoise(Noise):
    """Noise from a user's sampler. It cannot be drawn again, so it is stored until it is summed.

    A scalar output gives a direction's weight at once, so only the running sums are stored. Other
    outputs need the incoming gradient, so all draws are saved for the backward pass.
    """

    def __init__(self, generators: list[Any], symmetry: SymmetryCheck, *given: Any) -> None:
        super().__init__(*given)
        self._symmetry = symmetry
        self._noted: list[Tensor] = []  # for the check of symmetry
        self._sampler: Any = self._settings.source
        self._generators = generators
        self._draws: dict[int, list[Tensor]] = {}  # by direction, until it is summed
        self._sums: list[Tensor] = []
        self._summed = 0  # the number of directions in the sums

    def block_size(self) -> int:
        return 1  # so that each draw is summed and freed at once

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

    def gradients(self, incoming: Tensor, outputs: Tensor, *saved: Tensor) -> list[Tensor]:
        gradients = self._empty_gradients()
        if self._summed:
            scale = incoming.double() / (self._settings.sigma * self._settings.num_samples)
            return [torch.mul(total, scale.to(total), out=x) for total, x in zip(saved, gradients)]
        count, sums = len(gradients), self._zeros()
        for k, weight in enumerate(self._weights(incoming, outputs)):
            self._add(sums, weight, saved[k * count : (k + 1) * count])
        return list(map(Tensor.copy_, gradients, sums))

    def generator_state(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the sampler off torch's generators while a reentrant checkpoint is recomputed.

        Its first pass ran without gradients and drew nothing, so draws in the second would shift
        the dropout masks of later layers. With `smooth`, both passes draw.
        """
        if not self._settings.smooth and _is_reentrant_recomputation():
            return guards.forked(self._generators, int(self._seed) % (1 << 64))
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

    def fill(self, noise: Noise, start: int, count: int) -> list[Tensor]:
        """Writes `count` points from number `start` on, and returns them along each axis 0."""
        if self._is_vectorized:
            stacked = kernels.empty_stacks(self._variables, count)
        else:
            if not self._tensors or (self._points and self._usage() != self._usage_when_new):
                self._points, self._tensors = [], []  # frees the old memory first
                self._tensors = list(map(self._allocate, self._variables))
            stacked = self._tensors if count == self.size else [x[:count] for x in self._tensors]
            mark_written(self._tensors)
            self._fills += 1
        noise.write_points(self._variables, start, stacked)
        return stacked

    def points(self, count: int) -> list[Point]:
        """Returns the points one by one, each as a view for each variable."""
        if not self._points:
            self._points = list(zip(*(x.unbind() for x in self._tensors)))
            self._usage_when_new = self._usage()
        return self._points[:count]

    def _allocate(self, x: Tensor) -> Tensor:
        return x.new_empty_strided((self.size, *x.shape), (_padded(x.shape), *_dense_strides(x)))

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


def _padded(shape: torch.Size) -> int:
    """Returns the number of elements, rounded up to the alignment."""
    return -(-shape.numel() // _ALIGNMENT) * _ALIGNMENT


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _align_rows(weights: Tensor, noise: Tensor) -> Tensor:
    """Appends axes to the weights, so that they broadcast over each row of the noise."""
    return weights.reshape(*weights.shape, *[1] * (noise.ndim - weights.ndim))
