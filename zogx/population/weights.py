"""One member's weights, computed piece by piece from parameters that are never written."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from zogx.directions import Directions, Group
from zogx.population.addresses import Source, elements_spanned, span_of
from zogx.population.interception import Interceptor

BUNDLE_ELEMENTS = 1 << 18  # which stay in the CPU's cache until they are read
Bundles = dict[int, Group]


def bundles_of(directions: Directions, groups: Sequence[Group]) -> Bundles:
    """By leaf, the small neighbouring parameters that are perturbed together on the CPU.

    For such a parameter, a kernel call of its own would cost more than its noise does.
    """
    found = {}
    for params, leaves, sigma in groups:
        bundle, room = Group([], [], sigma), BUNDLE_ELEMENTS
        for param, leaf in zip(params, leaves):
            size = param.numel()
            if 4 * size <= BUNDLE_ELEMENTS and param.is_cpu and not directions.has_factors(param):
                if size > room:
                    bundle, room = Group([], [], sigma), BUNDLE_ELEMENTS
                bundle.params.append(param)
                bundle.leaves.append(leaf)
                found[leaf], room = bundle, room - size
    return found


class MemberWeights:
    """Computes a member's value of any tensor in a parameter's memory, found by address."""

    def __init__(
        self, directions: Directions, interceptor: Interceptor, bundles: Bundles, member: int
    ) -> None:
        self._directions, self._interceptor, self._member = directions, interceptor, member
        self.is_baseline = member < directions.method.baseline
        self._factors: tuple[int, list[Tensor]] = -1, []  # of the last leaf that was read
        self._make = directions.maker(member)
        self._bundles, self._last_bundle = bundles, Group([], [], 0.0)
        self._ahead: dict[int, Tensor] = {}  # by leaf, the values that wait for their first read
        self._wasted: set[int] = set()  # the first leaves of bundles that were not read in order
        self.reads = 0
        self.pinned: dict[object, Tensor] = {}  # values whose addresses have been handed out

    def run_of(self, tensor: Tensor) -> tuple[Source, int] | None:
        """Returns the contiguous parameter that a tensor lies inside, and its offset there."""
        if (source := self._interceptor.source_of.get(id(tensor))) and tensor.is_contiguous():
            return source, 0  # which saves sorting all the addresses
        return self._interceptor.addresses.run_of(tensor)

    def write(
        self, source: Source, out: Sequence[Tensor], x: list[Tensor], offsets: Sequence[int]
    ) -> None:
        """Writes the member's values for slices `x` of one parameter, which begin at `offsets`."""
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
        """The member's value of a whole parameter."""
        self.reads += 1
        value = self._ahead.pop(source.leaf, None)
        if value is None and (bundle := self._bundles.get(source.leaf)):
            value = self._read_ahead(bundle, source.leaf)
        return self._make(*source) if value is None else value

    def _read_ahead(self, bundle: Group, leaf: int) -> Tensor | None:
        """Perturbs a bundle in one call, unless some of it went unread after the last call."""
        if bundle.leaves[0] in self._wasted or not self._ahead.keys().isdisjoint(bundle.leaves):
            return None
        for unread in self._ahead.keys() - self._last_bundle.leaves:  # so at most two take memory
            self._ahead.pop(unread, None)
            self._wasted.add(self._bundles[unread].leaves[0])
        values = list(map(torch.empty_like, bundle.params))
        self._directions.write_one(values, bundle, self._member)
        self._ahead.update(zip(bundle.leaves, values))
        self._last_bundle = bundle
        return self._ahead.pop(leaf, None)

    def value(self, tensor: Tensor) -> Tensor:
        """What a tensor would hold if the member were in the parameters."""
        if run := self.run_of(tensor):
            spanned = tensor.as_strided((elements_spanned(tensor),), (1,))
            out = torch.empty_like(spanned)
            self.write(run[0], [out], [spanned], [run[1]])
            return out.as_strided(tensor.shape, tensor.stride())
        found = self._interceptor.addresses.find(tensor)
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
