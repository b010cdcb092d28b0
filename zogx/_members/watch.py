"""Brings every read of a trained parameter to a reader, and leaves all other operators alone.

While it is watching, each parameter's Python object is a stand-in. That misses reads through a
tensor that already shared the parameter's memory, such as a kept view, and through a scripted
module. Where either exists, a *net* also looks at the addresses of every operator's arguments,
which is several times slower.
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

from zogx._base import interrupts, torch_private
from zogx._members.addresses import Addresses, Source, span_of
from zogx._members.stand_ins import Args, Keywords, Reader, StandIn, Weight, first_of, replaced
from zogx._search.directions import Group

# These read a tensor's memory without an operator.
DIRECT_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.item),
    *(Tensor.__float__, Tensor.__int__, Tensor.__complex__, Tensor.__repr__, Tensor.__format__),
    *(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor),
}


@functools.cache
def _stand_in_class(kind: type[Tensor]) -> type[StandIn] | None:
    """None for a class that answers functions itself, which has to go on doing so."""
    if kind is Tensor:
        return StandIn
    is_plain = kind.__torch_function__ is nn.Parameter.__torch_function__
    return type(kind.__name__, (StandIn, kind), {}) if is_plain else None


def _have_aliases(trained: list[Tensor], params: list[Tensor]) -> bool:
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


class Watch:
    """It is only used under shelter from Ctrl-C, and has to be closed."""

    def __init__(self, params: list[Tensor], groups: Sequence[Group]) -> None:
        self._trained = [param for group in groups for param in group.params]
        self._needs_net = _have_aliases(self._trained, params)
        self.groups = [Group([p.detach() for p in g.params], g.leaves, g.sigma) for g in groups]
        self.sources = [
            Source(base, leaf, sigma)
            for bases, leaves, sigma in self.groups
            for base, leaf in zip(bases, leaves)
        ]
        self._spares: list[tuple[Any, Any, type, type]] = []
        self._net: _Net | None = None

    @functools.cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.sources)

    @property
    def has_net(self) -> bool:
        return self._net is not None

    def assign(self, weights: Sequence[Weight]) -> None:
        """Takes one for each source. Gradients flow from a stand-in to its parameter."""
        with torch.inference_mode(False), torch.enable_grad():
            for param, weight in zip(self._trained, weights):
                if kind := _stand_in_class(type(param)):
                    spare = param.as_subclass(StandIn)
                    spare.zogx_weight = weight
                    self._spares.append((param, spare, type(param), kind))
                else:
                    self._needs_net = True

    def close(self) -> None:
        self._spares = []

    @contextlib.contextmanager
    def watching(self, reader: Reader, alias: Callable[[Tensor], Weight]) -> Iterator[None]:
        """`alias` makes the weight of a tensor that the net has found."""
        torch.clear_autocast_cache()  # its weak references would stand in the way of a swap
        swapped = [spare for spare in self._spares if _swap_in(*spare)]
        caching = torch.is_autocast_cache_enabled()
        try:
            if not self._needs_net and len(swapped) == len(self._spares):
                yield
            else:
                torch.set_autocast_cache_enabled(False)  # it would keep a copy of what it reads
                self._net = _Net(reader, self.addresses, alias)
                with _DirectReads(self._net), self._net:
                    yield
        finally:
            self._net = None
            torch.set_autocast_cache_enabled(caching)
            torch.clear_autocast_cache()
            for param, spare, kind, _ in swapped:
                torch_private.swap_contents(param, spare)
                param.__class__, spare.__class__ = kind, StandIn
                del param.zogx_weight, param.zogx_own

    def answer(
        self, reader: Reader, rule: Callable[..., Any], func: Any, args: Args, kwargs: Keywords
    ) -> Any:
        """Calls `rule(func, args, kwargs)` with weights, whose bases it may then read."""
        args, kwargs = reader.weights_in(args, kwargs)
        net = self._net
        if net is None or net.thread != threading.get_ident():
            return rule(func, args, kwargs)
        return net.lifted(rule, func, *net.weights_in(args, kwargs))


def _swap_in(param: Any, spare: Any, _: type, kind: type) -> bool:
    """Afterwards the parameter's object is the stand-in, and the spare has its own tensor."""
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


class _Net(torch_private.DispatchMode):
    def __init__(
        self, reader: Reader, addresses: Addresses, alias: Callable[[Tensor], Weight]
    ) -> None:
        super().__init__()
        self.thread, self.is_lifted = threading.get_ident(), False
        self.reader, self._addresses, self._alias = reader, addresses, alias

    def weights_in(self, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        return self.lifted(replaced, Tensor, self._weight_of, args, kwargs)

    def _weight_of(self, tensor: Tensor) -> Tensor | Weight:
        if isinstance(tensor, StandIn) and tensor.zogx_weight.reader is self.reader:
            return tensor.zogx_weight
        plain = tensor.zogx_weight.base if isinstance(tensor, StandIn) else tensor
        return self._alias(plain) if self._addresses.find(plain) else tensor

    @interrupts.shelter
    def lifted(self, function: Callable[..., Any], *args: Any) -> Any:
        before, self.is_lifted = self.is_lifted, True
        try:
            return function(*args)
        finally:
            self.is_lifted = before

    @interrupts.shelter
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interrupts.exposed()
        kwargs = kwargs or {}
        if not self.is_lifted:
            with torch_private.without_torch_function():
                found, keywords = self.weights_in(args, kwargs)
            if first_of(Weight, (*found, *keywords.values())):
                # Under torch.inference_mode, operators such as linear and reshape arrive whole.
                if decomposed := torch_private.decomposition(func):
                    with self, torch_private.without_subclass_functions():
                        return decomposed(*args, **kwargs)
                return self.lifted(self.reader.operator, func, found, keywords)
        return func(*args, **kwargs)


class _DirectReads(TorchFunctionMode):
    def __init__(self, net: _Net) -> None:
        super().__init__()
        self._net = net

    @interrupts.shelter
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        net = self._net
        if func in DIRECT_READS and not net.is_lifted:
            found, _ = net.weights_in(args, {})
            if first_of(Weight, found):
                args, _ = net.lifted(replaced, Weight, lambda weight: weight.value(), found, {})
        return func(*args, **(kwargs or {}))


class _Eager:
    """Turns off torch's compiler, and the fused layers that bypass Python, for all threads.

    Otherwise a member's path would depend on which parameters are watched.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @torch_private.uncompiled
    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                attention = torch.backends.mha
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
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


eager = _Eager()
