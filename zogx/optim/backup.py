"""A temporary copy of tensors on disk, so that work in place can be undone."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from zogx._utils import shards, signals
from zogx.optim.fingerprint import chunks_of_bytes


@contextlib.contextmanager
def restored_on_error(tensors: list[Tensor]) -> Iterator[None]:
    """Saves the tensors to a temporary file, and restores them if the block raises."""
    if not tensors:
        yield
        return
    parts = [shards.local(tensor).detach() for tensor in tensors]
    with tempfile.TemporaryFile() as file:
        try:
            for part in parts:
                file.writelines(chunks_of_bytes(part))
            file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):  # closing would flush, and fail again
                file.close()
            raise OSError(
                error.errno,
                f"{error.strerror} while backing up the weights in {tempfile.gettempdir()}; make"
                " room, or set TMPDIR to another folder",
            ) from None
        try:
            yield
        except BaseException:
            signals.defer_interrupts(_restore, parts, file)
            raise


def _restore(parts: list[Tensor], file: IO[bytes]) -> None:
    file.seek(0)
    for part in filter(Tensor.numel, parts):
        file.readinto(memory := bytearray(part.nbytes))  # type: ignore[attr-defined]
        part.copy_(torch.frombuffer(memory, dtype=part.dtype).view(part.shape))
