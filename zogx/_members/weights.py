"""A member's weights, computed piece by piece from parameters that are never written."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zogx._search.directions import Directions, Group


class Weight(NamedTuple):
    begin: int  # addresses
    end: int
    param: Tensor
    leaf: int
    sigma: float


def _elements_spanned(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def _addresses(tensor: Tensor) -> tuple[int, int]:
    begin = tensor.data_ptr()
    return begin, begin + _elements_spanned(tensor) * tensor.element_size()


class MemberWeights:
    """Parameters are recognised by address, so every view and alias of one counts."""

    def __init__(self, directions: Directions, groups: Sequence[Group], member: int) -> None:
        self._directions, self._member = directions, member
        weights = [
            Weight(*_addresses(param), param.detach(), leaf, sigma)
            for params, leaves, sigma in groups
            for param, leaf in zip(params, leaves)
            if param.numel()
        ]
        self._weights = sorted(weights, key=lambda weight: weight.begin)
        self._begins = [weight.begin for weight in self._weights]
        self._reach = list(itertools.accumulate((weight.end for weight in self._weights), max))
        self._factors: tuple[int, list[Tensor]] = -1, []  # of the last leaf that was read
        self.reads = 0

    def find(self, tensor: Tensor) -> list[Weight]:
        """The parameters that share memory with a tensor."""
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
        begin, end = _addresses(tensor)
        near = slice(bisect.bisect_right(self._reach, begin), bisect.bisect_left(self._begins, end))
        return [w for w in self._weights[near] if w.end > begin and w.param.device == tensor.device]

    def run_of(self, tensor: Tensor) -> tuple[Weight, int] | None:
        """If a tensor lies inside one contiguous parameter: that, and the element it starts at."""
        found = self.find(tensor)
        if len(found) != 1:
            return None
        weight, (begin, end) = found[0], _addresses(tensor)
        inside = weight.begin <= begin and end <= weight.end
        if inside and weight.param.is_contiguous() and weight.param.dtype == tensor.dtype:
            return weight, (begin - weight.begin) // tensor.element_size()
        return None

    def write(
        self, weight: Weight, out: Sequence[Tensor], x: Sequence[Tensor], offsets: Sequence[int]
    ) -> None:
        """Each of `x` holds the parameter's elements from its offset on."""
        self.reads += 1
        if self._factors[0] != weight.leaf:
            factors = self._directions.factors(weight.param, weight.leaf, self._member, 1)
            self._factors = weight.leaf, factors
        runs, factors = Group(list(x), [weight.leaf] * len(x), weight.sigma), self._factors[1]
        self._directions.write_part(
            out, runs, self._member, offsets=offsets, factors=factors * len(x)
        )

    def value(self, tensor: Tensor) -> Tensor:
        """What a tensor would hold if the member were in the parameters."""
        if run := self.run_of(tensor):
            source = tensor.as_strided((_elements_spanned(tensor),), (1,))
            out = torch.empty_like(source)
            self.write(run[0], [out], [source], [run[1]])
            return out.as_strided(tensor.shape, tensor.stride())
        found = self.find(tensor)
        return self._from_a_copy_of_memory(tensor, found) if found else tensor

    def _from_a_copy_of_memory(self, tensor: Tensor, found: list[Weight]) -> Tensor:
        spans = [_addresses(tensor), *((weight.begin, weight.end) for weight in found)]
        begin = min(span[0] for span in spans)
        begin -= (begin - found[0].begin) % 16  # in the copy, the parameters are aligned
        size = -(-(max(span[1] for span in spans) - begin) // 16) * 16
        memory = torch.empty(size, dtype=torch.uint8, device=tensor.device)

        def within(t: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
            at = (t.data_ptr() - begin) // t.element_size()
            return memory.view(t.dtype).as_strided(shape, strides, at)

        span = (_elements_spanned(tensor),), (1,)
        within(tensor, *span).copy_(tensor.as_strided(*span))
        for weight in found:
            param = weight.param
            self.write(weight, [within(param, param.shape, param.stride())], [param], [0])
        return within(tensor, tensor.shape, tensor.stride())
