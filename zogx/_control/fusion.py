"""Compiles with Inductor, and fuses consecutive small linear layers into one zogx kernel call."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from zogx._base import torch_private
from zogx._kernels import layers

aten = torch.ops.aten
_VIEWS = aten.view.default, aten.reshape.default
_ACTIVATIONS = {aten.tanh.default: layers.TANH, aten.relu.default: layers.RELU}


def compiled(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    own_pass = torch_private.inductor_pass(rewrite, [Path(__file__), Path(layers.__file__)])
    options = {
        "post_grad_custom_post_pass": own_pass,
        "fallback_random": True,  # the draws of the eager path
        "size_asserts": False,  # the inputs are always the same tensors
    }
    return torch_private.compile_with_inductor(graph, inputs, options)


def rewrite(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.isnan.default:  # which Inductor does not vectorise
            node.target, node.args = aten.ne.Tensor, node.args * 2
        elif _does_nothing(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if layers.suits(_value(product.args[0]), _value(product.args[1])):
            _fuse(product)
    graph.eliminate_dead_code()


def _does_nothing(node: fx.Node) -> bool:
    """Returns whether a node of the graph gives its input unchanged.

    vmap's linear layer expands its input to its own shape, and multiplies its bias by 1.
    """
    if node.target is aten.mul.Scalar:
        if node.args[1] != 1 or not all(user.target in _VIEWS for user in node.users):
            return False
    elif node.target not in (aten.expand.default, *_VIEWS):
        return False
    before, after = _value(node.args[0]), _value(node)
    return (before.shape, before.dtype) == (after.shape, after.dtype) and all(
        size == 1 or a == b for size, a, b in zip(after.shape, before.stride(), after.stride())
    )


def _fuse(product: fx.Node) -> None:
    """Replaces a `bmm`, its bias and its activation by `layers.apply`, merged with one before."""
    last, bias, activation = product, None, layers.NONE
    if (user := _only_user(last)) and user.target is aten.add.Tensor and not user.kwargs:
        other = user.args[user.args[0] is last]
        if other is not last and _is_bias(_value(other), _value(product)):
            last, bias = user, other
    if (user := _only_user(last)) and user.target in _ACTIVATIONS:
        last, activation = user, _ACTIVATIONS[user.target]
    if not _value(last).is_contiguous():  # later views count on its layout
        return
    x: Any = product.args[0]
    run: list[Any] = [[product.args[1]], [bias], [activation]]
    if x.target is layers.apply and _only_user(x):
        x, *earlier = x.args
        run = [[*before, *own] for before, own in zip(earlier, run)]
    with product.graph.inserting_before(last):
        fused = product.graph.call_function(layers.apply, (x, *run))
    fused.meta["val"] = _value(last)
    last.replace_all_uses_with(fused)


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_bias(value: Any, product: Tensor) -> bool:
    if not isinstance(value, Tensor) or (value.ndim, value.dtype) != (3, product.dtype):
        return False
    return all(size in (1, own) for size, own in zip(value.shape, product.shape))
