"""Helpers for tensor subclasses: DTensors that are sharded by rows, and quantised weights.

Plain tensors pass through unchanged. It does not import torch.distributed.tensor, which takes a
while, until there is such a tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_PLAIN = {Tensor, torch.nn.Parameter}


def is_sharded(tensor: object) -> bool:
    """Returns whether the tensor is a DTensor, even a replicated one."""
    return type(tensor) not in _PLAIN and hasattr(tensor, "to_local")


def any_in(tensors: Sequence[object]) -> bool:
    return not _PLAIN.issuperset(map(type, tensors)) and any(map(is_sharded, tensors))


def local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, in the same memory, or a plain tensor as it is."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """Returns the full tensor. For a DTensor, all of its ranks have to call this together."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def first_row(tensor: Any) -> int:
    """Returns the index of the first row in this rank's shard. It raises for other shardings."""
    if not is_sharded(tensor):
        return 0
    from torch.distributed.tensor import Replicate, Shard

    mesh, first, rows = tensor.device_mesh, 0, tensor.shape[0] if tensor.ndim else 0
    if (coordinates := mesh.get_coordinate()) is None:
        raise ValueError("this process is not in a DTensor's mesh; use zogx on those that are")
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard and placement.dim == 0:  # as torch.chunk divides them
            size = -(-rows // mesh.size(axis))
            start = min(coordinates[axis] * size, rows)
            first, rows = first + start, min(size, rows - start)
        elif type(placement) is not Replicate:
            raise TypeError(
                f"a DTensor of shape {list(tensor.shape)} has the placement {placement!r}; zogx"
                " takes Shard(0) and Replicate(), as fully_shard makes them by default"
            )
    if tensor.ndim and tensor.numel() and local(tensor).numel() != rows * _row_size(tensor):
        raise ValueError(
            f"a DTensor of shape {list(tensor.shape)} has {list(local(tensor).shape)} here, and not"
            f" the {rows} rows that torch.chunk gives; make it with distribute_tensor"
        )
    return first


def _row_size(tensor: Tensor) -> int:
    return tensor.shape[1:].numel()


def offsets(tensors: Sequence[Tensor], given: Sequence[int] = ()) -> list[int]:
    """Returns the index of each shard's first element in its full tensor, plus that in `given`."""
    starts = given or [0] * len(tensors)
    return [first_row(t) * _row_size(t) + start for t, start in zip(tensors, starts, strict=True)]


def all_local(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list(map(local, tensors))


def part_of(values: Tensor, like: Tensor) -> Tensor:
    """Returns the part of `values`, sharded or not, that matches this rank's shard of `like`."""
    if is_sharded(values) and is_sharded(like):
        check_alike([values], [like])
        return local(values)
    if not is_sharded(like) or not like.ndim:
        return whole(values)
    return values.narrow(0, first_row(like), len(local(like)))


def check_alike(tensors: Sequence[Any], others: Sequence[Any]) -> None:
    def layout(x: Any) -> Any:
        return (x.shape, x.device_mesh, x.placements) if is_sharded(x) else "a plain tensor"

    for one, other in zip(tensors, others):
        if layout(one) != layout(other):
            raise ValueError(f"{layout(one)} does not match {layout(other)}; shard both alike")


def refuse(tensors: Sequence[object], what: str, remedy: str) -> None:
    if any_in(tensors):
        raise TypeError(f"{what} does not work with sharded parameters (DTensors); {remedy}")


def is_quantised(tensor: Tensor) -> bool:
    return getattr(type(tensor), "dequantize", Tensor.dequantize) is not Tensor.dequantize


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether a tensor's class handles operators itself, so kernels cannot write to it."""
    return type(local(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__


def values_of(tensor: Tensor) -> Tensor:
    """Returns the values as a plain tensor, outside of autograd."""
    tensor = tensor.detach()
    return tensor.dequantize() if is_quantised(tensor) else tensor


def subclassed(tensors: list[Tensor]) -> Iterable[tuple[int, Tensor]]:
    """Returns the tensors of other classes than Tensor and Parameter, with their positions."""
    if _PLAIN.issuperset(map(type, tensors)):
        return ()
    return [(i, tensor) for i, tensor in enumerate(tensors) if type(tensor) not in _PLAIN]
