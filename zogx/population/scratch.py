"""Reuses CPU memory between chunks of members, since page faults cost more than the noise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from zogx._utils import torch_private

_KEPT_BYTES = 128 << 20


class Lease:
    """Allocates one chunk's tensors. It reuses the last chunk's while shapes and dtypes match."""

    def __init__(self, earlier: list[Tensor]) -> None:
        self._earlier = earlier[::-1]
        self.tensors: list[Tensor] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":  # torch's own allocator keeps a GPU's memory
            return torch.empty(shape, dtype=dtype, device=device)
        if self._earlier and (self._earlier[-1].shape, self._earlier[-1].dtype) == (shape, dtype):
            self.tensors.append(self._earlier.pop())
        else:
            self._earlier.clear()
            with torch.inference_mode(False):
                self.tensors.append(torch.empty(shape, dtype=dtype, device=device))
        return self.tensors[-1].detach()  # an alias, which counts as a use while anything holds it


class Scratch:
    def __init__(self) -> None:
        self._free: list[Tensor] = []

    @contextlib.contextmanager
    def lease(self) -> Iterator[Lease]:
        # An output, or a hook, may have kept a view.
        is_held = any(torch_private.memory_users(tensor) > 1 for tensor in self._free)
        lease = Lease([] if is_held else self._free)
        self._free = []
        yield lease
        if sum(tensor.nbytes for tensor in lease.tensors) <= _KEPT_BYTES:
            self._free = lease.tensors
