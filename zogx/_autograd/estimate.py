"""One call of a zero-order function: its value now, and its estimated gradient later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._autograd.objective import Objective
from zogx._autograd.points import Points, SampledPoints, StreamPoints
from zogx._autograd.settings import Settings
from zogx._base import checks, interrupts, random_state, vmap
from zogx._search.directions import Directions
from zogx._search.resolution import ResolutionCheck


def as_value(output: Any, settings: Settings) -> Tensor:
    """A copy of the objective's output, in a type that a gradient can pass through."""
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the objective must return a tensor, but returned {checks.describe(output)}; wrap a"
            " number or an array in torch.as_tensor()"
        )
    scalar, dims = settings.scalar_output, settings.batch_dims
    if dims and (output.ndim != dims if scalar else output.ndim < dims):
        raise ValueError(
            f"with batch_dims={dims} the objective must return one loss for each row, but returned"
            f" shape {list(output.shape)}; keep the rows' axes and reduce the others, or pass"
            " scalar_output=False to keep those too"
        )
    if scalar and output.ndim != dims:
        raise RuntimeError(
            f"the objective must return a scalar (0-dim) tensor, but returned shape"
            f" {list(output.shape)}; reduce it, or pass scalar_output=False"
        )
    if output.is_complex():
        raise TypeError("the objective returned a complex tensor; use torch.view_as_real()")
    dtype = output.dtype if output.is_floating_point() else torch.get_default_dtype()
    return output.detach().to(dtype, copy=True)


def rewound_if_interrupted(generators: list[torch.Generator], work: Callable[[], Any]) -> Any:
    """So that the work can be done again after Ctrl-C, with the same result."""
    random = random_state.RandomState(generators)
    try:
        result = work()
        interrupts.exposed()
    except (KeyboardInterrupt, SystemExit):
        random.restore()
        raise
    return result


class Estimate:
    def __init__(
        self, settings: Settings, seed: int, objective: Objective, resolution: ResolutionCheck
    ) -> None:
        self.settings = settings
        self.seed = seed
        self.objective = objective
        self._resolution = resolution

    def value(self, tensors: Sequence[Tensor]) -> Tensor:
        """The caller is sheltered from Ctrl-C, as is that of `gradient`."""
        self._autocast = random_state.AutocastState()
        output = self.objective.first(tensors)
        value = as_value(output, self.settings)
        self._shape, dims = output.shape, self.settings.batch_dims
        self._by_rows = []
        if dims:
            self._by_rows = list(filter(self.objective.has_rows, range(len(self.objective.leaves))))
        for variable in self._by_rows:
            if tensors[variable].shape[:dims] != output.shape[:dims]:
                raise ValueError(
                    f"with batch_dims={dims}, a perturbed argument of shape"
                    f" {list(tensors[variable].shape)} must begin with the output's rows,"
                    f" {list(output.shape[:dims])}. Expand what the rows share, or leave it out of"
                    " argnums."
                )
        self._baseline = output.detach().clone() if self.settings.method.baseline else None
        return value

    def gradient(self, tensors: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        settings, leaves = self.settings, self.objective.leaves
        values = self.objective.values(tensors)
        variables = values[: len(leaves)]
        scale = settings.sigma * settings.spread
        if self._resolution.is_due(scale):
            self._resolution((variable, scale) for variable in variables)
        cotangent = cotangent.detach().double()
        incoming = cotangent if cotangent.ndim == 0 else cotangent.new_ones(())

        def estimate() -> list[Tensor]:
            points: Points
            if isinstance(settings.source, str):
                directions = Directions(settings.method, self.seed, settings.source)
                points = StreamPoints(settings, variables, self._by_rows, leaves, directions)
            else:
                points = SampledPoints(settings, variables, self._by_rows, settings.source)
            with self._autocast.applied():
                losses = self._losses(points, values[len(leaves) :], cotangent)
            return points.gradient(losses, incoming / (settings.sigma * settings.num_samples))

        work = functools.partial(self.objective.undisturbed, values, estimate)
        if isinstance(settings.source, str):
            return work()
        return rewound_if_interrupted(self.objective.random.generators, work)  # a sampler draws

    def _losses(self, points: Points, others: Sequence[Any], cotangent: Tensor) -> Tensor:
        """The one loop of all methods. A loss is the output's product with the cotangent."""
        members = self.settings.method.members(self.settings.num_samples)
        losses = cotangent.new_empty((members, *self._shape[: self.settings.batch_dims]))
        project = _projection(cotangent, self.settings.batch_dims)
        done = 0
        if self._baseline is not None and self.settings.chunk_size is None:
            losses[0], done = project(self._baseline), 1

        def evaluate(*point: Tensor) -> Tensor:
            output = self.objective.evaluate((*point, *others))
            if not isinstance(output, Tensor) or output.shape != self._shape:
                raise RuntimeError(
                    f"the objective returned shape {list(self._shape)} at the call, and"
                    f" {checks.describe(output)} at a perturbed point; keep the shape fixed"
                )
            return project(output)

        for start in range(done, members, points.rows):
            stop = min(start + points.rows, members)
            # A custom sampler draws from the caller's random state.
            block = interrupts.exposed(points.make, start, stop)
            with random_state.forked(self.objective.random.generators):
                if self.settings.chunk_size is not None:
                    losses[start:stop] = _vmapped(evaluate, block)
                else:
                    rows = points.one_by_one(self.objective.writes_to_variables)[: stop - start]
                    interrupts.exposed(_record, losses, start, rows, evaluate)
            points.absorb(losses, stop)
        return losses


def _projection(cotangent: Tensor, batch_dims: int) -> Callable[[Tensor], Tensor]:
    if cotangent.ndim == 0:
        return lambda output: output  # the cotangent scales the coefficients instead
    unused = cotangent == 0  # so that an infinite output there, such as a mask, does no harm
    if batch_dims:
        shape = *cotangent.shape[:batch_dims], cotangent.shape[batch_dims:].numel()
        return lambda output: (output * cotangent).masked_fill(unused, 0).reshape(shape).sum(-1)
    return lambda output: (output * cotangent).masked_fill(unused, 0).sum()


def _record(
    losses: Tensor, start: int, points: list[tuple[Tensor, ...]], evaluate: Callable[..., Tensor]
) -> None:
    # Each loss is copied out at once, since it may be a view of memory that the next one reuses.
    if losses.is_cpu and losses.ndim == 1:
        values = losses.new_tensor([evaluate(*point).item() for point in points])
    else:
        values = torch.stack([evaluate(*point).to(losses, copy=True) for point in points])
    losses[start : start + len(points)] = values


def _vmapped(evaluate: Callable[..., Tensor], block: list[Tensor]) -> Tensor:
    try:
        return vmap.over_members(functools.partial(interrupts.exposed, evaluate), *block)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise RuntimeError(
            f"with chunk_size the objective runs under torch.vmap, where it failed: {error}\n"
            "If it cannot be vectorised, as NumPy code cannot, leave chunk_size at None."
        ) from error
