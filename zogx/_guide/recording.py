"""Runs a closure once, and records the layers' inputs and the error at the top of the stream.

The pass runs without gradients up to the top of the residual stream, and with them from there on.
A layer's input is kept only for a sample of the positions.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx._base import checks, interrupts, random_state
from zogx._guide import output_layer
from zogx._guide.layers import Layer
from zogx._guide.output_layer import Positions, Traced
from zogx._kernels.operators import compute_dtype

_FP16_SCALE = 1024.0  # of the loss, or the errors of a large batch would underflow


class Top(NamedTuple):
    """Where the residual stream ends: at the input of this module, or at its output."""

    module: nn.Module
    is_input: bool


class Sample(NamedTuple):
    """What is known of some positions that have a loss. Each tensor has a row for each of them."""

    errors: Tensor  # the loss's gradient at the top of the stream
    sizes: Tensor  # for each layer, the mean square of its output
    inputs: list[Tensor]  # for each layer

    @classmethod
    def joined(cls, parts: list[Sample]) -> Sample:
        """Joins the parts. It takes their inputs from them, so that none exists twice for long."""
        inputs = [torch.cat([p.inputs.pop() for p in parts]) for _ in range(len(parts[0].inputs))]
        errors, sizes = (torch.cat([part[i] for part in parts]) for i in range(2))  # type: ignore[misc]
        return cls(errors, sizes, inputs[::-1])


class _Call:
    """One call of the model."""

    def __init__(self, positions: Positions) -> None:
        self.positions = positions
        self.seen: dict[Layer, tuple[Tensor, Tensor]] = {}  # the kept inputs, and the outputs' size
        self.top: Tensor | None = None


class Recorder:
    """Records samples of up to `limit` positions, which `generator` picks."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        top: Top,
        limit: int,
        generator: torch.Generator,
    ) -> None:
        self._layers, self._top, self._limit, self._generator = layers, top, limit, generator
        self._entries = [model, *(m for m in model.modules() if isinstance(m, nn.Embedding))]
        self._calls: list[_Call] = []
        self._hints: Sequence[Tensor | None] = ()

    def record(self, closure: Callable[[], Any], hint: Tensor | None) -> tuple[Tensor, Sample]:
        """Returns the loss and a sample. The hint marks the positions that may have a loss.

        If the sample has missed most of those that do, the closure runs a second time.
        """
        generators = random_state.generators_for(self._layers[0].params)
        before = random_state.RandomState(generators)
        loss, sample, have_loss = self._record(closure, [hint])
        wanted = sum(min(int(mask.sum()), self._limit // len(have_loss)) for mask in have_loss)
        if 2 * len(sample.errors) < wanted:
            del sample
            before.restore()
            loss, sample, _ = self._record(closure, have_loss)
        return loss, sample

    def _record(
        self, closure: Callable[[], Any], hints: Sequence[Tensor | None]
    ) -> tuple[Tensor, Sample, list[Tensor]]:
        """It takes a hint for each call of the model, and also returns the true ones."""
        self._calls, self._hints = [], hints
        token = output_layer.current.set(None)
        try:
            with contextlib.ExitStack() as hooks, torch.no_grad():
                self._attach(hooks)
                loss = interrupts.allow_interrupts(closure)
            errors = self._errors(loss)
        finally:
            output_layer.current.reset(token)
            calls, self._calls = self._calls, []
        parts = [self._sample(*pair, self._limit // len(calls)) for pair in zip(calls, errors)]
        have_loss = [call.positions.have_loss for call in calls]
        return output_layer.untraced(loss.detach()), Sample.joined(parts), have_loss

    def _attach(self, hooks: contextlib.ExitStack) -> None:
        for module in self._entries:  # since a closure may call the model again
            hooks.enter_context(module.register_forward_pre_hook(_disable_gradients))
        for layer in self._layers:
            hook = functools.partial(self._after_layer, layer)
            hooks.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
        module, is_input = self._top
        if is_input:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: self._at_top(x)))
        else:
            hooks.enter_context(module.register_forward_hook(lambda _, __, y: self._at_top(y)))

    def _some(self, indices: Tensor, count: int) -> Tensor:
        if len(indices) <= count:
            return indices
        order = torch.randperm(len(indices), generator=self._generator, device="cpu")
        return indices[order[: max(count, 1)].sort().values]

    def _begin_call(self, count: int, device: torch.device) -> None:
        """Without a hint it keeps twice as many positions, since some will have no loss."""
        hint = self._hints[len(self._calls)] if len(self._calls) < len(self._hints) else None
        if hint is not None and hint.numel() == count:
            kept = self._some(hint.flatten().cpu().nonzero()[:, 0], self._limit)
        else:
            kept = self._some(torch.arange(count, device="cpu"), 2 * self._limit)
        self._calls.append(_Call(Positions(count, kept.to(device))))

    def _after_layer(self, layer: Layer, _: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        x, y = (t.detach().reshape(-1, t.shape[-1]) for t in ((*args, *kwargs.values())[0], output))
        if not self._calls or self._calls[-1].top is not None:
            self._begin_call(len(x), x.device)
        call = self._calls[-1]
        if layer in call.seen or len(x) != call.positions.count:
            raise _unsuited(layer, "does not run once on all the positions")
        kept = call.positions.kept.to(x.device)
        call.seen[layer] = x[kept], y[kept].to(compute_dtype(y)).square().mean(1)

    def _at_top(self, values: Any) -> Any:
        stream = values if isinstance(values, Tensor) else values[0]
        if not self._calls or self._calls[-1].top is not None:
            raise _unsuited(self._layers[0], "does not run before the head")
        call, shape = self._calls[-1], list(stream.shape)
        for layer in self._layers:
            if layer not in call.seen:
                raise _unsuited(layer, "does not run before the head")
            if (call.positions.count, layer.width) != (math.prod(shape[:-1]), shape[-1]):
                raise _unsuited(layer, f"has another shape than the residual stream's {shape}")
        torch.set_grad_enabled(True)
        output_layer.current.set(call.positions)
        call.top = stream.detach().requires_grad_()
        traced = call.top.clone().as_subclass(Traced)  # a copy, which the head may write to
        return traced if isinstance(values, Tensor) else type(values)((traced, *values[1:]))

    def _errors(self, loss: Any) -> Sequence[Tensor]:
        tops = [call.top for call in self._calls if call.top is not None]
        if not tops or len(tops) < len(self._calls):
            raise ValueError("the closure has to run the model through its layers and its head")
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(
                f"the closure's loss is {checks.describe(loss)}; reduce it to one number"
            )
        if isinstance(loss, Tensor) and loss.requires_grad:
            with torch.enable_grad():
                loss = output_layer.untraced(loss)
            scale = torch.full_like(loss, _FP16_SCALE if tops[0].dtype == torch.float16 else 1)
            errors = torch.autograd.grad(loss, tops, scale, allow_unused=True)
            if any(error is not None for error in errors):
                return [torch.zeros_like(t) if e is None else e for t, e in zip(tops, errors)]
        raise ValueError(
            "the loss has no gradient at the top of the residual stream. Return a tensor that torch"
            " can differentiate, or use noise in the weights, as zogx.optim.SGD does."
        )

    def _sample(self, call: _Call, errors: Tensor, limit: int) -> Sample:
        positions = call.positions
        errors = errors.reshape(positions.count, -1).to(positions.kept.device)
        has_error = errors.any(1)
        positions.have_loss |= has_error
        positions.have_loss[positions.kept] = has_error[positions.kept]
        rows = self._some(has_error[positions.kept].cpu().nonzero()[:, 0], limit)
        errors = errors[positions.kept[rows]].to(compute_dtype(errors))
        sizes = torch.stack([call.seen[layer][1][rows].to(errors) for layer in self._layers], 1)
        return Sample(errors, sizes, [call.seen.pop(layer)[0][rows] for layer in self._layers])


def _disable_gradients(*_: Any) -> None:
    torch.set_grad_enabled(False)


def _unsuited(layer: Layer, what: str) -> ValueError:
    return ValueError(f"{layer.name} {what}; give layers= and head= that suit this model")
