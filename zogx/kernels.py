"""The compiled kernels: loading them, their Python wrappers, and noise, perturb and accumulate.

The noise is a pure function of (seed, sample, leaf, element). csrc/ops/operators.h describes the
operators. Only the three public functions raise version counters, so any other caller that writes
to a user's tensor must call `mark_written`.
"""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from zogx._utils import checks, shards, torch_private, trees
from zogx._utils.shards import is_quantised, subclassed

Function = TypeVar("Function", bound=Callable[..., Any])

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
    for value in torch_private.pytree.tree_leaves(arguments):
        if isinstance(value, Tensor) and value.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"zogx has no kernels for a tensor on the {value.device.type} device; move it to"
                " the CPU or a CUDA device"
            )


def _operator(name: str, writes: bool = True) -> Callable[..., Any]:
    """Returns an operator's direct call, which csrc/ops/direct.h describes."""
    if writes:  # the others are never traced, and refuse a meta tensor themselves
        torch.library.register_fake(f"zogx::{name}", _trace, lib=_registrations)
    # They record no graph, and write to parameters in any grad mode.
    _registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return library.direct(name, getattr(torch.ops.zogx, name).default)


def quicker(function: Function) -> Function:
    """Decorates lines of torch that csrc/ops/host.h does quicker, without keywords or autograd."""
    return cast(Function, library.direct(function.__name__.lstrip("_"), function))


@quicker
def largest(x: Tensor) -> float:
    """Returns the largest absolute value, or NaN if there is one."""
    return torch.stack(x.aminmax()).abs_().max().item() if x.numel() else 0.0


@quicker
def copied(x: Tensor) -> Tensor:
    return x.detach().clone()


@quicker
def empty_stacks(like: Sequence[Tensor], rows: int) -> list[Tensor]:
    """Returns room for `rows` of each tensor along a new axis 0. With -1, there is no such axis."""
    return [x.new_empty((rows, *x.shape)) if rows >= 0 else torch.empty_like(x) for x in like]


def _explained(operator: Any, arguments: Sequence[Any], **operands: Sequence[Any]) -> None:
    """Calls an operator. If that refuses, it raises the clearest error that the operands allow."""
    try:
        operator(*arguments)
    except Exception as error:
        for name, tensors in operands.items():
            checks.kernel_operands(name.replace("_", " "), tensors)
        if (message := library.take_refusal()) and message in str(error):
            raise ValueError(message) from None
        raise


_select_instruction_set()
cuda_problem = _load_cuda()

is_direct = library.connect(*torch_private.native_access())

DISTRIBUTIONS, NONFINITE, SHAPINGS = library.DISTRIBUTIONS, library.NONFINITE, library.SHAPINGS
Purpose: Any = SimpleNamespace(**library.PURPOSES)
RuleId: Any = SimpleNamespace(**library.RULES)

step_seeds = library.step_seeds  # csrc/ops/module.cpp describes it
mark_written = torch.autograd.graph.increment_version

_registrations = torch.library.Library("zogx", "IMPL")
_ops = torch.ops.zogx  # the compiler traces only these
_noise = _operator("noise")
_perturb = _operator("perturb")
_stack = _operator("stack")
_check_writable = _operator("check_writable")
sums = _operator("accumulate")
both_sums = _operator("both_sums")
row_sums = _operator("row_sums")
update = _operator("update")
add_low_rank = _operator("add_low_rank")
weigh = _operator("weigh", writes=False)
slopes = _operator("slopes", writes=False)
layer = _operator("layer", writes=False)
norm = _operator("norm", writes=False)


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


def check_writable(params: list[Tensor], moments: Sequence[Tensor] = ()) -> None:
    """Raises unless the update kernel can write to these parameters and their moments."""
    if shards.any_in(params):
        params, moments = shards.all_local(params), shards.all_local(moments)
    _explained(_check_writable, (params, moments), the_parameters=params)


