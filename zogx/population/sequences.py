"""Recurrent layers and attention for members(), where each member has its own rows of the batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx.population.by_rows import Rows, RowsWeight, UnsuitedError
from zogx.population.stand_ins import Weight, first_of

State = list[Tensor]  # the output, and for an LSTM the cell too


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_state).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (reset, keep, new), old = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (new + (reset + old[0]).sigmoid() * old[2]).tanh()
    return [new + (keep + old[1]).sigmoid() * (state[0] - new)]


_STEPS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, _: [(from_input + from_state).tanh()],
    "rnn_relu": lambda from_input, from_state, _: [(from_input + from_state).relu()],
}
CELLS = {getattr(torch, f"{name}_cell"): step for name, step in _STEPS.items()}


def cell(
    rows: Rows, func: Any, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """One step of a recurrent cell."""
    if first_of(Weight, (x, hx)):
        return None
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    state = CELLS[func](rows.linear(x, w_ih, b_ih), rows.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def recurrent(rows: Rows, func: Any, x: Any, hx: Any, params: Any, *options: Any) -> Any:
    if isinstance(hx, Tensor) and not hx.is_floating_point():
        raise UnsuitedError("a PackedSequence does not keep its rows in order. Pass a padded batch")
    if first_of(Weight, (x, hx)):
        return None
    has_biases, layers, dropout, training, both_ways, batch_first = options
    x = rows.checked(x if batch_first else x.transpose(0, 1), 2)
    first = [hx] if isinstance(hx, Tensor) else hx
    ways, finals = 1 + both_ways, []
    size = len(params) // (layers * ways)

    def run(x: Tensor, number: int) -> Iterator[Tensor]:
        w_ih, w_hh, *rest = params[number * size : (number + 1) * size]
        b_ih, b_hh = rest[:2] if has_biases else (None, None)
        projection = rest[2:] if has_biases else rest
        state = [part[number] for part in first]
        for from_input in rows.linear(x, w_ih, b_ih).unbind(1):
            state = _STEPS[func.__name__](from_input, rows.linear(state[0], w_hh, b_hh), state)
            if projection:
                state[0] = rows.linear(state[0], projection[0], None)
            yield state[0]
        finals.append(state)

    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        out = torch.stack(list(run(x, layer * ways)), 1)
        if both_ways:
            backward = torch.stack(list(run(x.flip(1), layer * ways + 1)), 1).flip(1)
            out = torch.cat([out, backward], 2)
        x = out
    return x if batch_first else x.transpose(0, 1).contiguous(), *map(torch.stack, zip(*finals))


def attention(rows: Rows, func: Any, *args: Any, **options: Any) -> Any:
    """Computes multi-head attention, with each member's projections for its own rows.

    Torch's own function does the rest, and is given identity matrices as its projections.
    """
    inputs, (width, heads, packed, biases, *appended, zeros, dropout, out_w, out_b) = (
        args[:3],
        args[3:],
    )
    if first_of(Weight, inputs):
        return None
    names = "q_proj_weight", "k_proj_weight", "v_proj_weight"
    matrices = [options[n] for n in names] if packed is None else [packed] * 3
    projected: dict[tuple[int, int], Tensor] = {}

    def project(i: int) -> Tensor:
        x, matrix = inputs[i], matrices[i]
        if (key := (id(x), id(matrix))) not in projected:
            x = rows.checked(x.transpose(0, 1) if x.ndim == 3 else x, 2)
            projected[key] = rows.linear(x, matrix, None)
        out = projected[key] if packed is None else projected[key].chunk(3, -1)[i]
        out = out if biases is None else _plus(out, _third(rows, biases, i))
        if i and appended[i - 1] is not None:
            out = torch.cat([out, _plus(torch.zeros_like(out[:, :1]), appended[i - 1])], 1)
        return out.transpose(0, 1)

    query, key, value = map(project, range(3))
    for name in ("key_padding_mask", "attn_mask"):
        if appended[0] is not None and options[name] is not None:
            options[name] = F.pad(options[name], (0, 1))
    identity = torch.eye(width, dtype=query.dtype, device=query.device)
    options |= {"use_separate_proj_weight": True, **dict.fromkeys(names, identity)}
    settings = width, heads, None, None, None, None, zeros, dropout, identity, None
    out, scores = func(query, key, value, *settings, **options)
    return rows.linear(out.transpose(0, 1), out_w, out_b).transpose(0, 1), scores


def _third(rows: Rows, vector: Any, i: int) -> Tensor | Weight:
    if isinstance(vector, RowsWeight):
        return rows.weight_of(vector.stacked().chunk(3, 1)[i])
    return vector.chunk(3)[i]


def _plus(x: Tensor, bias: Tensor | Weight) -> Tensor:
    return bias.add_to(x) if isinstance(bias, Weight) else x + bias.to(x.dtype)
