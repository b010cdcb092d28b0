"""Moves data between torch and JAX, in the same memory where both are on one device."""

from __future__ import annotations

from typing import Any

import jax
import torch
from torch import Tensor

from zogx._utils.torch_private import pytree


def to_jax(tree: Any) -> Any:
    """Returns a pytree's tensors as arguments for a jitted function on JAX's default device.

    Those of 64 bits keep them if that function is called with JAX's x64 on.
    """

    def shared(x: Tensor) -> Any:
        x = x.detach() if x.is_cuda and jax.default_backend() == "gpu" else x.detach().cpu()
        if x.is_cpu and x.dtype != torch.bfloat16:
            return x.numpy()  # which JAX takes much sooner than DLPack
        device = jax.numpy.empty(0).device
        x = x.clone() if x.data_ptr() % 256 else x  # XLA may refuse a slice that is not aligned
        with jax.enable_x64(True):
            return jax.device_put(jax.dlpack.from_dlpack(x.contiguous()), device)

    return jax.tree.map(shared, tree)


def to_torch(tree: Any, device: torch.device) -> Any:
    """Returns a pytree's arrays as tensors on a device. They may share the arrays' memory."""

    def shared(x: Any) -> Tensor:
        if x.device.platform != "cpu" and (x.device.platform, device.type) != ("gpu", "cuda"):
            with jax.enable_x64(True):
                x = jax.device_put(x, jax.devices("cpu")[0])
        return torch.from_dlpack(x).to(device)

    return jax.tree.map(shared, tree)


def jax_dtype(dtype: torch.dtype) -> Any:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def zeros_like(shapes: Any, device: torch.device) -> Any:
    """Returns tensors of zeros for what `jax.eval_shape` gave."""
    return jax.tree.map(
        lambda x: torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name), device=device), shapes
    )


def tensors_of(tree: Any) -> list[Tensor]:
    """Returns the tensors in one of torch's pytrees, which JAX may not know or may reorder."""
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def with_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    """Returns one of torch's pytrees with other tensors, in the order of `tensors_of`."""
    others = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(others), tree)
