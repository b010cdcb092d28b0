"""What zogx relies on in each of torch's private names.

If a test here fails under a new torch, mend the name that it tests in zogx/_utils/torch_private.py.
"""

import ast
import contextlib
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from zogx import kernels
from zogx._utils import torch_private as private

aten = torch.ops.aten
SOURCE = Path(private.__file__)
CHECKS = {}


def relies(name, on):
    def register(check):
        CHECKS[name] = on, check
        return check

    return register


@relies("pytree", "dicts are walked in order of insertion, and None is a leaf")
def _():
    leaves, spec = private.pytree.tree_flatten({"z": 1, "a": (None, [2])})
    assert leaves == private.pytree.tree_leaves({"z": 1, "a": (None, [2])}) == [1, None, 2]
    assert spec.unflatten([3, 4, 5]) == {"z": 3, "a": (4, [5])}
    assert private.pytree.tree_structure([0, 0]).flatten_up_to([[1], 2]) == [[1], 2]
    assert private.pytree.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


@relies("outside_transforms", "a random draw under vmap gives one plain value")
def _():
    def draw(x):
        with private.outside_transforms():
            number = torch.rand(()).item()
        return x + number

    assert len(torch.vmap(draw, randomness="error")(torch.zeros(3)).unique()) == 1


@relies("functional_graph", "no operator writes in place, and a held tensor stays the same object")
def _():
    weight = nn.Parameter(torch.ones(2), requires_grad=False)
    module = private.functional_graph(lambda x: (x * weight).add_(1), [torch.ones(2)], {})
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    assert targets == [aten.mul.Tensor, aten.add.Tensor]
    (held,) = (node.target for node in module.graph.nodes if node.op == "get_attr")
    assert getattr(module, held) is weight
    with pytest.raises(RuntimeError):
        private.functional_graph(lambda x: x + x.numpy().sum(), [torch.ones(2)], {})


@relies("Overrides", "they replace an operator in a block, above any mode, and leave the others")
def _():
    from zogx.control.draws import Draws, Probe

    starts, probe = torch.zeros(2, dtype=torch.long), Probe(3, [torch.Size([3])])
    with Draws(0, starts, torch.device("cpu"), probe).active():
        with Recorder() as recorder:
            first, second = torch.randn(2)
        assert torch.ones(2).sum() == 2
    assert first == second and len(torch.randn(2).unique()) == 2
    assert not any("randn" in str(operator) for operator in recorder.seen)


@relies("assert_on_device", "it raises the message for a false tensor on the CPU")
def _():
    private.assert_on_device(torch.tensor(True), "wrong")
    with pytest.raises(RuntimeError, match="wrong"):
        private.assert_on_device(torch.tensor(False), "wrong")


@relies("ALL_TRUE", "torch.distributions checks its arguments by it")
def _():
    with Recorder() as recorder:
        torch.distributions.Normal(torch.zeros(2), 1.0, validate_args=True)
    assert private.ALL_TRUE in recorder.seen


@relies("DECOMPOSITIONS", "it maps an overload to a function with the same arguments")
def _():
    x = torch.linspace(-4, 4, 9)
    decomposed = private.DECOMPOSITIONS[aten.hardswish.default](x)
    torch.testing.assert_close(decomposed, aten.hardswish(x))


@relies("copy_all", "each tensor of a list is copied, and converted to its target's dtype")
def _():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.float64)]
    private.copy_all(targets, [torch.ones(2), torch.full((1,), 2.0)])
    assert [target.tolist() for target in targets] == [[1, 1], [2]]


@relies("as_a_step", "step hooks run around the work, and a scheduler counts it as a step")
def _():
    optimizer, events = torch.optim.SGD([torch.ones(1)], 1.0), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with register_optimizer_step_post_hook(lambda *_: events.append("after")):
        private.as_a_step(optimizer, lambda _, name: events.append(name), "work")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert events == ["work", "after"]


