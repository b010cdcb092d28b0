"""Compares new kernels with the eager loop, over several steps and at random weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.control.draws import Draws
from zogx.control.episodes import Batch
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.program import Flat, Program
from zogx.control.kernel.recording import by_memory
from zogx.control.kernel.schedule import Job, Weights, play

_MEMBERS, _STEPS = 2, 4
_TOLERANCE = 1e-3  # of a value, plus its tensor's typical size
_MOST_ROWS_OFF = 1  # rounding may tip a comparison, after which that row goes another way


class _OtherWeights(torch_private.DispatchMode):
    """Gives operators other values of the parameters, however the step gets hold of them."""

    def __init__(self, params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        super().__init__()
        self._memories = {}
        for address, numbers in by_memory(params).items():
            storage = params[numbers[0]].untyped_storage().clone()
            memory = self._memories[address] = params[numbers[0]].new_empty(0).set_(storage)
            for number in numbers:
                self._like(memory, params[number]).copy_(values[number])

    @staticmethod
    def _like(memory: Tensor, x: Tensor) -> Tensor:
        return memory.as_strided(x.shape, x.stride(), x.storage_offset())

    def _replaced(self, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._replaced(item) for item in x]
        is_tensor = isinstance(x, Tensor) and x.numel()
        memory = self._memories.get(x.untyped_storage().data_ptr()) if is_tensor else None
        return x if memory is None else self._like(memory, x)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(
            *self._replaced(args), **{k: self._replaced(v) for k, v in (kwargs or {}).items()}
        )


class Reference:
    """Plays a batch eagerly with each of a few members. `batches` has one's, step by step."""

    def __init__(
        self,
        tick: Callable[[Batch], Batch],
        batch: Batch,
        params: Sequence[Tensor],
        draws: Draws,
        programs: Sequence[Program],
    ) -> None:
        self._draws, self._programs, self._first = draws, programs, Flat.of(batch)
        generator = torch.Generator().manual_seed(0)
        self._stacks = []
        for param in params:  # a weight keeps its sign, since it may be a scale
            noise = torch.randn((_MEMBERS, *param.shape), generator=generator, device="cpu")
            noise = noise.to(param)
            self._stacks.append((param * (0.3 * noise).exp()).where(param != 0, 0.1 * noise))
        self._last = []
        for member in range(_MEMBERS):
            own, self.batches = batch.copy(), []
            weights = _OtherWeights(params, [stack[member] for stack in self._stacks])
            for step in range(_STEPS):
                self.batches.append(own.copy())
                with draws.replacing_torchs(), weights:
                    draws.begin(step)
                    own = tick(own)
            self._last.append(own)

    def compare(self, arguments: Sequence[list[Tensor | int]]) -> None:
        """Raises unless the programs give the same."""
        rows = len(self._draws.starts)
        tensors = [torch.cat([x] * _MEMBERS) for x in self._first.rows_first(rows)]
        starts = self._draws.starts.repeat(_MEMBERS).to(tensors[0].device)
        weights = Weights(lambda own: [x[own.start : own.stop] for x in self._stacks], 0)
        found = play(self._programs, arguments, Job(tensors, rows, weights, 0, starts), _STEPS)
        flats = [Flat.of(batch) for batch in self._last]
        if not flats[0].is_like(self._programs[-1].after):
            raise UnsupportedError("the state's shape depends on the number of rows or the step")
        parts = zip(*(flat.rows_first(rows) for flat in flats))
        expected = flats[0].with_tensors([torch.cat(own) for own in parts])

        # Of a row that has ended, only the results count.
        is_off = _differ(found[:3], expected[:3]) & ~expected.ended | _differ(
            found[3:], expected[3:]
        )
        if (count := int(is_off.sum())) > _MOST_ROWS_OFF:
            raise UnsupportedError(
                f"after {_STEPS} steps, the kernel differs from the eager loop in {count} of"
                f" {len(is_off)} rows"
            )


def _differ(found: Any, expected: Any) -> Tensor:
    """Returns which rows differ in some tensor."""
    flags = []
    for a, b in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected)):
        if isinstance(a, Tensor) and a.numel():
            is_close = a == b
            if a.is_floating_point():
                typical = b.nan_to_num(0, 0, 0).abs().mean().item()
                is_close = a.isclose(b, _TOLERANCE, _TOLERANCE * typical + 1e-6, equal_nan=True)
            flags.append(~is_close.reshape(len(a), -1).all(1))
    return torch.stack(flags).any(0)
