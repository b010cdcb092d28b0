"""Intercepts reads of trained parameters, so that a model sees members' weights without a write.

Inside a block, each parameter's Python object becomes a `StandIn`, a tensor subclass that passes
every use to a `Reader` (see stand_ins.py). That misses reads through a tensor that already shared
the parameter's memory, such as a kept view, and through a scripted module. Where either exists, a
dispatch mode also looks at the addresses of every operator's arguments, which is several times
slower.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx._utils import signals, torch_private
from zogx.directions import Group
from zogx.population.addresses import Addresses, Source, span_of
from zogx.population.stand_ins import (
    Args,
    Keywords,
    Reader,
    StandIn,
    Weight,
    first_of,
    on_values,
    replaced,
)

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
