"""The compiled kernels: loading them, their Python wrappers, and noise, perturb and accumulate.

The noise is a pure function of (seed, sample, leaf, element). csrc/ops/operators.cpp defines the
operators. Only the three public functions raise version counters, so any other caller that writes
to a user's tensor must call `mark_written`.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from zogx._utils import checks, shards, torch_private, trees
from zogx._utils.shards import is_quantised, subclassed

_REBUILD = "`pip install --force-reinstall --no-deps .` in zogx's source folder"

if TYPE_CHECKING:
    import zogx._C as library
else:
    try:
        library = importlib.import_module("zogx._C")
    except ImportError as error:
        raise ImportError(
            f"zogx's compiled library in {Path(__file__).parent} is missing or will not load"
            f" beside torch {torch.__version__} ({error}). It needs torch 2.10 or later. Rebuild"
            f" it with {_REBUILD}."
        ) from error


def _select_instruction_set() -> None:
    name = os.environ.get("ZOGX_CPU")
    if name and not library.select_instruction_set(name):
        raise ImportError(
            f"ZOGX_CPU is {name!r}, but this processor runs"
            f" {', '.join(library.instruction_sets())}; choose one of those, or unset it"
        )


def _load_cuda() -> str:
    """Loads the CUDA kernels. Returns why they are unavailable, or "" on success."""
    remedy = f"Put a working nvcc on the PATH, set ZOGX_CUDA=1, and run {_REBUILD}."
    if library.cuda_problem:
        problem = f"zogx was built without CUDA kernels: {library.cuda_problem}. {remedy}"
    elif torch.version.cuda is None:
        problem = "This build of torch has no CUDA. Install one that has; zogx needs no rebuild."
    elif error := library.load_cuda(str(Path(library.__file__).with_name("libzogx_cuda.so"))):
        problem = f"zogx's CUDA library will not load: {error}. {remedy}"
    else:
        return ""
    library.refuse_cuda(problem)
    return problem


def _trace(*arguments: Any) -> None:
    # One meta tensor sends the whole call to this fake kernel, which would silently do nothing.
    for argument in arguments:
        for value in argument if isinstance(argument, list) else [argument]:
            if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "cuda"):
                raise ValueError(
                    f"zogx has no kernels for a tensor on the {value.device.type} device; move it"
                    " to the CPU or a CUDA device"
                )


def _trace_weigh(losses: torch.Tensor, baseline: int, sides: int, *_: Any) -> tuple[Any, ...]:
    _trace(losses)
    shapes = ((len(losses) - baseline) // sides,), (), ()
    return tuple(losses.new_empty(shape, dtype=torch.float64) for shape in shapes)


def _trace_layer(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    _trace(x, weight, bias)
    return x.new_empty((*x.shape[:2], weight.shape[2]))


def raise_refusal(error: Exception) -> None:
    """Raises a ValueError in place of `error`, if that came from an operator's argument checks."""
    message = library.take_refusal()
    if message and message in str(error):
        raise ValueError(message) from None


_select_instruction_set()
cuda_problem = _load_cuda()

_registrations = torch.library.Library("zogx", "IMPL")
_WRITERS = "noise", "perturb", "perturb_one", "accumulate", "stack", "update", "both_sums"
_FAKES: dict[str, Any] = {
    **dict.fromkeys(_WRITERS, _trace),
    "check_writable": _trace,
    "weigh": _trace_weigh,
    "layer": _trace_layer,
}
for _name, _fake in _FAKES.items():
    torch.library.register_fake(f"zogx::{_name}", _fake, lib=_registrations)
    # They record no graph, and write to parameters in any grad mode.
    _registrations.impl(_name, torch.library.fallthrough_kernel, "Autograd")


DISTRIBUTIONS, NONFINITE, SHAPINGS = library.DISTRIBUTIONS, library.NONFINITE, library.SHAPINGS
Purpose: Any = SimpleNamespace(**library.PURPOSES)
RuleId: Any = SimpleNamespace(**library.RULES)

mark_written = torch.autograd.graph.increment_version

# csrc/ops/operators.cpp describes these operators.
# out = x + scale * z, from (out, x, signed seed, scale, sample, distribution's number, leaf).
perturb_one = torch.ops.zogx.perturb_one.default
sums = torch.ops.zogx.accumulate.default
both_sums = torch.ops.zogx.both_sums.default
_check_writable = torch.ops.zogx.check_writable.default
_stack = torch.ops.zogx.stack.default
update = torch.ops.zogx.update.default
weigh = torch.ops.zogx.weigh.default


class Kernel(NamedTuple):
    """An update rule of csrc/core/rules.h, such as SGD or Adam, with its coefficients."""

    rule: int  # one of RuleId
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
    directions, generators = library.step_seeds(seed, step, 0)
    return directions, library.step_seeds(seed, step, stream)[1] if stream else generators


