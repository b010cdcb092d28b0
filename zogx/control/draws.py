"""Gives torch's random functions zogx's counter-based stream, while a batch of episodes is played.

A draw then depends on the seed, the row's start, the step, and how many draws came before it in
that step. Each distribution is written here once, in torch, over normal and uniform numbers. The
eager loop runs that code, and the episode kernel traces it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils import torch_private

SHARED_START = (1 << 32) - 1  # the start that a draw uses if all rows share it
_UNIFORM_SPACING = float.fromhex("0x1.bb67aep-15")  # the gap between the stream's uniform values
_MAX_SEARCHED_RATE = 256.0  # above this rate, a Poisson draw is an expansion around the normal

_current: contextvars.ContextVar[Draws] = contextvars.ContextVar("draws")


class _LeftToTorchError(Exception):
    """Hands a draw back to torch: the stream lacks it, or torch should refuse its arguments."""


class Probe(NamedTuple):
    """Holds the shapes of a step's draws at another batch size, to show which axis has the rows."""

    rows: int
    shapes: list[torch.Size]
    shares_others: bool = True  # whether a draw with no such axis comes from the stream too


class Draws:
    """Makes one batch's random draws. Rows with the same number in `starts` get the same draws.

    A draw that does not fit the probe is left to torch, since a wrong guess at its rows would give
    one row's elements equal draws. Without a probe, torch draws, and this notes the shapes.
    """

    def __init__(
        self, seed: int, starts: Tensor, device: torch.device, probe: Probe | None
    ) -> None:
        self.seed, self.starts, self._device, self._probe = seed, starts, device, probe
        first, last = map(int, starts.aminmax())
        # Each row's offset from the lowest start, that start, and the length of their range.
        self._rows = (starts - first).to(device, non_blocking=True), first, last + 1 - first
        self.shapes: list[torch.Size] = []  # the shape of each draw so far in this step

    @staticmethod
    def for_trials(rows: int, device: torch.device, probe: Probe | None) -> Draws:
        """Returns draws for rows that belong to no real episode."""
        return Draws(0, torch.arange(rows, device="cpu"), device, probe)

    def begin(self, step: int) -> None:
        """Starts to count the draws of a step."""
        self._step, self._number = step, 0
        self.shapes = []

    @contextlib.contextmanager
    def active(self, step: int = 0) -> Iterator[None]:
        """Makes torch's random functions use this batch's draws in the block, on this thread."""
        self.begin(step)
        self._torch_seed = torch.initial_seed()
        token = _current.set(self)
        try:
            with torch_private.without_compilation(), _overrides().active():
                yield
        finally:
            _current.reset(token)

    def rows_axis(self, shape: torch.Size) -> int | None:
        """Returns the axis of the next draw that has the rows, or None if all rows share it."""
        _expect(torch.initial_seed() == self._torch_seed)  # false if the user's code set a seed
        number, probe = len(self.shapes), self._probe
        self.shapes.append(shape)
        if not (probe and number < len(probe.shapes) and len(probe.shapes[number]) == len(shape)):
            raise _LeftToTorchError
        pairs = list(zip(shape, probe.shapes[number]))
        axes = [axis for axis, pair in enumerate(pairs) if pair == (len(self.starts), probe.rows)]
        _expect(all(a == b or axis in axes for axis, (a, b) in enumerate(pairs)))
        _expect(len(axes) == 1 or (not axes and probe.shares_others))
        return axes[0] if axes else None

    def values(self, is_normal: bool, shape: Sequence[int], axis: int | None) -> Tensor:
        """Returns float32 draws: standard normal ones, or uniform ones of 24 bits in [0, 1)."""
        rows, first, count = self._rows if axis is not None else (None, SHARED_START, 1)
        row_shape = [size for i, size in enumerate(shape) if i != axis]
        address = kernels.signed(self.seed), first, count, self._step, self._number
        self._number += 1
        drawn = torch.ops.zogx.draw(rows, *address, is_normal, math.prod(row_shape), self._device)
        if axis is None:
            return drawn.view(row_shape)
        drawn = drawn.view(len(self.starts), *row_shape) if len(row_shape) != 1 else drawn
        return drawn.movedim(0, axis) if axis else drawn


