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

import array
from typing import Any

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import checks
from zogx.estimators.noise import Noise, Point, PointBuffer, SamplerNoise
from zogx.estimators.objective import Objective, checked_output, name_of, refuse_nan
from zogx.estimators.settings import Settings, SymmetryCheck
from zogx.kernels import copied, empty_stacks


class Estimator:
    """Evaluates one call's points, and later turns their outputs into its gradient."""

    def __init__(self, settings: Settings, seed: Tensor, symmetry: SymmetryCheck) -> None:
        self._settings = settings
        self._seed = seed
        self._symmetry = symmetry

    def forward(self, objective: Objective, wants_gradient: bool) -> tuple[Tensor, ...]:
        """Returns f(x), and then the tensors that `backward` takes after the incoming gradient."""
        settings = self._settings
        output = objective.evaluate_unperturbed(settings.vectorized)
        value, output = _first_output(output, settings, objective.name)
        if not (wants_gradient or settings.smooth):
            return (value,)
        saved = objective.with_side_effects_undone(lambda: self._evaluate_points(objective, output))
        return _result(value, saved[0], settings, objective.name), *saved

    def backward(self, *tensors: Tensor) -> list[Tensor]:
        return self._noise.gradients(*tensors)

    def _evaluate_points(self, objective: Objective, unperturbed: Tensor) -> list[Tensor]:
        """Returns the outputs of all points along axis 0, and what the noise needs saved."""
        settings = self._settings
        for variable, is_parameter in zip(objective.variables, objective.is_parameter):
            if not is_parameter:
                _check_rows(variable, unperturbed, settings.batch_dims)
        given = settings, self._seed, objective.variables, objective.leaves, objective.is_parameter
        if isinstance(settings.source, str):
            noise = self._noise = Noise(*given)
        else:
            noise = self._noise = SamplerNoise(objective.generators, self._symmetry, *given)

        count = settings.method.members(settings.num_samples)
        first = 0
        (outputs,) = empty_stacks([unperturbed], count)
        if settings.method.baseline and (settings.vectorized or settings.chunk_size is None):
            # Under vmap, f(x) is evaluated again instead, so that it rounds as the others do.
            outputs[0] = unperturbed
            first = 1
        size = settings.chunk_size or (count if settings.vectorized else noise.block_size())
        size = min(size, count)
        buffer = PointBuffer(objective.variables, size, is_vectorized=settings.vectorized)

        with noise.generator_state():
            for start in range(first, count, size):
                stop = min(start + size, count)
                block = outputs if stop - start == count else outputs[start:stop]
                with guards.signals_allowed():  # a sampler is the user's code too
                    stacked = buffer.fill(noise, start, stop - start)
                with guards.forked(objective.generators):
                    if settings.vectorized:
                        with guards.signals_allowed():
                            block.copy_(objective.evaluate(stacked, block.shape))
                    elif settings.chunk_size is None:
                        _evaluate_one_by_one(objective, buffer.points(stop - start), block)
                    else:
                        _evaluate_under_vmap(objective, stacked, block)
                stacked = []  # frees its memory for the next block
                objective.reset()
                noise.observe(outputs, stop)
        return [outputs, *noise.release_saved()]


def forward_of_layer(
    function: Any, settings: Settings, noise: Noise, generators: list[torch.Generator], x: Tensor
) -> tuple[Tensor, ...]:
    """Does what `Estimator.forward` does, for a function of x alone that takes all points at once.

    There is nothing to rewind but the generators, and so this takes half of the time.
    """
    name, first = name_of(function), settings.method.baseline
    random = guards.RandomState(generators)
    with guards.signals_allowed():
        output = function(copied(x).unsqueeze(0))
    value, output = _first_output(output, settings, name)
    _check_rows(x, output, settings.batch_dims)
    count = settings.method.members(settings.num_samples)
    points, (outputs,) = empty_stacks([x], count - first), empty_stacks([output], count)
    noise.write_points([x], first, points)
    if first:
        outputs[0] = output
    block = outputs[1:] if first else outputs
    with guards.forked(generators), guards.signals_allowed():
        random.restore()
        block.copy_(checked_output(function(*points), block.shape, name))
    return _result(value, outputs, settings, name), outputs, *noise.release_saved()


def _first_output(output: Any, settings: Settings, name: str) -> tuple[Tensor, Tensor]:
    """Checks f(x). Returns it as the call's value, and in the dtype in which outputs are kept.

    The objective may reuse its output's memory, so both are copies.
    """
    if settings.vectorized and isinstance(output, Tensor):
        if output.shape[:1] != (1,):
            raise RuntimeError(
                f"{name} returned shape {list(output.shape)} for one point; with vectorized=True,"
                " it gets its points along a new axis 0, and has to keep that axis in its output"
            )
        output = output.squeeze(0)
    value = as_value(output, settings)
    if settings.always_perturbs:
        refuse_nan(value, name)
    if not output.is_floating_point():
        return value, output.double()
    return value, value if value.ndim else value.double()  # with axes, fp64 takes too much memory


def _result(value: Tensor, outputs: Tensor, settings: Settings, name: str) -> Tensor:
    if settings.always_perturbs:
        refuse_nan(outputs, name)
    if settings.smooth:
        return (outputs[1:] if settings.method.baseline else outputs).mean(0).to(value.dtype)
    return value


def _evaluate_one_by_one(objective: Objective, points: list[Point], out: Tensor) -> None:
    shape, evaluate = out.shape[1:], objective.evaluate
    with guards.signals_allowed():
        if out.is_cpu and not shape:  # Python numbers are much faster than small copies
            numbers = array.array("d", [evaluate(point, shape).item() for point in points])
            out.copy_(torch.frombuffer(numbers, dtype=torch.float64))
        else:
            for row, point in zip(out, points):
                row.copy_(evaluate(point, shape))


def _evaluate_under_vmap(objective: Objective, stacked: list[Tensor], out: Tensor) -> None:
    def evaluate(*point: Tensor) -> Tensor:
        with guards.signals_allowed():
            return objective.evaluate(point, out.shape[1:])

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
    return copied(output) if output.is_floating_point() else output.to(torch.get_default_dtype())


def _check_rows(variable: Tensor, output: Tensor, dims: int) -> None:
    if dims and variable.shape[:dims] != output.shape[:dims]:
        raise ValueError(
            f"with batch_dims={dims}, a perturbed argument of shape {list(variable.shape)} must"
            f" begin with the output's rows, {list(output.shape[:dims])}. Expand what the rows"
            " share, or leave it out of argnums."
        )