def check_writable(params: list[Tensor]) -> None:
    """Raises unless the update kernel can write to all of these tensors. It writes nothing."""
    if shards.any_in(params):
        params = shards.all_local(params)
    try:
        _check_writable(params)
    except Exception as error:
        checks.kernel_operands("the parameters", params)
        raise_refusal(error)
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
    purpose: int = Purpose.NOISE,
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


Tree = TypeVar("Tree")
Address = tuple[int, int, list[int], list[int]]  # sample, distribution, leaves and offsets

# Called directly, since a small call's time is all overhead.
_noise = torch.ops.zogx.noise.default
_perturb = torch.ops.zogx.perturb.default


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draws a seed of 64 bits from one of torch's generators."""
    device = "cpu" if generator is None else generator.device
    with torch_private.outside_transforms():  # one seed, even under vmap
        bits = torch.empty((), dtype=torch.int64, device=device)
        return int(bits.random_(-(1 << 63), None, generator=generator)) % (1 << 64)


def _seed(seed: int | Tensor) -> tuple[int, Tensor | None]:
    if type(seed) is int and 0 <= seed < 1 << 63:
        return seed, None
    if isinstance(seed, Tensor):
        return 0, seed
    return signed(checks.integer("seed", seed, 0, 64)), None


def _per_tensor(name: str, values: Iterable[int] | int, count: int, bits: int) -> list[int]:
    numbers = list(values) if isinstance(values, Iterable) else [values]
    if len(numbers) != count:
        raise ValueError(f"{name} has {len(numbers)} entries; give one for each of {count} tensors")
    return [checks.integer(f"each of {name}", number, 0, bits) for number in numbers]


def _address(
    count: int,
    sample: int,
    distribution: str,
    leaves: Iterable[int] | int | None,
    offsets: Iterable[int] | int | None,
    sample_name: str = "sample",
) -> Address:
    # Valid values skip the calls to `checks`, since a small call's time is all overhead.
    if type(sample) is not int or not 0 <= sample < 1 << 32:
        sample = checks.integer(sample_name, sample, 0, 32)
    if type(distribution) is not str or distribution not in DISTRIBUTIONS:
        checks.choice("distribution", distribution, DISTRIBUTIONS)
    return (
        sample,
        DISTRIBUTIONS[distribution],
        [] if leaves is None else _per_tensor("leaves", leaves, count, 32),
        [] if offsets is None else _per_tensor("offsets", offsets, count, 56),
    )


def _local(tensors: list[Tensor], address: Address) -> tuple[list[Tensor], Address]:
    """Returns this rank's shards, with their offsets in the stream."""
    return shards.all_local(tensors), (*address[:3], shards.offsets(tensors, address[3]))


def _traced(number: float) -> Tensor:
    # The tensor is made by a product, so that torch.compile does not recompile for each number.
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _refuse_quantised(out: list[Tensor]) -> None:
    for index, tensor in subclassed(out):
        if is_quantised(tensor):
            raise TypeError(
                f"tensor {index} of out is a {type(tensor).__name__}, whose quantised values cannot"
                " be written; write to its .dequantize() instead"
            )


def noise(
    like: Tree,
    seed: int | Tensor,
    *,
    sample: int = 0,
    distribution: str = "normal",
    leaves: Iterable[int] | int | None = None,
    offsets: Iterable[int] | int | None = None,
) -> Tree:
    """Returns the noise ``z``, shaped as ``like``. The bits are the same on every device.

    Args:
        like: A floating tensor or a pytree of them. Only shapes, layouts, dtypes and devices count.
            A ``DTensor`` that is sharded by rows gets its part of the whole tensor's noise.
        seed: An int in [0, 2**64), or a 0-dim int64 tensor, which is read as its 64 bits.
        sample: Which of the seed's 2**32 directions.
        distribution: ``"normal"``, ``"rademacher"`` or ``"uniform"``: mean 0 and variance 1.
        leaves: Each tensor's number in a larger model. By default, its position in ``like``.
        offsets: For each tensor, the row-major index of its first element in a larger one.

    Example:
        >>> z = zogx.noise(torch.empty(6), seed=7)
        >>> torch.equal(zogx.noise(torch.empty(2), seed=7, offsets=[4]), z[4:])
        True
    """
    tensors, rebuild = trees.flatten(like)
    key = _seed(seed)
    address = _address(len(tensors), sample, distribution, leaves, offsets)
    if not is_compiling() and shards.any_in(tensors):
        parts, address = _local(tensors, address)
        checks.kernel_operands("like", parts)
        out = [torch.empty_like(tensor) for tensor in tensors]
        _noise(shards.all_local(out), *key, *address)
        return rebuild(out)
    try:
        out = [torch.empty_like(tensor) for tensor in tensors]
        if out:
            _noise(out, *key, *address)
    except Exception as error:
        checks.kernel_operands("like", tensors)
        raise_refusal(error)
        raise
    return rebuild(out)


