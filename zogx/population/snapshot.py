"""Saves the state of a model and its inputs, so that a trial pass leaves no trace."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

import torch
from torch import Tensor, nn

from zogx.population.buffers import is_worth_copying

_DEPTH = 2  # objects within objects, besides modules: enough for the layers of a key-value cache


class Snapshot:
    """The contents of the tensors, containers and attributes that some objects lead to."""

    def __init__(self, *roots: Any) -> None:
        self._seen: set[int] = set()
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._visit(roots, _DEPTH)

    def _visit(self, thing: Any, depth: int) -> None:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        inner: Any = ()
        if isinstance(thing, Tensor):
            if is_worth_copying(thing) and not thing.is_nested:
                self._tensors.append((thing, thing.detach().clone()))
        elif isinstance(thing, tuple):
            inner = thing
        elif isinstance(thing, (dict, list, collections.deque)):
            saved = dict(thing) if isinstance(thing, dict) else list(thing)
            self._containers.append((thing, saved))
            inner = _values(saved)
        elif isinstance(thing, nn.Module):
            inner, depth = [vars(thing)], _DEPTH
        elif depth and hasattr(thing, "__dict__") and not isinstance(thing, _CODE):
            inner, depth = [vars(thing)], depth - 1
        for value in inner:
            self._visit(value, depth)

    def restore(self) -> None:
        """Writes back only what has changed, since the rest may be read-only."""
        for tensor, saved in self._tensors:
            if tensor.shape == saved.shape and not tensor.isclose(saved, 0, 0, True).all():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(saved)
        for container, saved in self._containers:
            same = map(operator.is_, _values(container), _values(saved))
            if len(container) != len(saved) or not all(same):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(saved)


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


_CODE = type, types.ModuleType, types.FunctionType, types.MethodType