def test_copy_all_never_mixes_dtypes_in_one_call(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: calls.append(lists))
    full, half = torch.zeros(1), torch.zeros(1, dtype=torch.bfloat16)
    private.copy_all([full, half, full, half, full], [full, half, full, half, half])
    kinds = [[{x.dtype for x in tensors} for tensors in call] for call in calls]
    assert kinds == [[{a.dtype}, {b.dtype}] for a, b in [(full, full), (half, half), (full, half)]]


@relies("persistent_buffers", "they are those of the state dict, and those that are None")
def _():
    module = nn.Module()
    module.register_buffer("a", torch.ones(1))
    module.register_buffer("b", None)
    module.register_buffer("c", torch.ones(1), persistent=False)
    assert private.persistent_buffers(module) == ["a", "b"]


@relies("before_module_calls", "the hook gets kwargs, and a compiled module does not warn of it")
def _():
    layer, x, seen = nn.Identity(), torch.ones(1), []
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with private.before_module_calls(lambda *call: seen.append(call)):
            layer(input=x), compiled(x)
    layer(x)
    assert seen == [(layer, (), {"input": x}), (compiled, (x,), {})]


@relies("without_compilation", "compiled functions run eagerly")
def _():
    x = torch.ones(1)
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with private.without_compilation():
        assert compiled(x) == 1
    assert compiled(x) == 2


@relies("join_dense", "tensors are joined in row-major order, differentiably")
def _():
    matrix = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    joined = private.join_dense([matrix.t(), torch.tensor(5.0)])
    assert joined.tolist() == [1, 3, 2, 4, 5] and joined.requires_grad


@relies("split_dense", "a vector is cut into the shapes of the tensors")
def _():
    parts = private.split_dense(torch.arange(3), [torch.empty(2, 1), torch.empty(())])
    assert [part.tolist() for part in parts] == [[[0], [1]], 2]


