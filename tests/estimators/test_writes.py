"""An objective that writes to its arguments has the gradient of its twin that does not."""

import collections
import logging
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.estimators.common import SETTINGS, Estimated, assert_same_gradients, estimated, gradients
from tests.helpers import assert_bits, randn

LARGE = 300_000  # elements


@pytest.fixture
def x(device):
    return randn(4, device=device).requires_grad_()


def advance(a, state):
    state += a
    return state.square().sum()


def advanced(a, state):
    return (state + a).square().sum()


@pytest.mark.parametrize("distribution", ["rademacher", lambda _: 1.0])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_state_is_advanced_once_and_the_gradient_is_right(device, distribution, chunk_size):
    a, state = torch.ones(1, device=device, requires_grad=True), torch.zeros(1, device=device)
    decorate = zogx.zero_order(distribution, "antithetic", 0, 50, 0.5, chunk_size=chunk_size)
    decorate(advance)(a, state).backward()
    assert (a.grad.item(), state.item()) == (pytest.approx(2), 1)


def test_each_step_of_a_rollout_starts_from_its_own_state(x):
    state = torch.zeros_like(x)
    assert_same_gradients(
        lambda: sum(estimated(advance)(x, state=state) for _ in range(3)),
        lambda: sum(estimated(advanced)(x, step * x.detach()) for step in range(3)),
        [x],
    )


@pytest.mark.parametrize("step", [torch.Tensor.add_, torch.add], ids=["written", "rebound"])
def test_a_state_in_a_record(x, step):
    def f(a, world):
        world.state = step(world.state, a)
        world.time += 1
        return world.state.square().sum() * world.time

    world = types.SimpleNamespace(state=torch.ones_like(x), time=0)
    assert_same_gradients(
        lambda: estimated(f)(x, world), lambda: estimated(advanced)(x, torch.ones_like(x)), [x]
    )
    assert_bits(world.state, x + 1)
    assert world.time == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((3,), torch.nan),
        lambda: torch.ones(3).to(torch.float8_e4m3fn),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.ones(1).expand(3),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.ones(3, device="meta"),
        lambda: np.array(["text", None]),
        lambda: np.broadcast_to(np.nan, (3,)),
    ],
)
def test_an_unusual_argument_that_is_only_read_costs_no_evaluation(x, make):
    calls, argument = [], make()
    record = types.SimpleNamespace(field=argument)
    estimated(lambda a, _, r: calls.append(r is record) or a.sum())(x, argument, record).backward()
    assert calls == [True] * 71


def test_under_torch_func(x):
    torch.manual_seed(1)
    gradient = torch.func.grad(lambda x: estimated(advance)(x, torch.ones_like(x)))(x.detach())
    assert_bits([gradient], gradients(lambda: estimated(advanced)(x, torch.ones_like(x)), [x]))


@pytest.mark.parametrize("start", [0.0, 1.0], ids=["unchanged by the call", "changed"])
@pytest.mark.parametrize("make", [torch.ones, lambda n: np.ones(n, "f")], ids=["tensor", "array"])
def test_a_write_through_numpy(start, make):
    x, state = torch.full((4,), start, requires_grad=True), make(4)

    def through_numpy(a, state):
        np.asarray(state)[:] += a.numpy()
        return torch.as_tensor(state).square().sum()

    assert_same_gradients(
        lambda: estimated(through_numpy)(x, state),
        lambda: estimated(advanced)(x, torch.ones(4)),
        [x],
    )
    assert state.tolist() == [1 + start] * 4


def test_a_write_that_only_perturbed_points_make(x):
    def f(a, state):
        return (state.add_(1) if a[0] > x[0] else state) @ a

    state = torch.ones_like(x)
    assert_same_gradients(
        lambda: estimated(f)(x, state), lambda: estimated(lambda a: f(a, state.clone()))(x), [x]
    )
    assert state.tolist() == [1] * 4


def test_a_tensor_that_is_passed_twice_stays_one(x):
    def f(a, first, second):
        first += a
        return second.square().sum()

    state = torch.ones_like(x)
    assert_same_gradients(
        lambda: estimated(f)(x, state, state),
        lambda: estimated(advanced)(x, torch.ones_like(x)),
        [x],
    )


def test_views_of_one_state_stay_views(x):
    def f(a, column, state):
        column += a
        return state[:, 0].square().sum()

    state = torch.ones(4, 2, device=x.device)
    assert_same_gradients(
        lambda: estimated(f)(x, state[:, 0], state),
        lambda: estimated(advanced)(x, torch.ones_like(x)),
        [x],
    )
    assert_bits(state[:, 0], x + 1)


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_an_argument_of_any_size_is_advanced_once(make, size):
    @zogx.zero_order("rademacher", "forward", num_samples=5)
    def f(w, state):
        state += 1
        return w * float(state[0])

    w, state = torch.ones((), requires_grad=True), make(size)
    f(w, state).backward()
    assert (w.grad, state[-1]) == (pytest.approx(1), 1)


