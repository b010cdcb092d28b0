"""memory="inference": each function that reads a parameter gets the member's value instead.

The parameters are never written. A small one is perturbed into a temporary for each read. A large
matrix is perturbed and multiplied a few rows at a time, and an embedding only in the rows in use.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.directions import Directions, Group
from zogx.kernels import compute_dtype, empty_stacks
from zogx.population import interception, operators
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import (
    Args,
    Given,
    Interceptor,
    Keywords,
    Reader,
    Source,
    StandIn,
    Weight,
)

# On the CPU a tile stays in the cache. On a GPU, one launch is quickest for all but huge matrices.
TILE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 28}
BUNDLE_ELEMENTS = 1 << 18  # this many stay in the CPU's cache until they are read
_ROW_COST = 4096  # the overhead of perturbing one row by itself, in elements drawn
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class OnReadEvaluator(Evaluator):
    """Intercepts the reads of the parameters. One reader serves all members of a step."""

    _reader: _MemberReader | None = None

    def prepare(self, draw: Draw) -> None:
        interceptor = Interceptor(draw.params, draw.groups)
        reader = self._reader = _MemberReader(interceptor)
        self._bundles = _bundles_of(draw.directions, interceptor.groups)
        interceptor.assign(
            [_MemberWeight(reader, source.base, source) for source in interceptor.sources],
            passes_gradients=True,
        )

    @contextlib.contextmanager
    def _member(self, draw: Draw, member: int) -> Iterator[None]:
        reader = self._reader
        assert reader is not None
        weights = reader.weights = MemberWeights(
            draw.directions, reader.interceptor, self._bundles, member
        )
        try:
            with reader.interceptor.eagerly(reader, self.warn_once):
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


class _MemberWeight(Weight):
    reader: _MemberReader

    def __init__(self, reader: _MemberReader, base: Tensor, source: Source | None = None) -> None:
        """Wraps `base`. `source` is given if `base` is a whole parameter."""
        self.reader, self.base, self.source = reader, base, source
        self.is_large = _is_large(base)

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
        return _tiled_linear(self.reader.weights, x, self.base, bias)

    def lookup(self, indices: Tensor) -> Tensor | None:
        weights = self.reader.weights
        return _tiled_lookup(weights, self.base, indices) if weights else None

    def transposed(self) -> Weight:
        return _MemberWeight(self.reader, self.base.t())

    def stand_in(self) -> Tensor:
        tensor = self.base.as_subclass(StandIn)
        tensor.zogx_weight = self
        return tensor


class _MemberReader(Reader):
    weights: MemberWeights | None = None  # the current member's weights

    def alias(self, tensor: Tensor) -> Weight:
        return _MemberWeight(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords, given: Given) -> Any:
        # With gradients, autograd has to see the stand-ins, so that it keeps no member's values.
        only_reads = func in operators.ONLY_READ and not (kwargs and operators.writes(kwargs))
        if only_reads and not torch.is_grad_enabled():
            if func is not F.embedding and not kwargs and (values := self._with_small_values(args)):
                return func(*values)
            return self.interceptor.on_weights(_read, func, args, kwargs)
        if func == _SET_DATA and isinstance(args[0], Weight) and self.weights:
            if args[1] is args[0]:  # as in a model.to() that changes nothing
                return None
            raise _written("an assignment to .data, as in model.double(),")
        return super().function(func, args, kwargs, given)

    def _with_small_values(self, args: Args) -> Args | None:
        """Returns the arguments with the member's values, if each weight is a small parameter.

        That is so for most reads, and the general way takes twice as long.
        """
        weights, values = self.weights, list(args)
        if weights is None or self.interceptor.alias_mode:
            return None
        for i, x in enumerate(args):
            if type(x) is _MemberWeight and x.source and not x.is_large:
                values[i] = weights.whole(x.source)
            elif isinstance(x, (Weight, list, tuple)):
                return None
        return values

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.weights is None:
            return interception.on_bases(func, args, kwargs)
        if func.is_view:
            views = interception.on_bases(func, args, kwargs)
            return pytree.tree_map_only(Tensor, lambda view: self.alias(view).stand_in(), views)
        # cuDNN's recurrent layers read their weights from a tensor that they make of the storage.
        args = [self.alias(x) if self._is_alias(x) else x for x in args]
        for at, name in torch_private.written_arguments(func):
            if interception.first_of(Weight, [args[at] if at < len(args) else kwargs.get(name)]):
                raise _written(func)
        return _read(func, args, kwargs)

    def _is_alias(self, x: Any) -> bool:
        return type(x) is Tensor and bool(self.interceptor.addresses.find(x))


def _read(func: Any, args: Args, kwargs: Keywords) -> Any:
    result = operators.lazily(func, args, kwargs)
    return interception.on_values(func, args, kwargs) if result is None else result


def _written(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} would write to a parameter inside a member, which memory='inference' could not"
        " undo; use memory='copy'"
    )


def _bundles_of(directions: Directions, groups: Sequence[Group]) -> dict[int, Group]:
    """Returns, by leaf, the small neighbouring parameters that the CPU perturbs together.

    For such a parameter, a separate kernel call would cost more than its noise does.
    """
    bundles = {}
    for params, leaves, sigma in groups:
        bundle, room = Group([], [], sigma), BUNDLE_ELEMENTS
        for param, leaf in zip(params, leaves):
            size = param.numel()
            if 4 * size <= BUNDLE_ELEMENTS and param.is_cpu and not directions.has_factors(param):
                if size > room:
                    bundle, room = Group([], [], sigma), BUNDLE_ELEMENTS
                bundle.params.append(param)
                bundle.leaves.append(leaf)
                bundles[leaf] = bundle
                room -= size
    return bundles


class MemberWeights:
    """Computes a member's value of any tensor in a parameter's memory, found by address."""

    def __init__(
        self,
        directions: Directions,
        interceptor: Interceptor,
        bundles: dict[int, Group],
        member: int,
    ) -> None:
        self._directions, self._interceptor, self._member = directions, interceptor, member
        self.is_baseline = member < directions.method.baseline
        self._factors: tuple[int, list[Tensor]] = -1, []  # the last leaf read, and its factors
        self._bundles = bundles
        self._last_bundle = Group([], [], 0.0)
        self._ahead: dict[int, Tensor] = {}  # by leaf, the values that wait for their first read
        self._wasted: set[int] = set()  # the first leaves of bundles that were not read in order
        self.reads = 0
        self.pinned: dict[object, Tensor] = {}  # values whose addresses have been handed out

    def locate(self, tensor: Tensor) -> tuple[Source, int] | None:
        """Returns the contiguous parameter that a tensor lies inside, and its offset there."""
        if (source := self._interceptor.source_by_id.get(id(tensor))) and tensor.is_contiguous():
            return source, 0  # this saves sorting all the addresses
        sources = self._interceptor.addresses.find(tensor)
        if len(sources) != 1 or tensor.is_neg():
            return None
        param = sources[0].base
        begin, end = (address - param.data_ptr() for address in interception.span_of(tensor))
        is_inside = begin >= 0 and end <= param.nbytes
        if is_inside and param.is_contiguous() and param.dtype == tensor.dtype:
            return sources[0], begin // tensor.element_size()
        return None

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
        """Returns the member's value of a whole parameter."""
        self.reads += 1
        value = self._ahead.pop(source.leaf, None)
        if value is None and (bundle := self._bundles.get(source.leaf)):
            value = self._read_ahead(bundle, source.leaf)
        if value is None:
            (value,) = self._perturbed(Group([source.base], [source.leaf], source.sigma))
        return value

    def _perturbed(self, group: Group) -> list[Tensor]:
        values = empty_stacks(group.params, -1)
        self._directions.write_one(values, group, self._member)
        return values

    def _read_ahead(self, bundle: Group, leaf: int) -> Tensor | None:
        """Perturbs a bundle in one call, unless some of it went unread after the last call."""
        if bundle.leaves[0] in self._wasted or not self._ahead.keys().isdisjoint(bundle.leaves):
            return None
        for unread in self._ahead.keys() - self._last_bundle.leaves:  # so at most two take memory
            self._ahead.pop(unread, None)
            self._wasted.add(self._bundles[unread].leaves[0])
        self._ahead.update(zip(bundle.leaves, self._perturbed(bundle)))
        self._last_bundle = bundle
        return self._ahead.pop(leaf, None)

    def value(self, tensor: Tensor) -> Tensor:
        """Returns what a tensor would hold if the member were in the parameters."""
        if run := self.locate(tensor):
            spanned = tensor.as_strided((interception.elements_spanned(tensor),), (1,))
            out = torch.empty_like(spanned)
            self.write(run[0], [out], [spanned], [run[1]])
            return out.as_strided(tensor.shape, tensor.stride())
        sources = self._interceptor.addresses.find(tensor)
        return self._from_a_copy_of_memory(tensor, sources) if sources else tensor

    def _from_a_copy_of_memory(self, tensor: Tensor, sources: list[Source]) -> Tensor:
        """Copies a tensor's bytes, and writes the member into the parameters that overlap them."""
        spans = [interception.span_of(x) for x in (tensor, *(source.base for source in sources))]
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
        for source in sources:
            self.write(source, [like(source.base)], [source.base], ())
        value = like(tensor).neg() if tensor.is_neg() else like(tensor)
        return value.conj_physical() if tensor.is_conj() else value


