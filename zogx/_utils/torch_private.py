"""Every private name of torch's that zogx uses, each with the reason that no public one will do.

tests/utils/test_torch_private.py fails by name if a new torch changes one, and
test_private_scan.py beside it fails if another module reaches for one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, _decomp, is_grad_enabled, nn
from torch._C import _functorch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# Torch has no public pytrees, and users register their containers with these.
pytree = _pytree

# A seed, and noise that is kept, must be plain values, even under vmap or grad.
outside_transforms = torch._C._DisableFuncTorch

# Many tensors to one vector and back, without a Python call for each tensor's view.
join_dense = torch._C._nn.flatten_dense_tensors
split_dense = torch._C._nn.unflatten_dense_tensors

# Inside __torch_function__, this is how an operator is called without coming back there.
without_torch_function = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

# Swaps the underlying tensors of two Python objects. torch.utils.swap_tensors does that
# too, but refuses a tensor that anything else refers to, as a recurrent layer does to its weights.
swap_contents = torch._C._swap_tensor_impl

# Gives a tensor's memory to a new leaf of another class, without the graph that as_subclass makes.
as_leaf: Any = Tensor._make_subclass

# vmap has no public way to reach all members' values.
functorch = _functorch

# Meta tensors also compute nothing, but only these make torch pick a real device's kernels.
FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_DATA = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


# Checks a value on a GPU without waiting for it, as torch's own random functions do.
assert_on_device = torch._assert_async

# torch.distributions checks its arguments by this operator, and then branches on the result.
ALL_TRUE = torch.ops.aten._is_all_true.default

# torch's definitions of its operators in terms of others. The public table imports the compiler.
DECOMPOSITIONS = _decomp.decomposition_table


def native_access() -> tuple[Any, ...]:
    """Returns what csrc/ops/direct.cpp needs to take and return tensors without the dispatcher.

    Torch's stable interface knows no Python objects. If a new torch lays them out otherwise, or
    renames the function that wraps a tensor, all calls go through the dispatcher and are slower.
    """
    wrap = getattr(ctypes.CDLL(torch._C.__file__), "_Z16THPVariable_WrapRKN2at10TensorBaseE", None)
    probes = (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        _are_transforms_on,
        torch._C._is_tracing,
        torch.autograd._profiler_enabled,
    )
    sample = torch.empty(0, device="cpu")._neg_view()
    negative = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative).raw_repr()
    layout = sample, sample._cdata, torch._C._dispatch_keys(sample).raw_repr(), negative
    address = ctypes.cast(wrap, ctypes.c_void_p).value if wrap else 0
    return *layout, address, Tensor, nn.Parameter, probes, torch._C._increment_version


def functional_graph(
    function: Callable[..., Any], inputs: Sequence[Tensor], decompositions: Any
) -> torch.fx.GraphModule:
    """Traces a function on fake tensors, into aten's operators, none of which writes in place.

    The tensors that it reaches by itself become attributes of the graph, and stay the same objects.
    Without the private keyword, they would be refused.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def traced(function: Callable[..., Any], table: Any) -> torch.fx.GraphModule:
        trace = make_fx(function, table, "fake", _allow_non_fake_inputs=True)
        return trace(*[x.clone() for x in inputs])  # one tensor given twice would be one input

    # A functional tensor's `numpy()` gives garbage, so the function itself only sees fake ones.
    with without_compilation():
        return traced(torch.func.functionalize(traced(function, None)), decompositions)


