"""A function with its arguments, which each evaluation finds as the call found them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from zogx._autograd import writes
from zogx._autograd.arguments import Arguments
from zogx._base import checks, interrupts, random_state, torch_private


class Function(Protocol):
    """What is differentiated. Both ways to evaluate it take the same arguments."""

    parameters: Sequence[Tensor]  # among the arguments; a write to these lasts
    buffers: Sequence[Tensor]  # among the arguments; the function copies these itself

    def first(self, *args: Any, **kwargs: Any) -> Any:
        """The evaluation at the call."""

    def again(self, *args: Any, **kwargs: Any) -> Any:
        """An evaluation at a perturbed point, inside of `repeating`."""

    def repeating(self, work: Callable[[], Any]) -> Any:
        """Does the work, and then leaves the function as it was. Its caller is sheltered."""


class PlainFunction:
    parameters: Sequence[Tensor] = ()
    buffers: Sequence[Tensor] = ()

    def __init__(self, function: Callable[..., Any]) -> None:
        self.first = self.again = function

    def repeating(self, work: Callable[[], Any]) -> Any:
        return work()


class Objective:
    """Its *values* are the call's tensors, variables first, and then its watched constants.

    It holds no tensor after the call: autograd keeps those, and checks that they do not change.
    """

    def __init__(self, function: Function, arguments: Arguments, tensors: Sequence[Tensor]) -> None:
        self.function = function
        self.leaves = arguments.leaves
        self.writes_to_variables = False
        self.originals: dict[int, Tensor] = {}  # to be saved in place of what the call wrote to
        self._arguments = arguments
        self._constants = [arguments.constants[place] for place in arguments.watched]
        self._written: list[int] = []  # values, not variables, that each evaluation gets anew
        parameters, buffers = set(map(id, function.parameters)), set(map(id, function.buffers))
        self._shielded = [i for i in range(len(self.leaves)) if id(tensors[i]) not in parameters]
        self._buffers = {i for i, x in enumerate(tensors) if id(x) in buffers} if buffers else set()

    def has_rows(self, variable: int) -> bool:
        """A module's parameters are shared by all rows."""
        return variable in self._shielded

    def values(self, tensors: Sequence[Tensor]) -> list[Any]:
        count = len(self.leaves)  # the objective never sees the variables themselves
        return [*tensors[:count], *(x.detach() for x in tensors[count:]), *self._constants]

    def first(self, tensors: Sequence[Tensor]) -> Any:
        """Its writes reach the caller's arguments, but for variables, of which it gets copies."""
        self.random = random_state.RandomState(random_state.generators_for(tensors))
        # A copy of a tensor with gaps would be summed in another order, so that one is watched.
        copies = {i: torch.empty_like(tensors[i]) for i in self._shielded}
        copies = {i: copy for i, copy in copies.items() if copy.stride() == tensors[i].stride()}
        if copies:
            torch_private.copy_all(list(copies.values()), [tensors[i] for i in copies])
        values = [x if i in copies else x.detach() for i, x in enumerate(tensors)] + self._constants
        watch = writes.Watch(values, self._buffers.union(copies))
        versions = list(map(torch_private.version, copies.values()))

        given = [copies.get(i, value) for i, value in enumerate(values)]
        output = interrupts.exposed(self._arguments.call, self.function.first, given)
        self.writes_to_variables = versions != list(map(torch_private.version, copies.values()))
        if written := watch.written():
            output = output.clone() if isinstance(output, Tensor) else output  # it may be a view
            self._keep_originals(tensors, values, watch, written, output)
        return output

    def _keep_originals(
        self,
        tensors: Sequence[Tensor],
        values: list[Any],
        watch: writes.Watch,
        written: list[int],
        output: Any,
    ) -> None:
        if writes.overlap(values[i] for i in written):
            raise _refusal(values[written[0]], "that shares memory with another one")
        originals = {i: watch.copies[i] for i in written if i in watch.copies}
        if lost := [i for i in written if i not in originals]:
            originals |= {i: writes.copy_of(values[i]) for i in lost}
            self._check_that_it_repeats(values, originals, lost, output)
        for i, original in originals.items():
            if i in self._shielded and i in watch.copies:
                writes.put_back(values[i], original)
            if i < len(tensors):
                self.originals[i] = original.requires_grad_(tensors[i].requires_grad)
            else:
                self._constants[i - len(tensors)] = original
        self._written = [i for i in written if i >= len(self.leaves)]
        self.writes_to_variables |= written[0] < len(self.leaves)

    def _check_that_it_repeats(
        self, values: list[Any], originals: dict[int, Any], lost: list[int], output: Any
    ) -> None:
        """Old values are not needed if writing again changes nothing, as with scratch space."""
        trial = [
            writes.copy_of(originals.get(i, x)) if i in originals or i in self._shielded else x
            for i, x in enumerate(values)
        ]
        with random_state.forked(self.random.generators):
            again = self.function.repeating(lambda: interrupts.exposed(self.evaluate, trial))
        for i in lost:
            if not (writes.is_close(trial[i], originals[i]) and writes.is_close(again, output)):
                raise _refusal(values[i], "whose old values were too many to keep")

    def evaluate(self, values: Sequence[Any]) -> Any:
        self.random.restore()
        if self._written:
            values = list(values)
            for i in self._written:
                values[i] = writes.copy_of(values[i], values[:1])
        return self._arguments.call(self.function.again, values)

    def undisturbed(self, values: list[Any], work: Callable[[], Any]) -> Any:
        """Does work that evaluates. If that writes where the call did not, it starts over."""
        count = len(self.leaves)
        if len(values) == count:
            return self.function.repeating(work)
        while True:
            safe = {i - count for i in (*self._buffers, *self._written)}
            watch = writes.Watch(values[count:], safe)
            try:
                result = self.function.repeating(work)
            finally:
                written = watch.written()
                for i in watch.copies.keys() & written:
                    writes.put_back(values[count + i], watch.copies[i])
            if not written:
                return result
            for i in written:
                if i not in watch.copies:
                    raise _refusal(values[count + i], "at a perturbed point, and not at the call")
                values[count + i] = watch.copies[i]
                self._written.append(count + i)


def _refusal(value: Any, circumstance: str) -> RuntimeError:
    return RuntimeError(
        f"the objective wrote to an argument or a parameter, {checks.describe(value)},"
        f" {circumstance}, so its evaluations cannot all start from the same values; let it write"
        " to a .clone(), or use the operation that is not in place"
    )
