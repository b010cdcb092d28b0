"""The operators that become the graph's primitives directly. Each rule returns a result's twin."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree
from zogx.control.kernel import elementwise, indexing
from zogx.control.kernel.graph import (
    ALL_ROWS,
    Level,
    UnsupportedError,
    Value,
    arange,
    coded,
    codes_of,
    ids_of,
    kind_of,
)
from zogx.control.kernel.recording import NUMBERS
from zogx.control.kernel.twins import Twins


class Call(NamedTuple):
    """An operator that torch has just run. It `is_outermost` if the step itself has called it."""

    twins: Twins
    op: Any  # with all of its overloads
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor
    is_outermost: bool

    def operand(self, place: int, dtype: torch.dtype | None = None) -> Any:
        """Returns a tensor or a number as a value of a dtype, by default that of the result."""
        x, dtype = (*self.args, *self.kwargs.values())[place], dtype or self.result.dtype
        if type(x) in NUMBERS:
            return self.twins.number(x, dtype, place if self.is_outermost else None)
        return self.read(x, dtype) if isinstance(x, Tensor) else x

    def read(self, tensor: Tensor, dtype: torch.dtype) -> Value:
        kind_of(tensor.dtype)
        return self.twins.value(tensor).to(dtype)

    def literal(self, number: Any) -> Value:
        return self.twins.graph.literal(number, self.result.dtype)


def _elementwise(rule: elementwise.Rule, dtype: torch.dtype | None, call: Call) -> Value:
    count = len(call.args)
    operands = [call.operand(place, dtype) for place in range(count + len(call.kwargs))]
    return rule(*operands[:count], **dict(zip(call.kwargs, operands[count:])))


def _predicate(rule: elementwise.Rule, call: Call) -> Value:
    return _elementwise(rule, torch.result_type(call.args[0], call.args[-1]), call)


def _where(call: Call) -> Value:
    if len(call.args) == 1:
        raise UnsupportedError("has a size that depends on values; give it three arguments")
    return call.operand(1).where(call.operand(0, torch.bool), call.operand(2))


def _all_true(call: Call) -> Value:
    call.operand(0).require()
    return call.literal(True)


def _move(call: Call) -> Value:
    """Runs the operator on the codes, in float64, which has kernels for all and holds them."""

    def codes(x: Tensor) -> Tensor:
        return call.read(x, call.result.dtype).codes.double()

    args, gap = call.args, call.literal(0)
    if call.op is torch.ops.aten.constant_pad_nd and args[2:]:
        args, gap = args[:2], call.operand(2)
    moved = call.op(*pytree.tree_map_only(Tensor, codes, args), **call.kwargs)
    return gap.moved(moved.long().where(moved != 0, gap.codes))


def _fold(function: str, empty: int, call: Call) -> Value:
    x = call.operand(0, torch.bool if function in ("&", "|") else None)
    codes = x.codes.reshape(x.codes.shape or (1,))
    dims = call.args[1] if call.args[1:] else call.kwargs.get("dim")
    if dims == [] and function in ("&", "|"):  # for the other functions, that means all axes
        return x
    dims = [dims] if isinstance(dims, int) else list(dims or range(codes.ndim))
    codes = codes.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    return x.moved(x.moved(codes).fold(function, empty).codes.reshape(call.result.shape))


def _indices(call: Call, may_mask: bool) -> list[Any]:
    """Returns an index that is the same in each step as it is, and the twin of any other."""
    twins, given = call.twins, call.args[1]
    found: list[Any] = []
    for place, index in enumerate(given, 1):
        if index is None:
            found.append(None)
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        is_steady = is_mask or not twins.is_changed or twins.level(index) == Level.LITERAL
        if is_steady and twins.build_in(index):
            found += index.cpu().nonzero().unbind(1) if is_mask else [index.cpu()]
        elif is_mask and not (may_mask and place == len(given)):
            raise UnsupportedError("has a size that depends on a mask; use torch.where")
        else:
            found.append(call.read(index, torch.bool if is_mask else torch.int64))
    return found


def _index_put(call: Call) -> Value:
    x, indices, new = call.operand(0), _indices(call, True), call.operand(2)
    accumulate = any(call.args[3:4])
    if isinstance(last := indices[-1], Value) and last.dtype == torch.bool:
        return indexing.masked(last, indices, x, new, accumulate)
    sizes = [size for size, i in zip(x.codes.shape, indices) if isinstance(i, Value)]
    count = call.twins.literals(arange(math.prod(sizes))) if sizes else None
    return indexing.write(x, indices, new, accumulate, count)


def _draw(call: Call) -> Value:
    graph, (rows, *_, number, is_normal, size, _) = call.twins.graph, call.args
    detail = "normal" if is_normal else "uniform", number, rows is None
    codes = codes_of(graph.add("draw", "F", size, detail=detail, level=Level.STEP))
    owners = ALL_ROWS if rows is None else arange(len(rows))[:, None]
    return Value(graph, coded(ids_of(codes), owners), torch.float32)


Rule = Callable[[Call], Value]


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# Each of these is one number throughout.
FILLS = {
    **_named(
        "zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted"
        " new_empty_strided",
        lambda call: call.literal(0),
    ),
    **_named("ones ones_like new_ones", lambda call: call.literal(1)),
    **_named(
        "full full_like new_full fill scalar_tensor", lambda call: call.operand(len(call.args) - 1)
    ),
}

RULES: dict[str, Rule] = {
    **FILLS,
    **{
        name: functools.partial(_elementwise, rule, dtype)
        for rules, dtype in ((elementwise.ARITHMETIC, None), (elementwise.LOGIC, torch.bool))
        for name, rule in rules.items()
    },
    **{name: functools.partial(_predicate, rule) for name, rule in elementwise.PREDICATES.items()},
    **_named("clone to _to_copy contiguous lift_fresh", lambda call: call.operand(0)),
    "copy": lambda call: call.operand(1),
    "where": _where,
    "masked_fill": lambda call: call.operand(2).where(call.operand(1, torch.bool), call.operand(0)),
    torch_private.ALL_TRUE.overloadpacket.__name__: _all_true,
    # These only move elements about, and may put a number between them.
    **_named(
        "cat stack roll flip repeat tril triu diag_embed block_diag constant_pad_nd"
        " reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d"
        " replication_pad3d slice_scatter select_scatter diagonal_scatter",
        _move,
    ),
    "sum": functools.partial(_fold, "+", 0),
    "prod": functools.partial(_fold, "*", 1),
    "amax": functools.partial(_fold, "maximum", 0),
    "amin": functools.partial(_fold, "minimum", 0),
    "any": functools.partial(_fold, "|", 0),
    "all": functools.partial(_fold, "&", 1),
    "bmm": lambda call: indexing.product(call.operand(0), call.operand(1)),
    **_named(
        "index _unsafe_index", lambda call: indexing.look_up(call.operand(0), _indices(call, False))
    ),
    **_named("index_put _unsafe_index_put", _index_put),
    "draw": _draw,
}
