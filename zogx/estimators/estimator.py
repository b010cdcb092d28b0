"""Estimates the gradient of f at x as the mean of `w * z` over random directions z.

    naive       w = f(x + sigma z) / sigma
    forward     w = (f(x + sigma z) - f(x)) / sigma
    antithetic  w = (f(x + sigma z) - f(x - sigma z)) / (2 sigma)

Gumbel noise is not symmetric, so there the score 1 - exp(-z) takes the place of z in `w * z`.

The forward pass evaluates f at all of these points and keeps the outputs. The backward pass turns
them into the weights w, and sums `w * z`. It never calls f, so nothing that changes between the two
passes can affect the gradient. If f's output is not a scalar, its dot product with the incoming
gradient takes the place of f in the formulas.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, guards
from zogx.estimators.noise import GumbelNoise, Noise, Point, PointBuffer, SamplerNoise
from zogx.estimators.objective import Objective, refuse_nan
from zogx.estimators.settings import Settings, SymmetryCheck


class Estimator:
    """Evaluates one call's points, and later turns their outputs into its gradient."""

    def __init__(self, settings: Settings, seed: int, symmetry: SymmetryCheck) -> None:
        self._settings = settings
        self._seed = seed
        self._symmetry = symmetry

    def forward(self, objective: Objective, wants_gradient: bool) -> tuple[Tensor, ...]:
        """Returns f(x), and then the tensors that `backward` takes after the incoming gradient."""
        settings = self._settings
        output = objective.evaluate_unperturbed(settings.vectorized)
        if settings.vectorized:
            output = _without_point_axis(output, objective.name)
        value = as_value(output, settings)
        if settings.always_perturbs:
            refuse_nan(value, objective.name)
            if not (wants_gradient or settings.smooth):
                return (value,)
        # The objective may reuse its output's memory, so each output is copied out at once.
        keeps_dtype = output.ndim and output.is_floating_point()  # fp64 would take more memory
        output = output.detach().to(output.dtype if keeps_dtype else torch.float64, copy=True)
        saved = objective.with_side_effects_undone(lambda: self._evaluate_points(objective, output))
        if settings.always_perturbs:
            refuse_nan(saved[0], objective.name)
        if settings.smooth:
            value = saved[0][settings.method.baseline :].mean(0).to(value.dtype)
        return value, *saved

    def backward(self, incoming: Tensor, outputs: Tensor, *saved_noise: Tensor) -> list[Tensor]:
        """Returns the gradient of each variable."""
        settings = self._settings
        incoming = incoming.detach().double()
        if incoming.ndim == 0:
            losses, scale = outputs, incoming
        else:
            losses, scale = _dot_products(outputs, incoming, settings), incoming.new_ones(())
        differences = settings.method.slopes(losses)  # sigma * w, for each direction
        scale = scale / (settings.sigma * settings.num_samples)
        return self._noise.weighted_sum(differences, scale, saved_noise)

    def _evaluate_points(self, objective: Objective, unperturbed: Tensor) -> list[Tensor]:
        """Returns the outputs of all points along axis 0, and what the noise needs saved."""
        settings = self._settings
        _check_rows(objective, unperturbed, settings.batch_dims)
        noise = self._noise = self._noise_for(objective)

        count = settings.method.members(settings.num_samples)
        first = 0
        outputs = unperturbed.new_empty((count, *unperturbed.shape))
        if settings.method.baseline and (settings.vectorized or settings.chunk_size is None):
            # Under vmap, f(x) is evaluated again instead, so that it rounds as the others do.
            outputs[0] = unperturbed
            first = 1
        size = settings.chunk_size or (count if settings.vectorized else noise.block_size)
        buffer = PointBuffer(
            objective.variables, min(size, count), is_vectorized=settings.vectorized
        )

        with noise.generator_state():
            for start in range(first, count, buffer.size):
                block = outputs[start : start + buffer.size]
                with guards.signals_allowed():  # a sampler is the user's code too
                    buffer.fill(noise, start, len(block))
                with guards.forked(objective.generators):
                    if settings.vectorized:
                        _evaluate_vectorized(objective, buffer.stacked(len(block)), block)
                    elif settings.chunk_size is None:
                        _evaluate_one_by_one(objective, buffer.points(len(block)), block)
                    else:
                        _evaluate_under_vmap(objective, buffer.stacked(len(block)), block)
                objective.reset()
                noise.observe(outputs, start + len(block))
        return [outputs, *noise.release_saved()]

    def _noise_for(self, objective: Objective) -> Noise:
        given = self._settings, self._seed, objective
        if not isinstance(source := self._settings.source, str):
            return SamplerNoise(*given, self._symmetry)
        return GumbelNoise(*given) if source == "gumbel" else Noise(*given)


