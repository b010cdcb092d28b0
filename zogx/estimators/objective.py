"""Evaluates the user's function so that every evaluation starts from the same state.

The unperturbed evaluation comes first, and only its side effects are kept. Whatever it changed in
the arguments, the modules and torch's generators is rewound for each perturbed one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import checks, snapshot, torch_private
from zogx._utils.snapshot import Saved, SavedMapping, SavedTensor
from zogx.estimators.arguments import Arguments, Slot, Slots, slots_in
from zogx.kernels import copied, largest


def name_of(function: Any) -> str:
    return getattr(function, "__qualname__", None) or type(function).__name__


def refuse_nan(outputs: Tensor, name: str) -> None:
    if math.isnan(largest(outputs)):
        raise ValueError(
            f"{name} returned NaN, which would spread to the whole result. Check its inputs for"
            " NaN, and let it return a number at every point."
        )


def checked_output(output: Any, shape: torch.Size, name: str) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != shape:
        raise RuntimeError(
            f"{name} returned {checks.describe(output)} at a perturbed point, where its first"
            f" output calls for shape {list(shape)}; keep the shape fixed"
        )
    return output


class Objective:
    """A function with its arguments, for the time of one call. Signals must be deferred."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        tensors: Sequence[Tensor],
        generators: list[torch.Generator],
        module_state: list[Saved] | None,
    ) -> None:
        """Takes the variables and then the other tensors, without the wrappers of torch.func."""
        self.name = name_of(function)
        self.leaves = arguments.leaves
        self.is_parameter = [id(x) in arguments.parameters for x in arguments.variables.tensors]
        self.variables = list(tensors[: len(self.leaves)])  # around which the points are made
        self.generators = generators
        self._function = function
        self._arguments = arguments
        self._given = list(self.variables)

        self._frozen: list[tuple[Tensor, int]] = []
        self._unchanged: list[Saved] = []
        self._before: list[Saved] = []  # what the objective changes, as it was before the call
        self._after: list[Saved] = []  # the same, as the unperturbed evaluation left it
        if arguments.modules:
            self._unchanged += module_state or snapshot.save(arguments.modules, owner=function)
        if arguments.trees or arguments.others.tensors:  # or else there is nothing to change
            others = [x.detach() for x in tensors[len(self.leaves) :]]
            self._frozen = _frozen_parameters(arguments, others)
            arguments.variables.put(self.variables)
            arguments.others.put(others)
            skipped = set(
                map(id, [*self.variables, *(x for x, _ in self._frozen), *arguments.modules])
            )
            self._unchanged += snapshot.save([arguments.values, *others], skipped, owner=function)

    def evaluate_unperturbed(self, as_a_stack: bool) -> Any:
        """Evaluates at the unperturbed point, and notes what that changes.

        The function gets copies of the variables, except for parameters, so a write to one is kept.
        """
        pairs = zip(self.variables, self.is_parameter)
        point = [x.detach() if is_parameter else _copy_with_strides(x) for x, is_parameter in pairs]
        parameters = {i: SavedTensor(x) for i, x in enumerate(point) if self.is_parameter[i]}
        self._random = guards.RandomState(self.generators)
        self._arguments.variables.put([x.unsqueeze(0) for x in point] if as_a_stack else point)
        with guards.signals_allowed():
            output = self._arguments.call(self._function)
        self.reset()
        if not self._unchanged:
            return output

        for i, parameter in parameters.items():
            if parameter.has_changed():
                self.variables[i] = parameter.old
        # On a GPU only versions are compared, and buffers are often written without raising theirs.
        modules = self._arguments.modules
        on_gpu = [x for x in _buffers(modules) if not x.is_cpu]
        self._before = self._take_changed(assumed=set(map(id, on_gpu + _statistics(modules))))
        self._after = [type(saved)(saved.target) for saved in self._before]
        return output

    def evaluate(self, point: Sequence[Tensor], shape: torch.Size) -> Tensor:
        """Evaluates at a perturbed point, inside `with_side_effects_undone`."""
        self._random.restore()
        for saved in self._before:
            saved.restore()
        if self._before and torch_private.functorch.is_batchedtensor(point[0]):
            self._batch_changed_tensors(point[0])
        self._arguments.variables.put(point)
        return checked_output(self._arguments.call(self._function), shape, self.name)

    def reset(self) -> None:
        """Puts everything back as the unperturbed evaluation left it."""
        for saved in self._after:
            saved.restore()
        self._arguments.variables.put(self._given)

    def with_side_effects_undone(self, evaluate_points: Callable[[], Any]) -> Any:
        """Runs the perturbed evaluations, and again if they change something new."""
        if not (self._unchanged or self._before):
            return evaluate_points()
        while True:
            try:
                result = evaluate_points()
            finally:
                self.reset()
                changed = self._take_changed(assumed=set())
                self._before += changed
                self._after += changed
                self.reset()
            self._refuse_writes_to_frozen_parameters()
            if not changed:
                return result

    def _take_changed(self, assumed: set[int]) -> list[Saved]:
        """Removes from `_unchanged` and returns what has changed, or is `assumed` to have."""
        changed: list[Saved] = []
        unchanged: list[Saved] = []
        for saved in self._unchanged:
            is_changed = id(saved.target) in assumed or saved.has_changed()
            (changed if is_changed else unchanged).append(saved)
        self._unchanged = unchanged
        return changed

    def _batch_changed_tensors(self, batched: Tensor) -> None:
        """Gives each point of a vmap a copy of the floating-point tensors that are written to."""
        modules = self._arguments.modules
        shared = set(map(id, _buffers(modules))).difference(map(id, _statistics(modules)))
        tensors = [saved.target for saved in self._before if isinstance(saved, SavedTensor)]
        written = {id(x) for x in tensors if x.is_floating_point()} - shared
        slots: list[Slot] = []
        for saved in self._before + self._unchanged:
            if isinstance(saved, SavedMapping) or isinstance(saved.target, MutableSequence):
                items = saved.old.items() if isinstance(saved.old, dict) else enumerate(saved.old)
                held = [slot for slot in slots_in(saved.target, items) if id(slot[2]) in written]
                if held and saved not in self._before:  # the copies have to be taken out again
                    self._before.append(saved)
                    self._after.append(saved)
                slots += held
        holders = Slots(slots)
        holders.put([batched.new_zeros(x.shape).to(x).copy_(x) for x in holders.tensors])

    def _refuse_writes_to_frozen_parameters(self) -> None:
        for parameter, version in self._frozen:
            if torch_private.version(parameter) != version:
                raise RuntimeError(
                    f"the objective wrote to a parameter that is not perturbed,"
                    f" {checks.describe(parameter)}, so its evaluations did not all start from the"
                    " same values; make it a buffer or a plain tensor, or write to a .clone()"
                )


