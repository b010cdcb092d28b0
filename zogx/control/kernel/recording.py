"""Lists the operators of one step, with all that they get from outside of the batch.

Python may decide anything in a step, from numbers that its owner changes. So each generation
records one small step, and a kernel is used only if the record is that of the step it was traced
from. The record also brings the tensors and the numbers that the kernel takes as arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx._utils import torch_private

LIFT_FRESH = torch.ops.aten.lift_fresh.default  # of a tensor that Python has just made from a list
NUMBERS = float, int, bool


@dataclasses.dataclass
class Plan:
    """How a kernel depends on the step's operators, each given by its position in the step."""

    arguments: set[int] = dataclasses.field(default_factory=set)  # it takes their numbers
    results: set[int] = dataclasses.field(default_factory=set)  # it takes their results
    # It has the values of these tensors among their arguments built in, as for an index.
    built_in: dict[int, set[int]] = dataclasses.field(default_factory=dict)


def tensors_in(values: Any) -> list[Tensor]:
    """Returns the tensors among an operator's arguments or results."""
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def by_memory(params: Sequence[Tensor]) -> dict[int, list[int]]:
    """Maps the address of a storage to the numbers of the parameters that lie in it."""
    found: dict[int, list[int]] = {}
    for number, param in enumerate(params):
        found.setdefault(param.untyped_storage().data_ptr(), []).append(number)
    return found


class Recorder(torch_private.DispatchMode):
    """Records a step. `entries` has a tuple for each operator, and `sources` what a kernel reads.

    Use it in inference mode, where an operator such as `einsum` is one entry and not ten.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Tensor], trained: Mapping[int, Any]) -> None:
        super().__init__()
        self.entries: list[tuple[Any, ...]] = []
        self.sources: dict[Any, Any] = {}
        self.first_uses: dict[int, int] = {}  # of the tensors from outside, by their numbers
        self.plan, self.trained = plan, trained
        self._tensors = list(inputs)  # they are kept alive, so that no id is used twice
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        position, plan, kwargs = len(self.entries), self.plan, kwargs or {}
        values = (*args, *kwargs.values()) if kwargs else args
        entry = [op, *kwargs, *map(self.described, values)]
        if position in plan.arguments or position in plan.results:
            for place, value in enumerate(values):
                if type(value) in NUMBERS:
                    entry[place - len(values)] = type(value)
                    self.sources["number", position, place] = value
        if position in plan.built_in:
            tensors = tensors_in(values)
            entry += [tensors[place].tolist() for place in plan.built_in[position]]
        result = self.run(op, args, kwargs)
        results = [result] if type(result) is Tensor else tensors_in(result)
        for tensor in results:
            self._number(tensor)
        if position in plan.results:
            for place, tensor in enumerate(results):
                entry.append((tensor.shape, tensor.dtype))
                copy = tensor.clone(memory_format=torch.contiguous_format)  # the step may write it
                self.sources["result", position, place] = copy
        self.entries.append(tuple(entry))
        return result

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        return args[0].clone() if op is LIFT_FRESH else op(*args, **kwargs)

    def _number(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return self.numbers.setdefault(id(tensor), len(self._tensors) - 1)

    def described(self, value: Any) -> Any:
        """Returns what has to stay the same about an argument."""
        if (number := self.numbers.get(id(value))) is not None:
            return number
        if isinstance(value, NUMBERS):
            return repr(value)  # which tells 1 from 1.0, and makes a NaN equal to itself
        if isinstance(value, (list, tuple)):
            return [self.described(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        number = self._number(value)
        self.sources["tensor", number], self.first_uses[number] = value, len(self.entries)
        params = self.trained.get(value.untyped_storage().data_ptr())
        layout = value.shape, value.stride(), params and value.storage_offset()
        return layout, value.dtype, value.device, params
