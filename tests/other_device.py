"""A device besides the CPU, for which autograd starts a thread as it does for a GPU.

Torch cannot forget a device again, so `install` needs a process of its own.
"""

import torch
from torch.utils import _pytree, backend_registration

DEVICE = "remote:0"
_libraries = []


class Remote(torch.Tensor):
    """A CPU tensor that says it is on the device."""

    @staticmethod
    def __new__(cls, local):
        self = torch.Tensor._make_wrapper_subclass(
            cls, local.shape, local.stride(), dtype=local.dtype, device=DEVICE
        )
        self.local = local
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = _pytree.tree_map_only(Remote, lambda t: t.local, (args, kwargs or {}))
        if kwargs.get("device") == torch.device("cpu"):
            return func(*args, **kwargs)
        kwargs.pop("device", None)
        return _pytree.tree_map_only(torch.Tensor, Remote, func(*args, **kwargs))


def _empty(size, dtype=None, **_):
    return Remote(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    return Remote(torch.empty_strided(size, stride, dtype=dtype))


def install():
    backend_registration._setup_privateuseone_for_python_backend("remote")
    torch.remote.get_amp_supported_dtype = lambda: [torch.float16]
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    _libraries.append(library)