class Recorder(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@relies("DispatchMode", "a mode sees the operators that C++ calls, and is never compiled")
def _():
    class Probe(Recorder):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen.append((func, torch.compiler.is_compiling()))
            return func(*args, **(kwargs or {}))

    x, graphs = torch.ones(2, 2), []
    compiled = torch.compile(torch.matmul, backend=lambda graph, _: graphs.append(graph) or graph)
    with Probe() as mode:
        compiled(x, x)
    assert mode.seen == [(aten.mm.default, False)] and not graphs


@relies("TorchOptimizer", "no method that torch keeps from the compiler is left as torch has it")
def _():
    wrapper = torch._disable_dynamo(print).__code__
    methods = [getattr(private.TorchOptimizer, name) for name in vars(torch.optim.Optimizer)]
    assert not [method for method in methods if getattr(method, "__code__", None) is wrapper]
    optimizer = private.TorchOptimizer([torch.ones(1)], {"lr": 1.0})
    optimizer.load_state_dict(torch.optim.SGD([torch.ones(1)], 0.5).state_dict())
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5


@relies("without_subclass_functions", "a subclass does not see a function in the block")
def _():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError("the subclass was called")

    x = torch.ones(1).as_subclass(Refusing)
    with private.without_subclass_functions():
        assert (x + 1).item() == 2


@relies("swap_contents", "two objects exchange their tensors, even while a graph holds one")
def _():
    a, b = nn.Parameter(torch.ones(1)), torch.zeros(2)
    references, loss = sys.getrefcount(a), (a * a).sum()
    private.swap_contents(a, b)
    assert (a.tolist(), b.tolist()) == ([0, 0], [1])
    loss.backward()
    del loss
    assert b.grad.item() == 2
    private.swap_contents(a, b)
    assert a.grad.item() == 2 and sys.getrefcount(a) == references


@relies("is_held_by_torch", "it is true exactly while C++ refers to the tensor")
def _():
    x = nn.Parameter(torch.ones(2))
    assert not private.is_held_by_torch(x)
    loss = x.sum()
    assert private.is_held_by_torch(x)
    del loss
    assert not private.is_held_by_torch(x)


@relies("without_torch_function", "neither a mode nor a subclass sees an operator in the block")
def _():
    class Refusing(TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError("the mode was called")

    x = torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with Refusing(), private.without_torch_function():
        result = x.sin()
    assert type(result) is torch.Tensor


@relies("make_wrapper", "a subclass's instance has a shape and a dtype, and takes no memory")
def _():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    wrapper = private.make_wrapper(Wrapper, torch.ones(()).half().expand(2**30, 2**20))
    assert (type(wrapper), wrapper.shape, wrapper.dtype) == (Wrapper, (2**30, 2**20), torch.float16)
    with pytest.raises((RuntimeError, BufferError)):
        torch.utils.dlpack.to_dlpack(wrapper)


@relies("functorch", "a transform's level and its wrappers can be told and unwrapped")
def _():
    functorch, values = private.functorch, torch.arange(3.0)

    def member(x):
        assert functorch.current_level() == functorch.maybe_current_level() == 1
        assert functorch.is_batchedtensor(x) and functorch.is_functorch_wrapped_tensor(x)
        assert torch.equal(functorch.get_unwrapped(x), values)
        return x

    torch.vmap(member)(values)
    assert functorch.maybe_current_level() is None and not functorch.is_batchedtensor(values)
    assert not functorch.is_functorch_wrapped_tensor(values)


@relies("is_transforming", "it is true under vmap and in a dual level, and only there")
def _():
    assert torch.vmap(lambda x: x * private.is_transforming())(torch.ones(1)).item()
    with torch.autograd.forward_ad.dual_level():
        assert private.is_transforming()
    assert not private.is_transforming()


@relies("is_plain_forward", "it is false with gradients, under autocast and under a transform")
def _():
    assert not private.is_plain_forward()
    with torch.no_grad():
        assert private.is_plain_forward()
        for block in (torch.autocast("cpu"), torch.autograd.forward_ad.dual_level()):
            with block:
                assert not private.is_plain_forward()
        assert not torch.vmap(lambda x: x * private.is_plain_forward())(torch.ones(1)).item()


@relies("native_access", "a Python tensor is laid out as csrc/ops/direct.cpp expects")
def _():
    assert kernels.is_direct
    assert torch.equal(kernels.library.direct("copied", pytest.fail)(x := torch.rand(3)), x)


@relies("as_leaf", "it shares the memory, and has no graph")
def _():
    class Subclass(torch.Tensor):
        pass

    param = nn.Parameter(torch.ones(2))
    leaf = private.as_leaf(Subclass, param, True)
    assert type(leaf) is Subclass and leaf.data_ptr() == param.data_ptr()
    assert leaf.is_leaf and leaf.requires_grad


@relies("FakeTensorMode", "tensors take no memory, keep their device, and may meet real ones")
def _():
    real = torch.ones(1)
    with private.FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.empty(2**50) + real
    assert fake.shape == (2**50,) and fake.device.type == "cpu"


@relies("NEEDS_DATA", "a value or a shape that depends on data raises one, naming the operator")
def _():
    for function in (torch.Tensor.item, torch.nonzero):
        with private.FakeTensorMode(), pytest.raises(private.NEEDS_DATA) as caught:
            function(torch.empty(1))
        assert "aten" in str(caught.value.func)


@relies("batch_norm_that_declares_its_writes", "it equals native_batch_norm, and declares writes")
def _():
    x = torch.randn(4, 2)
    for statistics in ([None, None], [torch.zeros(2), torch.ones(2)]):
        arguments = x, None, None, *statistics, True, 0.1, 1e-5
        with Recorder() as mode:
            result = private.batch_norm_that_declares_its_writes(*arguments)
        torch.testing.assert_close(result, aten.native_batch_norm(*arguments))
        written = [at for at, _ in private.written_arguments(mode.seen[0])]
        assert written == ([] if statistics[0] is None else [3, 4])


def check_table(table_of, name, expected):
    for module in (nn.BatchNorm1d(1).eval(), torch.jit.script(nn.BatchNorm1d(1, eps=1e-12).eval())):
        table = table_of(module)
        assert name in table and dict(table.items())[name] is table[name]
        table[name] = torch.full((1,), 3.0)
        assert module(torch.ones(1, 1)).item() == pytest.approx(expected, abs=1e-3)


@relies("parameter_table", "a module, scripted or not, computes with a tensor that is put there")
def _():
    check_table(private.parameter_table, "weight", 3)


@relies("buffer_table", "a module computes with a tensor that is put there, and None is listed")
def _():
    check_table(private.buffer_table, "running_mean", -2)
    module = nn.BatchNorm1d(1, track_running_stats=False)
    assert private.buffer_table(module)["running_mean"] is None


@relies("uncompiled", "torch.compile does not trace into the function")
def _():
    inner = private.uncompiled(lambda x: x + torch.compiler.is_compiling())
    outer = torch.compile(lambda x: inner(x + 2 * torch.compiler.is_compiling()), backend="eager")
    assert outer(torch.zeros(())).item() == 2
    # A frame that the compiler skips runs as it is, but those that it calls would be traced.
    skipped = torch.compiler.disable(lambda x: inner(x), recursive=False)
    assert torch.compile(lambda x: skipped(x), backend="eager")(torch.zeros(())).item() == 0


@relies("version", "a write through a detached view raises it, and a read does not")
def _():
    x = torch.ones(2)
    before = private.version(x)
    x.sin()
    assert private.version(x) == before
    x.detach()[:1].add_(1)
    assert private.version(x) > before


@relies("memory_users", "it counts the tensors that hold the memory")
def _():
    x = torch.ones(2)
    assert private.memory_users(x) == 1
    alias = x.detach()
    assert private.memory_users(x) == 2
    del alias
    assert private.memory_users(x) == 1


@relies("decomposition", "a composite operator is written in others, and a plain one is not")
def _():
    x = torch.ones(2, 2)
    with Recorder() as mode:
        result = private.decomposition(aten.linear.default)(x, x)
    assert result.tolist() == [[2, 2]] * 2 and aten.mm.default in mode.seen
    assert private.decomposition(aten.mm.default) is None


@relies("written_arguments", "in-place and out= arguments are listed, and a view's base is not")
def _():
    assert private.written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert private.written_arguments(aten.add.out) == [(3, "out")]
    assert private.written_arguments(aten.t.default) == []


@relies("is_called_by_distributed_checkpoint", "it is true in the step that the helper takes")
def _():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, seen = nn.Linear(1, 1), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(private.is_called_by_distributed_checkpoint())
    )
    get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False]


