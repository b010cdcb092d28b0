"""Python wrappers of the compiled operators, which csrc/ops/operators.cpp defines.

They do not raise version counters, so a caller that writes to a user's tensor must call
`mark_written`. `points`, `update` and `check_writable` also take DTensors, and work on this rank's
shards.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import checks, shards
from zogx._kernels import native

# Each in the order of its enum in csrc/core/.
DISTRIBUTIONS = {"normal": 0, "rademacher": 1, "uniform": 2}
NONFINITE = {"raise": 0, "skip": 1, "worst": 2}
SHAPINGS = {None: 0, "rank": 1, "std": 2}
Purpose = enum.IntEnum("Purpose", ["NOISE", "LEFT_FACTOR", "RIGHT_FACTOR"], start=0)
RuleId = enum.IntEnum("RuleId", ["ASSIGN", "ADD", "SGD", "MOMENTUM", "ADAM"], start=0)

mark_written = torch.autograd.graph.increment_version

# out = x + scale * z, from (out, x, signed seed, scale, sample, distribution's number, leaf).
perturb_one = torch.ops.zogx.perturb_one.default
_accumulate = torch.ops.zogx.accumulate.default
_both_sums = torch.ops.zogx.both_sums.default
_check_writable = torch.ops.zogx.check_writable.default
_stack = torch.ops.zogx.stack.default
_update = torch.ops.zogx.update.default
_weigh = torch.ops.zogx.weigh.default


class Kernel(NamedTuple):
    """An update rule of csrc/core/rules.h, such as SGD or Adam, with its coefficients."""

    rule: RuleId
    coefficients: list[float]


def signed(seed: int) -> int:
    """Converts a seed to two's complement, as the operators take it."""
    return seed - (1 << 64) if seed >= 1 << 63 else seed


def compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def zeros_for(param: Tensor) -> Tensor:
    """Returns zeros for a parameter's optimizer state: fp32 or fp64, and sharded as it is."""
    if shards.is_sharded(param):
        like: dict[str, Any] = {"memory_format": torch.contiguous_format}
        return torch.zeros_like(param.detach(), dtype=compute_dtype(param), **like)
    return torch.zeros(param.shape, dtype=compute_dtype(param), device=param.device)


def step_seeds(seed: int, step: int, stream: int) -> tuple[int, int]:
    """Returns a step's two seeds: for its directions, and for torch's generators.

    Only the second depends on `stream`, so that ranks can differ in their dropout masks alone.
    """
    directions, generators = native.library.step_seeds(seed, step, 0)
    return directions, native.library.step_seeds(seed, step, stream)[1] if stream else generators


def check_writable(params: list[Tensor]) -> None:
    """Raises unless the update kernel can write to all of these tensors. It writes nothing."""
    if shards.any_in(params):
        params = shards.all_local(params)
    try:
        _check_writable(params)
    except Exception as error:
        checks.kernel_operands("the parameters", params)
        native.raise_refusal(error)
        raise


def points(
    out: Sequence[Tensor],
    x: Sequence[Tensor],
    *,
    seed: int,
    distribution: str,
    leaves: Sequence[int],
    scale: float,
    first: int,
    rows: int,
    mirrored: bool,
    purpose: Purpose = Purpose.NOISE,
    offsets: Sequence[int] = (),
    factors: Sequence[Tensor] = (),
    sigmas: Sequence[Tensor] = (),
) -> None:
    """Writes perturbed copies of `x`: out[p] = x + scale * z[first + p], for p below `rows`.

    With `rows` = 0, `out` holds one copy and has no axis for p. If `mirrored`, the noise goes
    +z[0], -z[0], +z[1] and so on. An empty `x` counts as zero.
    """
    if shards.any_in(x):
        offsets, out, x = shards.offsets(x, offsets), shards.all_local(out), shards.all_local(x)
    source = DISTRIBUTIONS[distribution], purpose, leaves, offsets, factors, sigmas
    _stack(out, x, signed(seed), scale, first, rows, mirrored, *source)


def sums(
    out: Sequence[Tensor],
    coefficients: Tensor,
    *,
    seed: int,
    distribution: str,
    leaves: Sequence[int],
) -> None:
    """Overwrites `out` with the sum of coefficients[k] * z[k]."""
    source = DISTRIBUTIONS[distribution], leaves, ()
    _accumulate(out, signed(seed), None, [], coefficients, 0, *source, True)


def both_sums(
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    coefficients: tuple[list[float], list[float]],
    *,
    seed: int,
    distribution: str,
    leaves: Sequence[int],
) -> None:
    """Writes the sums of a[k] * z[k] and of b[k] * z[k]**2, for the coefficients a and b."""
    a, b = coefficients
    _both_sums(first, second, signed(seed), a + b, DISTRIBUTIONS[distribution], leaves)


def update(
    out: Sequence[Tensor],
    x: Sequence[Tensor],
    moments: Sequence[Tensor],
    kernel: Kernel,
    *,
    seed: int,
    distribution: str,
    low_rank: int,
    leaves: Sequence[int],
    slopes: Tensor,
    scale: float,
    enabled: Tensor | None,
) -> None:
    """Applies an update rule: out = rule(x, the sum of scale * slopes[k] * z[k]).

    It works in place if `x` is empty. If `enabled` holds 0, the step is skipped and out = x.
    """
    place: tuple[Sequence[int], Sequence[int]] = (), ()
    if shards.any_in(out):
        place = shards.offsets(out), [whole.shape[0] if whole.ndim else 0 for whole in out]
        out, x, moments = map(shards.all_local, (out, x, moments))
    source = DISTRIBUTIONS[distribution], low_rank, leaves, *place
    _update(out, x, moments, signed(seed), slopes, scale, enabled, *kernel, *source)


def weigh(
    losses: Tensor,
    *,
    baseline: int,
    sides: int,
    maximize: bool,
    nonfinite: str,
    top: int | None,
    shaping: str | None,
    limit: float,
) -> tuple[Tensor, Tensor, Tensor]:
    choices = NONFINITE[nonfinite], top or 0, SHAPINGS[shaping]
    return _weigh(losses, baseline, sides, maximize, *choices, limit)
