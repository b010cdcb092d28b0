"""Runs Guided's closure once, and records the layers' inputs and the error at the stream's top.

The pass runs without gradients up to the top of the residual stream, and with them from there on.
A layer's input is kept only for a sample of the positions. A call of the model that the closure
makes under no_grad, as for a reference's scores, is a constant, as it is in backpropagation.

torch's backward pass holds three tensors as large as the logits, where the forward pass holds two,
and multiplies all positions by the output layer though only the sample is needed. So the top of the
stream is handed on as a `Traced` tensor, which has leaner derivatives for the output layer and for
cross-entropy. It also computes the usual losses in fp32.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zogx import guards
from zogx._utils import checks, torch_private
from zogx.kernels import compute_dtype
from zogx.language.layers import Layer

_FP16_SCALE = 1024.0  # scales the loss, lest the errors of a large batch underflow


class Positions:
    """The positions of one call of the model: all rows of the batch, end to end."""

    def __init__(self, count: int, kept: Tensor) -> None:
        self.count = count
        self.kept = kept  # the indices of those whose errors are needed
        self.have_loss = torch.zeros(count, dtype=torch.bool, device=kept.device)


# The positions of the call that is being recorded.
_current: ContextVar[Positions | None] = ContextVar("zogx", default=None)


class _Linear(torch.autograd.Function):
    """A linear layer whose derivative is that of the kept positions, and 0 at the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, positions: Positions) -> Tensor:
        ctx.weight, ctx.positions, ctx.shape = weight, positions, x.shape
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, positions = ctx.weight, ctx.positions
        grad = grad.reshape(positions.count, -1)
        kept = positions.kept.to(grad.device)
        have_loss = (grad.amin(1) != 0) | (grad.amax(1) != 0)
        positions.have_loss |= have_loss.to(positions.kept.device)
        rows = kept[have_loss[kept]]
        out = weight.new_zeros(positions.count, weight.shape[1])
        out[rows] = (grad[rows].to(weight) @ weight).to(out)  # autocast may still be on
        return out.view(ctx.shape), None, None, None


class _CrossEntropy(torch.autograd.Function):
    """Cross-entropy whose gradient takes the memory of the log-probabilities."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
        ctx.logs, ctx.target = logits.log_softmax(1), target
        ctx.counts = target != ignored
        ctx.is_mean = reduction == "mean"
        return F.nll_loss(ctx.logs, target, ignore_index=ignored, reduction=reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.logs is None:
            raise ValueError(
                "the closure called backward(), which Guided does itself; leave it out"
            )
        out, ctx.logs = ctx.logs.exp_(), None
        scale = torch.where(ctx.counts, grad / ctx.counts.sum() if ctx.is_mean else grad, 0)
        places = (ctx.target * ctx.counts).unsqueeze(1)
        out.scatter_add_(1, places, out.new_full(places.shape, -1))
        return out.mul_(scale.unsqueeze(1)), None, None, None


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    positions = _current.get()
    is_plain = type(weight) is nn.Parameter and not isinstance(bias, Traced)
    if positions and is_plain and input.shape[:-1].numel() == positions.count and weight.ndim == 2:
        return _Linear.apply(input, weight.detach(), bias, positions)
    return None


def _cross_entropy(
    input: Any, target: Any, *, ignore_index: int, reduction: str, **options: Any
) -> Tensor | None:
    is_usual = input.ndim == 2 and target.dtype == torch.long
    smooths = options.pop("label_smoothing")
    if is_usual and not smooths and all(value is None for value in options.values()):
        return _CrossEntropy.apply(input, target, ignore_index, reduction)
    return None


_LEAN_DERIVATIVES: dict[Any, Any] = {F.linear: _linear, F.cross_entropy: _cross_entropy}
# A loss in a half type would round away the differences that the checks look for.
_LOSSES = {F.cross_entropy, F.nll_loss, F.mse_loss, F.binary_cross_entropy_with_logits, F.kl_div}


def _widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_half else value


class Traced(Tensor):
    """A tensor that has been computed from the top of the residual stream."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOSSES:
            args, kwargs = torch_private.pytree.tree_map(_widened, (args, kwargs))
        if func in (Tensor.detach, Tensor.__format__):  # so that what the user keeps is plain
            return func(_untraced(args[0]), *args[1:])
        if func in _LEAN_DERIVATIVES and _current.get() and torch.is_grad_enabled():
            with torch_private.without_subclass_functions():
                if (result := _LEAN_DERIVATIVES[func](*args, **(kwargs or {}))) is not None:
                    return result.as_subclass(Traced)
        if not all(issubclass(cls, other) for other in types):  # as with a quantised output layer
            plain = torch_private.pytree.tree_map_only(Traced, _untraced, (args, kwargs or {}))
            return func(*plain[0], **plain[1])
        return super().__torch_function__(func, types, args, kwargs)


def _untraced(tensor: Tensor) -> Tensor:
    with torch_private.without_subclass_functions():
        return tensor.as_subclass(Tensor)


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
        self._layers, self._top = layers, top
        self._limit, self._generator = limit, generator
        self._entries = [model, *(m for m in model.modules() if isinstance(m, nn.Embedding))]
        self._calls: list[_Call] = []
        self._hints: Sequence[Tensor | None] = ()
        self._was_entered = False
        self._wants_gradient: bool | None = None  # set during a call, and None between calls
        self.are_recorded: list[bool] = []  # for each of the last closure's calls of the model

    def record(self, closure: Callable[[], Any], hint: Tensor | None) -> tuple[Tensor, Sample]:
        """Returns the loss and a sample. The hint marks the positions that may have a loss.

        The closure runs again if the hint left out some that do, or the sample missed most.
        """
        generators = guards.generators_for(self._layers[0].params)
        before = guards.RandomState(generators)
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
        """Takes a hint for each call of the model. It also returns which positions had a loss."""
        self._calls, self.are_recorded = [], []
        self._hints = hints
        self._was_entered, self._wants_gradient = False, None
        token = _current.set(None)
        try:
            with contextlib.ExitStack() as hooks, torch.enable_grad():
                self._attach(hooks)
                with guards.signals_allowed():
                    loss = closure()
            errors = self._errors(loss)
        finally:
            _current.reset(token)
            calls, self._calls = self._calls, []
        parts = [self._sample(*pair, self._limit // len(calls)) for pair in zip(calls, errors)]
        have_loss = [call.positions.have_loss for call in calls]
        return _untraced(loss.detach()), Sample.joined(parts), have_loss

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
        """Returns a random sample of up to `count` indices, in order."""
        if len(indices) <= count:
            return indices
        order = torch.randperm(len(indices), generator=self._generator, device="cpu")
        return indices[order[: max(count, 1)].sort().values]

    def _begin_call(self, count: int, device: torch.device) -> None:
        """Picks the positions to keep: without a hint twice as many, as some will have no loss."""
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
        _current.set(call.positions)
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
                loss = _untraced(loss) * scale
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
        errors *= positions.have_loss.sum() / max(len(rows), 1)  # scale the sample up to all
        sizes, inputs = [], []
        for x, size in map(call.seen.pop, self._layers):
            indices = rows.to(x.device)
            sizes.append(size[indices].to(errors))
            inputs.append(x[indices])
        return Sample(errors, torch.stack(sizes, 1), inputs)


def _unsuited(layer: Layer, what: str) -> ValueError:
    return ValueError(f"{layer.name} {what}; give layers= and head= that suit this model")