class Overrides:
    """Replaces some of aten's operators on one thread, for the length of a block.

    A mode could do that too, but it slows every other operator down, and sees no draw that another
    operator makes. These are registered under a dispatch key that torch leaves unused.
    """

    _NAME = "TESTING_ONLY_GenericMode"

    def __init__(self) -> None:
        self._key: Any = torch._C._parse_dispatch_key(self._NAME)
        self._others = torch.library.Library("_", "IMPL", self._NAME)
        self._others.fallback(torch.library.fallthrough_kernel)
        self._own = torch.library.Library("aten", "IMPL", self._NAME)
        self.add = self._own.impl

    def active(self) -> Any:
        return torch._C._IncludeDispatchKeyGuard(self._key)

    def suspended(self) -> Any:
        return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(self._key))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source to its target, with one launch for each device and pair of dtypes.

    Given mixed lists, the CUDA kernel of some releases takes the first tensor's dtype for all.
    """
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        key = target.get_device(), target.dtype, source.dtype
        group = groups.get(key) or groups.setdefault(key, ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def make_wrapper(kind: type[Tensor], like: Tensor) -> Any:
    """Returns a tensor of class `kind` with the shape, strides, dtype and device of `like`.

    It has no memory, which Tensor.as_subclass would need. Asking for its address raises, since
    DLPack would otherwise hand out a null pointer.
    """
    wrapper = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def batch_norm_that_declares_its_writes(*args: Any) -> Any:
    """Computes batch norm by an operator whose schema says that it writes the running statistics.

    That of aten.native_batch_norm does not, so functionalization would miss the writes.
    """
    if args[3] is None:
        return torch.ops.aten._native_batch_norm_legit.no_stats(*args[:3], *args[5:])
    return torch.ops.aten._native_batch_norm_legit.default(*args)


def parameter_table(module: nn.Module) -> Any:
    """Maps names to a module's own parameters. An entry may be replaced by any tensor.

    `functional_call` does that too, but it runs the module's hooks, refuses a scripted module, and
    can be interrupted while it puts the parameters back.
    """
    return module._parameters


def buffer_table(module: nn.Module) -> Any:
    """Maps names to a module's own buffers, even those set to None, which `named_buffers` omits."""
    return module._buffers


def persistent_buffers(module: nn.Module) -> list[str]:
    """Returns the names of a module's own persistent buffers, even those set to None."""
    skipped = module._non_persistent_buffers_set
    return [name for name, _ in module._buffers.items() if name not in skipped]


_GLOBAL_HOOK_WARNING = re.compile(r"Using `torch.compile\(module\)` when there are global hooks")
_listeners: list[tuple[int, Callable[..., None]]] = []  # each with its thread
_listeners_lock = threading.Lock()


def _pre_hook(module: nn.Module, args: Any) -> None:
    if not is_compiling():
        for thread, hook in tuple(_listeners):
            if thread == threading.get_ident():
                hook(module, args, sys._getframe(1).f_locals["kwargs"])


