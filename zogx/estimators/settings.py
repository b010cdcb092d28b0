"""Checks and holds the settings of `zero_order`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from zogx._utils import checks
from zogx.directions import method_named
from zogx.estimators import symmetry
from zogx.kernels import DISTRIBUTIONS

NAMED = *DISTRIBUTIONS, "gumbel"
Sampler = Callable[[torch.Size], "Tensor | float"]


@runtime_checkable
class Samplable(Protocol):
    """Anything that draws noise of a given shape, as ``torch.distributions`` do.

    Example:
        >>> isinstance(torch.distributions.Laplace(0.0, 1.0), zogx.Samplable)
        True
    """

    def sample(self, sample_shape: torch.Size) -> Tensor | float:
        """Returns a tensor or a number that broadcasts to ``sample_shape``."""


class Settings:
    def __init__(
        self,
        distribution: Any,
        method: str,
        num_samples: int,
        sigma: float,
        generator: torch.Generator | None,
        chunk_size: int | None,
        scalar_output: bool,
        batch_dims: int,
        smooth: bool,
        vectorized: bool,
    ) -> None:
        self.source, self.noise_scale = _source(distribution)
        self.method = method_named(method)
        if self.source == "gumbel" and self.method.sides == 2:
            raise ValueError(
                "Gumbel noise is not symmetric, so it has no antithetic form; pass method='forward'"
            )
        self.smooth = checks.flag("smooth", smooth)
        self.vectorized = checks.flag("vectorized", vectorized)
        self.in_any_mode = smooth or vectorized  # it perturbs whether or not a gradient is wanted
        self.num_samples = checks.integer("num_samples", num_samples, 1, 32)
        self.sigma = checks.positive("sigma", sigma)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(
                f"generator must be a torch.Generator or None, but is {checks.describe(generator)}"
            )
        self.generator = generator
        self.chunk_size = checks.optional_count("chunk_size", chunk_size)
        self.scalar_output = checks.flag("scalar_output", scalar_output)
        self.batch_dims = checks.integer("batch_dims", batch_dims, 0, 6)
        if not vectorized and self.num_samples // (self.chunk_size or 1) >= 1 << 24:
            warnings.warn(
                f"num_samples is {num_samples}, so each call evaluates the objective at least"
                " 2**24 times; lower it, or evaluate more points at once with chunk_size",
                RuntimeWarning,
                stacklevel=3,
            )


def _source(distribution: Any) -> tuple[str | Sampler, float]:
    """Returns the name of a fused distribution and its scale, or else a sampler and 1."""
    if isinstance(distribution, str):
        return checks.choice("distribution", distribution, NAMED), 1.0
    is_normal = type(distribution) is torch.distributions.Normal
    if is_normal and not distribution.batch_shape and float(distribution.loc.detach()) == 0:
        return "normal", checks.positive("the distribution's scale", distribution.scale)
    symmetry.check_mean(distribution)
    if not isinstance(distribution, type):
        if callable(getattr(distribution, "sample", None)):
            return lambda shape: distribution.sample(sample_shape=shape), 1.0
        if callable(distribution):
            return distribution, 1.0
    raise TypeError(
        f"distribution is {checks.describe(distribution)}; give a name such as 'normal', an object"
        " with a sample(sample_shape) method, or a function of a shape"
    )
