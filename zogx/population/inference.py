"""memory="inference": each function that reads a parameter gets the member's value instead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._utils import torch_private
from zogx.directions import Directions, Group
from zogx.kernels import compute_dtype
from zogx.population import interception, operators
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import (
    DIRECT_READS,
    Args,
    Interceptor,
    Keywords,
    Reader,
    Source,
    StandIn,
    Weight,
    elements_spanned,
    read_directly,
    span_of,
)

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _MemberWeight(Weight):
    reader: _MemberReader

    def __init__(self, reader: _MemberReader, base: Tensor, source: Source | None = None) -> None:
        """`source` is given if this is the whole of a parameter."""
        self.reader, self.base, self.source = reader, base, source
        self.is_large = is_large(base)

    def value(self) -> Tensor:
        weights = self.reader.weights
        if weights is None:  # a view has outlived its member
            return self.base
        return weights.whole(self.source) if self.source else weights.value(self.base)

    def address(self) -> int:
        weights, base = self.reader.weights, self.base
        if weights is None:
            return base.data_ptr()
        key = base.data_ptr(), base.dtype, base.shape, base.stride()
        if key not in weights.pinned:
            weights.pinned[key] = self.value()
        return weights.pinned[key].data_ptr()

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor | None:
        if not (self.is_large and self.reader.weights):
            return None
        bias = bias.value() if isinstance(bias, Weight) else bias
        return linear(self.reader.weights, x, self.base, bias)

    def lookup(self, indices: Tensor) -> Tensor | None:
        weights = self.reader.weights
        return lookup(weights, self.base, indices) if weights else None

    def transposed(self) -> Weight:
        return _MemberWeight(self.reader, self.base.t())

    def stand_in(self) -> Tensor:
        tensor = self.base.as_subclass(StandIn)
        tensor.zogx_weight = self
        return tensor


class _MemberReader(Reader):
    def __init__(self, interceptor: Interceptor) -> None:
        self.interceptor = interceptor
        self.weights: MemberWeights | None = None

    def alias(self, tensor: Tensor) -> Weight:
        return _MemberWeight(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        # With gradients, autograd has to see the stand-ins, so that it keeps no member's values.
        only_reads = func in operators.ONLY_READ and not (kwargs and operators.writes(kwargs))
        if only_reads and not torch.is_grad_enabled():
            if func is not F.embedding and (values := self._small(args)):
                return func(*values, **kwargs)
            return self.interceptor.answer(self, _read, func, args, kwargs)
        if func in DIRECT_READS:
            return self.interceptor.answer(self, read_directly, func, args, kwargs)
        if func == _SET_DATA and isinstance(args[0], StandIn) and self.weights:
            if args[1] is args[0]:  # as in a model.to() that changes nothing
                return None
            raise _written("an assignment to .data, as in model.double(),")
        return interception.through_operators(func, args, kwargs)

    def _small(self, args: Args) -> Args | None:
        """The arguments with the member's values, if all that they need is a small weight's value.

        That is so for most reads, and the general way takes twice as long.
        """
        weights, values = self.weights, None
        if weights is None or self.interceptor.checks_every_operator:
            return None
        for i, x in enumerate(args):
            if issubclass(type(x), StandIn):
                weight = x.zogx_weight
                if weight.reader is not self or weight.is_large or not weight.source:
                    return None
                values = values or list(args)
                values[i] = weights.whole(weight.source)
        return values

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.weights is None or interception.reads_no_element(func):
            return interception.on_bases(func, args, kwargs)
        if func.is_view:
            views = interception.on_bases(func, args, kwargs)
            return torch_private.pytree.tree_map_only(Tensor, self._stand_in, views)
        # cuDNN's recurrent layers read their weights from a tensor that they make of the storage.
        args = [self.alias(x) if self._is_alias(x) else x for x in args]
        for at, name in torch_private.written_arguments(func):
            if interception.first_of(Weight, [args[at] if at < len(args) else kwargs.get(name)]):
                raise _written(func)
        return _read(func, args, kwargs)

    def _is_alias(self, x: Any) -> bool:
        return type(x) is Tensor and bool(self.interceptor.addresses.find(x))

    def _stand_in(self, view: Tensor) -> Tensor:
        return self.alias(view).stand_in()


def _read(func: Any, args: Args, kwargs: Keywords) -> Any:
    result = operators.thin(func, args, kwargs)
    return interception.on_values(func, args, kwargs) if result is None else result


def _written(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} would write to a parameter inside a member, which memory='inference' could not"
        " undo; use memory='copy'"
    )


class OnReadEvaluator(Evaluator):
    _reader: _MemberReader | None = None

    def prepare(self, draw: Draw) -> None:
        interceptor = Interceptor(draw.params, draw.groups)
        reader = self._reader = _MemberReader(interceptor)
        self._bundles = bundles_of(draw.directions, interceptor.groups)
        interceptor.assign(
            [_MemberWeight(reader, source.base, source) for source in interceptor.sources]
        )

    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        reader = self._reader
        assert reader is not None
        weights = reader.weights = MemberWeights(
            draw.directions, reader.interceptor, self._bundles, member
        )
        try:
            with reader.interceptor.eagerly(reader, reader.alias, self.warn_once):
                yield
        finally:
            reader.weights = None
        if not weights.reads and not weights.is_baseline:
            raise RuntimeError(
                f"member {member} ended, and no torch operator read a parameter, so its loss is not"
                " the member's. CUDA graphs and copies of the weights need memory='copy'."
            )

    def restore(self) -> None:
        if self._reader:
            self._reader.interceptor.close()
        self._reader, self._bundles = None, {}


# One member's weights, computed piece by piece from parameters that are never written.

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


# Matrix products and embedding lookups that perturb a large matrix a few rows at a time.
#
# `linear` and `lookup` return None where they do not apply.


# On the CPU a tile stays in the cache. On a GPU, one launch is quickest for all but huge matrices.
TILE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 28}
_ROW_COST = 4096  # a row's own overhead, in elements drawn


def _kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda"


def is_large(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.numel() > TILE_ELEMENTS[_kind(matrix)]


def _is_plain(x: Tensor) -> bool:
    """Whether `out=` works on this tensor, which it does not under vmap or jvp."""
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and not torch_private.is_transforming()


def _tiles(weights: MemberWeights, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields the member's matrix in blocks of rows, which all share one buffer."""
    run = weights.run_of(matrix)
    assert run is not None
    rows, columns = matrix.shape
    step = max(TILE_ELEMENTS[_kind(matrix)] // columns, 1)
    step -= step % 16 if step > 16 else 0
    buffer = matrix.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        source = matrix[start : start + step]
        tile = buffer[: len(source)]
        weights.write(run[0], [tile], [source], [run[1] + start * columns])
        yield slice(start, start + step), tile


def linear(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor | None:
    """Computes x @ matrix.T + bias for a large matrix, which it perturbs tile by tile."""
    if not _is_plain(x) or x.shape[-1:] != matrix.shape[1:] or x.dtype != matrix.dtype:
        return None
    if torch.is_autocast_enabled(x.device.type) or weights.run_of(matrix) is None:
        return None
    flat = x.reshape(-1, x.shape[-1])
    if matrix.is_contiguous():
        out = _by_columns(weights, flat, matrix, bias)
    elif matrix.t().is_contiguous() and (_kind(x) == "cpu" or x.dtype == compute_dtype(x)):
        out = _by_terms(weights, flat, matrix.t(), bias)
    else:  # on a GPU, a half type's product is many times faster than a wider one
        return None
    return out.view(*x.shape[:-1], len(matrix))


def _by_columns(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies tile by tile, where each tile gives whole columns of the result."""
    out = x.new_empty((len(x), len(matrix)))
    for part, tile in _tiles(weights, matrix):
        if bias is None:
            torch.mm(x, tile.t(), out=out[:, part])
        else:
            torch.addmm(bias.expand(out.shape)[:, part], x, tile.t(), out=out[:, part])
    return out


def _by_terms(weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies tile by tile, and adds in fp32 so that half types lose nothing."""
    wide = compute_dtype(x)
    out = x.new_zeros((len(x), matrix.shape[1]), dtype=wide)
    if bias is not None:
        out.copy_(bias)
    for part, tile in _tiles(weights, matrix):
        out.addmm_(x[:, part].to(wide), tile.to(wide))
    return out.to(x.dtype)


def lookup(weights: MemberWeights, table: Tensor, indices: Tensor) -> Tensor | None:
    on_cpu = _kind(table) == "cpu"
    if not (table.numel() > _ROW_COST if on_cpu else is_large(table)):
        return None
    is_plain = _is_plain(indices) and indices.numel()
    if not (is_plain and table.is_contiguous() and (run := weights.run_of(table))):
        return None
    if not on_cpu:  # reading the indices would wait for the device
        out = torch.embedding(table, indices)  # which checks their range
        for part, tile in _tiles(weights, table):
            found = torch.embedding(tile, (indices - part.start).clamp(0, len(tile) - 1))
            out = torch.where((indices >= part.start).unsqueeze(-1), found, out)
        return out
    used, places = indices.unique(return_inverse=True)
    if not is_large(table) and table.numel() <= len(used) * _ROW_COST:
        return None
    rows = torch.embedding(table, used)
    views = list(rows.unbind())
    weights.write(run[0], views, views, (used.long() * table.shape[1] + run[1]).tolist())
    return torch.embedding(rows, places)
