"""Rewrites of torch.nn's common layers.

torch hands some of them to other libraries, and its decompositions of the rest import sympy, which
takes longer than compiling a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from zogx.control.kernel.graph import UnsupportedError
from zogx.population.by_rows import CELLS

State = Sequence[Tensor]


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear((a[..., :, None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    axes = list(range(-len(shape), 0))
    x = x - x.mean(axes, True)
    x = x * ((x * x).mean(axes, True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = x - x.amax(dim, True)
    return x - x.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    most = x.amax(dim, True).nan_to_num(0, 0, 0)
    return (x - most).exp().sum(dim, True).log() + most


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.where(x * beta > threshold, (x * beta).exp().log1p() / beta)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gets zeros."""
    if dropout_p:
        raise UnsupportedError("has dropout")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).where(scores.amax(-1, True) != -math.inf, 0) @ value


def _cell(function: Any) -> Callable[..., State]:
    def cell(x: Tensor, state: State, *weights: Any) -> State:
        """Takes the weights of the input and of the hidden state, and then their biases, if any."""
        gates = linear(x, *weights[::2]), linear(state[0], *weights[1::2])
        return CELLS[function](*gates, list(state))

    return cell


_lstm_cell, _gru_cell = _cell(torch.lstm_cell), _cell(torch.gru_cell)


def _recurrent(cell: Callable[..., State]) -> Callable[..., State]:
    def run(x: Tensor, first: Any, params: State, *settings: Any) -> State:
        has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = settings
        if dropout and is_training:
            raise UnsupportedError("has dropout between its layers")
        first = [first] if isinstance(first, Tensor) else first
        directions, count = 1 + is_bidirectional, 2 + 2 * has_biases
        each = len(params) // (layers * directions)  # one more than `count` with a projection
        inputs, lasts = x.unbind(int(is_batch_first)), []
        for layer in range(layers):
            outputs = []
            for number, order in zip(range(layer * directions, (layer + 1) * directions), (1, -1)):
                weights, hidden = params[number * each : (number + 1) * each], []
                state: State = [part[number] for part in first]
                for step in inputs[::order]:
                    state = cell(step, state, *weights[:count])
                    state = [linear(state[0], weights[-1]), state[1]] if each > count else state
                    hidden.append(state[0])
                outputs.append(hidden[::order])
                lasts.append(state)
            inputs = tuple(torch.cat(parts, -1) for parts in zip(*outputs))
        return torch.stack(inputs, int(is_batch_first)), *map(torch.stack, zip(*lasts))

    return run


REWRITES: dict[str, Callable[..., Any]] = {
    "bilinear": _bilinear,
    "layer_norm": _layer_norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "leaky_relu": lambda x, negative_slope=0.01: x.where(x > 0, x * negative_slope),
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "scaled_dot_product_attention": _attention,
    "lstm_cell": _lstm_cell,
    "gru_cell": lambda x, hidden, *weights: _gru_cell(x, [hidden], *weights),
    "lstm.input": _recurrent(_lstm_cell),
    "gru.input": _recurrent(_gru_cell),
    "rnn_tanh.input": _recurrent(_cell(torch.rnn_tanh_cell)),
    "rnn_relu.input": _recurrent(_cell(torch.rnn_relu_cell)),
}