@contextlib.contextmanager
def before_module_calls(hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(module, args, kwargs)` before each module call of this thread, in eager code.

    A public global hook gets no kwargs, and has a new key each time, for which torch recompiles.
    """
    listener, hooks = (threading.get_ident(), hook), nn.modules.module._global_forward_pre_hooks
    filters: Any = warnings.filters
    ignored = "ignore", _GLOBAL_HOOK_WARNING, UserWarning, None, 0
    filters.insert(0, ignored)
    with _listeners_lock:
        _listeners.append(listener)
        hooks[-1] = _pre_hook
    try:
        yield
    finally:
        with _listeners_lock:
            _listeners.remove(listener)
            if not _listeners:
                del hooks[-1]
        if ignored in filters:
            filters.remove(ignored)


_COMPILER = "torch._dynamo"


def uncompiled(function: Function) -> Function:
    """Keeps torch.compile from tracing a function, as torch.compiler.disable does.

    Unlike that, it does not import the compiler, which takes a second.
    """
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        may_trace = is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        return (disabled if may_trace else function)(*args, **kwargs)

    return cast(Function, run)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """The only kind of mode that sees the operators that C++ calls, as in TorchScript.

    Torch's own class imports the compiler to keep it out of `__torch_dispatch__`.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if handler := vars(cls).get("__torch_dispatch__"):
            cls.__torch_dispatch__ = uncompiled(handler)  # type: ignore[method-assign]


def _optimizer_method(name: str) -> Any:
    return uncompiled(getattr(torch.optim.Optimizer, name).__wrapped__)


class TorchOptimizer(torch.optim.Optimizer):
    """torch.optim.Optimizer, without the wrappers by which these methods import the compiler."""

    add_param_group = _optimizer_method("add_param_group")
    load_state_dict = _optimizer_method("load_state_dict")
    state_dict = _optimizer_method("state_dict")
    zero_grad = _optimizer_method("zero_grad")


@contextlib.contextmanager
def without_compilation() -> Iterator[None]:
    """Makes compiled functions run eagerly in the block.

    `torch.compiler.set_stance` imports the compiler, which takes a second. This block leaves the
    import to the user's code, and turns the compiler off once it has loaded.
    """
    with contextlib.ExitStack() as undo:

        def turn_off() -> None:
            undo.enter_context(torch.compiler.set_stance("force_eager"))

        if _COMPILER in sys.modules:
            turn_off()
        else:
            undo.enter_context(_after_import(_COMPILER, turn_off))
        yield


@contextlib.contextmanager
def _after_import(module: str, then: Callable[[], None]) -> Iterator[None]:
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        if name != module:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_go_on(loaded: types.ModuleType) -> None:
            load(loaded)
            then()

        spec.loader.exec_module = load_and_go_on
        return spec

    # The list is replaced and not changed, since another thread may be walking through it.
    finder: Any = types.SimpleNamespace(find_spec=find_spec)
    try:
        sys.meta_path = [finder, *sys.meta_path]
        yield
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


_are_transforms_on = torch._C._are_functorch_transforms_active
_is_autocast_on = torch._C._is_any_autocast_enabled


def is_transforming() -> bool:
    """Returns whether vmap, grad or forward differentiation is active."""
    return forward_ad._current_level >= 0 or _are_transforms_on()


def is_plain_forward() -> bool:
    """Returns whether nothing is differentiated, mapped or autocast, on any device."""
    return forward_ad._current_level < 0 and not (
        is_grad_enabled() or _is_autocast_on() or _are_transforms_on()
    )


def version(tensor: Tensor) -> int:
    """Returns a tensor's version counter. Torch's public API can raise it, but not read it."""
    return tensor._version


def memory_users(tensor: Tensor) -> int:
    """Counts the tensors that use a tensor's storage, including itself and its views."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # the storage object


def is_held_by_torch(tensor: Tensor) -> bool:
    """Returns whether C++ holds the tensor, as a scripted module does, and so may bypass Python."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def decomposition(operator: Any) -> Callable[..., Any] | None:
    """Returns an operator's C++ decomposition or None. `decompose` may pick one for tracing."""
    name = operator.name()
    known = torch._C._dispatch_has_kernel(name)
    if known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE):
        return functools.partial(operator._op_dk, _COMPOSITE)
    return None


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Returns the position and name of each argument that an operator's schema marks as written."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def as_a_step(optimizer: Any, work: Callable[..., Any], *args: Any) -> Any:
    """Calls work(optimizer, *args) so that step hooks and LR schedulers see it as a `step()`."""
    optimizer.__dict__["_opt_called"] = True  # without this, a scheduler warns that it came first
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        work = torch.optim.Optimizer.profile_hook_step(work)
    return work(optimizer, *args)


def is_called_by_distributed_checkpoint() -> bool:
    """Returns whether torch's get_ or set_optimizer_state_dict is the caller.

    They call `step(None)` to make it allocate its state, and they drop all entries of a state dict
    but "state" and "param_groups".
    """
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None


def fsdp_dtype(unit: Any) -> torch.dtype | None:
    """Returns the dtype that FSDP2 casts a module's gathered weights to."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


@contextlib.contextmanager
def around_fsdp_methods(
    unit: Any, before: Callable[[], None], gathered: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """Puts hooks around the methods from `register_fsdp_forward_method`, for the block.

    Those methods skip a module's forward hooks. The three hooks run before FSDP2's all-gather,
    after it, and after the method.
    """
    if not any(isinstance(value, types.MethodType) for value in vars(unit).values()):
        yield
        return
    state = unit._get_fsdp_state()
    begin, end = state._pre_forward, state._post_forward

    def call(first: Callable[[], Any], own: Any, then: Callable[[], Any], *args: Any) -> Any:
        first()
        result = own(*args)
        then()
        return result

    try:
        state._pre_forward = functools.partial(call, before, begin, gathered)
        state._post_forward = functools.partial(call, lambda: None, end, after)
        yield
    finally:
        state._pre_forward, state._post_forward = begin, end
