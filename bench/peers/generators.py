"""Other ways to draw noise and to add it to a tensor."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from bench.harness import Run


def draw_then_add(x: Tensor, out: Tensor) -> Run:
    kept = torch.empty_like(x)
    return lambda: torch.add(x, kept.normal_(), alpha=0.1, out=out)


def draw_then_add_each(out: Tensor, weights: Sequence[float], distribution: str) -> Run:
    kept = torch.empty_like(out)
    draw = kept.normal_ if distribution == "normal" else kept.bernoulli_

    def run() -> None:
        for weight in weights:
            out.add_(draw(), alpha=weight)

    return run


def memory_limit(x: Tensor, out: Tensor) -> Run:
    return (lambda: out.copy_(x)) if x.is_cuda else (lambda: torch.mul(x, 0.1, out=out))


def compiled(x: Tensor, out: Tensor) -> Run:
    formula = torch.compile(lambda x, out: out.copy_(x + 0.1 * torch.randn_like(x)), dynamic=False)
    return lambda: formula(x, out)


def triton_randn(x: Tensor, out: Tensor) -> Run:
    from bench.peers.triton_kernel import perturb

    return lambda: perturb[(-(-x.numel() // 2048),)](x, out, x.numel(), 1, 0.1, BLOCK=2048)


def mkl_normal(out: Tensor) -> Run:
    """Its fastest generator, SFMT19937, with the inverse CDF."""
    found = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))
    if not found:
        raise ImportError("No package named 'mkl'")
    mkl, stream = ctypes.CDLL(str(found[0])), ctypes.c_void_p()
    mkl.MKL_Set_Threading_Layer(1)  # sequential
    sfmt, inverse_cdf = 13 << 20, 2
    status = mkl.vslNewStream(ctypes.byref(stream), sfmt, 1)
    address, mean, deviation = ctypes.c_void_p(out.data_ptr()), ctypes.c_float(0), ctypes.c_float(1)

    def run() -> None:
        if status or mkl.vsRngGaussian(inverse_cdf, stream, out.numel(), address, mean, deviation):
            raise RuntimeError("MKL's generator failed")

    return run
