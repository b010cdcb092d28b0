"""Saves the state that the user's code may change, detects changes, and restores it in place.

The state is every tensor, NumPy array, container, module and object of the user's classes that can
be reached from some values. An installed package's objects may be huge, or be shared with its
threads, so they are only looked into on request.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import checks, torch_private
from zogx._utils.torch_private import functorch

_IMMUTABLE = {float, int, bool, str, type(None)}
_LARGEST_ARRAY = 1 << 16  # elements
_MODULE_INTERNALS = frozenset(vars(nn.Module()))  # its tables of parameters, hooks and so on


class Saved:
    """A mutable `target`, with its `old` contents from when this was made.

    This class takes a list, a deque or a set, and its subclasses take the other types.
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        self.old = self._read()

    def _read(self) -> Any:
        return list(self.target)

    def has_changed(self) -> bool:
        return not _are_identical(self._read(), self.old)

    def restore(self) -> None:
        refill = self.target.update if isinstance(self.target, set) else self.target.extend
        self.target.clear()
        refill(self.old)


class SavedTensor(Saved):
    def __init__(self, target: Tensor) -> None:
        self._plain = target  # without the wrappers of torch.func
        while functorch.is_functorch_wrapped_tensor(self._plain):
            self._plain = functorch.get_unwrapped(self._plain)
        self._version = version_of(self._plain)
        super().__init__(target)

    def _read(self) -> Tensor:
        with torch_private.outside_transforms():
            return self._plain.detach().clone()

    def has_changed(self) -> bool:
        """Compares values too on the CPU, since writes through NumPy or `.data` raise no version.

        Comparing on a GPU would wait for it.
        """
        now, old = self._plain, self.old
        if version_of(now) != self._version:
            return True
        if not (now.is_cpu and type(old) is Tensor and is_dense(old)) or torch.equal(now, old):
            return False
        return now.shape != old.shape or bool(((now != old) & (old == old)).any())  # NaNs aside

    def restore(self) -> None:
        if not is_dense(self.old):
            self._plain.copy_(self.old)
        elif self._plain.shape == self.old.shape:
            self._plain.data.copy_(self.old)
        else:
            self._plain.data = self.old.clone()


class SavedArray(Saved):
    def _read(self) -> Any:
        return self.target.copy()

    def has_changed(self) -> bool:
        return bool(self.target.tobytes() != self.old.tobytes())

    def restore(self) -> None:
        self.target[...] = self.old


class SavedMapping(Saved):
    def _read(self) -> dict[Any, Any]:
        return dict(self.target.items())

    def has_changed(self) -> bool:
        now = self._read()
        return now.keys() != self.old.keys() or not _are_identical(now.values(), self.old.values())

    def restore(self) -> None:
        for key in self._read().keys() - self.old.keys():
            del self.target[key]
        for key, value in self.old.items():
            self.target[key] = value


class _Fields:
    """An object's attributes as a mapping. It may be frozen, or have no `__dict__`."""

    def __init__(self, record: Any) -> None:
        self._record = record

    def items(self) -> Iterable[tuple[str, Any]]:
        return fields_of(self._record).items()

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._record, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._record, name)


def save(
    values: Iterable[Any],
    skipped: Collection[int] = (),
    *,
    owner: Any = None,
    depth: int | None = None,
    is_wanted: Callable[[Tensor], bool] = lambda _: True,
) -> list[Saved]:
    """Saves all state in the values, except parameters and objects whose id is in `skipped`.

    The package that defines `owner`, a function or a class, counts as the user's even if it is
    installed. With a `depth`, it instead looks only that many levels into objects, but of any
    package, takes modules' hooks too, and leaves out large arrays. Of the tensors, it copies only
    those for which `is_wanted` holds.
    """
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    users = "__main__", str(getattr(owner, "__module__", "")).partition(".")[0]
    saved: list[Saved] = []
    deeper: list[Any] = []
    pending, seen = list(values), set(skipped)
    while pending:
        value = pending.pop()
        if type(value) in _IMMUTABLE or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter) and is_wanted(value) and _is_writable(value):
                saved.append(SavedTensor(value))
        elif type(value) is array and value.flags.writeable:
            if depth is None or value.size <= _LARGEST_ARRAY:
                saved.append(SavedArray(value))
                pending += value.flat if value.dtype == object else ()
        elif isinstance(value, nn.Module) and depth is not None:
            pending.append(vars(value))
        elif isinstance(value, nn.Module):
            attributes = SavedMapping(vars(value))
            buffers = SavedMapping(torch_private.buffer_table(value))
            saved += attributes, buffers
            pending += [x for name, x in attributes.old.items() if name not in _MODULE_INTERNALS]
            pending += *buffers.old.values(), *value.children()
        else:
            if isinstance(value, dict):
                saved.append(SavedMapping(value))
                pending += *value, *value.values()
            elif isinstance(value, (list, collections.deque, set, tuple, frozenset)):
                saved += [] if isinstance(value, (tuple, frozenset)) else [Saved(value)]
                pending += value
            package = _package_of(type(value))  # type: ignore[arg-type]
            if depth is None and package in users:
                attributes = SavedMapping(_Fields(value))
                # Rewinding an object that has a thread would undo that thread's work.
                if not any(isinstance(x, threading.Thread) for x in attributes.old.values()):
                    saved.append(attributes)
                    pending += attributes.old.values()
            elif depth and package:
                saved.append(SavedMapping(_Fields(value)))
                deeper += saved[-1].old.values()
    return saved + save(deeper, seen, depth=depth - 1, is_wanted=is_wanted) if depth else saved


@functools.lru_cache(256)
def _package_of(cls: type) -> str | None:
    """Returns the installed package that defines a class, or "__main__" for the user's own code.

    It returns None for the classes of Python, torch, NumPy and zogx.
    """
    if is_record(cls) or cls is argparse.Namespace:
        return "__main__"
    if checks.is_library(cls.__module__) or issubclass(cls, type):
        return None
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return cls.__module__.partition(".")[0] if is_installed else "__main__"


def is_record(cls: type) -> bool:
    """Returns whether a class is a dataclass, other than a module, or a SimpleNamespace."""
    is_plain_dataclass = dataclasses.is_dataclass(cls) and not issubclass(cls, nn.Module)
    return is_plain_dataclass or issubclass(cls, types.SimpleNamespace)


def fields_of(record: Any) -> dict[str, Any]:
    """Returns an object's attributes by name, those in slots included."""
    names = [*getattr(record, "__dict__", ()), *getattr(record, "__dataclass_fields__", ())]
    for space in map(vars, type(record).__mro__):
        if "__slots__" in space:
            names += [name for name, x in space.items() if type(x) is types.MemberDescriptorType]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def version_of(tensor: Tensor) -> int | None:
    """Returns a tensor's version counter, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else torch_private.version(tensor)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _is_writable(tensor: Tensor) -> bool:
    """Returns false for expanded tensors, and for inference tensors outside of inference mode."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    axes = zip(tensor.shape, tensor.stride()) if is_dense(tensor) else ()
    return not any(size > 1 and not stride for size, stride in axes)


def _are_identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
