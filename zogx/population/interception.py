"""Tensors that stand in for a parameter, and hand each use of it to a reader.

A *weight* is what a parameter, or a view of one, holds for the members that are being evaluated. A
*reader* answers the functions that are called on weights. No other function ever gets here.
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

from zogx._utils import signals, torch_private
from zogx.directions import Group

Args = Sequence[Any]
Keywords = dict[str, Any]


class Weight:
    """What a parameter, or a view of one, holds for the members that are being evaluated.

    Each product returns None if it has no quicker way than to build the whole `value`.
    """

    def __init__(self, reader: Reader, base: Tensor) -> None:
        self.reader = reader
        self.base = base  # plain and unperturbed, of the same shape and dtype

    def value(self) -> Tensor:
        raise NotImplementedError

    def address(self) -> int:
        """What `data_ptr` returns, for a kernel that reads through a pointer."""
        return self.value().data_ptr()

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor | None:
        """x @ matrix.T + bias, where the bias is a vector."""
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
    zogx_weight: Weight
    zogx_own: Tensor | None = None  # a parameter's own tensor, with its gradient and its flags

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FACTS or not args or not isinstance(args[0], StandIn):
            return _reader_of(args, kwargs).function(func, args, kwargs or {})
        own = args[0].zogx_own
        if own is None:
            return through_operators(func, args, kwargs or {})
        result = func(own, *args[1:], **kwargs) if kwargs else func(own, *args[1:])
        return args[0] if result is own else result

    @classmethod
    @signals.defers_interrupts
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reader, kwargs = _reader_of(args, kwargs), kwargs or {}
        # Under torch.inference_mode, operators such as linear and reshape arrive whole.
        if decomposed := torch_private.decomposition(func):
            return through_operators(decomposed, args, kwargs)
        return reader.operator(func, *reader.weights_in(args, kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.no_grad():
            copy = torch.empty_like(self).copy_(self)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Reader:
    """Computes the functions that are called on weights."""

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        """Computes a torch function that Python called with stand-ins among its arguments."""
        raise NotImplementedError

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        """Computes an operator that C++ called with weights among its arguments."""
        raise NotImplementedError

    def weights_in(self, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        """Puts this reader's weights in the place of their stand-ins."""
        return replaced(StandIn, self._weight_of, args, kwargs)

    def _weight_of(self, tensor: StandIn) -> Weight | StandIn:
        return weight if (weight := tensor.zogx_weight).reader is self else tensor


def replaced(
    kind: type, replace: Callable[[Any], Any], args: Args, kwargs: Keywords
) -> tuple[Args, Keywords]:
    """Replaces each argument of this type, in lists too. Pytrees would cost more than a layer."""
    if kwargs:
        kwargs = dict(zip(kwargs, _replaced(kind, replace, kwargs.values())))
    return _replaced(kind, replace, args), kwargs


