"""The settings of `zero_order`, and the checks that sigma and a user's noise suit the formulas."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from zogx._utils import checks
from zogx.directions import method_named
from zogx.kernels import DISTRIBUTIONS, largest

_ENOUGH_DRAWS = 2000  # to judge a sampler's symmetry
# By Hoeffding's inequality, symmetric noise passes this with a chance below 1e-9.
_STANDARD_ERRORS = 6.6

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
    """The checked settings of one call. `zero_order` describes them."""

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
        self.always_perturbs = smooth or vectorized  # whether or not a gradient is wanted
        self.num_samples = checks.integer("num_samples", num_samples, 1, 32)
        self.sigma = checks.positive("sigma", sigma)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(
                f"generator must be a torch.Generator or None, but is {checks.describe(generator)}"
            )
        self.generator = generator
        self.chunk_size = checks.optional_count("chunk_size", chunk_size)
        self.is_one_batch = vectorized and chunk_size is None and isinstance(self.source, str)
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
    if isinstance(distribution, torch.distributions.Distribution) and not distribution.event_shape:
        with contextlib.suppress(NotImplementedError):  # not all of them know their mean
            if ((mean := distribution.mean).abs() > 0.01 * distribution.stddev).any():
                raise _asymmetry(f"{type(distribution).__name__} has the mean {mean.mean():.3g}")
    if not isinstance(distribution, type):
        if callable(getattr(distribution, "sample", None)):
            return lambda shape: distribution.sample(sample_shape=shape), 1.0
        if callable(distribution):
            return distribution, 1.0
    raise TypeError(
        f"distribution is {checks.describe(distribution)}; give a name such as 'normal', an object"
        " with a sample(sample_shape) method, or a function of a shape"
    )


def _asymmetry(reason: str) -> ValueError:
    return ValueError(
        f"the noise is not symmetric about 0, since {reason}, so the gradient would be wrong."
        " Centre and symmetrise it, or for Gumbel noise pass distribution='gumbel'."
    )


class SymmetryCheck:
    """Judges a sampler by its first draws, over as many calls as that takes. It draws none itself.

    The sum of a symmetric draw's elements is as likely to have either sign, however they depend on
    each other, and so is the sum of their cubes. Draws with the same two sums count once, since a
    sampler may go through the coordinates or through a fixed set of directions.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[float, ...]] = set()
        self._draws = 0

    def note(self, draws: Sequence[Tensor], noted: list[Tensor]) -> None:
        """Appends the two sums of a direction, which has a draw for each variable, to `noted`."""
        if self._draws + len(noted) < _ENOUGH_DRAWS:
            sample = max(draws, key=Tensor.numel).flatten()[:4096].double()
            noted.append(torch.stack([sample.sum(), sample.pow(3).sum()]))

    def judge(self, noted: list[Tensor]) -> None:
        """Adds one call's sums to those of earlier calls, and raises if they lean to one side."""
        if not noted:
            return
        seen = self._seen.union(map(tuple, torch.stack(noted).tolist()))
        for name, values in zip(("mean", "third moment"), zip(*seen)):
            if abs(total := sum(values)) > _STANDARD_ERRORS * math.hypot(*values):
                raise _asymmetry(f"its draws' {name} is far {'above' if total > 0 else 'below'} 0")
        self._seen = seen
        self._draws += len(noted)


class SigmaCheck:
    """Refuses a sigma that rounds away, in every call on the CPU.

    The check waits for a GPU, so there it runs only in the first call and when sigma has halved.
    """

    def __init__(self) -> None:
        self._due_below = math.inf

    def __call__(self, variables: Sequence[Tensor], sigma: float) -> None:
        is_due = sigma < self._due_below and not (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )
        for variable in variables:
            if is_due or variable.is_cpu:
                refuse_sigma_that_rounds_away(variable, sigma)
        if is_due:
            self._due_below = sigma / 2


def refuse_sigma_that_rounds_away(variable: Tensor, sigma: float) -> None:
    """Raises if adding sigma leaves any finite element as it is, since its gradient would be 0."""
    if not math.isfinite(size := largest(variable)):
        size = largest(variable.nan_to_num(0, 0, 0))
    info = torch.finfo(variable.dtype)
    spacing = math.ldexp(info.eps, math.frexp(max(size, info.tiny))[1] - 1)
    if sigma < spacing / 2 and variable.numel():
        raise ValueError(
            f"sigma={sigma:g} rounds away in {checks.describe(variable)}, which has an element of"
            f" size {size:g}, so that element's gradient would be lost. Raise sigma to at least"
            f" {spacing:g}, or use a wider dtype. If the element is a mask, make it infinite."
        )
