"""Torch's layers for members(), on a batch in which each member has equally many rows of axis 0.

Each rule takes the batch's `Rows`, and then a torch function with its arguments. It returns None
where it does not apply.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx import kernels
from zogx._utils.torch_private import is_plain_forward, pytree
from zogx.population.interception import Interceptor, Reader, Source, Weight, first_of, replaced

Operand = Tensor | Weight
State = list[Tensor]  # a recurrent layer's output, and for an LSTM its cell too

# The layer kernel is quicker than bmm up to these sizes for each member. The number of members
# plays no part, so that a member's result does not depend on the ranks.
_MOST_ROWS = 16
_MOST_WEIGHTS = 128 * 128
_MOST_REPEATED = 1 << 14  # elements of a vector that is kept with a copy for each row
_STRIDED, _FLOAT = torch.strided, torch.float32


class UnsuitedError(Exception):
    """Says why a function cannot run by rows."""


class Rows(Reader):
    """The layout of a batch: how many members it holds, and how many rows in all."""

    def __init__(self, interceptor: Interceptor, members: int, rows: int) -> None:
        super().__init__(interceptor)
        self.members = members
        self.total = members * rows

    def for_kernels(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Returns the checked input if it is dense, has this dtype, and needs no derivative."""
        if type(x) is not Tensor or x.dtype is not dtype or x.layout is not _STRIDED:
            return None
        shape = x.shape
        x = self.checked(x, 1) if len(shape) < 2 or shape[0] % self.total else x
        return x if is_plain_forward() else None

    def checked(self, x: Tensor, inner_axes: int) -> Tensor:
        """Returns the input with a shared row expanded. Raises if axis 0 cannot be the rows."""
        shape = x.shape
        if len(shape) > inner_axes and shape[0] % self.total == 0:
            return x
        if len(shape) > inner_axes and shape[0] == 1:
            return x.expand(self.total, *shape[1:])
        raise UnsuitedError(
            f"its input has shape {list(shape)}, whose first axis cannot be the {self.total} rows"
            f" of {self.members} members. Give each input all the rows on axis 0, or one shared row"
        )

    def split(self, x: Tensor, inner_axes: int = 0) -> Tensor:
        """Views the input as [member, its rows, ...]."""
        x = self.checked(x, inner_axes)
        shape = x.shape
        return x.view(self.members, shape[0] // self.members, *shape[1:])

    def vectors(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the input as [member, vector, element], and its shape without the last axis."""
        x = self.checked(x, 1)
        *shape, width = x.shape
        return x.reshape(self.members, math.prod(shape) // self.members, width), shape

    def indices(self, x: Tensor) -> tuple[Tensor, torch.Size]:
        """Returns the input as [member, index], and its shape."""
        x = self.checked(x, 0)
        return x.reshape(self.members, x.numel() // self.members), x.shape

    def weight_of(self, stacked: Tensor) -> RowsWeight:
        return Kept(self, stacked[0], lambda: stacked)

    def linear(self, x: Tensor, weight: Operand, bias: Operand | None) -> Tensor:
        if isinstance(weight, RowsWeight):
            return weight.linear(x, bias)
        assert isinstance(weight, Tensor)
        if isinstance(bias, Weight):
            return bias.add_to(F.linear(x, weight))
        return F.linear(x, weight, bias)


class RowsWeight(Weight):
    """A weight with a whole value for each member, so that its products are batched ones."""

    reader: Rows

    def stacked(self) -> Tensor:
        """Returns the members' values along a new axis 0."""
        raise NotImplementedError

    def value(self) -> NoReturn:
        raise RuntimeError(
            "inside members() a parameter has a value for each member, and cannot be read as one"
            " tensor; use population.member() or population.stack()"
        )

    def aligned(self, ndim: int, trailing: int = 0) -> Tensor:
        """Views the members' values to broadcast with an input of `ndim` axes after `split`.

        The parameter's axes come before the input's last `trailing` ones.
        """
        shape = self.base.shape
        leading = ndim - trailing - len(shape)
        if leading < 0 or (leading == 0 and shape[0] != 1):
            raise UnsuitedError(
                f"a parameter of shape {list(shape)} meets an input of {ndim} axes, which leaves no"
                " axis for the rows"
            )
        return self.stacked().view(self.reader.members, *[1] * leading, *shape, *[1] * trailing)

    def by_parts(self, compute: Callable[[slice, Tensor], Tensor]) -> Tensor:
        """Calls `compute(members, their values)` on chunks of members, and joins the results."""
        return compute(slice(None), self.stacked())

    def linear(self, x: Tensor, bias: Operand | None) -> Tensor:
        x, shape = self.reader.vectors(x)
        out = self._product(x, bias.aligned(2) if isinstance(bias, RowsWeight) else bias)
        return out.view(*shape, out.shape[2])

    def _product(self, x: Tensor, bias: Any) -> Tensor:
        out = self.by_parts(lambda part, matrices: torch.bmm(x[part], matrices.mT))
        return out if bias is None else out.add_(bias)

    def lookup(self, indices: Tensor) -> Tensor:
        indices, shape = self.reader.indices(indices)
        places = indices.long().unsqueeze(2).expand(-1, -1, self.base.shape[1])
        out = self.by_parts(lambda part, tables: tables.gather(1, places[part]))
        return out.view(*shape, out.shape[2])

    def add_to(self, x: Tensor) -> Tensor:
        return (self.reader.split(x) + self.aligned(x.ndim)).flatten(0, 1).to(x.dtype)

    def transposed(self) -> Weight:
        return self.reader.weight_of(self.stacked().mT)


class Kept(RowsWeight):
    """A weight whose members' values are kept. It caches its views, for a rollout's steps."""

    def __init__(
        self, reader: Rows, base: Tensor, draw: Callable[[], Tensor], source: Source | None = None
    ) -> None:
        self.reader, self.base, self._draw, self.source = reader, base, draw, source
        self._aligned: dict[tuple[int, int], Tensor] = {}
        self._transposed: Weight | None = None
        self.results: dict[Any, tuple[list[Any], Any]] = {}  # by function, with its other arguments

    @functools.cached_property
    def _stacked(self) -> Tensor:
        return self._draw()

    def stacked(self) -> Tensor:
        return self._stacked

    def transposed(self) -> Weight:
        self._transposed = self._transposed or super().transposed()
        return self._transposed

    def aligned(self, ndim: int, trailing: int = 0) -> Tensor:
        if (view := self._aligned.get((ndim, trailing))) is None:
            view = self._aligned[ndim, trailing] = super().aligned(ndim, trailing)
        return view

    @functools.cached_property
    def vector_shape(self) -> tuple[int, ...] | None:
        """Its shape, if it is a vector in float32."""
        return self.base.shape if self.base.ndim == 1 and self.base.dtype is _FLOAT else None

    def by_row(self, ndim: int) -> Tensor | None:
        """Returns a vector's value for each row, to broadcast with a batch, if that is small."""
        if (view := self._aligned.get((ndim, -1))) is None:
            members, rows = self.reader.members, self.reader.total // self.reader.members
            if rows > 1 and rows * self._stacked.numel() > _MOST_REPEATED:
                return None
            view = self._stacked.view(members, *[1] * (ndim - 2), *self.base.shape)
            view = self._aligned[ndim, -1] = view.repeat_interleave(rows, 0) if rows > 1 else view
        return view

    @functools.cached_property
    def _for_kernel(self) -> tuple[Tensor, int]:
        """The matrices as the layer kernel takes them, and the largest input that suits it."""
        members, outputs, inputs = self._stacked.shape
        if inputs * outputs > _MOST_WEIGHTS or self.base.dtype != torch.float32:
            return self._stacked, -1
        # The kernel wants the longer axis contiguous, and in a square matrix the outputs'.
        is_wide = outputs >= inputs
        laid_out = self._stacked.mT.contiguous() if is_wide else self._stacked.contiguous().mT
        return laid_out, members * _MOST_ROWS * inputs

    def linear(self, x: Tensor, bias: Operand | None) -> Tensor:
        if (given := self.reader.for_kernels(x, _FLOAT)) is not None:
            matrices, largest = self._for_kernel
            if given.numel() <= largest:
                if bias is not None:
                    bias = bias.aligned(2) if isinstance(bias, RowsWeight) else bias.view(1, 1, -1)  # type: ignore[union-attr]
                return kernels.layer(given, matrices, bias)
        return super().linear(x, bias)

    def _product(self, x: Tensor, bias: Any) -> Tensor:
        columns = self._stacked.mT
        return torch.bmm(x, columns) if bias is None else torch.baddbmm(bias, x, columns)


def derived(rows: Rows, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies a function of parameters alone, such as a view or `exp`, and returns a weight."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    is_cast = func in (Tensor.to, Tensor.type_as)  # these take only another tensor's dtype
    if not is_cast and any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        return None
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, RowsWeight)]

    def of_one_member(*values: Tensor) -> Any:
        value_at = dict(zip(places, values))
        args, kwargs = spec.unflatten([value_at.get(i, leaf) for i, leaf in enumerate(leaves)])
        return func(*args, **kwargs)

    results = torch.vmap(of_one_member)(*(leaves[i].stacked() for i in places))
    return pytree.tree_map(lambda stacked: rows.weight_of(stacked).stand_in(), results)


def elementwise(rows: Rows, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes an elementwise function. The tensors with the most axes are taken to have rows."""
    if len(args) == 2 and not kwargs:  # a short way for a norm's scale, which every layer has
        x, weight = args if (is_first := type(args[0]) is Tensor) else args[::-1]
        is_pair = type(x) is Tensor and type(weight) is Kept and weight.base.ndim == 1 < x.ndim
        if is_pair and x.shape[0] == rows.total and (view := weight.by_row(x.ndim)) is not None:
            return func(x, view) if is_first else func(view, x)
    values = (*args, *kwargs.values()) if kwargs else args
    ndim = max([x.ndim for x in values if isinstance(x, Tensor)], default=0)
    if not ndim:
        return _of_weights_alone(rows, func, args, kwargs)

    def arranged(x: Any) -> Any:
        if not isinstance(x, RowsWeight):
            return rows.split(x) if isinstance(x, Tensor) and x.ndim == ndim else x
        if x.base.ndim:
            return x.aligned(ndim)
        # A scalar takes the input's dtype, which with the members' axis it would not do by itself.
        others = (y for y in values if isinstance(y, Tensor) and y.ndim and y.is_floating_point())
        return x.aligned(ndim).to(next(others, x.base).dtype)

    result = func(*map(arranged, args), **{name: arranged(x) for name, x in kwargs.items()})
    if isinstance(result, Tensor):
        return result.flatten(0, 1)
    return tuple(x.flatten(0, 1) for x in result)


def _of_weights_alone(rows: Rows, func: Any, args: Any, kwargs: Any) -> Any:
    """Calls `derived`, and caches the last result: a rollout repeats `log_std.exp()` each step."""
    weight, *others = args or [None]
    is_plain = not kwargs and all(isinstance(x, (Kept, float)) for x in others)
    if not (isinstance(weight, Kept) and is_plain):
        return derived(rows, func, *args, **kwargs)
    if func not in weight.results or weight.results[func][0] != others:
        weight.results[func] = others, derived(rows, func, *args)
    return weight.results[func][1]


def in_place(rows: Rows, func: Any, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if isinstance(input, Weight):
        raise UnsuitedError("it would write to a parameter")
    if rows.checked(input, 0) is not input:
        raise UnsuitedError("it would write each member's values into one shared row")
    others, kwargs = replaced(RowsWeight, lambda x: x.aligned(input.ndim), args, kwargs)
    func(rows.split(input), *others, **kwargs)
    return input


def expand(rows: Rows, func: Any, weight: RowsWeight, *sizes: Any, **kwargs: Any) -> Any:
    """Expands a class token or a first state over the rows, which gives a plain tensor."""
    before = weight.base.shape
    shape = func(weight.base, *sizes, **kwargs).shape
    keeps_first_axis = len(shape) == len(before) and shape[:1] == before[:1]
    if not shape or (keeps_first_axis and shape[0] != 1):
        return derived(rows, func, weight, *sizes, **kwargs)
    like = rows.split(weight.base.new_empty(()).expand(shape))
    # This is always a copy, so that a write to the state cannot change the members' weights.
    repeated = weight.aligned(len(shape)).expand_as(like)
    return repeated.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def repeat(rows: Rows, func: Any, weight: RowsWeight, *sizes: Any) -> Any:
    """Computes a `repeat` that repeats only axes of length one, and so equals `expand`."""
    shape = func(weight.base.to("meta"), *sizes).shape
    grows_only_ones = all(old in (1, new) for old, new in zip(weight.base.shape[::-1], shape[::-1]))
    return expand(rows, Tensor.expand, weight, shape) if grows_only_ones else None


def expand_as(rows: Rows, _: Any, weight: RowsWeight, other: Operand) -> Any:
    shape = (other.base if isinstance(other, Weight) else other).shape
    return expand(rows, Tensor.expand, weight, shape)


def linear(rows: Rows, _: Any, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """Computes `F.linear` with a frozen matrix and a trained bias, or with a trained vector."""
    if isinstance(input, Weight):
        return None
    if isinstance(weight, Tensor):
        return rows.linear(input, weight, bias)
    return matmul(rows, None, input, weight) if bias is None else None


def addmm(rows: Rows, _: Any, input: Any, mat1: Any, mat2: Any, **scales: Any) -> Tensor | None:
    """Computes `input + mat1 @ mat2`, where only the added tensor is trained."""
    return None if scales or first_of(Weight, (mat1, mat2)) else input.add_to(mat1 @ mat2)


def matmul(rows: Rows, _: Any, input: Any = None, other: Any = None, **options: Any) -> Any:
    """Computes `input @ other`, where the second operand is a trained vector."""
    if options or not isinstance(input, Tensor) or other.base.ndim != 1:
        return None
    return rows.weight_of(other.stacked().unsqueeze(1)).linear(input, None).squeeze(-1)


def _affine(rows: Rows, x: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    """Computes `x * weight + bias`, whose axes come before the input's last `trailing` ones."""
    split = rows.split(x)
    scale, shift = _aligned(weight, x.ndim, trailing), _aligned(bias, x.ndim, trailing)
    if scale is None or shift is None:
        out = split + shift if scale is None else split * scale
    else:
        out = torch.addcmul(shift, split, scale)
    return out.flatten(0, 1) if out.dtype == x.dtype else out.flatten(0, 1).to(x.dtype)


def _aligned(value: Any, ndim: int, trailing: int) -> Any:
    if isinstance(value, RowsWeight):
        return value.aligned(ndim, trailing)
    return value if value is None else value.view(*value.shape, *[1] * trailing)


def layer_norm(
    rows: Rows,
    _: Any,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:
    if isinstance(input, Weight):
        return None
    if (out := _by_norm_kernel(rows, input, normalized_shape, weight, bias, True, eps)) is not None:
        return out
    return _affine(rows, torch.layer_norm(input, normalized_shape, None, None, eps), weight, bias)


def _by_norm_kernel(rows: Rows, x: Any, shape: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """Computes a norm over the last axis in float32, if all of its weights are trained and kept."""
    if type(weight) is not Kept or not (bias is None or type(bias) is Kept):
        return None
    shapes = weight.vector_shape, (bias or weight).vector_shape, x.shape[-1:]
    if shapes != (shape, shape, shape) or x.ndim < 2:
        return None
    x = rows.for_kernels(x, _FLOAT)
    return x if x is None else kernels.norm(x, weight.stacked(), bias and bias.stacked(), *options)


def rms_norm(
    rows: Rows, _: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Tensor | None:
    if isinstance(input, Weight):
        return None
    options = False, torch.finfo(_FLOAT).eps if eps is None else eps
    if (out := _by_norm_kernel(rows, input, normalized_shape, weight, None, *options)) is not None:
        return out
    return _affine(rows, torch.rms_norm(input, normalized_shape, None, eps), weight, None)


def channel_norm(
    rows: Rows, func: Any, input: Any, *args: Any, weight: Any, bias: Any, **options: Any
) -> Tensor | None:
    if first_of(Weight, (input, *args, *options.values())):
        return None
    if options.get("training"):
        normalized = _batch_norm_of_each_member(rows, input, *args, **options)
    else:
        normalized = func(input, *args, **options)
    if weight is None and bias is None:
        return normalized
    return _affine(rows, normalized, weight, bias, input.ndim - 2)


def _batch_norm_of_each_member(rows: Rows, x: Tensor, *running: Any, **options: Any) -> Tensor:
    """Normalises each member's rows by those rows alone. Running statistics get their mean."""
    side_by_side = rows.split(x, 1).transpose(0, 1).flatten(1, 2)  # the members as more channels
    copies: list[Any] = [None if stat is None else stat.repeat(rows.members) for stat in running]
    out = F.batch_norm(side_by_side, *copies, **options)
    for stat, moved in zip(running, copies):
        if moved is not None:
            stat.copy_(moved.view(rows.members, -1).mean(0))
    return out.unflatten(1, (rows.members, -1)).transpose(0, 1).flatten(0, 1).contiguous()


def prelu(rows: Rows, _: Any, input: Any, weight: Any) -> Tensor | None:
    if isinstance(input, Weight):
        return None
    negative = _affine(rows, input, weight, None, max(input.ndim - 2, 0))
    return torch.where(input > 0, input, negative)


def convolution(
    rows: Rows, func: Any, input: Any, weight: Any, bias: Any = None, *args: Any, **options: Any
) -> Tensor | None:
    """Computes all members' convolutions as one grouped convolution, with a group for each."""
    if isinstance(input, Weight):
        return None
    base = weight.base if isinstance(weight, Weight) else weight
    split = rows.split(input, base.ndim - 1)
    if not isinstance(weight, RowsWeight):
        return _affine(rows, func(input, base, None, *args, **options), None, bias, base.ndim - 2)
    last = ("output_padding", "groups", "dilation")
    names = "stride", "padding", *(last if "transpose" in func.__name__ else ("dilation", "groups"))
    options |= dict(zip(names, args))
    groups = options.pop("groups", 1)

    def convolve(part: slice, filters: Tensor) -> Tensor:
        x = split[part].transpose(0, 1).flatten(1, 2)
        out = func(x, filters.flatten(0, 1), groups=groups * len(filters), **options)
        return out.unflatten(1, (len(filters), -1)).transpose(0, 1)

    out = weight.by_parts(convolve).flatten(0, 1).contiguous()
    return out if bias is None else _affine(rows, out, None, bias, base.ndim - 2)


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_state).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    reset, update, new = from_input.chunk(3, -1)
    old = from_state.chunk(3, -1)
    new = (new + (reset + old[0]).sigmoid() * old[2]).tanh()
    return [new + (update + old[1]).sigmoid() * (state[0] - new)]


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
    """Computes one step of a recurrent cell."""
    if first_of(Weight, (x, hx)):
        return None
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    state = CELLS[func](rows.linear(x, w_ih, b_ih), rows.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def recurrent(rows: Rows, func: Any, x: Any, hx: Any, params: Any, *options: Any) -> Any:
    """Computes a recurrent network step by step, for each of its layers and directions."""
    if isinstance(hx, Tensor) and not hx.is_floating_point():
        raise UnsuitedError("a PackedSequence does not keep its rows in order. Pass a padded batch")
    if first_of(Weight, (x, hx)):
        return None
    axis = 0 if options[-1] else 1  # the batch axis; the last option is batch_first
    x = rows.checked(x.transpose(0, axis), 2).transpose(0, axis)
    return unrolled(rows.linear, func.__name__, x, hx, params, *options)


def unrolled(
    linear: Callable[..., Tensor], name: str, x: Tensor, hx: Any, params: Any, *options: Any
) -> Any:
    """Computes the recurrent network of this name step by step, with `linear` for its products."""
    has_biases, layers, dropout, training, both_ways, batch_first = options
    x = x if batch_first else x.transpose(0, 1)
    first = [hx] if isinstance(hx, Tensor) else hx
    ways = 2 if both_ways else 1
    finals = []
    size = len(params) // (layers * ways)

    def run(x: Tensor, number: int) -> Iterator[Tensor]:
        w_ih, w_hh, *rest = params[number * size : (number + 1) * size]
        b_ih, b_hh = rest[:2] if has_biases else (None, None)
        projection = rest[2:] if has_biases else rest
        state = [part[number] for part in first]
        for from_input in linear(x, w_ih, b_ih).unbind(1):
            state = _STEPS[name](from_input, linear(state[0], w_hh, b_hh), state)
            if projection:
                state[0] = linear(state[0], projection[0], None)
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

    Torch's function does the rest, and is given identity matrices as its projections.
    """
    inputs = args[:3]
    width, heads, packed, biases, *appended, zeros, dropout, out_w, out_b = args[3:]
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