def _draw(
    rows: Tensor | None,
    seed: int,
    first: int,
    count: int,
    step: int,
    number: int,
    is_normal: bool,
    size: int,
    device: torch.device,
) -> Tensor:
    """Returns `size` draws for each row. csrc/episode/primitives.h computes the same."""
    out = torch.empty(count, size if is_normal else 2 * size, dtype=torch.float32, device=device)
    kernels.points(
        [out],
        [],
        seed=seed,
        distribution="normal" if is_normal else "uniform",
        leaves=[step],
        scale=1.0 if is_normal else 1 / _UNIFORM_SPACING,
        first=first,
        rows=count,
        mirrored=False,
        offsets=[number << 32],
    )
    if not is_normal:  # the lower 24 bits of a word, from its two halves
        low, high = out.add_(32767.5).round_().view(count, size, 2).unbind(2)
        out = low.add(high % 256, alpha=65536).mul_(2**-24)
    return out if rows is None else out[rows]


def _search_poisson(rate: Tensor, uniform: Tensor) -> Tensor:
    """Returns the least k at which the distribution function passes `uniform`."""
    limit = int(largest := float(rate.max())) + 7 * math.isqrt(int(largest) + 1) + 8
    k = torch.arange(1, limit, dtype=rate.dtype, device=rate.device)
    terms = torch.cat([(-rate).exp()[..., None], rate[..., None] / k], -1).cumprod_(-1)
    return (terms.cumsum_(-1) <= uniform[..., None]).sum(-1).to(rate.dtype)


def _require(is_valid: Tensor, message: str) -> None:
    """Raises unless all elements are true. The kernel checks the same for each row."""
    torch_private.assert_on_device(is_valid.all(), message)


_library = torch.library.Library("zogx", "FRAGMENT")
for _schema, _function in (
    (
        "draw(Tensor? rows, int seed, int first, int count, int step, int number, bool is_normal,"
        " int size, Device device) -> Tensor",
        _draw,
    ),
    ("poisson(Tensor rate, Tensor uniform) -> Tensor", _search_poisson),
    ("require(Tensor is_valid, str message) -> ()", _require),
):
    _library.impl(_library.define(_schema), _function, "CompositeExplicitAutograd")
require = torch.ops.zogx.require


class _Source:
    """Draws normal and uniform numbers in the shape of a tensor, and on its device."""

    def __init__(self, like: Tensor) -> None:
        if like.is_complex() or like.device.type not in ("cpu", "cuda") or not like.numel():
            raise _LeftToTorchError
        self._draws, self._like = _current.get(), like
        self._axis = self._draws.rows_axis(like.shape)

    def _values(self, is_normal: bool) -> Tensor:
        values = self._draws.values(is_normal, self._like.shape, self._axis)
        values = values if values.device == self._like.device else values.to(self._like.device)
        return values.double() if self._like.dtype == torch.float64 else values

    def normal(self) -> Tensor:
        return self._values(True)

    def uniform(self) -> Tensor:
        return self._values(False)


def _expect(condition: bool) -> None:
    """Leaves the draw to torch unless the condition holds."""
    if not condition:
        raise _LeftToTorchError


def _affine(x: Tensor, scale: Any, shift: Any) -> Tensor:
    x = x if isinstance(scale, float | int) and scale == 1 else x * scale
    return x if isinstance(shift, float | int) and shift == 0 else x + shift


def _normal(x: Tensor, source: _Source, mean: Any = 0, std: Any = 1) -> Tensor:
    _expect(x.is_floating_point() and (isinstance(std, Tensor) or std >= 0))
    if isinstance(std, Tensor):
        require(std >= 0, "normal expects all elements of std >= 0.0")
    return _affine(source.normal(), std, mean)


def _uniform(x: Tensor, source: _Source, low: float = 0, high: float = 1) -> Tensor:
    _expect(x.dtype in (torch.float32, torch.float64) and low <= high)  # fp16 could round up to 1
    return _affine(source.uniform(), high - low, low)


def _integers(x: Tensor, source: _Source, *bounds: int | None) -> Tensor:
    """Draws integers from 48 bits each, so no value is favoured by more than 1 in 65,536."""
    low, high = (0, *bounds)[-2:]
    if low is None or high is None or not 0 < high - low <= 1 << 32:
        raise _LeftToTorchError
    fraction = source.uniform().double() + source.uniform().double() * 2**-24
    return _affine((fraction * (high - low)).long(), 1, low)


def _bernoulli(x: Tensor, source: _Source, p: Any = 0.5) -> Tensor:
    _expect(isinstance(p, Tensor) or 0 <= p <= 1)
    if isinstance(p, Tensor):
        require((p >= 0) & (p <= 1), "bernoulli expects all probabilities to be in [0, 1]")
    return source.uniform() < p


def _exponential(x: Tensor, source: _Source, rate: float = 1) -> Tensor:
    _expect(x.is_floating_point() and rate > 0)
    return (-source.uniform().clamp_min(2**-25)).log1p() / -rate  # never 0: callers take its log


