"""Loads the compiled libraries, and registers their operators' fake kernels for tracing."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

_REBUILD = "`pip install --force-reinstall --no-deps .` in zogx's source folder"

if TYPE_CHECKING:
    import zogx._C as library
else:
    try:
        library = importlib.import_module("zogx._C")
    except ImportError as error:
        raise ImportError(
            f"zogx's compiled library in {Path(__file__).parents[1]} is missing or will not load"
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
