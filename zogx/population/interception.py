"""Intercepts reads of trained parameters, so that a model sees members' weights without a write.

Inside a block, each parameter's Python object becomes a `StandIn`, a tensor subclass that passes
every use to a `Reader`. The reader gets a `Weight` in its place, which knows the members' values.
Functions of other tensors never get here.

That misses reads through an *alias*, a tensor that already shared the parameter's memory, and reads
by a scripted module. Where either exists, a dispatch mode also checks the addresses of every
operator's arguments, which is several times slower.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx._utils import torch_private
from zogx.directions import Group
from zogx.kernels import library

Args = Sequence[Any]
Keywords = dict[str, Any]
Given = tuple[Args, Keywords]

replaced = library.replaced  # csrc/ops/stand_ins.h describes it

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_PROPERTIES: list[tuple[str, Any]] = inspect.getmembers(Tensor, inspect.isdatadescriptor)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("element_size", "get_device", "is_contiguous", "is_floating_point", "is_complex"),
    *("is_inference", "is_conj", "is_neg", "requires_grad_", "register_hook", "new"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
)
# The functions that use a tensor without reading an element of it.
_METADATA = {
    *(prop.__get__ for name, prop in _PROPERTIES if name not in _VALUES),
    *(prop.__set__ for name, prop in _PROPERTIES if name not in _VALUES),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
    *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like),
    *(torch.rand_like, torch.randn_like),
}
# The functions that read a tensor's memory without an operator.
_DIRECT_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.item),
    *(Tensor.__float__, Tensor.__int__, Tensor.__complex__, Tensor.__repr__, Tensor.__format__),
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor),
    Tensor.data_ptr,
}
_SLOW_ALIASES = (
    "zogx has to inspect every operator, which makes members several times slower, because"
    " something else holds a trained parameter's memory: a kept view such as p.detach() or"
    " model.state_dict(), the graph of an earlier loss, or a scripted module. Delete or clone it."
)


class Weight:
    """What a parameter, or a view of one, holds for the members that are being evaluated.

    `linear`, `lookup`, `transposed` and `cast` return None if they have no quicker way than to
    build the whole `value`.
    """

    source: Source | None = None  # the parameter, unless this is only a part or a function of it

    def __init__(self, reader: Reader, base: Tensor) -> None:
        self.reader = reader
        self.base = base  # plain and unperturbed, of the same shape and dtype

    def value(self) -> Tensor:
        raise NotImplementedError

    def address(self) -> int:
        """Returns the result of `data_ptr`, for a kernel that reads through a pointer."""
        return self.value().data_ptr()

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor | None:
        """Computes `x @ matrix.T + bias`, where the bias is a vector."""
        return None

    def lookup(self, indices: Tensor) -> Tensor | None:
        return None

    def add_to(self, x: Tensor) -> Tensor:
        return x + self.value().to(x.dtype)

    def transposed(self) -> Weight | None:
        return None

    def cast(self, dtype: torch.dtype) -> Weight | None:
        return None

    def stand_in(self) -> Tensor:
        """Returns a tensor for this weight. By default it has no memory, so none can be misread."""
        tensor = torch_private.make_wrapper(StandIn, self.base)
        tensor.zogx_weight = self
        return tensor


class StandIn(Tensor):
    """A tensor that passes each use of its values to its weight's reader."""

    zogx_weight: Weight
    zogx_original: Tensor | None = None  # the parameter's tensor, with its gradient and its flags

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA or not args or not isinstance(args[0], StandIn):
            reader, operands, keywords = library.with_weights(StandIn, args, kwargs)
            return reader.function(func, operands, keywords, (args, kwargs or {}))
        original = args[0].zogx_original
        if original is None:
            return _through_operators(func, args, kwargs or {})
        result = func(original, *args[1:], **kwargs) if kwargs else func(original, *args[1:])
        return args[0] if result is original else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under torch.inference_mode, operators such as linear and reshape arrive whole.
        if decomposed := torch_private.decomposition(func):
            return _through_operators(decomposed, args, kwargs)
        reader, operands, keywords = library.with_weights(StandIn, args, kwargs)
        return reader.dispatch(func, operands, keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.no_grad():
            copy = torch.empty_like(self).copy_(self)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Reader:
    """Computes the functions that are called on weights. By default it uses their whole values."""

    def __init__(self, interceptor: Interceptor) -> None:
        self.interceptor = interceptor

    def alias(self, tensor: Tensor) -> Weight:
        """Returns the weight for any tensor that lies in a trained parameter's memory."""
        raise NotImplementedError

    def function(self, func: Any, args: Args, kwargs: Keywords, given: Given) -> Any:
        """Computes a torch function that Python called with stand-ins among its arguments.

        In `args` and `kwargs` this reader's are replaced by their weights, and in `given` not.
        """
        if func in _DIRECT_READS:
            return self.interceptor.on_weights(_read_directly, func, args, kwargs)
        return _through_operators(func, *given)

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        """Computes an operator that C++ called with weights among its arguments."""
        return on_values(func, args, kwargs)

    def dispatch(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        """Passes an operator to `operator`, unless it only takes a weight's shape or dtype."""
        name = func.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):
            return on_bases(func, args, kwargs)
        return self.operator(func, args, kwargs)


def first_of(cls: type, values: Iterable[Any]) -> Any:
    """Returns the first value of this class, in lists too, or None."""
    for x in values:
        if isinstance(x, cls):
            return x
        if isinstance(x, (list, tuple)) and (inner := first_of(cls, x)) is not None:
            return inner
    return None


def on_values(func: Any, args: Args, kwargs: Keywords) -> Any:
    args, kwargs = replaced(Weight, lambda weight: weight.value(), args, kwargs)
    return func(*args, **kwargs)


def on_bases(func: Any, args: Args, kwargs: Keywords) -> Any:
    args, kwargs = replaced(Weight, lambda weight: weight.base, args, kwargs)
    return func(*args, **kwargs)


def _read_directly(func: Any, args: Args, kwargs: Keywords) -> Any:
    return args[0].address() if func is Tensor.data_ptr else on_values(func, args, kwargs)


def _through_operators(func: Any, args: Args, kwargs: Keywords) -> Any:
    """Runs func with `__torch_function__` off, so each operator reaches `__torch_dispatch__`."""
    return nn.Parameter.__torch_function__(func, (), args, kwargs)  # which a parameter's does


class Source(NamedTuple):
    """A trained parameter as a plain, unperturbed tensor, with its leaf number and its sigma."""

    base: Tensor
    leaf: int
    sigma: float


def sources_of(groups: Iterable[Group]) -> list[Source]:
    triples = (zip(bases, leaves, itertools.repeat(sigma)) for bases, leaves, sigma in groups)
    return list(map(Source._make, itertools.chain.from_iterable(triples)))


def elements_spanned(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def span_of(tensor: Tensor) -> tuple[int, int]:
    """Returns the addresses at which a tensor's memory begins and ends."""
    begin = tensor.data_ptr()
    return begin, begin + elements_spanned(tensor) * tensor.element_size()


class Addresses:
    """The parameters in the order of their addresses, for a search by bisection."""

    def __init__(self, sources: Iterable[Source]) -> None:
        spans = [(*span_of(source.base), source) for source in sources if source.base.numel()]
        self._spans = sorted(spans, key=lambda span: span[0])
        self._begins = [begin for begin, _, _ in self._spans]
        self._reach = list(itertools.accumulate((end for _, end, _ in self._spans), max))

    def find(self, tensor: Tensor) -> list[Source]:
        """Returns the parameters whose memory overlaps the tensor's."""
        try:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
        except (RuntimeError, NotImplementedError):  # it has no storage
            return []
        first = bisect.bisect_right(self._reach, start)
        if first == len(self._begins) or self._begins[first] >= start + storage.nbytes():
            return []
        if not tensor.numel():
            return []
        begin, end = span_of(tensor)
        near = slice(bisect.bisect_right(self._reach, begin), bisect.bisect_left(self._begins, end))
        overlapping = (source for _, last, source in self._spans[near] if last > begin)
        return [source for source in overlapping if source.base.device == tensor.device]


class Interceptor:
    """Swaps trained parameters for stand-ins. Use it with Ctrl-C deferred, and close it."""

    def __init__(self, params: list[Tensor], groups: Sequence[Group]) -> None:
        self._trained = [param for group in groups for param in group.params]
        self._has_aliases = _have_aliases(self._trained, params)
        self.groups = [Group(list(map(Tensor.detach, g.params)), g.leaves, g.sigma) for g in groups]
        # Each has a parameter, the object that it trades tensors with, and its class outside and
        # inside of a block.
        self._swaps: list[tuple[Any, Any, type, type]] = []
        self.alias_mode: _AliasMode | None = None

    @functools.cached_property
    def sources(self) -> list[Source]:
        return sources_of(self.groups)

    @functools.cached_property
    def source_by_id(self) -> dict[int, Source]:
        return {id(source.base): source for source in self.sources}

    @functools.cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.sources)

    def assign(self, weights: Sequence[Weight], passes_gradients: bool = False) -> None:
        """Prepares a stand-in for each trained parameter, from a `Weight` for each of `sources`.

        If gradients are to flow from a stand-in to its parameter, that takes twice as long.
        """
        with torch.inference_mode(False), torch.enable_grad():
            for param, weight in zip(self._trained, weights):
                if cls := _stand_in_class(type(param)):
                    spare = (
                        param.as_subclass(StandIn)
                        if passes_gradients
                        else torch_private.as_leaf(StandIn, param, True)
                    )
                    spare.zogx_weight = weight
                    self._swaps.append((param, spare, type(param), cls))
                else:
                    self._has_aliases = True

    def replace_weights(self, weights: Sequence[Weight]) -> None:
        """Makes the parameters stand for other weights. It is called inside `intercepting`."""
        for param, weight in zip(self._trained, weights):
            if isinstance(param, StandIn):
                param.zogx_weight = weight

    def close(self) -> None:
        """Drops the stand-ins, which the next interceptor would take for aliases."""
        self._swaps = []

    @contextlib.contextmanager
    def intercepting(self, reader: Reader) -> Iterator[None]:
        """Has `reader` compute each function of a trained parameter in the block."""
        torch.clear_autocast_cache()  # its weak references would stand in the way of a swap
        swapped = [swap for swap in self._swaps if _swap_in(*swap)]
        caching = torch.is_autocast_cache_enabled()
        try:
            if not self._has_aliases and len(swapped) == len(self._swaps):
                yield
            else:
                torch.set_autocast_cache_enabled(False)  # it would keep a copy of what it reads
                self.alias_mode = _AliasMode(reader, self.addresses)
                with _DirectReads(self.alias_mode), self.alias_mode:
                    yield
        finally:
            self.alias_mode = None
            torch.set_autocast_cache_enabled(caching)
            torch.clear_autocast_cache()
            for param, spare, plain_class, _ in swapped:
                torch_private.swap_contents(param, spare)
                param.__class__ = plain_class
                spare.__class__ = StandIn
                del param.zogx_weight, param.zogx_original

    @contextlib.contextmanager
    def eagerly(self, reader: Reader, warn: Callable[[str], None]) -> Iterator[None]:
        """Runs `intercepting` with torch.compile off, and warns if aliases slowed the block."""
        with _eager, self.intercepting(reader):
            is_slow = self.alias_mode is not None
            yield
        if is_slow:
            warn(_SLOW_ALIASES)

    def paused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function with the dispatch mode paused, so that it reads unperturbed values."""
        return self.alias_mode.paused(function, *args) if self.alias_mode else function(*args)

    def on_weights(self, rule: Callable[..., Any], func: Any, args: Args, kwargs: Keywords) -> Any:
        """Replaces any aliases by `Weight`s too, and calls `rule(func, args, kwargs)`.

        The dispatch mode is paused meanwhile, so the rule can read each `Weight.base`.
        """
        mode = self.alias_mode
        if mode is None or mode.thread != threading.get_ident():
            return rule(func, args, kwargs)
        return mode.paused(rule, func, *mode.with_weights(args, kwargs))


@functools.cache
def _stand_in_class(cls: type[Tensor]) -> type[StandIn] | None:
    """Returns a tensor class's stand-in subclass, or None if it overrides __torch_function__."""
    if cls is Tensor:
        return StandIn
    is_plain = cls.__torch_function__ is nn.Parameter.__torch_function__
    return type(cls.__name__, (StandIn, cls), {}) if is_plain else None


def _have_aliases(trained: list[Tensor], params: list[Tensor]) -> bool:
    """Returns whether a trained parameter may be read other than through its Python object."""
    if any(map(torch_private.is_held_by_torch, trained)):
        return True
    sharing = [param for param in trained if torch_private.memory_users(param) > 1]
    if not sharing:
        return False
    plain = [p for p in params if _stand_in_class(type(p)) and p.layout == torch.strided]
    known = collections.Counter(param.untyped_storage() for param in plain)  # as in a mapped file
    if any(torch_private.memory_users(p) > known[p.untyped_storage()] for p in sharing):
        return True
    spans = sorted(span_of(param) for param in plain if param.numel())
    return any(begin < end for (_, end), (begin, _) in itertools.pairwise(spans))


def _swap_in(param: Any, spare: Any, plain_class: type, stand_in_class: type) -> bool:
    """Swaps a parameter with its stand-in. The spare object then holds the parameter's tensor."""
    param.zogx_weight = spare.zogx_weight
    param.__class__ = stand_in_class
    try:
        torch_private.swap_contents(param, spare)
    except RuntimeError:  # C++ has a weak reference to it
        param.__class__ = plain_class
        del param.zogx_weight
        return False
    spare.__class__ = Tensor
    param.zogx_original = spare
    return True


class _AliasMode(torch_private.DispatchMode):
    """Hands the reader each operator that has an argument in a trained parameter's memory."""

    def __init__(self, reader: Reader, addresses: Addresses) -> None:
        super().__init__()
        self._reader, self._addresses = reader, addresses
        self.thread = threading.get_ident()
        self.is_paused = False

    def with_weights(self, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        return self.paused(replaced, Tensor, self._weight_behind, args, kwargs)

    def _weight_behind(self, tensor: Tensor) -> Tensor | Weight:
        if isinstance(tensor, StandIn) and tensor.zogx_weight.reader is self._reader:
            return tensor.zogx_weight
        plain = tensor.zogx_weight.base if isinstance(tensor, StandIn) else tensor
        return self._reader.alias(plain) if self._addresses.find(plain) else tensor

    def paused(self, function: Callable[..., Any], *args: Any) -> Any:
        was_paused = self.is_paused
        try:
            self.is_paused = True
            return function(*args)
        finally:
            self.is_paused = was_paused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_paused:
            with torch_private.without_torch_function():
                operands, keywords = self.with_weights(args, kwargs)
            if first_of(Weight, (*operands, *keywords.values())):
                # Under torch.inference_mode, operators such as linear and reshape arrive whole.
                if decomposed := torch_private.decomposition(func):
                    with self:
                        return _through_operators(decomposed, args, kwargs)
                return self.paused(self._reader.dispatch, func, operands, keywords)
        return func(*args, **kwargs)


class _DirectReads(TorchFunctionMode):
    """Intercepts the functions that read an alias's memory without an operator."""

    def __init__(self, mode: _AliasMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mode = self._mode
        if func in _DIRECT_READS and not mode.is_paused:
            operands, _ = mode.with_weights(args, {})
            if first_of(Weight, operands):
                return mode.paused(_read_directly, func, operands, kwargs or {})
        return func(*args, **(kwargs or {}))


class _Eager:
    """Turns off torch's compiler, and the fused layers that bypass Python, for all threads.

    Otherwise a member's path would depend on which parameters are trained.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    @torch_private.uncompiled
    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                mha = torch.backends.mha
                self._undo.enter_context(torch_private.without_compilation())
                self._undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
            self._users += 1

    @torch_private.uncompiled
    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_eager = _Eager()