def test_large_scratch_space_is_accepted(x):
    scratch = torch.zeros(LARGE, device=x.device)
    assert_same_gradients(
        lambda: estimated(lambda a, out: torch.sin(a, out=out[:4]).sum())(x, scratch),
        lambda: estimated(lambda a: a.sin().sum())(x),
        [x],
    )


@pytest.mark.parametrize(
    "double",
    [
        lambda v: v.mul_(2),
        lambda v: v.data.mul_(2),
        lambda v: 2 * v.unsqueeze_(0)[0],
    ],
    ids=["in place", "through data", "a new shape"],
)
def test_a_variable_is_never_changed(x, double):
    before = x.detach().clone()
    assert_same_gradients(
        lambda: estimated(lambda v: double(v).square().sum(0))(x),
        lambda: estimated(lambda v: (2 * v).square().sum())(x),
        [x],
    )
    assert_bits(x, before)


def test_a_variable_with_gaps_is_put_back(device):
    x = randn(8, device=device).requires_grad_()
    before = x.detach().clone()
    expected = gradients(lambda: estimated(lambda v: (2 * v).sum())(x[::2]), [x])
    assert_bits(gradients(lambda: estimated(lambda v: v.mul_(2).sum())(x[::2]), [x]), expected)
    assert_bits(x, before)


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_module_that_starts_in_place(device, size, chunk_size):
    x = randn(size, device=device).requires_grad_()

    def loss(inplace):
        first = nn.LeakyReLU(0.5, inplace)
        module = Estimated(lambda m, h: m.first(h).sum(), first=first, chunk_size=chunk_size)
        module.num_samples = 3
        return module(x.tanh())

    assert_same_gradients(lambda: loss(True), lambda: loss(False), [x])


def test_a_write_to_a_parameter_lasts_and_happens_once(x):
    writing, plain = (
        Estimated(body, w=nn.Parameter(x.detach().clone()))
        for body in (lambda m: m.w.mul_(2).square().sum(), lambda m: (2 * m.w).square().sum())
    )
    assert_same_gradients(writing, plain, [writing.w], [plain.w])
    assert_bits(writing.w, 2 * x)


def test_a_large_embedding_may_limit_its_norms(device):
    table = nn.Embedding(LARGE // 4, 4, max_norm=0.5, device=device)
    module = Estimated(lambda m, rows: m.table(rows).sum(), table=table, num_samples=2)
    module(torch.arange(50, device=device)).backward()
    assert table.weight.grad.any() and table.weight[:50].norm(dim=1).max() < 0.5001


def rebinding(module, a):
    module.state = a + (1 if module.state is None else module.state)
    return module.state.square().sum()


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("kind", ["written", "rebound", "none", "none as a buffer"])
def test_state_in_a_modules_attribute(x, kind, chunk_size):
    body = (lambda m, a: advance(a, m.state)) if kind == "written" else rebinding
    module = Estimated(body, chunk_size=chunk_size)
    if kind == "none as a buffer":
        module.register_buffer("state", None)
    else:
        module.state = None if kind == "none" else torch.ones_like(x)
    reference = zogx.zero_order(argnums=1, chunk_size=chunk_size, **SETTINGS)
    assert_same_gradients(
        lambda: module(x), lambda: reference(lambda _, a: advanced(a, 1))(None, x), [x]
    )
    assert_bits(module.state, x + 1)


def test_an_attribute_that_is_made_on_first_use(x):
    def body(module, a):
        if not module.ready:
            module.ready, module.scale = True, torch.full_like(a, 3)
        return module.scale @ a

    module = Estimated(body, ready=False)
    assert_same_gradients(
        lambda: module(x), lambda: estimated(torch.dot)(x, torch.full_like(x, 3).detach()), [x]
    )
    assert module.ready and module.scale.tolist() == [3] * 4


def incremented(module):
    module.state += 1
    return float(torch.as_tensor(module.state).flatten()[0])


def appended(module):
    module.state.append(None)
    return len(module.state)


def counted(module):
    module.state["counts"][0][0] += 1
    return float(module.state["counts"][0][0])


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: torch.zeros(4), incremented),
        (lambda: torch.zeros(LARGE), incremented),
        (lambda: np.zeros(LARGE), incremented),
        (float, incremented),
        (list, appended),
        (collections.deque, appended),
        (lambda: {"counts": ([0],)}, counted),
        (lambda: {"counts": [torch.zeros(1)]}, counted),
    ],
)
def test_an_attribute_of_any_kind_and_size_is_advanced_once(make, step):
    w = nn.Parameter(torch.ones(()))
    module = Estimated(lambda m: m.w * step(m), w=w, state=make(), distribution="rademacher")
    module.num_samples = 5
    module().backward()
    assert (w.grad, step(module)) == (pytest.approx(1), 2)


