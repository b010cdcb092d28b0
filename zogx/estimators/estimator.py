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

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import checks, random_state, signals
from zogx.estimators.noise import GumbelNoise, Noise, PointBuffer, SamplerNoise, StreamNoise
from zogx.estimators.objective import Objective, refuse_nan
from zogx.estimators.settings import Settings
from zogx.estimators.symmetry import SymmetryCheck


class Estimator:
    """Evaluates one call's points, and later turns their outputs into its gradient."""

    def __init__(self, settings: Settings, seed: int, symmetry: SymmetryCheck) -> None:
        self._settings, self._seed, self._symmetry = settings, seed, symmetry

    def forward(self, objective: Objective, wants_gradient: bool) -> tuple[Tensor, ...]:
        """Returns f(x), and then the tensors that `backward` takes after the incoming gradient."""
        settings = self._settings
        output = objective.evaluate_unperturbed(settings.vectorized)
        if settings.vectorized:
            output = _first_of_one(output, objective.name)
        value = as_value(output, settings)
        if settings.in_any_mode:
            refuse_nan(value, objective.name)
            if not (wants_gradient or settings.smooth):
                return (value,)
        # The objective may reuse its output's memory, so each output is copied out at once.
        keeps_dtype = output.ndim and output.is_floating_point()  # fp64 would take more memory
        output = output.detach().to(output.dtype if keeps_dtype else torch.float64, copy=True)
        saved = objective.with_side_effects_undone(lambda: self._evaluate_points(objective, output))
        if settings.in_any_mode:
            refuse_nan(saved[0], objective.name)
        if settings.smooth:
            value = saved[0][settings.method.baseline :].mean(0).to(value.dtype)
        return value, *saved

    def backward(self, incoming: Tensor, outputs: Tensor, *saved_noise: Tensor) -> list[Tensor]:
        """Returns the gradient of each variable."""
        settings, incoming = self._settings, incoming.detach().double()
        if incoming.ndim == 0:
            losses, scale = outputs, incoming
        else:
            losses, scale = _dot_products(outputs, incoming, settings), incoming.new_ones(())
        differences = settings.method.slopes(losses)  # sigma * w, for each direction
        scale = scale / (settings.sigma * settings.num_samples)
        return self._noise.weighted_sum(differences, scale, saved_noise)

    def _evaluate_points(self, objective: Objective, unperturbed: Tensor) -> list[Tensor]:
        """Returns the outputs of all points along axis 0, and what the noise needs saved."""
        settings, variables = self._settings, objective.variables
        _check_rows(objective, unperturbed, settings.batch_dims)
        noise = self._noise = self._noise_for(objective)

        count, done = settings.method.members(settings.num_samples), 0
        outputs = unperturbed.new_empty((count, *unperturbed.shape))
        if settings.method.baseline and (settings.vectorized or settings.chunk_size is None):
            # Under vmap, f(x) is evaluated again instead, so that it rounds as the others do.
            outputs[0], done = unperturbed, 1
        evaluate = functools.partial(_checked_output, objective, unperturbed.shape)
        size = settings.chunk_size or (count if settings.vectorized else noise.block_size)
        buffer = PointBuffer(variables, min(size, count), is_plain=settings.vectorized)

        with noise.generator_state():
            for start in range(done, count, buffer.size):
                block = outputs[start : start + buffer.size]
                write = functools.partial(noise.write_points, variables, start)
                signals.allow_interrupts(buffer.fill, len(block), write)
                with random_state.forked(objective.generators):
                    if settings.vectorized:
                        whole = functools.partial(_checked_output, objective, block.shape)
                        block.copy_(signals.allow_interrupts(whole, *buffer.stacked(len(block))))
                    elif settings.chunk_size is None:
                        signals.allow_interrupts(_one_by_one, evaluate, buffer, block)
                    else:
                        block.copy_(_vmapped(evaluate, buffer.stacked(len(block))))
                objective.reset()
                noise.observe(outputs, start + len(block))
        return [outputs, *noise.release_saved()]

    def _noise_for(self, objective: Objective) -> Noise:
        given = self._settings, self._seed, objective
        if not isinstance(source := self._settings.source, str):
            return SamplerNoise(*given, self._symmetry)
        return GumbelNoise(*given) if source == "gumbel" else StreamNoise(*given)


def _dot_products(outputs: Tensor, incoming: Tensor, settings: Settings) -> Tensor:
    """Multiplies each output by the incoming gradient, and sums all axes but the batch's."""
    dims = settings.batch_dims
    shape = *incoming.shape[:dims], incoming.shape[dims:].numel()
    unused = incoming == 0  # so that an infinite output there, such as a mask, does no harm
    size = settings.chunk_size or (len(outputs) if settings.vectorized else 1)
    return torch.cat(
        [
            (block * incoming).masked_fill(unused, 0).reshape(len(block), *shape).sum(-1)
            for block in outputs.split(size)  # which limits the fp64 memory
        ]
    )


def _one_by_one(evaluate: Callable[..., Tensor], buffer: PointBuffer, out: Tensor) -> None:
    points = buffer.points(len(out))
    if out.is_cpu and out.ndim == 1:  # Python numbers are much faster than small copies
        out.copy_(out.new_tensor([evaluate(*point).item() for point in points]))
    else:
        for row, point in zip(out, points):
            row.copy_(evaluate(*point))


def _vmapped(evaluate: Callable[..., Tensor], points: Sequence[Tensor]) -> Tensor:
    try:
        return torch.vmap(functools.partial(signals.allow_interrupts, evaluate), randomness="same")(
            *points
        )
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise RuntimeError(
            f"with chunk_size the objective runs under torch.vmap, where it failed: {error}\n"
            "If it cannot be vectorised, as NumPy code cannot, leave chunk_size at None."
        ) from error


def as_value(output: Any, settings: Settings) -> Tensor:
    """Checks the objective's output, and returns a floating-point copy of it."""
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


def _first_of_one(output: Any, name: str) -> Any:
    if isinstance(output, Tensor) and output.shape[:1] != (1,):
        raise RuntimeError(
            f"{name} returned shape {list(output.shape)} for one point; with vectorized=True, it"
            " gets its points along a new axis 0, and has to keep that axis in its output"
        )
    return output[0] if isinstance(output, Tensor) else output


def _checked_output(objective: Objective, shape: torch.Size, *point: Tensor) -> Tensor:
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