def points(
    out: Sequence[Tensor],
    x: Sequence[Tensor],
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
    stack = _ops.stack.default if is_compiling() else _stack
    given = signed(seed), scale, first, rows, mirrored
    if distribution != "gumbel":
        address = DISTRIBUTIONS[distribution], purpose, leaves, offsets, factors, sigmas
        return stack(out, x, *given, *address, None)
    for target, origin, leaf in zip(out, x, leaves, strict=True):  # each device has its table
        number, table = source(distribution, target)
        stack([target], [origin], *given, number, purpose, [leaf], (), (), (), table)


def source(distribution: str, like: Tensor, scores: bool = False) -> tuple[int, Tensor | None]:
    """Returns a distribution's number, and for Gumbel noise the table of its draws or scores."""
    if distribution != "gumbel":
        return DISTRIBUTIONS[distribution], None
    return DISTRIBUTIONS["uniform"], gumbel_tables(like.device)[scores]


@functools.cache
def gumbel_tables(device: torch.device) -> list[Tensor]:
    """Returns the quantiles g that docs/stream.md specifies, and their scores 1 - exp(-g).

    None lies so near to a tie in fp32 that the last bits of a logarithm could change it.
    """
    logs = [math.log((h + 0.5) / (1 << 16)) for h in range(1 << 16)]
    rows = [-math.log(-x) for x in logs], [1 + x for x in logs]
    with torch.inference_mode(False), torch_private.outside_transforms():
        return [torch.tensor(row, dtype=torch.float32, device=device) for row in rows]


Tree = TypeVar("Tree")
Address = tuple[int, int, list[int], list[int]]  # sample, distribution, leaves and offsets


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draws a seed of 64 bits from one of torch's generators."""
    return int(drawn_seed(generator).item()) % (1 << 64)


def drawn_seed(generator: torch.Generator | None) -> Tensor:
    """Draws the same, as a signed tensor on the CPU."""
    device = "cpu" if generator is None else generator.device
    with torch_private.outside_transforms():  # one seed, even under vmap
        bits = torch.empty((), dtype=torch.int64, device=device)
        return bits.random_(-(1 << 63), None, generator=generator).cpu()


def _seed(seed: int | Tensor) -> tuple[int, Tensor | None]:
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
    return (
        checks.integer(sample_name, sample, 0, 32),
        DISTRIBUTIONS[checks.choice("distribution", distribution, DISTRIBUTIONS)],
        [] if leaves is None else _per_tensor("leaves", leaves, count, 32),
        [] if offsets is None else _per_tensor("offsets", offsets, count, 56),
    )


def _local(tensors: list[Tensor], address: Address) -> tuple[list[Tensor], Address]:
    """Returns this rank's shards, with their offsets in the stream."""
    if is_compiling() or not shards.any_in(tensors):
        return tensors, address
    return shards.all_local(tensors), (*address[:3], shards.offsets(tensors, address[3]))


def _empty_like(name: str, tensors: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
    if not is_compiling():
        checks.kernel_operands(name, parts)
    return [torch.empty_like(tensor) for tensor in tensors]


def _traced(number: float) -> Tensor:
    # The tensor is made by a product, so that torch.compile does not recompile for each number.
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _refuse_quantised(out: list[Tensor]) -> None:
    for index, tensor in () if is_compiling() else subclassed(out):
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
    is_usual = leaves is None and offsets is None and not is_compiling()
    if is_usual and (done := library.plain_noise(like, seed, sample, distribution)) is not None:
        return done
    tensors, rebuild = trees.flatten(like)
    key = _seed(seed)
    address = _address(len(tensors), sample, distribution, leaves, offsets)
    out = _empty_like("like", tensors, _local(tensors, address)[0])
    parts, address = _local(out, address)
    if out:
        _explained(_ops.noise.default if is_compiling() else _noise, (parts, *key, *address))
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
    if leaves is None and offsets is None and not is_compiling():
        done = library.plain_perturb(params, seed, sample, distribution, scale, out)
        if done is not None:
            return done
    tensors, rebuild = trees.flatten(params)
    key = _seed(seed)
    address = _address(len(tensors), sample, distribution, leaves, offsets)
    factor: tuple[float, Tensor | None]
    if isinstance(scale, Tensor):
        factor = 0.0, scale
    else:
        number = scale if type(scale) is float else checks.real("scale", scale)
        factor = (0.0, _traced(number)) if is_compiling() else (number, None)

    parts, address = _local(tensors, address)
    if out is None:
        written = targets = _empty_like("params", tensors, parts)
    else:
        written = targets = (
            tensors if out is params else trees.flatten_as("out", out, params, rebuild)
        )
        _refuse_quantised(targets)
    if not is_compiling() and shards.any_in(tensors + targets):
        shards.check_alike(targets, tensors)
        written = shards.all_local(targets)
    if tensors:
        arguments = written, [] if out is params else parts, *key, *factor, *address
        write = _ops.perturb.default if is_compiling() else _perturb
        _explained(write, arguments, params=parts, out=written)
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
    if leaves is None and offsets is None and not is_compiling():
        done = library.plain_accumulate(out, seed, first_sample, distribution, weights)
        if done is not None:
            return out
    tensors, _ = trees.flatten(out)
    key = _seed(seed)
    address = _address(len(tensors), first_sample, distribution, leaves, offsets, "first_sample")
    factors = _weights(weights)
    _refuse_quantised(tensors)
    parts, address = _local(tensors, address)
    if tensors:
        add = _ops.accumulate.default if is_compiling() else sums
        _explained(add, (parts, *key, *factors, *address, False), out=parts)
    mark_written(tensors)
    return out