@contextlib.contextmanager
def sharded_layer(**policy):
    from torch.distributed import fsdp

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        policy = fsdp.MixedPrecisionPolicy(**policy)
        yield fsdp.fully_shard(nn.Linear(2, 2), mesh=mesh, mp_policy=policy)
    finally:
        dist.destroy_process_group()


@relies("fsdp_dtype", "it is the policy's param_dtype")
def _():
    for dtype in (None, torch.bfloat16):
        with sharded_layer(param_dtype=dtype) as layer:
            assert private.fsdp_dtype(layer) is dtype


@relies("around_fsdp_methods", "a registered method gathers between the first two hooks")
def _():
    with sharded_layer() as layer:
        layer.other, seen = layer.forward, []
        dist.fsdp.register_fsdp_forward_method(layer, "other")
        hooks = [lambda: seen.append(hasattr(layer.weight, "to_local"))] * 3
        with private.around_fsdp_methods(layer, *hooks):
            layer.other(torch.ones(2))
        layer.other(torch.ones(2))
        assert seen[:2] == [True, False] and len(seen) == 3


def defined_names():
    for node in ast.parse(SOURCE.read_text()).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Assign) and "TypeVar" not in ast.unparse(node.value):
            yield node.targets[0].id


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in defined_names() if not name.startswith("_")])
def test_torch_still_behaves_as_zogx_relies_on(name):
    assert name in CHECKS, f"add a check of torch_private.{name} to this file"
    relied_on, check = CHECKS[name]
    try:
        check()
    except Exception as error:
        raise AssertionError(
            f"torch {torch.__version__} has changed what torch_private.{name} uses. zogx relies on"
            f" this: {relied_on}."
        ) from error