def _tile_elements(matrix: Tensor) -> int:
    return TILE_ELEMENTS["cpu" if matrix.is_cpu else "cuda"]


def _is_large(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.numel() > _tile_elements(matrix)


def _is_plain(x: Tensor) -> bool:
    """Returns whether `out=` works on this tensor, which it does not under vmap or jvp."""
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and not torch_private.is_transforming()


def _tiles(weights: MemberWeights, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields the member's matrix in blocks of rows, which all share one buffer."""
    run = weights.locate(matrix)
    assert run is not None
    rows, columns = matrix.shape
    step = max(_tile_elements(matrix) // columns, 1)
    step -= step % 16 if step > 16 else 0
    buffer = matrix.new_empty((min(step, rows), columns))
    for start in range(0, rows, step):
        source = matrix[start : start + step]
        tile = buffer[: len(source)]
        weights.write(run[0], [tile], [source], [run[1] + start * columns])
        yield slice(start, start + step), tile


def _tiled_linear(
    weights: MemberWeights, x: Tensor, matrix: Tensor, bias: Tensor | None
) -> Tensor | None:
    """Computes `x @ matrix.T + bias` tile by tile, or returns None where that cannot be done."""
    if not _is_plain(x) or x.shape[-1:] != matrix.shape[1:] or x.dtype != matrix.dtype:
        return None
    if torch.is_autocast_enabled(x.device.type) or weights.locate(matrix) is None:
        return None
    flat = x.reshape(-1, x.shape[-1])
    if matrix.is_contiguous():
        out = _by_columns(weights, flat, matrix, bias)
    elif matrix.t().is_contiguous() and (x.is_cpu or x.dtype == compute_dtype(x)):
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


def _tiled_lookup(weights: MemberWeights, table: Tensor, indices: Tensor) -> Tensor | None:
    """Looks up rows of the member's table, or returns None if it is quicker to perturb it all."""
    if not (_is_large(table) or (table.is_cpu and table.numel() > BUNDLE_ELEMENTS)):
        return None
    is_plain = _is_plain(indices) and indices.numel()
    if not (is_plain and table.is_contiguous() and (run := weights.locate(table))):
        return None
    if not table.is_cpu:  # reading the indices would wait for the device
        out = torch.embedding(table, indices)  # this checks the indices' range
        for part, tile in _tiles(weights, table):
            rows = torch.embedding(tile, (indices - part.start).clamp(0, len(tile) - 1))
            out = torch.where((indices >= part.start).unsqueeze(-1), rows, out)
        return out
    used, places = indices.unique(return_inverse=True)
    if not _is_large(table) and table.numel() <= len(used) * _ROW_COST:
        return None
    rows = torch.embedding(table, used)
    views = list(rows.unbind())
    weights.write(run[0], views, views, (used.long() * table.shape[1] + run[1]).tolist())
    return torch.embedding(rows, places)
