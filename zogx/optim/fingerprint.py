"""A digest of tensors that is the same on every device and for every layout."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from zogx._utils import shards
from zogx._utils.tensors import values_of

_CHUNK_BYTES = 1 << 20


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Returns the SHA-256 of each tensor's description and row-major bytes, cut to 128 bits.

    DTensors are gathered, one at a time.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(describe(tensor).encode())
        if not tensor.is_meta and tensor.numel():
            for chunk in chunks_of_bytes(values_of(shards.whole(tensor)).to_dense()):
                digest.update(chunk)
    return digest.hexdigest()[:32]


def chunks_of_bytes(tensor: Tensor) -> Iterator[bytearray]:
    """Yields a tensor's row-major bytes on the host, a little at a time."""
    for part in tensor.reshape(-1).split(_CHUNK_BYTES // tensor.element_size()):
        if chunk := bytearray(part.nbytes):
            torch.frombuffer(chunk, dtype=part.dtype).copy_(part)
            yield chunk
