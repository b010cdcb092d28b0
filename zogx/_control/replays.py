"""Repeats a compiled in-place step without torch.compile's guards, on a GPU as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._control.episodes import TICKS_BETWEEN_LOOKS

_MOST_IN_A_GRAPH = 64  # rows that have all ended are only noticed between replays


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Records the work's launches without running them, and returns what replays them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        work()
    return graph.replay


class _Call(NamedTuple):
    code: Callable[..., Any]
    inputs: tuple[Any, ...]
    has_outputs: bool  # as when a simulator assigns a tensor to an attribute

    def repeats(self, other: _Call | None) -> bool:
        if other is None or self.has_outputs or self.code is not other.code:
            return False
        return all(a is b and isinstance(a, Tensor) for a, b in zip(self.inputs, other.inputs))

    def repeat(self, count: int) -> int:
        for _ in range(count):
            self.code(*self.inputs)
        return count


class Replays:
    """Repeats a compiled step without torch.compile's guards, or as a CUDA graph.

    A replay would miss a change to a Python value that the step reads. So each batch of episodes
    begins with ordinary calls, whose guards check those values. Replays take over when two calls in
    a row have run the same code on the same tensors.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: _Call | None = None
        self._is_steady = False
        self._captured: tuple[_Call, list[Any]] | None = None
        self._replay: Callable[[], None] = lambda: None
        self._length = 0  # the calls in the graph

    def watching(self, code: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps compiled code to record each call, and whether it repeats the one before."""

        def watched(*inputs: Any) -> Any:
            call = _Call(code, inputs, bool(outputs := code(*inputs)))
            self._last, self._is_steady = call, call.repeats(self._last)
            return outputs

        return watched

    def start_over(self) -> None:
        self._last, self._is_steady = None, False

    def run(self, ordinary: Callable[[], None], most: int) -> int:
        """Takes up to `most` steps, by `ordinary` until replays are safe, and returns how many."""
        call = self._last
        if not (call and self._is_steady):
            made = 0
            while not self._is_steady and made < min(most, TICKS_BETWEEN_LOOKS):
                ordinary()
                made += 1
            return made
        if not has_graphs(self._device):
            return call.repeat(min(most, TICKS_BETWEEN_LOOKS))

        # A graph fixes each tensor's address, and the value of a number that is on the host.
        fixed = [(x.data_ptr(), x.is_cpu and not x.ndim and x.item()) for x in call.inputs]
        if not (self._captured and call.repeats(self._captured[0]) and fixed == self._captured[1]):
            self._length = most // -(-most // _MOST_IN_A_GRAPH)  # so that few calls are left over
            self._replay = capture(lambda: call.repeat(self._length), self._device)
            self._captured = call, fixed
        if most < self._length:
            return call.repeat(most)
        self._replay()
        return self._length