def test_a_buffer_that_is_written_through_data_is_advanced_once(x):
    module = Estimated(lambda m, a: m.count.data.add_(1) * a.sum())
    module.register_buffer("count", x.new_zeros(()))
    assert_same_gradients(lambda: module(x), lambda: estimated(torch.sum)(x), [x])
    assert module.count == 1


def test_a_write_to_a_frozen_parameter_is_refused(x):
    frozen = nn.Parameter(torch.ones_like(x), requires_grad=False)
    with pytest.raises(RuntimeError, match=r"not perturbed.*make it a buffer"):
        Estimated(lambda m, a: advance(a, m.state), state=frozen)(x)


def test_a_frozen_embedding_may_limit_its_norms(x):
    table = nn.Embedding.from_pretrained(torch.ones(3, 4, device=x.device), max_norm=1.0)
    row = torch.tensor(1, device=x.device)
    module = Estimated(lambda m, a: m.table(row) @ a, table=table)
    limited = torch.full_like(x, 0.5)
    expected = gradients(lambda: estimated(lambda p: limited @ p[1])([limited, x]), [x])
    torch.testing.assert_close(gradients(lambda: module(x), [x]), expected)
    assert table.weight[:, 0].tolist() == pytest.approx([1, 0.5, 1])


@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize(
    "keep",
    [lambda v: v, lambda v: v[:2], lambda v: v.cpu().numpy()],
    ids=["itself", "a view", "an array"],
)
def test_the_points_that_an_objective_keeps_stay_as_it_saw_them(device, size, keep):
    x, kept, seen = randn(size, device=device).requires_grad_(), [], []

    @zogx.zero_order(num_samples=70 if size == 2 else 7)  # more than one block of points
    def f(v):
        kept.append(keep(v))
        seen.append(v[:2].tolist())
        return v.sum()

    f(x).backward()
    assert [point[:2].tolist() for point in kept] == seen


class World:
    def __init__(self):
        self.position, self.visited = 0.0, set()

    def advance(self, a):
        self.visited.add(len(self.visited))
        self.position = self.position + a
        return self.position * len(self.visited)


class SlottedWorld:
    __slots__ = "position", "visited"
    __init__, advance = World.__init__, World.advance


class ModuleWorld(nn.Module):
    advance = World.advance

    def __init__(self):
        super().__init__()
        World.__init__(self)


class DictWorld(dict):
    __init__, advance = World.__init__, World.advance


class InASet:
    def __init__(self):
        self.worlds = {World()}

    def __getattr__(self, name):
        return getattr(*self.worlds, name)


class Wrapper:
    def __init__(self):
        self.inner = World()
        self.inner.owner, self.logger = self, logging.getLogger("world")

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("kind", [World, SlottedWorld, ModuleWorld, Wrapper, DictWorld, InASet])
@pytest.mark.parametrize("is_attribute", [False, True])
def test_an_object_of_the_users_class_is_advanced_once(kind, is_attribute):
    settings = {"method": "antithetic", "num_samples": 20, "sigma": 0.5}

    class Layer(zogx.nn.ZeroOrderGradientModule, distribution="rademacher", **settings):
        def forward(self, a):
            return self.world.advance(a)

    a, world, layer = torch.ones((), requires_grad=True), kind(), Layer()
    layer.world = world
    function = zogx.zero_order("rademacher", **settings)(lambda a, world: world.advance(a))
    (layer(a) if is_attribute else function(a, world)).backward()
    assert (a.grad.item(), world.position.item(), world.visited) == (pytest.approx(1), 1, {0})


def test_an_installed_packages_object_and_one_with_a_thread_are_not_rewound(x):
    def f(a, graph, recorder):
        graph.add_node(len(graph))
        recorder.rows.append(0)
        return a.sum()

    graph, recorder = pytest.importorskip("networkx").Graph(), World()
    recorder.rows, recorder.thread = [], threading.Thread()
    zogx.zero_order(num_samples=3)(f)(x, graph, recorder).backward()
    assert len(graph) == len(recorder.rows) == 4


def test_the_package_of_the_function_is_the_users_even_if_it_is_installed(x):
    def f(a, graph):
        graph.add_node(len(graph))
        return a.sum()

    graph, f.__module__ = pytest.importorskip("networkx").Graph(), "networkx.mine"
    zogx.zero_order(num_samples=3)(f)(x, graph).backward()
    assert len(graph) == 1