def _log_normal(x: Tensor, source: _Source, mean: float = 1, std: float = 2) -> Tensor:
    return _normal(x, source, mean, std).exp()


def _cauchy(x: Tensor, source: _Source, median: float = 0, sigma: float = 1) -> Tensor:
    _expect(x.is_floating_point() and sigma > 0)
    return _affine(((source.uniform() - 0.5 + 2**-25) * math.pi).tan(), sigma, median)


def _poisson(x: Tensor, source: _Source, rate: Tensor) -> Tensor:
    """Inverts the CDF, or at large rates uses Giles 2016, "Algorithm 955", with error 1 / rate."""
    _expect(x.is_floating_point())
    require(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    is_small, z, root = rate <= _MAX_SEARCHED_RATE, source.normal(), rate.sqrt()
    small = torch.ops.zogx.poisson(rate.where(is_small, 0).double(), source.uniform().double())
    large = rate + root * z + (z * z + 2) / 6 - z * (z * z + 2) / (72 * root)
    return torch.where(is_small, small.to(rate.dtype), large.floor())


def _categorical_axes() -> Sequence[int]:
    """Returns the batch shape that `Categorical.sample` has flattened, if that is the caller."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.distributions.Categorical.sample.__code__:
            return frame.f_locals["self"].batch_shape
    return ()


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    _expect(weights.is_floating_point() and weights.ndim in (1, 2) and weights.numel() > 0)
    _expect(count == 1 or (replacement and count > 0))
    sums = weights.cumsum(-1)
    total = sums[..., -1:]
    message = "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0"
    require((weights >= 0) & (total > 0) & (total < math.inf), message)
    shape = (*weights.shape[:-1], count)
    like = total.expand(shape).reshape(*_categorical_axes() or shape[:-1], count)
    uniform = _Source(like).uniform().reshape(shape)
    return (sums[..., None, :-1] <= (uniform * total)[..., None]).sum(-1)


Sampler = Callable[..., Tensor]


def _in_place(sampler: Sampler) -> Sampler:
    return lambda x, *args: x.copy_(sampler(x, _Source(x), *args))


def _like(sampler: Sampler) -> Sampler:
    return lambda x, *args, **options: _in_place(sampler)(torch.empty_like(x, **options), *args)


def _sized(sampler: Sampler, dtype: torch.dtype | None = None) -> Sampler:
    """Makes a function like `torch.randn`, whose last positional argument is the size."""

    def make(*args: Any, **options: Any) -> Tensor:
        x = torch.empty(args[-1], **{"dtype": dtype, **options})
        return _in_place(sampler)(x, *args[:-1])

    return make


def _poisson_of(rate: Tensor, generator: Any = None) -> Tensor:
    _expect(generator is None)
    return _like(_poisson)(rate, rate)


def _normal_of_tensors(mean: Any, std: Any = 1) -> Tensor:
    like = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0]
    return _like(_normal)(like, mean, std, dtype=torch.result_type(mean, std))


# The keys are aten's overloads. Any other draw, such as `randperm` or a gamma's, is left to torch.
_SAMPLERS: dict[str, Sampler] = {
    "normal_": _in_place(_normal),
    "uniform_": _in_place(_uniform),
    "random_.from random_.to": _in_place(_integers),
    "bernoulli_.float bernoulli_.Tensor": _in_place(_bernoulli),
    "exponential_": _in_place(_exponential),
    "log_normal_": _in_place(_log_normal),
    "cauchy_": _in_place(_cauchy),
    "randn randn.generator normal.float_float": _sized(_normal),
    "rand rand.generator": _sized(_uniform),
    "randint randint.low randint.generator randint.low_generator": _sized(_integers, torch.int64),
    "randn_like": _like(_normal),
    "rand_like": _like(_uniform),
    "randint_like randint_like.low_dtype": _like(_integers),
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor": _normal_of_tensors,
    "bernoulli": lambda p: _like(_bernoulli)(p, p),
    "bernoulli.p": _like(_bernoulli),
    "poisson": _poisson_of,
    "multinomial": _multinomial,
}


@functools.cache
def _overrides() -> torch_private.Overrides:
    overrides = torch_private.Overrides()

    def sample(name: str, sampler: Sampler, *args: Any, **kwargs: Any) -> Any:
        with overrides.suspended():
            with contextlib.suppress(_LeftToTorchError):
                _expect(kwargs.get("generator") is None and _current.get(None) is not None)
                return sampler(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
            packet, _, overload = name.partition(".")
            return getattr(getattr(torch.ops.aten, packet), overload or "default")(*args, **kwargs)

    for names, sampler in _SAMPLERS.items():
        for name in names.split():
            overrides.add(name, functools.partial(sample, name, sampler))
    return overrides
