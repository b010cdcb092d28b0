"""One member's weights, computed piece by piece from parameters that are never written."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from zogx._members.addresses import Source, elements_spanned, span_of
from zogx._members.watch import Watch
from zogx._search.directions import Directions, Group


class MemberWeights:
    """Parameters are recognised by address, so every view and alias of one counts."""

    def __init__(self, directions: Directions, watch: Watch, member: int) -> None:
        self._directions, self._watch, self._member = directions, watch, member
        self.is_baseline = member < directions.method.baseline
        self._factors: tuple[int, list[Tensor]] = -1, []  # of the last leaf that was read
        self._make = directions.maker(member)
        self.reads = 0

    def run_of(self, tensor: Tensor) -> tuple[Source, int] | None:
        return self._watch.addresses.run_of(tensor)

    def write(
        self, source: Source, out: Sequence[Tensor], x: list[Tensor], offsets: Sequence[int]
    ) -> None:
        """Each of `x` holds the parameter's elements from its offset on."""
        self.reads += 1
        runs = Group(x, [source.leaf] * len(x), source.sigma)
        if self.is_baseline:
            return self._directions.write_one(out, runs, self._member, offsets)
        leaf, factors = self._factors
        if leaf != source.leaf:
            factors = self._directions.factors(source.base, source.leaf, self._member, 1)
            self._factors = source.leaf, factors
        self._directions.write_part(
            out, runs, self._member, offsets=offsets, factors=factors * len(x)
        )

    def whole(self, source: Source) -> Tensor:
        self.reads += 1
        return self._make(*source)

    def value(self, tensor: Tensor) -> Tensor:
        """What a tensor would hold if the member were in the parameters."""
        if run := self.run_of(tensor):
            spanned = tensor.as_strided((elements_spanned(tensor),), (1,))
            out = torch.empty_like(spanned)
            self.write(run[0], [out], [spanned], [run[1]])
            return out.as_strided(tensor.shape, tensor.stride())
        found = self._watch.addresses.find(tensor)
        return self._from_a_copy_of_memory(tensor, found) if found else tensor

    def _from_a_copy_of_memory(self, tensor: Tensor, found: list[Source]) -> Tensor:
        spans = [span_of(tensor), *(span_of(source.base) for source in found)]
        begin = min(span[0] for span in spans)
        begin -= (begin - spans[1][0]) % 16  # in the copy, the parameters are aligned
        size = -(-(max(span[1] for span in spans) - begin) // 16) * 16
        memory = torch.empty(size, dtype=torch.uint8, device=tensor.device)

        def like(t: Tensor) -> Tensor:
            at = (t.data_ptr() - begin) // t.element_size()
            return memory.view(t.dtype).as_strided(t.shape, t.stride(), at)

        start, stop = spans[0]
        offset = tensor.storage_offset() * tensor.element_size()
        raw = memory.new_empty(0).set_(tensor.untyped_storage(), offset, (stop - start,), (1,))
        memory[start - begin : stop - begin] = raw
        for source in found:
            self.write(source, [like(source.base)], [source.base], ())
        value = like(tensor).neg() if tensor.is_neg() else like(tensor)
        return value.conj_physical() if tensor.is_conj() else value
