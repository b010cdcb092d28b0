"""Where an estimate's points come from, and how their losses go back into a gradient.

Both sources are asked for the members in order, in runs of at most `rows`.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from zogx._autograd.settings import Sampler, Settings
from zogx._base import checks, torch_private
from zogx._kernels.operators import compute_dtype, mark_written
from zogx._search.directions import Directions, Group

_BUFFER_BYTES = 1 << 20
_MAX_ROWS = 64
_ALIGNMENT = 64  # elements, so that library kernels treat every row alike


def _padded(tensor: Tensor) -> int:
    return -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT


def _rows_like(tensor: Tensor, rows: int) -> Tensor:
    layout = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    return tensor.new_empty_strided((rows, *tensor.shape), (_padded(tensor), *layout.stride()))


def _only_row(buffer: Tensor) -> Tensor | None:
    """The one row of a large buffer, unless the objective has kept it."""
    is_free = buffer.nbytes > _BUFFER_BYTES and torch_private.memory_users(buffer) == 1
    return buffer[0].data if is_free and len(buffer) == 1 else None


def _by_rows(coefficients: Tensor, noise: Tensor) -> Tensor:
    return coefficients.reshape(*coefficients.shape, *[1] * (noise.ndim - coefficients.ndim))


def _addresses(rows: list[tuple[Tensor, ...]]) -> list[int]:
    return list(map(Tensor.data_ptr, itertools.chain.from_iterable(rows)))


class Points:
    def __init__(
        self, settings: Settings, variables: list[Tensor], batched: list[int], rows: int
    ) -> None:
        """The `batched` variables have independent rows, and a loss then has one for each."""
        self.batched = set(batched)
        self.settings = settings
        self.variables = variables
        self.rows = min(rows, settings.method.members(settings.num_samples))
        self._buffers = [_rows_like(variable, self.rows) for variable in variables]
        self._views: list[tuple[Tensor, ...]] = []
        self._addresses: list[int] = []

    def make(self, start: int, stop: int) -> list[Tensor]:
        """For each variable, those members on axis 0, in memory that the next call reuses."""
        full = stop - start == self.rows
        out = self._buffers if full else [buffer[: stop - start] for buffer in self._buffers]
        self._fill(out, start)
        mark_written(out)
        return out

    def one_by_one(self, anew: bool) -> list[tuple[Tensor, ...]]:
        """Views of each row. They are kept, unless moved: cuDNN's recurrent layers do that."""
        if anew or not self._views or self._addresses != _addresses(self._views):
            self._views = list(zip(*(buffer.unbind() for buffer in self._buffers)))
            self._addresses = _addresses(self._views)
        return self._views

    def _fill(self, out: list[Tensor], start: int) -> None:
        raise NotImplementedError

    def absorb(self, losses: Tensor, stop: int) -> None:
        """Learns that the losses before `stop` are known."""

    def gradient(self, losses: Tensor, factor: Tensor) -> list[Tensor]:
        """`factor` times the sum of slope[k] * z[k]."""
        raise NotImplementedError


class StreamPoints(Points):
    """The fused path. Small variables get many points from one kernel call."""

    def __init__(
        self,
        settings: Settings,
        variables: list[Tensor],
        batched: list[int],
        leaves: list[int],
        directions: Directions,
    ) -> None:
        size = sum(_padded(variable) * variable.element_size() for variable in variables)
        rows = min(max(_BUFFER_BYTES // max(size, 1), 1), _MAX_ROWS)
        super().__init__(settings, variables, batched, settings.chunk_size or rows)
        self._leaves = leaves
        self._directions = directions

    def _fill(self, out: list[Tensor], start: int) -> None:
        scale = self.settings.sigma * self.settings.spread
        self._directions.write(out, Group(self.variables, self._leaves, scale), start)

    def gradient(self, losses: Tensor, factor: Tensor) -> list[Tensor]:
        self._views = []
        # The gradient takes the points' memory: at once if it fits, or else through the allocator.
        reused = [_only_row(buffer) for buffer in self._buffers]
        self._buffers = []
        coefficients = self.settings.method.slopes(losses) * (factor * self.settings.spread)
        out = [
            torch.empty_like(x) if row is None else row for x, row in zip(self.variables, reused)
        ]
        if coefficients.ndim == 1:
            self._directions.write_sum(out, self._leaves, coefficients)
            return out
        shared = [i for i in range(len(out)) if i not in self.batched]
        leaves = [self._leaves[i] for i in shared]
        self._directions.write_sum([out[i] for i in shared], leaves, coefficients.flatten(1).sum(1))
        for i in self.batched:
            self._write_sum_by_rows(out[i], self._leaves[i], coefficients)
        return out

    def _write_sum_by_rows(self, out: Tensor, leaf: int, coefficients: Tensor) -> None:
        """The noise is drawn again, a few directions at a time."""
        total = torch.zeros_like(out, dtype=compute_dtype(out))
        count = max(_BUFFER_BYTES // max(total.nbytes, 1), 1)
        noise = total.new_empty((min(count, len(coefficients)), *out.shape))
        for start in range(0, len(coefficients), count):
            own = _by_rows(coefficients[start : start + count].to(total), noise)
            self._directions.write_noise(noise[: len(own)], leaf, start)
            total += noise[: len(own)].mul_(own).sum(0)
        out.copy_(total)


class SampledPoints(Points):
    """A custom sampler cannot repeat its draws, so each is kept until its losses are in."""

    def __init__(
        self, settings: Settings, variables: list[Tensor], batched: list[int], sampler: Sampler
    ) -> None:
        super().__init__(settings, variables, batched, settings.chunk_size or 1)
        self._sampler = sampler
        self._draws: dict[int, list[Tensor]] = {}
        self._absorbed = 0
        self._sums = [torch.zeros_like(x, dtype=compute_dtype(x)) for x in variables]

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

    def _fill(self, out: list[Tensor], start: int) -> None:
        method = self.settings.method
        for row, member in enumerate(range(start, start + len(out[0]))):
            point = self.variables
            if member >= method.baseline:
                k, sign = method.locate(member)
                if k not in self._draws:
                    self._draws[k] = [self._draw(variable) for variable in self.variables]
                scale = sign * self.settings.sigma
                point = [x.to(z.dtype).add(z, alpha=scale) for x, z in zip(point, self._draws[k])]
            for rows, value in zip(out, point):
                rows[row] = value

    def absorb(self, losses: Tensor, stop: int) -> None:
        method = self.settings.method
        first, self._absorbed = self._absorbed, method.directions(stop)
        for k, slope in enumerate(method.slopes(losses, first, self._absorbed), first):
            for i, (total, z) in enumerate(zip(self._sums, self._draws.pop(k))):
                total.addcmul_(
                    z, (_by_rows(slope, z) if i in self.batched else slope.sum()).to(total)
                )

    def gradient(self, losses: Tensor, factor: Tensor) -> list[Tensor]:
        return [t.mul_(factor.to(t)).to(x.dtype) for t, x in zip(self._sums, self.variables)]
