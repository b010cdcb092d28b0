"""Blocks that leave the process as they found it: for Ctrl-C, torch's generators and eval mode.

zogx defers Ctrl-C while it changes weights or torch's modes, and allows it in the user's code. A
`try` with `finally` is not enough, since Ctrl-C may come on any of its lines. SIGTERM and SIGALRM
are treated alike, where they have a handler in Python.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Generator, Tensor

from zogx.kernels import library

# A block that defers signals until it ends, or until the next `signals_allowed()` inside it.
signals_deferred = library.signals_deferred
# A block for the user's code inside that one, which handles signals at once.
signals_allowed = library.signals_allowed
# Runs the handlers of the signals that were deferred. Ctrl-C's raises KeyboardInterrupt.
handle_pending_signals = library.handle_pending_signals


def generators_for(tensors: Iterable[Tensor]) -> list[Generator]:
    """Returns the default generators that code on these tensors is likely to draw from."""
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    indices.add(torch.cuda.current_device())
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in sorted(indices))]


class RandomState:
    def __init__(self, generators: list[Generator]) -> None:
        self.generators, self._states = generators, list(map(Generator.get_state, generators))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self._states):
            generator.set_state(state)


class forked:
    """Restores the generators' state after the block, and first seeds them if given a seed."""

    def __init__(self, generators: list[Generator], seed: int | None = None) -> None:
        self._generators, self._seed = generators, seed

    def __enter__(self) -> None:
        self._before = RandomState(self._generators)
        if self._seed is not None:
            for generator in self._generators:
                generator.manual_seed(self._seed)

    def __exit__(self, *_: object) -> None:
        self._before.restore()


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