def _frozen_parameters(arguments: Arguments, others: list[Tensor]) -> list[tuple[Tensor, int]]:
    """Returns the other tensors that are parameters, each with its version.

    They are not copied, since they may be most of a large model. The exception is an embedding
    with `max_norm`, which writes to its weight.
    """
    embeddings = [m for m in arguments.modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
    written = {id(m.weight) for m in embeddings if m.max_norm is not None}
    return [
        (tensor, torch_private.version(tensor))
        for given, tensor in zip(arguments.others.tensors, others)
        if isinstance(given, nn.Parameter) or id(given) in arguments.parameters
        if id(given) not in written and not given.is_inference()
    ]


def _buffers(modules: Sequence[nn.Module]) -> list[Tensor]:
    buffers = (x for module in modules for _, x in torch_private.buffer_table(module).items())
    return [x for x in buffers if x is not None and snapshot.is_dense(x)]


def _statistics(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Returns the running statistics of BatchNorm and similar layers."""
    return _buffers([module for module in modules if hasattr(module, "track_running_stats")])


def _copy_with_strides(x: Tensor) -> Tensor:
    """Copies a tensor with any gaps that it has, since a sum's rounding depends on the layout."""
    copy = copied(x)
    if copy.stride() == x.stride() or not x.numel():
        return copy
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())
