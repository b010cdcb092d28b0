"""Tensors that stand in for a parameter, and hand each use of it to a reader.

A *weight* is what a parameter, or a view of one, holds for the members that are being evaluated. A
*reader* answers the functions that are called on weights. No other function ever gets here.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import signals, torch_private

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
