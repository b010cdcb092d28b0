"""Counts the host's waits for a GPU, or those that it would make if its tensors were on one."""

import contextlib
import warnings

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "cholesky_inverse"}
READS |= {"__bool__", "__float__", "__int__", "__index__"}


def is_on_host(tensor):
    return getattr(tensor, "is_on_host", False)


class AsOnGpu(TorchFunctionMode):
    """Takes each tensor for a GPU's, unless it stems from `cpu()` or from `device="cpu"`.

    zogx names the host by that string, and any other device by a tensor's `device`.
    """

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if func == Tensor.is_cpu.__get__:
            return is_on_host(args[0])
        given, result = tree_leaves((args, kwargs)), func(*args, **kwargs)
        tensors = [value for value in given if isinstance(value, Tensor)]
        on_device = [tensor for tensor in tensors if not is_on_host(tensor)]
        if name == "cpu" or kwargs.get("device") == "cpu":
            ends_on_host = True
        else:
            names_device = any(isinstance(value, torch.device) for value in given)
            has_source = bool(tensors) or name in ("tensor", "as_tensor")
            ends_on_host = has_source and not on_device and not names_device

        if name in ("to", "cpu") and is_on_host(args[0]) != ends_on_host:
            result, waits = result.clone(), not kwargs.get("non_blocking")
        elif name in ("__getitem__", "__setitem__") and not is_on_host(args[0]):
            indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
            waits = any(is_on_host(index) or index.dtype == torch.bool for index in indices)
        elif name in ("tensor", "new_tensor"):
            waits = not ends_on_host
        else:
            waits = name in READS and bool(on_device)
        if waits:
            self.waits.append((name, args[0].numel() if isinstance(args[0], Tensor) else 1))
        for value in tree_leaves(result) if ends_on_host else ():
            if isinstance(value, Tensor):
                value.is_on_host = True
        return result


@contextlib.contextmanager
def counting_waits(device="cuda"):
    """Yields a list with an entry for each wait. On the CPU, that is a function and a size."""
    waits = []
    if torch.device(device).type == "cpu":
        with AsOnGpu(waits):
            yield waits
        return
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [w for w in caught if "called a synchronizing" in str(w.message)]
