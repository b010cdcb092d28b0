"""A stand-in for `cuda.bindings.driver` and for torch's side of one card. It runs PTX at once."""

import contextlib
import ctypes
import threading
import types

from tests.native.ptx import build
from tests.native.ptx.device import Device

STREAM, CONTEXT = 0x5700, object()
Triple = ctypes.c_uint * 3


class Contexts(threading.local):
    def __init__(self):
        self.stack = [None]


class Driver:
    """Each function returns a status and its results. `memory` is what a launch may touch."""

    def __init__(self, folder, capability):
        from cuda.bindings.driver import CUresult

        self._folder, self._capability, self._contexts = folder, capability, Contexts()
        self._status, self._is_busy = CUresult, False
        self.memory, self.modules, self.faults, self.launches = [], [], [], 0

    def torch_cuda(self):
        """Returns functions of `torch.cuda` by their names."""
        return {
            "get_device_capability": lambda device: self._capability,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device: types.SimpleNamespace(cuda_stream=STREAM),
            "synchronize": self._synchronize,
        }

    def _synchronize(self):
        """A call of the runtime gives its thread a context."""
        self._contexts.stack[-1] = CONTEXT
        self.cuCtxSynchronize()

    def _result(self, *values, fault=None):
        if self._contexts.stack[-1] is not CONTEXT:
            fault = "the thread has no context"
        if fault:
            self.faults.append(fault)
        return self._status.CUDA_ERROR_UNKNOWN if fault else self._status.CUDA_SUCCESS, *values

    def cuCtxGetCurrent(self):
        return self._result(self._contexts.stack[-1])

    def cuCtxPushCurrent(self, context):
        self._contexts.stack.append(context)
        return self._result()

    def cuCtxPopCurrent(self):
        return self._result(None)[0], self._contexts.stack.pop()

    def cuCtxSynchronize(self):
        self._is_busy = False
        return self._result()

    def cuModuleLoadData(self, image):
        path = self._folder / "episodes.ptx"
        path.write_bytes(image[: image.index(0)])
        self.modules.append(Device(build.library_of_ptx(path)))
        return self._result(self.modules[-1])

    def cuModuleGetFunction(self, module, name):
        is_there = name.decode() in module.launches()
        return self._result((module, name), fault=None if is_there else f"no kernel {name}")

    def cuModuleUnload(self, module):
        self.modules.remove(module)
        return self._result(fault="a launch may still be running" if self._is_busy else None)

    def cuLaunchKernel(
        self, function, x, y, z, width, height, depth, shared, stream, values, extra
    ):
        module, name = function
        if module not in self.modules or stream != STREAM or extra:
            return self._result(fault="a launch has the wrong module, stream or extras")
        self.launches, self._is_busy = self.launches + 1, True
        module.allow(*self.memory)
        shape = Triple(x, y, z), Triple(width, height, depth)
        return self._result(
            fault=module.enter("ptx_launch", name, *shape, ctypes.c_void_p(values), shared)
        )
