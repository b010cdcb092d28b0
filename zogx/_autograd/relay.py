"""Brings the backward pass of a value on a GPU to the thread that called backward().

Autograd runs a node on a thread of the device that its outputs are on, and only nodes with CPU
outputs on the calling thread. An objective may be bound to that thread, as sqlite and OpenGL are.
So such a call is three nodes, and backward passes through them in this order:

1. `_Receive`, on the device's thread, leaves the cotangent and its stream in the `Relay`.
2. `_Compute`, whose output is an empty CPU tensor, exchanges them for the gradients.
3. The call's own node, on the device's thread again, collects those and hands them to autograd.

All three work on one stream, so nothing is copied and nobody waits for the GPU.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base import interrupts, torch_private
from zogx._base.torch_private import backward_pass_id

Differentiate = Callable[..., tuple[Tensor, ...]]  # of the cotangent and the call's tensors


class _Arrival(NamedTuple):
    cotangent: Tensor
    stream: torch.cuda.Stream | None
    thread: int


class Relay:
    """What it holds is kept apart for each backward pass, since several may share a graph."""

    def __init__(self, differentiate: Differentiate) -> None:
        self._differentiate = differentiate
        self._current_device = -1  # with which torch.cuda.device does nothing
        self._arrivals: dict[int, _Arrival] = {}
        self._gradients: dict[int, tuple[Tensor, ...]] = {}

    def attach(self, value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """The value, with the two nodes that come before its own in a backward pass."""
        if value.is_cuda:
            self._current_device = torch.cuda.current_device()
        return _Receive.apply(self, _Compute.apply(self, value, *tensors), value.detach())

    @torch_private.uncompiled
    def receive(self, cotangent: Tensor) -> None:
        stream = torch.cuda.current_stream(cotangent.device) if cotangent.is_cuda else None
        self._arrivals[backward_pass_id()] = _Arrival(cotangent, stream, threading.get_ident())

    @torch_private.uncompiled
    def compute(self, ctx: Any) -> None:
        tensors = ctx.saved_tensors  # which may run a checkpoint, and so the user's code
        self._gradients[backward_pass_id()] = interrupts.sheltered(self._compute, tensors)

    def _compute(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        cotangent, stream, thread = self._arrivals.pop(backward_pass_id())
        with contextlib.ExitStack() as stack:
            if thread != threading.get_ident():
                stack.enter_context(_device_thread_paused(cotangent.device))
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
                stack.enter_context(torch.cuda.device(self._current_device))
            return self._differentiate(cotangent, *tensors)

    @torch_private.uncompiled
    def collect(self) -> tuple[Tensor, ...]:
        return self._gradients.pop(backward_pass_id())


@contextlib.contextmanager
def _device_thread_paused(device: torch.device) -> Iterator[None]:
    """Keeps autograd from running other nodes of the device during the block.

    Evaluations rewind the generators and swap a module's parameters, and a checkpoint that was
    recomputed meanwhile would see that. The pause is a backward pass of its own, which waits in
    a hook.
    """
    paused, finished = threading.Event(), threading.Event()

    def wait(_: Tensor) -> None:
        paused.set()
        finished.wait()

    def occupy() -> None:
        try:
            leaf = torch.empty(0, device=device, requires_grad=True)
            leaf.register_hook(wait)
            leaf.backward(leaf.detach())
        finally:
            paused.set()

    occupier = threading.Thread(target=occupy, name="zogx-pause")
    try:
        occupier.start()
        paused.wait()
        # A backward pass inside the objective must not need the paused thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        finished.set()
    occupier.join()


class _Receive(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(relay: Relay, link: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.relay = inputs[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, ...]:
        ctx.relay.receive(cotangent)
        return None, None, None


class _Compute(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(relay: Relay, value: Tensor, *tensors: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.relay = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        ctx.relay.compute(ctx)
        return (None,) * len(ctx.needs_input_grad)
