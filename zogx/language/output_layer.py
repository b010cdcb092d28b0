"""Differentiates a language model's output layer and loss in the memory of their forward pass.

torch's own backward pass holds three tensors as large as the logits, where the forward pass holds
two, and multiplies all positions by the output layer though only a sample of them is needed. So the
top of the residual stream is handed on as a `Traced` tensor, which has its own two derivatives.
It also takes the usual losses in fp32.
"""

from __future__ import annotations

import contextvars
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zogx._utils import torch_private


class Positions:
    """The positions of one call of the model: all rows of the batch, end to end."""

    def __init__(self, count: int, kept: Tensor) -> None:
        self.count, self.kept = count, kept  # only the errors at those indices are needed
        self.have_loss = torch.zeros(count, dtype=torch.bool, device=kept.device)


current: contextvars.ContextVar[Positions | None] = contextvars.ContextVar("zogx", default=None)


class _Linear(torch.autograd.Function):
    """A linear layer whose derivative is that of the kept positions, and 0 at the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, positions: Positions) -> Tensor:
        ctx.weight, ctx.positions, ctx.shape = weight, positions, x.shape
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, positions = ctx.weight, ctx.positions
        grad, kept = grad.reshape(positions.count, -1), positions.kept.to(grad.device)
        low, high = grad.amin(1), grad.amax(1)
        have_loss = (low != 0) | (high != 0)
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
        ctx.counts, ctx.is_mean = target != ignored, reduction == "mean"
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
    positions = current.get()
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


_OWN_DERIVATIVES: dict[Any, Any] = {F.linear: _linear, F.cross_entropy: _cross_entropy}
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
            return func(untraced(args[0]), *args[1:])
        if func in _OWN_DERIVATIVES and current.get() and torch.is_grad_enabled():
            with torch_private.without_subclass_functions():
                if (result := _OWN_DERIVATIVES[func](*args, **(kwargs or {}))) is not None:
                    return result.as_subclass(Traced)
        if not all(issubclass(cls, kind) for kind in types):  # as with a quantised output layer
            plain = torch_private.pytree.tree_map_only(Traced, untraced, (args, kwargs or {}))
            return func(*plain[0], **plain[1])
        return super().__torch_function__(func, types, args, kwargs)


def untraced(tensor: Tensor) -> Tensor:
    with torch_private.without_subclass_functions():
        return tensor.as_subclass(Tensor)
