"""Detects edits to the parameters between two steps, which a log could not replay.

Torch's version counter misses writes through `.data`. So each parameter is hashed after a step and
again before the next, on its own device, since a fingerprint would copy all weights to the host.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from zogx._utils import shards
from zogx._utils.tensors import is_wrapper

_BLOCK = 1 << 16  # 32-bit words for each 64 bits of a digest
_BLOCKS_AT_ONCE = 2  # a temporary of 1 MB, which stays in a CPU's cache
_BLOCKS_AT_ONCE_ON_GPU = 64  # few launches, for a temporary of 32 MB


@functools.cache
def _keys(device: torch.device) -> Tensor:
    keys = torch.empty(_BLOCK, dtype=torch.int64, device="cpu")
    return keys.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(device)


def _words(tensor: Tensor) -> Tensor:
    """Returns a tensor's row-major bytes as int32, in its own memory if they are whole words."""
    flat, size = tensor.contiguous().as_strided([tensor.numel()], [1]), tensor.element_size()
    if flat.nbytes % 4 or flat.storage_offset() * size % 4:
        flat = torch.cat([flat, flat.new_zeros(-flat.nbytes % 4 // size)])
    return flat.view(torch.int32)


def _digest(param: Tensor) -> Tensor:
    """Hashes each block of a parameter's words to the sum of word times random key, modulo 2**64.

    That is a universal hash. Whatever the edit, the chance that the keys miss it is at most 2**-32.
    The result does not depend on the device or the strides.
    """
    words = _words(shards.local(param).detach())
    keys, count = _keys(words.device), words.numel()
    if count <= _BLOCK:
        return (words * keys[:count]).sum(0, keepdim=True)
    digest = keys.new_empty(-(-count // _BLOCK))
    rows = min(len(digest), _BLOCKS_AT_ONCE if words.is_cpu else _BLOCKS_AT_ONCE_ON_GPU)
    scratch = keys.new_empty(rows * _BLOCK)
    for part, sums in zip(words.split(rows * _BLOCK), digest.split(rows)):
        blocks = scratch[: len(sums) * _BLOCK]
        blocks[: len(part)] = part
        if len(part) < len(blocks):
            blocks[len(part) :] = 0
        torch.sum(blocks.view(-1, _BLOCK).mul_(keys), 1, out=sums)
    return digest


def _has_plain_memory(param: Tensor) -> bool:
    """Returns whether a parameter can be hashed, as a quantised, sparse or meta one cannot."""
    is_special = param.is_meta or param.is_quantized or is_wrapper(param)
    return param.layout == torch.strided and not is_special


def _differs(then: Tensor, now: Tensor) -> Tensor:
    if then.shape != now.shape:
        return now.new_ones((), dtype=torch.bool)
    return (then.to(now.device) != now).any()


class Edits:
    """Compares the parameters with their hashes from the last step, until one edit is logged."""

    def __init__(self) -> None:
        self._after_last_step: dict[Tensor, Tensor] = {}
        self._before_this_step: dict[Tensor, Tensor] = {}
        self._trained: list[Tensor] = []
        self._found = self._recorded = False

    def found(self, params: list[Tensor], anyone: Callable[[bool], bool] = bool) -> bool:
        """Returns whether any parameter was edited. `anyone` combines the answers of all ranks."""
        watched = [] if self._recorded else list(filter(_has_plain_memory, params))
        self._trained = [param for param in watched if param.requires_grad]
        then = self._after_last_step
        now = self._before_this_step = {param: _digest(param) for param in watched}
        changed = [_differs(then[param], now[param]) for param in watched if param in then]
        changed = [flag.to(changed[0].device) for flag in changed]  # so that the host waits once
        self._found = anyone(bool(changed) and bool(torch.stack(changed).any()))
        return self._found

    def note(self) -> None:
        """Hashes the parameters that a step has just updated. Frozen ones keep their digest."""
        self._recorded |= self._found
        digests = self._after_last_step = dict(self._before_this_step)
        for param in self._trained:
            digests.pop(param, None)
            with contextlib.suppress(RuntimeError):  # out of memory: the step itself is done
                digests[param] = _digest(param)
