"""A digest of tensors that is the same on every device and for every layout."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from zogx._base import shards
from zogx._base.tensors import values_of

_CHUNK_BYTES = 1 << 20


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """SHA-256 of each tensor's description and row-major bytes, cut to 128 bits.

    DTensors are gathered, one at a time.
    """
    digest, memory = hashlib.sha256(), bytearray(_CHUNK_BYTES)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    for tensor in tensors:
        digest.update(describe(tensor).encode())
        if tensor.is_meta or not tensor.numel():
            continue
        flat = values_of(shards.whole(tensor)).to_dense().reshape(-1)
        for part in flat.split(_CHUNK_BYTES // flat.element_size()):
            buffer[: part.nbytes].view(part.dtype).copy_(part)
            digest.update(memoryview(memory)[: part.nbytes])
    return digest.hexdigest()[:32]
