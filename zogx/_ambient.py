"""The state that lives outside of tensors: generators, autocast, the compiler, signals."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def generators_for(tensors: Iterable[Tensor]) -> list[torch.Generator]:
    """The default generators that code which works on these tensors is likely to draw from."""
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    indices.add(torch.cuda.current_device())
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in sorted(indices))]


class RandomState:
    def __init__(self, generators: list[torch.Generator]) -> None:
        self.generators = generators
        with torch._C._DisableFuncTorch():
            self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


@contextlib.contextmanager
def forked(generators: list[torch.Generator], seed: int | None = None) -> Iterator[None]:
    """Leaves the generators as it found them."""
    state = RandomState(generators)
    try:
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        yield
    finally:
        state.restore()


class AutocastState:
    def __init__(self) -> None:
        self._states = [
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, enabled, dtype in self._states:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


def uncompiled(function: Function) -> Function:
    """Keeps torch.compile out of a function, without the second that importing it takes."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(Function, run)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block is done."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
