"""Every private name of torch's that zogx uses, each with the reason that no public one will do.

tests/base/test_torch_private.py fails by name if a new torch changes one, or if another module
reaches for one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# Torch has no public pytrees, and users register their containers with these.
pytree = _pytree

# A seed or a generator's state must be one plain value, even under vmap or grad.
outside_transforms = torch._C._DisableFuncTorch

# One launch for a whole list of tensors, where a loop over copy_ takes one for each.
copy_all = torch._foreach_copy_

# Only this mode sees the operators that C++ calls, as in TorchScript and in fused layers.
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes

# Inside __torch_function__, this is how an operator is called without coming back there.
without_torch_function = torch._C.DisableTorchFunction

# A tensor that has a shape but no memory. Tensor.as_subclass needs the memory.
make_wrapper = Tensor._make_wrapper_subclass

# vmap has no public way to reach all members' values, or to add a rule for torch's own operators.
functorch = _functorch


def uncompiled(function: Function) -> Function:
    """As torch.compiler.disable, without the second that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(Function, run)


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor. Torch has a public way to raise it, and none to read it."""
    return tensor._version


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor holds its memory, which a weak reference to a view would not tell."""
    # The two uses are the tensor's own, and that of the storage object which is asked.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def decomposition(operator: Any) -> Callable[..., Any] | None:
    """The C++ that writes an operator in others. `decompose` may pick one meant for tracing."""
    name = operator.name()
    known = torch._C._dispatch_has_kernel(name)
    if known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE):
        return functools.partial(operator._op_dk, _COMPOSITE)
    return None


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The positions and names of what an operator writes to. Only its schema says."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def is_called_by_distributed_checkpoint() -> bool:
    """Its get_ and set_optimizer_state_dict treat an optimizer in two ways that they do not declare.

    They call `step(None)` to make it allocate its state, and they drop all entries of a state dict
    but "state" and "param_groups".
    """
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None
