"""Traces a function's backward pass into an FX graph that takes only the tensors it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from zogx._utils import torch_private
from zogx._utils.torch_private import pytree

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
    if isinstance(inputs, Tensor) or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError("inputs must be a sequence of tensors; bind all else to fn beforehand")
    if len(input_requires_grad) != len(inputs):
        raise ValueError(
            f"input_requires_grad has {len(input_requires_grad)} flags; give one for each of the"
            f" {len(inputs)} inputs"
        )
    module, output_mask = _trace_joint(fn, inputs, input_requires_grad, output_has_grad)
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
        if node.users:  # the kernels were chosen for contiguous examples
            with graph.inserting_after(placeholders[-1]):
                dense = graph.call_method("contiguous", (node,))
            node.replace_all_uses_with(dense)
            dense.args = (node,)
        else:
            graph.erase_node(node)
    return BackwardGraph(input_mask, output_mask, fx.GraphModule(module, graph, "Backward"))


def _trace_joint(
    fn: Callable[..., Any],
    inputs: Sequence[Tensor],
    requires_grad: Sequence[bool],
    has_grad: Sequence[bool],
) -> tuple[fx.GraphModule, list[bool]]:
    """Traces the forward and backward pass of `fn` into one graph.

    Returns the graph, which maps (inputs, output gradients) to (outputs, input gradients), and for
    each input whether it gets a gradient.
    """
    devices = [x.device for x in inputs]
    try:
        try:
            return _trace(fn, inputs, devices, requires_grad, has_grad)
        except RuntimeError:
            if not any(x.is_meta for x in inputs):
                raise
        # The function may hold real tensors, such as parameters, which meta ones cannot meet.
        devices = [torch.device("cpu") if device.type == "meta" else device for device in devices]
        return _trace(fn, inputs, devices, requires_grad, has_grad)
    except torch_private.NEEDS_DATA as error:
        raise RuntimeError(
            f"fn branches on its data, or takes a shape from it ({error.func}), so no one graph is"
            " its backward; use torch.where or a mask instead"
        ) from error


class _CopyOnWrite(torch_private.DispatchMode):
    """Redirects writes to real tensors into copies.

    Fake mode alone would let some through, such as the increment of a counter.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        if type(first) in (Tensor, torch.nn.Parameter) and torch_private.written_arguments(func):
            self._copies.setdefault(first, first.clone())
        args = pytree.tree_map_only(Tensor, lambda x: self._copies.get(x, x), args)
        return func(*args, **(kwargs or {}))


def _outputs(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = pytree.tree_leaves(fn(*(x.clone() for x in inputs)))  # it may write to them
    if not all(isinstance(output, Tensor) for output in outputs):
        classes = ", ".join(type(output).__name__ for output in outputs)
        raise TypeError(f"fn must return tensors only, but returned {classes}")
    return outputs


def _trace(
    fn: Callable[..., Any],
    examples: Sequence[Tensor],
    devices: list[torch.device],
    requires_grad: Sequence[bool],
    has_grad: Sequence[bool],
) -> tuple[fx.GraphModule, list[bool]]:
    from torch.fx.experimental.proxy_tensor import make_fx  # the import takes a second

    count = len(examples)
    output_mask = [False] * count

    def joint(*values: Tensor) -> list[Tensor]:
        with _CopyOnWrite() as copy_on_write:
            outputs = _outputs(fn, values[:count])
        wanted = [i for i in range(count) if values[i].requires_grad]
        flowing = [i for i, y in enumerate(outputs) if has_grad[i] and y.requires_grad]
        if not wanted or not flowing:
            return outputs
        with copy_on_write:  # autograd has saved the real tensors, and not their copies
            gradients = torch.autograd.grad(
                [outputs[i] for i in flowing],
                [values[i] for i in wanted],
                [values[count + i] for i in flowing],
                allow_unused=True,
            )
        for i, gradient in zip(wanted, gradients):
            output_mask[i] = gradient is not None
        return outputs + [gradient for gradient in gradients if gradient is not None]

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),  # fake tensors have no values to check
        _without_cudnn(),
        torch_private.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        inputs = [torch.empty(x.shape, dtype=x.dtype, device=d) for x, d in zip(examples, devices)]
        for x, flag in zip(inputs, requires_grad):
            x.requires_grad_(bool(flag) and (x.is_floating_point() or x.is_complex()))
        with _CopyOnWrite():
            outputs = _outputs(fn, inputs)
        if len(has_grad) != len(outputs):
            raise ValueError(
                f"output_has_grad has {len(has_grad)} flags; give one for each of fn's"
                f" {len(outputs)} outputs"
            )
        values = inputs + [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
        batch_norm = torch_private.batch_norm_that_declares_its_writes
        module = make_fx(joint, {aten.native_batch_norm.default: batch_norm})(*values)
        _refuse_randomness(module)
        with torch.no_grad():
            pure = make_fx(_without_writes(module))(*(value.detach() for value in values))
    return pure, output_mask


def _without_writes(module: fx.GraphModule) -> Callable[..., Any]:
    """Passes the tensors that a graph holds as arguments, since functionalize sees no others."""

    def run(held: dict[str, Tensor], values: tuple[Tensor, ...]) -> Any:
        copies = {name: tensor.clone() for name, tensor in held.items()}
        return torch.func.functional_call(module, copies, values)

    names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
    held = {name: getattr(module, name) for name in names}
    return lambda *values: torch.func.functionalize(run)(held, values)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns cuDNN off if a GPU is in use, since its batch norm does not declare its writes.

    `cudnn.flags` would set every other flag too, and fails on some precisions.
    """
    turns_off = torch.cuda.is_initialized() and torch.backends.cudnn.enabled
    try:
        if turns_off:
            torch.backends.cudnn.enabled = False
        yield
    finally:
        if turns_off:
            torch.backends.cudnn.enabled = True


def _refuse_randomness(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            continue
        given = node.normalized_arguments(module, normalize_to_only_use_kwargs=True).kwargs
        switches = (given.get(name, 1) for name in ("dropout_p", "train", "training"))
        if not any(switch == 0 for switch in switches):
            raise RuntimeError(
                f"fn draws random numbers ({node.target}), which its backward could not draw again;"
                " pass them in as inputs"
            )


def _simplify(graph: fx.Graph) -> None:
    """Frees the graph from the traced strides, and from values that it does not really need."""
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
                like = {"dtype": model.dtype, "device": model.device}
                node.update_arg(0, graph.call_function(aten.empty.memory_format, (shape,), like))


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
