"""Blocks that leave the process as they found it: for Ctrl-C, torch's generators and eval mode.

zogx defers Ctrl-C while it changes weights or torch's modes, and allows it in the user's code. A
`try` with `finally` is not enough, since Ctrl-C may come on any of its lines. So inside
`signals_deferred()`, the signal's Python handler is wrapped in one that checks a flag. SIGTERM
and SIGALRM are treated alike, where they have a handler in Python.
"""

from __future__ import annotations

import _signal  # the signal module's wrappers convert to enums, which is slow
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private

_SIGNALS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for any platform's struct sigaction, which is only copied
_pending: dict[int, Callable[[], Any]] = {}  # for each deferred signal, the call of its handler


class _Flag(threading.local):
    """Each thread has its own flag. Python runs handlers on the main thread, so that one counts."""

    defers = False


_flag = _Flag()


def _handle(original: Callable[..., Any], number: int, frame: Any) -> None:
    if _flag.defers:
        _pending[number] = functools.partial(original, number, frame)
    else:
        original(number, frame)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def handle_pending_signals() -> None:
    """Runs the handlers of the signals that were deferred. Ctrl-C's raises KeyboardInterrupt."""
    if _pending and _is_main_thread():
        try:
            _pending.popitem()[1]()
        finally:
            handle_pending_signals()


def _set_python_handler(number: int, handler: Callable[..., Any]) -> None:
    """Sets the function that Python calls for a signal, and keeps what the system calls.

    `signal.signal` alone overwrites both. That would drop a handler that was installed in C, as
    faulthandler's is, and the flags that `signal.siginterrupt` and asyncio set.
    """
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:  # the new handler may raise at once
        _sigaction(number, action, None)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Defers signals until the block ends, or until the next `signals_allowed()` inside it."""
    before, wrappers = _flag.defers, {}
    try:
        _flag.defers = True
        for number in _SIGNALS if _is_main_thread() else ():
            handler = _signal.getsignal(number)
            if callable(handler) and getattr(handler, "func", None) is not _handle:
                wrappers[number] = functools.partial(_handle, handler)
                _set_python_handler(number, wrappers[number])
        yield
    finally:
        try:
            for number, wrapper in reversed(wrappers.items()):
                if _signal.getsignal(number) is wrapper:  # unless the user has set another since
                    _set_python_handler(number, wrapper.args[0])
        finally:
            _flag.defers = before
            if not before:
                handle_pending_signals()


class signals_allowed:
    """A block for the user's code inside `signals_deferred()`, which handles signals at once.

    It is no generator, since one that a signal abandons would set the flag when it is collected.
    """

    def __enter__(self) -> None:
        handle_pending_signals()
        self._before = _flag.defers
        _flag.defers = False

    def __exit__(self, *_: object) -> None:
        _flag.defers = self._before


def generators_for(tensors: Iterable[Tensor]) -> list[torch.Generator]:
    """Returns the default generators that code on these tensors is likely to draw from."""
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    indices.add(torch.cuda.current_device())
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in sorted(indices))]


class RandomState:
    def __init__(self, generators: list[torch.Generator]) -> None:
        self.generators = generators
        with torch_private.outside_transforms():
            self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


@contextlib.contextmanager
def forked(generators: list[torch.Generator], seed: int | None = None) -> Iterator[None]:
    """Restores the generators' state after the block, and first seeds them if given a seed."""
    state = RandomState(generators)
    try:
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module, only_flags: bool = False) -> Iterator[None]:
    """Puts the model in eval mode for the block, with gradients off.

    With `only_flags`, it calls no `train()` method, which may merge adapters into the weights.
    """
    flags = {module: module.training for module in model.modules()}
    try:
        if only_flags:
            for module in flags:
                module.training = False
        elif any(flags.values()):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in flags.items():
            if module.training != training:
                module.training = training