def _replaced(kind: type, replace: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    return [
        replace(x)
        if isinstance(x, kind)
        else type(x)(_replaced(kind, replace, x))
        if type(x) in _SEQUENCES
        else x
        for x in values
    ]


def first_of(kind: type, values: Iterable[Any]) -> Any:
    for x in values:
        if isinstance(x, kind):
            return x
        if isinstance(x, _SEQUENCES) and (found := first_of(kind, x)) is not None:
            return found
    return None


def _reader_of(args: Args, kwargs: Keywords | None) -> Reader:
    for x in args:  # the usual case, without a search in lists
        if issubclass(type(x), StandIn):
            return x.zogx_weight.reader
    return first_of(StandIn, (args, list((kwargs or {}).values()))).zogx_weight.reader


def on_values(func: Any, args: Args, kwargs: Keywords) -> Any:
    args, kwargs = replaced(Weight, lambda weight: weight.value(), args, kwargs)
    return func(*args, **kwargs)


def on_bases(func: Any, args: Args, kwargs: Keywords) -> Any:
    args, kwargs = replaced(Weight, lambda weight: weight.base, args, kwargs)
    return func(*args, **kwargs)


@signals.defers_interrupts
def through_operators(func: Any, args: Args, kwargs: Keywords) -> Any:
    """Lets torch take a function apart. Its operators then come to the reader one by one."""
    with torch_private.without_subclass_functions():
        return func(*args, **kwargs)


def reads_no_element(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")


def name_of(func: Any) -> str:
    name = torch.overrides.resolve_name(func) or getattr(func, "__qualname__", None) or str(func)
    return name.removesuffix(".__get__")


_SEQUENCES = list, tuple
_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_PROPERTIES: list[tuple[str, Any]] = inspect.getmembers(Tensor, inspect.isdatadescriptor)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("element_size", "get_device", "is_contiguous", "is_floating_point", "is_complex"),
    *("is_inference", "is_conj", "is_neg", "requires_grad_", "register_hook", "new"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
)
# What is asked of a tensor without reading an element.
_FACTS = {
    *(found.__get__ for name, found in _PROPERTIES if name not in _VALUES),
    *(found.__set__ for name, found in _PROPERTIES if name not in _VALUES),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
    *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like),
    *(torch.rand_like, torch.randn_like),
}


# Finds the parameters that a tensor shares memory with.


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


# Intercepts reads of trained parameters, so that a model sees members' weights without a write.
#
# Inside a block, each parameter's Python object becomes a `StandIn`, a tensor subclass that passes
# every use to a `Reader` (see stand_ins.py). That misses reads through a tensor that already shared
# the parameter's memory, such as a kept view, and through a scripted module. Where either exists, a
# dispatch mode also looks at the addresses of every operator's arguments, which is several times
# slower.


# These read a tensor's memory without an operator.
DIRECT_READS = {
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
_RAN_EAGERLY = (
    "compiled code runs eagerly inside members(), and inside a member with memory='inference'. It"
    " runs compiled with memory='copy', or outside of the block."
)


def read_directly(func: Any, args: Args, kwargs: Keywords) -> Any:
    """Calls one of `DIRECT_READS` on the weights' values."""
    return args[0].address() if func is Tensor.data_ptr else on_values(func, args, kwargs)


@functools.cache
def _stand_in_class(kind: type[Tensor]) -> type[StandIn] | None:
    """The stand-in subclass of a tensor class, or None if it has its own __torch_function__."""
    if kind is Tensor:
        return StandIn
    is_plain = kind.__torch_function__ is nn.Parameter.__torch_function__
    return type(kind.__name__, (StandIn, kind), {}) if is_plain else None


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


class Interceptor:
    """Swaps trained parameters for stand-ins. Use it with Ctrl-C deferred, and close it."""

    def __init__(self, params: list[Tensor], groups: Sequence[Group]) -> None:
        self._trained = [param for group in groups for param in group.params]
        self._has_aliases = _have_aliases(self._trained, params)
        self.groups = [Group([p.detach() for p in g.params], g.leaves, g.sigma) for g in groups]
        self.sources = [
            Source(base, leaf, sigma)
            for bases, leaves, sigma in self.groups
            for base, leaf in zip(bases, leaves)
        ]
        self.source_of = {id(source.base): source for source in self.sources}
        self._spares: list[tuple[Any, Any, type, type]] = []
        self._mode: _AliasMode | None = None
        self.checks_every_operator = False

    @functools.cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.sources)

    def assign(self, weights: Sequence[Weight]) -> None:
        """Prepares a stand-in for each trained parameter, from a `Weight` for each of `sources`.

        Gradients flow from the stand-in to the parameter.
        """
        with torch.inference_mode(False), torch.enable_grad():
            for param, weight in zip(self._trained, weights):
                if kind := _stand_in_class(type(param)):
                    spare = param.as_subclass(StandIn)
                    spare.zogx_weight = weight
                    self._spares.append((param, spare, type(param), kind))
                else:
                    self._has_aliases = True

    @contextlib.contextmanager
    def substituted(self, weights: Sequence[Weight]) -> Iterator[None]:
        """Inside `intercepting`, a block in which the parameters stand for other weights."""
        pairs = [pair for pair in zip(self._trained, weights) if isinstance(pair[0], StandIn)]
        before = [(param, param.zogx_weight) for param, _ in pairs]  # type: ignore[attr-defined]
        try:
            _point(pairs)
            yield
        finally:
            _point(before)

    def close(self) -> None:
        self._spares = []

    @contextlib.contextmanager
    def intercepting(self, reader: Reader, alias: Callable[[Tensor], Weight]) -> Iterator[None]:
        """A block in which `reader` computes each function of a trained parameter.

        `alias` makes the `Weight` for another tensor in a parameter's memory, such as a kept view.
        """
        torch.clear_autocast_cache()  # its weak references would stand in the way of a swap
        swapped = [spare for spare in self._spares if _swap_in(*spare)]
        caching = torch.is_autocast_cache_enabled()
        try:
            if not self._has_aliases and len(swapped) == len(self._spares):
                yield
            else:
                torch.set_autocast_cache_enabled(False)  # it would keep a copy of what it reads
                self._mode = _AliasMode(reader, self.addresses, alias)
                self.checks_every_operator = True
                with _DirectReads(self._mode), self._mode:
                    yield
        finally:
            self._mode, self.checks_every_operator = None, False
            torch.set_autocast_cache_enabled(caching)
            torch.clear_autocast_cache()
            for param, spare, kind, _ in swapped:
                torch_private.swap_contents(param, spare)
                param.__class__, spare.__class__ = kind, StandIn
                del param.zogx_weight, param.zogx_own

    @contextlib.contextmanager
    def eagerly(
        self, reader: Reader, alias: Callable[[Tensor], Weight], warn: Callable[[str], None]
    ) -> Iterator[None]:
        """As `intercepting`, with torch.compile off. It warns of aliases and of compiled calls."""
        compiled_calls = _eager.compiled_calls
        with _eager, self.intercepting(reader, alias):
            is_slow = self.checks_every_operator
            yield
        if is_slow:
            warn(_SLOW_ALIASES)
        if _eager.compiled_calls != compiled_calls:
            warn(_RAN_EAGERLY)

    def paused(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function with the dispatch mode paused, so that it reads unperturbed values."""
        return self._mode.paused(function, *args) if self._mode else function(*args)

    def answer(
        self, reader: Reader, rule: Callable[..., Any], func: Any, args: Args, kwargs: Keywords
    ) -> Any:
        """Replaces stand-ins and aliases by `Weight`s, and calls `rule(func, args, kwargs)`.

        The dispatch mode is paused meanwhile, so the rule can read each `Weight.base`.
        """
        args, kwargs = reader.weights_in(args, kwargs)
        mode = self._mode
        if mode is None or mode.thread != threading.get_ident():
            return rule(func, args, kwargs)
        return mode.paused(rule, func, *mode.weights_in(args, kwargs))


def _point(pairs: Sequence[tuple[Any, Weight]]) -> None:
    for stand_in, weight in pairs:
        stand_in.zogx_weight = weight


def _swap_in(param: Any, spare: Any, _: type, kind: type) -> bool:
    """Swaps a parameter with its stand-in. The spare object then holds the parameter's tensor."""
    param.zogx_weight = spare.zogx_weight
    before, param.__class__ = type(param), kind
    try:
        torch_private.swap_contents(param, spare)
    except RuntimeError:  # C++ has a weak reference to it
        param.__class__ = before
        del param.zogx_weight
        return False
    spare.__class__, param.zogx_own = Tensor, spare
    return True


class _AliasMode(torch_private.DispatchMode):
    """Hands the reader each operator that has an argument in a trained parameter's memory."""

    def __init__(
        self, reader: Reader, addresses: Addresses, alias: Callable[[Tensor], Weight]
    ) -> None:
        super().__init__()
        self.thread, self.is_paused = threading.get_ident(), False
        self.reader, self._addresses, self._alias = reader, addresses, alias

    def weights_in(self, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        return self.paused(replaced, Tensor, self._weight_of, args, kwargs)

    def _weight_of(self, tensor: Tensor) -> Tensor | Weight:
        if isinstance(tensor, StandIn) and tensor.zogx_weight.reader is self.reader:
            return tensor.zogx_weight
        plain = tensor.zogx_weight.base if isinstance(tensor, StandIn) else tensor
        return self._alias(plain) if self._addresses.find(plain) else tensor

    @signals.defers_interrupts
    def paused(self, function: Callable[..., Any], *args: Any) -> Any:
        before, self.is_paused = self.is_paused, True
        try:
            return function(*args)
        finally:
            self.is_paused = before

    @signals.defers_interrupts
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signals.allow_interrupts()
        kwargs = kwargs or {}
        if not self.is_paused:
            with torch_private.without_torch_function():
                found, keywords = self.weights_in(args, kwargs)
            if first_of(Weight, (*found, *keywords.values())):
                # Under torch.inference_mode, operators such as linear and reshape arrive whole.
                if decomposed := torch_private.decomposition(func):
                    with self, torch_private.without_subclass_functions():
                        return decomposed(*args, **kwargs)
                return self.paused(self.reader.operator, func, found, keywords)
        return func(*args, **kwargs)


class _DirectReads(TorchFunctionMode):
    """Intercepts the functions that read a parameter's memory without an operator."""

    def __init__(self, mode: _AliasMode) -> None:
        super().__init__()
        self._mode = mode

    @signals.defers_interrupts
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mode = self._mode
        if func in DIRECT_READS and not mode.is_paused:
            found, _ = mode.weights_in(args, {})
            if first_of(Weight, found):
                return mode.paused(read_directly, func, found, kwargs or {})
        return func(*args, **(kwargs or {}))


class _Eager:
    """Turns off torch's compiler, and the fused layers that bypass Python, for all threads.

    Otherwise a member's path would depend on which parameters are trained.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()
        self.compiled_calls = 0  # that have run eagerly

    def _count(self) -> None:
        self.compiled_calls += 1

    @torch_private.uncompiled
    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                attention = torch.backends.mha
                self._undo.enter_context(torch_private.without_compilation(self._count))
                self._undo.callback(
                    attention.set_fastpath_enabled, attention.get_fastpath_enabled()
                )
                attention.set_fastpath_enabled(False)
            self._users += 1

    @torch_private.uncompiled
    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_eager = _Eager()