def _dot_products(outputs: Tensor, incoming: Tensor, settings: Settings) -> Tensor:
    """Multiplies each output by the incoming gradient, and sums all axes but the batch's."""
    dims = settings.batch_dims
    shape = *incoming.shape[:dims], incoming.shape[dims:].numel()
    unused = incoming == 0  # so that an infinite output there, such as a mask, does no harm
    size = settings.chunk_size or (len(outputs) if settings.vectorized else 1)
    return torch.cat(
        [
            (block * incoming).masked_fill(unused, 0).reshape(len(block), *shape).sum(-1)
            for block in outputs.split(size)  # splitting limits the fp64 memory
        ]
    )


def _evaluate_vectorized(objective: Objective, stacked: list[Tensor], out: Tensor) -> None:
    with guards.signals_allowed():
        out.copy_(_checked_output(objective, out.shape, stacked))


def _evaluate_one_by_one(objective: Objective, points: list[Point], out: Tensor) -> None:
    shape = out.shape[1:]
    outputs = (_checked_output(objective, shape, point) for point in points)
    with guards.signals_allowed():
        if out.is_cpu and not shape:  # Python numbers are much faster than small copies
            out.copy_(out.new_tensor([output.item() for output in outputs]))
        else:
            for row, output in zip(out, outputs):
                row.copy_(output)


def _evaluate_under_vmap(objective: Objective, stacked: list[Tensor], out: Tensor) -> None:
    def evaluate(*point: Tensor) -> Tensor:
        with guards.signals_allowed():
            return _checked_output(objective, out.shape[1:], point)

    try:
        out.copy_(torch.vmap(evaluate, randomness="same")(*stacked))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise RuntimeError(
            f"with chunk_size the objective runs under torch.vmap, where it failed: {error}\n"
            "If it cannot be vectorised, as NumPy code cannot, leave chunk_size at None. On a GPU,"
            " attention with a mask or dropout needs sdpa_kernel(SDPBackend.MATH)."
        ) from error


def as_value(output: Any, settings: Settings) -> Tensor:
    """Checks the objective's output, and returns a floating-point copy of it."""
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the objective must return a tensor, but returned {checks.describe(output)}; wrap a"
            " number or an array in torch.as_tensor()"
        )
    scalar = settings.scalar_output
    dims = settings.batch_dims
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


def _without_point_axis(output: Any, name: str) -> Any:
    if isinstance(output, Tensor) and output.shape[:1] != (1,):
        raise RuntimeError(
            f"{name} returned shape {list(output.shape)} for one point; with vectorized=True, it"
            " gets its points along a new axis 0, and has to keep that axis in its output"
        )
    return output[0] if isinstance(output, Tensor) else output


def _checked_output(objective: Objective, shape: torch.Size, point: Point) -> Tensor:
    output = objective.evaluate(point)
    if not isinstance(output, Tensor) or output.shape != shape:
        raise RuntimeError(
            f"{objective.name} returned {checks.describe(output)} at a perturbed point, where its"
            f" first output calls for shape {list(shape)}; keep the shape fixed"
        )
    return output


def _check_rows(objective: Objective, output: Tensor, dims: int) -> None:
    for variable, is_parameter in zip(objective.variables, objective.is_parameter):
        if dims and not is_parameter and variable.shape[:dims] != output.shape[:dims]:
            raise ValueError(
                f"with batch_dims={dims}, a perturbed argument of shape {list(variable.shape)} must"
                f" begin with the output's rows, {list(output.shape[:dims])}. Expand what the rows"
                " share, or leave it out of argnums."
            )
