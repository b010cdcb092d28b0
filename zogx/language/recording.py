"""Runs a closure once, and records the layers' inputs and the error at the top of the stream.

The pass runs without gradients up to the top of the residual stream, and with them from there on.
A layer's input is kept only for a sample of the positions. A call of the model that the closure
makes under no_grad, as for a reference's scores, is a constant, as it is in backpropagation.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zogx._utils import checks, random_state, signals
from zogx.kernels import compute_dtype
from zogx.language import output_layer
from zogx.language.layers import Layer
from zogx.language.output_layer import Positions, Traced

_FP16_SCALE = 1024.0  # of the loss, or the errors of a large batch would underflow


class Top(NamedTuple):
    """Where the residual stream ends: at the input of this module, or at its output."""

    module: nn.Module
    is_input: bool

    def hooked(self, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """Passes the top of the stream through a function, until the hook is removed."""

        def changed(values: Any) -> Any:
            if isinstance(values, Tensor):
                return change(values)
            return type(values)((change(values[0]), *values[1:]))

        if self.is_input:
            return self.module.register_forward_pre_hook(lambda _, args: changed(args))
        return self.module.register_forward_hook(lambda _, __, output: changed(output))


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
        self._was_entered = False
        self._wants_gradient: bool | None = None  # of the call under way, and None between calls
        self.are_recorded: list[bool] = []  # for each of the last closure's calls of the model

    def record(self, closure: Callable[[], Any], hint: Tensor | None) -> tuple[Tensor, Sample]:
        """Returns the loss and a sample. The hint marks the positions that may have a loss.

        The closure runs again if the hint left out some that do, or the sample missed most.
        """
        generators = random_state.generators_for(self._layers[0].params)
        before = random_state.RandomState(generators)
        loss, sample, have_loss = self._record(closure, [hint])
        wanted = sum(min(int(mask.sum()), self._limit // len(have_loss)) for mask in have_loss)
        is_hinted = hint is not None and hint.numel() == len(have_loss[0])
        is_wrong = is_hinted and (have_loss[0] & ~hint.flatten().to(have_loss[0].device)).any()  # type: ignore[union-attr]
        if is_wrong or 2 * len(sample.errors) < wanted:
            del sample
            before.restore()
            loss, sample, _ = self._record(closure, have_loss)
        return loss, sample

    def _record(
        self, closure: Callable[[], Any], hints: Sequence[Tensor | None]
    ) -> tuple[Tensor, Sample, list[Tensor]]:
        """It takes a hint for each call of the model, and also returns the true ones."""
        self._calls, self._hints, self.are_recorded = [], hints, []
        self._was_entered, self._wants_gradient = False, None
        token = output_layer.current.set(None)
        try:
            with contextlib.ExitStack() as hooks, torch.enable_grad():
                self._attach(hooks)
                loss = signals.allow_interrupts(closure)
            errors = self._errors(loss)
        finally:
            output_layer.current.reset(token)
            calls, self._calls = self._calls, []
        parts = [self._sample(*pair, self._limit // len(calls)) for pair in zip(calls, errors)]
        have_loss = [call.positions.have_loss for call in calls]
        return output_layer.untraced(loss.detach()), Sample.joined(parts), have_loss

    def _attach(self, hooks: contextlib.ExitStack) -> None:
        for module in self._entries:  # since a closure may call the model again
            hooks.enter_context(module.register_forward_pre_hook(self._enter))
        for layer in self._layers:
            hook = functools.partial(self._after_layer, layer)
            hooks.enter_context(layer.module.register_forward_hook(hook, with_kwargs=True))
        hooks.enter_context(self._top.hooked(self._at_top))

    def _enter(self, *_: Any) -> None:
        """Notes whether the closure wants this call's gradient, and turns gradients off."""
        self._was_entered = True
        self._wants_gradient = self._wants_gradient or torch.is_grad_enabled()
        torch.set_grad_enabled(False)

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
        if self._wants_gradient is None:
            if self._was_entered:
                raise _unsuited(layer, "does not run once in a call of the model")
            self._wants_gradient = torch.is_grad_enabled()
        if not self._wants_gradient:
            return
        x, y = (t.detach().reshape(-1, t.shape[-1]) for t in ((*args, *kwargs.values())[0], output))
        if not self._calls or self._calls[-1].top is not None:
            self._begin_call(len(x), x.device)
        call = self._calls[-1]
        if layer in call.seen or len(x) != call.positions.count:
            raise _unsuited(layer, "does not run once on all the positions")
        kept = call.positions.kept.to(x.device)
        call.seen[layer] = x[kept], y[kept].to(compute_dtype(y)).square().mean(1)

    def _at_top(self, stream: Tensor) -> Tensor:
        wants_gradient, self._wants_gradient = self._wants_gradient, None
        self.are_recorded.append(bool(wants_gradient))
        if wants_gradient is False:
            return stream.as_subclass(Traced)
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
        return call.top.clone().as_subclass(Traced)  # a copy, which the head may write to

    def _errors(self, loss: Any) -> Sequence[Tensor]:
        tops = [call.top for call in self._calls if call.top is not None]
        if not tops or len(tops) < len(self._calls):
            raise ValueError(
                "the closure has to run the model through its layers and its head, and not under"
                " no_grad or inference_mode"
            )
        if not isinstance(loss, (Tensor, float)) or getattr(loss, "numel", lambda: 1)() != 1:
            raise ValueError(
                f"the closure gave {checks.describe(loss)}; return one number, the loss"
            )
        if isinstance(loss, Tensor) and loss.requires_grad:
            if loss.itemsize < 4:
                raise ValueError(
                    f"the loss is in {loss.dtype}, too coarse to show a step's effect; compute it"
                    " from logits.float()"
                )
            with torch.enable_grad():
                scale = _FP16_SCALE if tops[0].dtype == torch.float16 else 1
                loss = output_layer.untraced(loss) * scale
            errors = torch.autograd.grad(loss, tops, allow_unused=True)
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
        rows = rows.to(errors.device)  # once, since an index on the host is copied at each use
        errors = errors[positions.kept[rows]].to(compute_dtype(errors))
        errors *= positions.have_loss.sum() / max(len(rows), 1)  # each stands for so many
        sizes, inputs = [], []
        for x, size in map(call.seen.pop, self._layers):
            own = rows.to(x.device)
            sizes.append(size[own].to(errors))
            inputs.append(x[own])
        return Sample(errors, torch.stack(sizes, 1), inputs)


def _unsuited(layer: Layer, what: str) -> ValueError:
    return ValueError(f"{layer.name} {what}; give layers= and head= that suit this model")
