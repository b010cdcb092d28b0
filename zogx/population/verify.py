"""verify(): compares a model's outputs in members() and in member(), module by module."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx._utils import checks, random_state
from zogx._utils.torch_private import pytree
from zogx.population import batched
from zogx.population.evaluator import Draw, Evaluator

Block = AbstractContextManager[None]
Call = tuple[str, int]  # a module's name, and how often it has been called before
_RANDOM = "The model drew random numbers before that, and they differ between rows. "


class _Output(NamedTuple):
    tensors: list[Tensor | None]  # None for a parameter, or what stands in for one
    after_a_draw: bool


class _Inputs:
    """A model's inputs. Each has its rows on the first axis as long as the first input."""

    def __init__(self, args: Any, kwargs: dict[str, Any] | None) -> None:
        tree = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
        self._leaves, self._spec = pytree.tree_flatten(tree)
        self.rows = next((len(x) for x in self._leaves if isinstance(x, Tensor) and x.ndim), 0)
        if not self.rows:
            raise ValueError("verify() needs an input with rows on axis 0; pass the model a batch")

    def each(self, change: Callable[[Tensor, int], Tensor]) -> Any:
        def changed(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return (change(x, x.shape.index(self.rows)) if self.rows in x.shape else x).clone()

        return self._spec.unflatten(list(map(changed, self._leaves)))


def _run(model: nn.Module, inputs: Any, see: Callable[[Call, _Output], None], draw: Draw) -> None:
    generators = random_state.generators_for(draw.params)
    states = [generator.get_state() for generator in generators]
    calls: collections.Counter[str] = collections.Counter()

    def hook_for(name: str) -> Callable[..., None]:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            found = [x for x in pytree.tree_leaves(output) if isinstance(x, Tensor)]
            found = [x for x in found if x.is_floating_point() and x.layout == torch.strided]
            tensors = [x if type(x) is Tensor else None for x in found]
            same = all(torch.equal(g.get_state(), state) for g, state in zip(generators, states))
            see((name, calls[name]), _Output(tensors, not same))
            calls[name] += 1

        return hook

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook_for(name)))
        model(*inputs[0], **inputs[1])


def _agree(batched: Tensor, alone: Tensor, place: int, count: int, eps: float) -> bool:
    """Whether the member's part of an output is what it gives alone, to rounding."""
    if batched.ndim != alone.ndim:
        return False
    if not batched.ndim or not batched.numel():  # a sum over all rows is no member's
        return batched.shape == alone.shape or not alone.numel()
    finite = batched.double().nan_to_num(0, 0, 0)
    axes = [axis for axis in range(alone.ndim) if batched.shape[axis] != alone.shape[axis]]
    if axes:
        size, left = divmod(batched.shape[axes[0]], count)
        if len(axes) > 1 or left or alone.shape[axes[0]] not in (1, size):
            return False
        batched = batched.narrow(axes[0], place * size, size)
    a, b = torch.broadcast_tensors(batched.double(), alone.double())
    difference = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b).square().mean()
    scale = torch.maximum(finite.square().mean(), b.nan_to_num(0, 0, 0).square().mean())
    return bool(difference <= eps * scale)  # so the errors may reach the root of eps


class _Comparison:
    def __init__(self, model: nn.Module, draw: Draw) -> None:
        self._model, self._draw, self._eps = model, draw, batched.coarsest_eps(draw)
        self._modules = dict(model.named_modules())
        self._trained = {param for group in draw.groups for param in group.params}
        if self._trained.isdisjoint(model.parameters()):
            raise ValueError(
                f"this {type(model).__name__} has none of the parameters that the optimizer trains;"
                " pass the model that it was made for, not a copy"
            )
        self._batched: dict[Call, list[Tensor | None]] = {}

    def record(self, block: Block, inputs: Any) -> None:
        def see(call: Call, output: _Output) -> None:
            self._batched[call] = [None if x is None else x.clone() for x in output.tensors]

        self._batched = {}
        with block:
            _run(self._model, inputs, see, self._draw)

    def compare(self, block: Block, inputs: Any, member: int, place: int, count: int) -> None:
        differing: list[tuple[str, bool]] = []

        def see(call: Call, output: _Output) -> None:
            batched, alone = self._batched.get(call, []), output.tensors
            pairs = [(a, b) for a, b in zip(batched, alone) if a is not None and b is not None]
            # A module may have an autocast of its own.
            self._eps = max([self._eps, *(torch.finfo(a.dtype).eps for a, _ in pairs)])
            if (
                len(batched) != len(alone)
                or not all(_agree(a, b, place, count, self._eps) for a, b in pairs)
                or (pairs and self._has_moved_the_rows(call[0], *pairs[0]))
            ):
                differing.append((call[0], output.after_a_draw))

        with block:
            _run(self._model, inputs, see, self._draw)
        if any(self._matters(*found) for found in differing):
            name, after_a_draw = differing[0]
            found = f"member {member} first differs from member()"
            raise batched.unsuited(self._modules, name, found, _RANDOM if after_a_draw else "")

    def _has_moved_the_rows(self, name: str, batched: Tensor, alone: Tensor) -> bool:
        """Whether a trained layer's output has grown along another axis than the first."""
        module = self._modules[name]
        is_layer = not any(True for _ in module.children()) and not isinstance(module, nn.RNNBase)
        # An axis 0 that has not grown holds something else, such as positions.
        moved = batched.shape[1:] != alone.shape[1:] or (
            alone.ndim > 0 and len(batched) == len(alone)
        )
        return is_layer and moved and not self._trained.isdisjoint(module.parameters())

    def _matters(self, name: str, after_a_draw: bool) -> bool:
        """Whether a module must agree. Frozen ones may shuffle rows, and samples may differ."""
        return not self._trained.isdisjoint(self._modules[name].parameters(not after_a_draw))


def verify(
    model: nn.Module,
    args: Any,
    kwargs: dict[str, Any] | None,
    draw: Draw,
    evaluator: Evaluator,
    member: Callable[[int], Block],
    members: Callable[[int, int, int, set[int]], Block],
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {checks.describe(model)}")
    inputs, comparison, last = _Inputs(args, kwargs), _Comparison(model, draw), draw.members - 1
    evaluator.buffers.add(model)
    unchecked = set(map(id, draw.params))  # as if verified, so that the hooks see only one pass
    flags = {module: module.training for module in model.modules()}
    try:
        for module in flags:
            module.training = False  # dropout would differ by design
        if inputs.rows % draw.members == 0:
            count, rows = draw.members, inputs.rows // draw.members
            batch = functools.partial(inputs.each, lambda x, _: x)
            comparison.record(members(0, count, rows, unchecked), batch())
            for i in (0, last):
                own = inputs.each(lambda x, axis, i=i: x.narrow(axis, i * rows, rows))  # type: ignore[misc]
                comparison.compare(member(i), own, i, i, count)
        else:
            count, rows = 2, inputs.rows
            batch = functools.partial(inputs.each, lambda x, axis: torch.cat([x, x], axis))
            for i, start in ((0, 0), (last, last - 1)):
                comparison.record(members(start, start + 2, rows, unchecked), batch())
                comparison.compare(member(i), inputs.each(lambda x, _: x), i, i - start, 2)
        # Rounding hides a small perturbation from the comparison, but not from this check.
        verified: set[int] = set()
        args, kwargs = batch()
        with members(0, count, rows, verified):
            model(*args, **kwargs)
        evaluator.verified |= verified
    finally:
        for module, training in flags.items():
            module.training = training
