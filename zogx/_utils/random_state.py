"""The state of torch's generators, to save and to restore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from zogx._utils import torch_private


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
    """A block that restores the generators' state on exit, and first seeds them if given a seed."""
    state = RandomState(generators)
    try:
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """A block in which the model is in eval mode, without gradients."""
    flags = {module: module.training for module in model.modules()}
    try:
        if any(flags.values()):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in flags.items():
            if module.training != training:
                module.training = training
