"""Finds the parameters that a tensor shares memory with."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Source(NamedTuple):
    """A trained parameter as a plain, unperturbed tensor, with its leaf number and its sigma."""

    base: Tensor
    leaf: int
    sigma: float


def elements_spanned(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def span_of(tensor: Tensor) -> tuple[int, int]:
    begin = tensor.data_ptr()
    return begin, begin + elements_spanned(tensor) * tensor.element_size()


class Addresses:
    def __init__(self, sources: Iterable[Source]) -> None:
        spans = [(*span_of(source.base), source) for source in sources if source.base.numel()]
        self._spans = sorted(spans, key=lambda span: span[0])
        self._begins = [begin for begin, _, _ in self._spans]
        self._reach = list(itertools.accumulate((end for _, end, _ in self._spans), max))

    def find(self, tensor: Tensor) -> list[Source]:
        try:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
        except (RuntimeError, NotImplementedError):  # it has no memory of its own
            return []
        first = bisect.bisect_right(self._reach, start)
        if first == len(self._begins) or self._begins[first] >= start + storage.nbytes():
            return []
        if not tensor.numel():
            return []
        begin, end = span_of(tensor)
        near = slice(bisect.bisect_right(self._reach, begin), bisect.bisect_left(self._begins, end))
        found = (source for _, last, source in self._spans[near] if last > begin)
        return [source for source in found if source.base.device == tensor.device]

    def run_of(self, tensor: Tensor) -> tuple[Source, int] | None:
        """Returns the contiguous parameter that holds all of a tensor, and the element offset."""
        found = self.find(tensor)
        if len(found) != 1 or tensor.is_neg():
            return None
        param, (begin, end) = found[0].base, span_of(tensor)
        first = param.data_ptr()
        inside = first <= begin and end <= first + param.nbytes
        if inside and param.is_contiguous() and param.dtype == tensor.dtype:
            return found[0], (begin - first) // tensor.element_size()
        return None
