"""Helpers over autograd: parameters and gradients as flat vectors, and gradients to train on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from zogx._utils import torch_private


def _tensors(name: str, values: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [values] if isinstance(values, Tensor) else list(values)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must hold tensors, but entry {index} is {tensor!r:.60}")
    return tensors


def _parameters(module: nn.Module) -> list[Tensor]:
    if not callable(getattr(module, "parameters", None)):
        raise TypeError(f"parameterized_fun must be a module, but is a {type(module).__name__}")
    return list(module.parameters())


def _join(tensors: list[Tensor]) -> Tensor:
    if len(tensors) > 1:
        return torch_private.join_dense(tensors)
    return tensors[0].reshape(-1).clone() if tensors else torch.empty(0)


def flatten(vecs: Iterable[Tensor]) -> Tensor:
    """Returns one differentiable 1-D copy of the tensors, each in row-major order.

    Example:
        >>> zogx.flatten([torch.tensor([[1, 2], [3, 4]]).t(), torch.tensor(5)])
        tensor([1, 3, 2, 4, 5])
    """
    return _join([tensor.to_dense() for tensor in _tensors("vecs", vecs)])


def flat_grad(
    functional_output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Tensor:
    """Returns the gradient of a scalar as one vector, laid out as :func:`get_flat_params` is.

    Unused and frozen inputs give zeros. An output without a graph is an error, and so are empty
    ``inputs``. ``create_graph`` implies ``retain_graph``.

    Example:
        >>> a, b = torch.tensor([1.0, 2.0], requires_grad=True), torch.ones(1)
        >>> zogx.flat_grad(a.square().sum(), [a, b])
        tensor([2., 4., 0.])
    """
    tensors = _tensors("inputs", inputs)
    if not isinstance(functional_output, Tensor):
        raise TypeError(f"functional_output must be a tensor, but is {functional_output!r:.60}")
    if functional_output.numel() != 1:
        raise RuntimeError(
            f"functional_output has shape {list(functional_output.shape)}; reduce it to a scalar"
        )
    if not tensors:
        raise ValueError(
            "inputs is empty; an iterator such as model.parameters() can be read only once, so make"
            " a new one, or keep a list()"
        )
    if not functional_output.requires_grad:
        raise RuntimeError(
            "functional_output has no graph. Compute it with gradients enabled, from tensors that"
            " require them. If it is made from another gradient, take that with create_graph=True."
        )
    trained = [t for t in tensors if t.requires_grad]
    by_id = {}
    if trained:
        keep = retain_graph or create_graph
        gradients = torch.autograd.grad(
            functional_output, trained, None, keep, create_graph, allow_unused=True
        )
        by_id = {id(t): g for t, g in zip(trained, gradients) if g is not None}
    return flatten(by_id[id(t)] if id(t) in by_id else torch.zeros_like(t) for t in tensors)


def get_flat_params(parameterized_fun: nn.Module) -> Tensor:
    """Returns a detached flat copy of a module's parameters, tied ones once.

    Example:
        >>> zogx.get_flat_params(torch.nn.Linear(3, 2)).shape
        torch.Size([8])
    """
    with torch.no_grad():
        return _join(_parameters(parameterized_fun))


def _split(module: nn.Module, name: str, flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Checks `flat`, and returns the parameters and their parts of it, which alias none of them."""
    params = [param for param in _parameters(module) if param.numel()]
    if not isinstance(flat, Tensor):
        raise TypeError(f"{name} is a {type(flat).__name__}; convert it with torch.as_tensor()")
    count = sum(map(Tensor.numel, params))
    if flat.shape != (count,):
        raise ValueError(
            f"{name} has shape {list(flat.shape)}, but the module has {count} parameter elements;"
            f" pass a vector of shape [{count}]"
        )
    for dtype in {param.dtype for param in params}:
        if not torch.can_cast(flat.dtype, dtype):
            raise TypeError(f"{name} is {flat.dtype}, which a {dtype} parameter cannot hold")
    flat = flat.to_dense()
    storage = flat.untyped_storage()
    memory = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    if any(map(memory.__contains__, map(Tensor.data_ptr, params))):
        flat = flat.clone()
    parts = torch_private.split_dense(flat, params)
    return params, [part.to(param.device) for part, param in zip(parts, params)]


@torch.no_grad()
def set_flat_params(parameterized_fun: nn.Module, flat: Tensor) -> None:
    """Copies a flat vector into a module's parameters, which keep their storage, dtype and layout.

    Example:
        >>> layer = torch.nn.Linear(2, 1)
        >>> zogx.set_flat_params(layer, torch.tensor([1.0, 2.0, 3.0]))
        >>> layer.bias.item()
        3.0
    """
    torch_private.copy_all(*_split(parameterized_fun, "flat", flat))


@torch.no_grad()
def apply_update(parameterized_fun: nn.Module, update: Tensor) -> None:
    """Adds a flat vector to a module's parameters, in place.

    Example:
        >>> layer = torch.nn.Linear(2, 1)
        >>> zogx.apply_update(layer, -zogx.get_flat_params(layer))
        >>> zogx.get_flat_params(layer)
        tensor([0., 0., 0.])
    """
    for param, part in zip(*_split(parameterized_fun, "update", update)):
        param.add_(part)


def get_device() -> torch.device:
    """Returns the CUDA device if there is one, and else the CPU.

    Example:
        >>> torch.ones(1, device=zogx.get_device()).is_cuda == torch.cuda.is_available()
        True
    """
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_gradient(
    target: Tensor, inputs: Tensor | Iterable[Tensor], is_training: bool, destroy_graph: bool
) -> list[Tensor]:
    """Returns the gradient of ``target.sum()`` for each input, as for forces from energies.

    A target that depends on none of the inputs gives zeros and a ``RuntimeWarning``. If it has no
    graph while gradients are disabled, as in an optimizer's closure, that is an error.

    Args:
        is_training: Make the gradients differentiable, so that a loss on them can be trained.
        destroy_graph: Free the target's graph, unless ``is_training``.

    Example:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> zogx.compute_gradient(x * x, [x], is_training=False, destroy_graph=True)
        [tensor([2., 4.])]
    """
    tensors = _tensors("inputs", inputs)
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, but is {target!r:.60}")
    if not (target.requires_grad or torch.is_grad_enabled()):
        raise RuntimeError(
            "target has no graph, and gradients are disabled, as they are in the closure of a zogx"
            " optimizer; compute the target and its gradient under torch.enable_grad()"
        )
    gradients: Iterable[Tensor | None] = [None] * len(tensors)
    if target.requires_grad and tensors:
        keep = is_training or not destroy_graph
        gradients = torch.autograd.grad(
            target, tensors, torch.ones_like(target), keep, is_training, allow_unused=True
        )
    if tensors and all(gradient is None for gradient in gradients):
        warnings.warn(
            "GRADIENT WARNING: the target does not depend on the inputs, so its gradient is zero."
            " If it should, compute it with gradients enabled, from inputs that require them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return [torch.zeros_like(t) if g is None else g for t, g in zip(tensors, gradients)]