def perturb(
    params: Tree,
    seed: int | Tensor,
    scale: float | Tensor,
    *,
    sample: int = 0,
    distribution: str = "normal",
    out: Tree | None = None,
    leaves: Iterable[int] | int | None = None,
    offsets: Iterable[int] | int | None = None,
) -> Tree:
    """Returns ``params + scale * z``, in one pass and one rounding, without storing ``z``.

    It records no graph. The other arguments are those of :func:`noise`.

    Args:
        params: A floating tensor or a pytree of them.
        scale: A number or a 0-dim tensor.
        out: Where to write, in any grad mode. It may be ``params``, but not overlap it otherwise.

    Example:
        >>> x = torch.zeros(4)
        >>> zogx.perturb(x, seed=7, scale=0.5, distribution="rademacher").abs()
        tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """
    tensors, rebuild = trees.flatten(params)
    key = _seed(seed)
    address = _address(len(tensors), sample, distribution, leaves, offsets)
    compiling = is_compiling()
    factor: tuple[float, Tensor | None]
    if type(scale) is not float and isinstance(scale, Tensor):
        factor = 0.0, scale
    else:
        number = scale if type(scale) is float else checks.real("scale", scale)
        factor = (0.0, _traced(number)) if compiling else (number, None)

    separate = out is not None and out is not params
    targets = trees.flatten_as("out", out, params, rebuild) if separate else tensors
    if out is not None and not compiling:
        _refuse_quantised(targets)
    if not compiling and (shards.any_in(tensors) or (separate and shards.any_in(targets))):
        parts, address = _local(tensors, address)
        targets = [torch.empty_like(tensor) for tensor in tensors] if out is None else targets
        shards.check_alike(targets, tensors)
        where: Any = {"sample": sample, "leaves": address[2] or None, "offsets": address[3]}
        perturb(
            parts, seed, scale, distribution=distribution, out=shards.all_local(targets), **where
        )
        mark_written(targets)
        return rebuild(targets) if out is None else out
    try:
        if out is None:
            targets = [torch.empty_like(tensor) for tensor in tensors]
        plain = key[1] is None and factor[1] is None and leaves is None and offsets is None
        if plain and len(tensors) == 1:
            perturb_one(targets[0], tensors[0], key[0], factor[0], address[0], address[1])
        elif tensors:
            _perturb(targets, [] if out is params else tensors, *key, *factor, *address)
    except Exception as error:
        checks.kernel_operands("params", tensors)
        checks.kernel_operands("out", targets)
        raise_refusal(error)
        raise
    if out is None:
        return rebuild(targets)
    mark_written(targets)
    return out


def _weights(weights: Any) -> tuple[list[float], Tensor | None]:
    if isinstance(weights, Tensor):
        return [], weights
    if not isinstance(weights, Sequence) and getattr(weights, "ndim", 0) != 1:
        raise TypeError(
            f"weights must be a sequence or a 1-D tensor, but is {checks.describe(weights)}"
        )
    if len(weights) > 0 and all(isinstance(w, Tensor) and w.ndim == 0 for w in weights):
        return [], torch.stack(list(weights))  # without a host sync
    numbers = [w if type(w) is float else checks.real("each of weights", w) for w in weights]
    if numbers and is_compiling():
        return [], torch.stack([_traced(number) for number in numbers])
    return numbers, None


def accumulate(
    out: Tree,
    seed: int | Tensor,
    weights: Sequence[float] | Tensor,
    *,
    first_sample: int = 0,
    distribution: str = "normal",
    leaves: Iterable[int] | int | None = None,
    offsets: Iterable[int] | int | None = None,
) -> Tree:
    """Adds ``sum(weights[k] * z[first_sample + k])`` to ``out``, and returns it.

    It reads and writes ``out`` once, however many samples there are, and records no graph. The
    other arguments are those of :func:`noise`.

    Args:
        out: A floating tensor or a pytree of them.
        weights: A sequence of numbers or a 1-D tensor, on any device.
        first_sample: The direction that ``weights[0]`` belongs to.

    Example:
        >>> total = zogx.accumulate(torch.zeros(3), seed=7, weights=[0.0, 2.0])
        >>> torch.equal(total, 2 * zogx.noise(total, seed=7, sample=1))
        True
    """
    tensors, _ = trees.flatten(out)
    key = _seed(seed)
    address = _address(len(tensors), first_sample, distribution, leaves, offsets, "first_sample")
    factors = _weights(weights)
    parts = tensors
    if not is_compiling():
        _refuse_quantised(tensors)
        if shards.any_in(tensors):
            parts, address = _local(tensors, address)
    try:
        if tensors:
            sums(parts, *key, *factors, *address, False)
    except Exception as error:
        checks.kernel_operands("out", parts)
        raise_refusal(error)
        raise
    mark_written(tensors)
    return out
