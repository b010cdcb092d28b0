import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import reference

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
METHODS = tuple(reference.METHODS)
each_dtype = pytest.mark.parametrize("dtype", reference.DTYPES)
each_distribution = pytest.mark.parametrize("distribution", reference.DISTRIBUTIONS)
each_method = pytest.mark.parametrize("method", METHODS)

# A sound statistical check fails with probability 6e-7 at this many standard errors.
SIGMAS = 5


def values(tensor):
    """Flat, as the reference holds them."""
    tensor = tensor.detach().cpu().reshape(-1)
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).numpy().copy()


def assert_bits(actual, expected):
    """Equal to the bit, signs of zero included. Only NaN payloads may differ."""
    if isinstance(actual, (list, tuple)):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected):
            assert_bits(a, e)
        return
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    a, e = (values(v) if isinstance(v, torch.Tensor) else v.ravel() for v in (actual, expected))
    assert (a.shape, a.dtype) == (e.shape, e.dtype)
    np.testing.assert_array_equal(a, e)
    np.testing.assert_array_equal(np.signbit(a) & (a == a), np.signbit(e) & (e == e))


def randn(shape, dtype="float32", device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device, getattr(torch, dtype))


def snapshot(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def python(*arguments, check=True, cwd=ROOT, timeout=900, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(cwd), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if check and result.returncode:  # the message ends with the program's error, for conftest.py
        raise AssertionError(result.stdout + result.stderr)
    return result


def torchrun(processes, *arguments, **keywords):
    """On loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc-per-node", processes, *where
    return python(*launch, *arguments, GLOO_SOCKET_IFNAME="lo", **keywords)
