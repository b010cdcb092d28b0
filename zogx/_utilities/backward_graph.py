"""Traces a function's backward pass into an FX graph that takes only the tensors it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten


class BackwardGraph(NamedTuple):
    input_mask: list[bool]
    output_mask: list[bool]
    graph: fx.GraphModule | None


def make_backward_graph(
    fn: Callable[..., Any],
    inputs: Sequence[Tensor],
    input_requires_grad: Sequence[bool],
    output_has_grad: Sequence[bool],
) -> BackwardGraph:
    """Traces the backward of ``fn`` from example tensors, without computing anything.

    The graph holds for the examples' shapes and dtypes, recomputes the intermediates that it needs
    from the inputs as ``fn`` got them, and writes to nothing. A function that draws random numbers
    or branches on data is refused.

    Args:
        fn: Takes the inputs by position, and returns a tensor or a sequence of them.
        inputs: Example tensors. Meta tensors will do.
        input_requires_grad: One flag for each input.
        output_has_grad: One flag for each output.

    Returns:
        ``input_mask`` has a flag for each input, then each output, then each output's gradient:
        true where the graph reads that value. ``output_mask`` has one for each input: true where
        it gets a gradient. ``graph`` maps the first selection to a tuple of the second, and is
        ``None`` if no gradient flows.

    Example:
        >>> backward = zogx.make_backward_graph(torch.exp, [torch.empty(2)], [True], [True])
        >>> backward.input_mask
        [False, True, True]
        >>> backward.graph(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 3.0]))
        (tensor([3., 6.]),)
    """
    from zogx._utilities.joint_trace import trace_joint  # torch's tracing takes a second to import

    if isinstance(inputs, Tensor) or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError("inputs must be a sequence of tensors; bind all else to fn beforehand")
    if len(input_requires_grad) != len(inputs):
        raise ValueError(
            f"input_requires_grad has {len(input_requires_grad)} flags; give one for each of the"
            f" {len(inputs)} inputs"
        )
    module, output_mask = trace_joint(fn, inputs, input_requires_grad, output_has_grad)
    if not any(output_mask):
        return BackwardGraph([False] * (len(inputs) + 2 * len(output_has_grad)), output_mask, None)

    graph = module.graph
    _simplify(graph)
    _take_outputs_as_inputs(graph, len(inputs), len(output_has_grad))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    _follow_the_device(graph, placeholders, list(output_has_grad))
    input_mask = [bool(node.users) for node in placeholders]
    for node in placeholders:
        if node.users:
            _make_contiguous(graph, node, after=placeholders[-1])
    for node in placeholders:
        if not node.users:
            graph.erase_node(node)
    return BackwardGraph(input_mask, output_mask, fx.GraphModule(module, graph, "Backward"))


def _simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if not hasattr(node.target, "overloadpacket"):
            continue
        name = node.target.overloadpacket.__name__
        if name in ("view", "_unsafe_view") and not isinstance(node.args[1], torch.dtype):
            node.target = aten.reshape.default  # an output's strides may not be the traced ones
        elif name == "clone" and not node.kwargs and node.args[0].op in ("placeholder", "get_attr"):
            node.replace_all_uses_with(node.args[0])  # nothing writes any more
        elif name.endswith("_like") or name.startswith("new_"):
            model = node.args[0].meta["val"]  # only its shape is needed, so it may be freed
            with graph.inserting_before(node):
                shape = list(model.shape) if name.endswith("_like") else []
                kind = {"dtype": model.dtype, "device": model.device}
                node.update_arg(0, graph.call_function(aten.empty.memory_format, (shape,), kind))


def _take_outputs_as_inputs(graph: fx.Graph, inputs: int, outputs: int) -> None:
    """Makes the function's outputs inputs of the graph, so that it need not recompute them.

    The signature changes from (inputs, gradients) -> (outputs, results) to
    (inputs, outputs, gradients) -> results.
    """
    nodes = list(graph.nodes)
    first_gradient, end = nodes[inputs], nodes[-1]
    for i in range(outputs):
        value = end.args[0][i]
        with graph.inserting_before(first_gradient):
            placeholder = graph.placeholder(f"output_{i}")
        if value.op == "call_function":
            value.replace_all_uses_with(placeholder)
    end.args = (tuple(end.args[0][outputs:]),)


def _make_contiguous(graph: fx.Graph, node: fx.Node, after: fx.Node) -> None:
    """Makes an input contiguous, since the kernels were chosen for contiguous examples."""
    with graph.inserting_after(after):
        dense = graph.call_method("contiguous", (node,))
    node.replace_all_uses_with(dense, lambda user: user is not dense)


def _follow_the_device(graph: fx.Graph, placeholders: list[fx.Node], has_grad: list[bool]) -> None:
    """Makes tensors that were traced on the meta device be created on the arguments' device."""
    creating = [node for node in graph.nodes if node.kwargs.get("device") == torch.device("meta")]
    if not creating:
        return
    fallback = placeholders[has_grad.index(True) - len(has_grad)]
    anchor = next((node for node in reversed(placeholders) if node.users), fallback)
    with graph.inserting_after(placeholders[-1]):
        device = graph.call_function(getattr, (anchor, "device"))
    for node in creating:
        node.update_kwarg("device", device)
