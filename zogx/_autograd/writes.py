"""Notices which values an objective writes to, and keeps what they held before.

A value is a tensor, a NumPy array, or a record (see `containers`) with those as its fields.

Nothing tells of a write before it happens, and a copy of every argument may not fit in memory. So
the small ones are copied beforehand, and the others are only watched.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._autograd import containers
from zogx._base import torch_private

_COPIED_BYTES = 1 << 20
_SMALLEST_CHARGE = 1 << 12  # a copy takes time however small it is, so this limits their number


class Watch:
    def __init__(self, values: Sequence[Any], not_copied: Container[int] = ()) -> None:
        self._values = values
        self._versions = list(map(version, values))
        self.copies: dict[int, Any] = {}
        room: float = _COPIED_BYTES
        for size, i in sorted((_size(x), i) for i, x in enumerate(values) if i not in not_copied):
            if size > room:
                break
            with torch_private.outside_transforms():
                self.copies[i] = copy_of(values[i])
            room -= max(size, _SMALLEST_CHARGE)

    def written(self) -> list[int]:
        return [
            i
            for i, (value, before) in enumerate(zip(self._values, self._versions))
            if version(value) != before or (i in self.copies and _differs(value, self.copies[i]))
        ]


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _fields(record: Any) -> dict[str, Any]:
    fields = containers.fields_of(record).items()
    return {name: x for name, x in fields if isinstance(x, Tensor) or _is_array(x)}


def can_be_watched(constant: Any) -> bool:
    return _is_array(constant) or (containers.is_record(type(constant)) and bool(_fields(constant)))


def version(value: Any) -> Any:
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else torch_private.version(value)
    return 0 if _is_array(value) else [(id(x), version(x)) for x in _fields(value).values()]


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return is_dense and not torch_private.functorch.is_functorch_wrapped_tensor(value)


def _size(value: Any) -> float:
    if _is_plain(value) or _is_array(value):
        return value.nbytes
    return float("inf") if isinstance(value, Tensor) else sum(map(_size, _fields(value).values()))


def _differs(value: Any, old: Any) -> bool:
    """Writes through NumPy or `.data` raise no version. A GPU is not asked, since that waits."""
    if _is_array(value):
        return bool(value.tobytes() != old.tobytes())
    if not isinstance(value, Tensor):
        return any(map(_differs, _fields(value).values(), _fields(old).values()))
    if not value.is_cpu or torch.equal(value, old):
        return False
    return value.shape != old.shape or bool(((value != old) & (old == old)).any())  # NaNs aside


def is_close(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
    if _is_array(a):
        return not _differs(a, b)
    return all(map(is_close, _fields(a).values(), _fields(b).values()))


def copy_of(value: Any, point: Sequence[Any] = ()) -> Any:
    """If the point is one of vmap's, each point gets a floating copy of its own to write to."""
    if _is_array(value):
        return value.copy(order="K")
    if not isinstance(value, Tensor):
        twin = copy.copy(value)
        for name, field in _fields(value).items():
            object.__setattr__(twin, name, copy_of(field, point))
        return twin
    for tensor in point if value.is_floating_point() else ():
        if isinstance(tensor, Tensor) and torch_private.functorch.is_batchedtensor(tensor):
            return tensor.new_zeros(value.shape).to(value).copy_(value)
    return (value.detach() if value.requires_grad else value).clone()


def put_back(value: Any, old: Any) -> None:
    if not (isinstance(value, Tensor) or _is_array(value)):
        for name, field in _fields(old).items():
            put_back(getattr(value, name), field)
    elif value.shape == old.shape:
        (value.data if isinstance(value, Tensor) else value)[...] = old


def overlap(values: Iterable[Any]) -> bool:
    """Whether two of the tensors have a byte in common, which their copies would not."""
    sharing: dict[int, list[Tensor]] = {}
    for x in values:
        if _is_plain(x) and x.numel():
            sharing.setdefault(x.untyped_storage().data_ptr(), []).append(x)
    for tensors in (tensors for tensors in sharing.values() if len(tensors) > 1):
        taken = torch.zeros(tensors[0].untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
        for x in tensors:
            size = x.element_size()
            strides = [stride * size for stride in x.stride()]
            own = taken.as_strided((*x.shape, size), (*strides, 1), x.storage_offset() * size)
            if own.any():
                return True
            own.fill_(True)
    return False
