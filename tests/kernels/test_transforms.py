"""zogx under torch's compiler and function transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import zogx
from tests.estimators.test_nn import Net, gradients
from tests.helpers import assert_bits, each_method, randn

ops = torch.ops.zogx


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_operator_passes_opcheck(device):
    def make(*shape):
        return torch.rand(shape, device=device)

    seed, weights = torch.tensor(3, device=device), make(2)
    momentum = 3, [0.1] * 3, 0, 0, [], [], []
    calls = [
        (ops.noise.default, [make(3), make(2, 2)], -5, None, 1, 0, [], []),
        (ops.perturb.default, [make(3)], [make(3)], 0, seed, 0.0, make(), 1, 1, [4], [9]),
        (ops.perturb.default, [make(3)], [], 5, None, 0.5, None, 1, 0, [], []),
        (ops.accumulate.default, [make(3)], 5, None, [1.0, 2.0], None, 0, 2, [], [], False),
        (ops.accumulate.default, [make(3)], 0, seed, [], weights, 0, 0, [], [], True),
        (ops.stack.default, [make(4, 3)], [make(3)], 5, 0.5, 1, 4, True, 0, 0, *[[]] * 4, None),
        (
            ops.stack.default,
            [make(3)],
            [make(3)],
            5,
            1.0,
            1,
            0,
            True,
            0,
            0,
            *[[]] * 3,
            [make(3)],
            None,
        ),
        (ops.both_sums.default, [make(3)], [make(3)], 5, [1.0, 2.0], 0, []),
        (ops.update.default, [make(3)], [], [make(3)], 5, weights, 2.0, None, *momentum),
        (ops.check_writable.default, [make(3)], [make(3)]),
        (ops.row_sums.default, make(3, 2), seed, make(4, 3), 2, 1, make(2**16)),
        (ops.add_low_rank.default, make(4, 3), make(4, 2), 5, 0, 1, 2, 0, 4, 1, 0.1, False, 2, 0.1),
    ]
    for operator, *arguments in calls:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}
    never_traced = [
        (ops.weigh.default, make(6), 0, 2, False, 1, 2, 1, 1e9),
        (ops.slopes.default, make(4, 3, 2), make(3, 2), 0, 2, 1, 1.0, 1.0),
        (ops.layer.default, make(3, 2, 4), make(3, 4, 4), make(3, 1, 4)),
        (ops.norm.default, make(6, 4), make(3, 4), None, True, 1e-5),
    ]
    for operator, *arguments in never_traced:
        results = torch.library.opcheck(operator, tuple(arguments), test_utils="test_schema")
        assert set(results.values()) == {"SUCCESS"}
    calls += never_traced
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("zogx::")}
    in_python = {"zogx::draw", "zogx::poisson", "zogx::require"}  # only a step's tracer meets these
    assert {call[0].name() for call in calls} == registered - in_python


def kernels(params, seed, scale, sample):
    z = zogx.noise(params, seed, sample=sample, distribution="uniform")
    moved = zogx.perturb(params, seed, scale, sample=sample, leaves=[4, 2], offsets=[0, 9])
    zogx.perturb(params["a"], seed, scale, out=params["a"])
    zogx.accumulate([moved["a"], params["b"]], seed, [scale, 2.0], first_sample=sample)
    return [*z.values(), *moved.values(), *params.values()]


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_the_kernels_compile_whole_and_numbers_may_change(device, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(kernels, fullgraph=True, backend=counter)
    seeds = [*range(5, 17), 2**63 - 1, 2**63, 2**64 - 1, torch.tensor(4, device=device)]
    for i, seed in enumerate(seeds):
        params = {"a": randn(5, device=device), "b": randn((3, 2), "bfloat16", device).t()}
        twin = {name: tensor.clone() for name, tensor in params.items()}
        assert_bits(
            compiled(params, seed, 0.1 * (i + 1), i + 2), kernels(twin, seed, 0.1 * (i + 1), i + 2)
        )
        assert counter.frame_count <= 2 or i >= 12


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_autograd_notices_a_compiled_write(device, compiler):
    x = torch.ones(3, device=device, requires_grad=True)
    loss = x.square().sum()
    write = torch.compile(lambda x: zogx.accumulate(x, 1, [1.0]), fullgraph=True, backend=compiler)
    write(x)
    assert_bits(x, zogx.accumulate(torch.ones_like(x), 1, [1.0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def objective(x, batch):
    return (batch @ x).sin().sum()


def by_backward(f, x, batch):
    x = x.clone().requires_grad_()
    f(x, batch).backward()
    return x.grad


def by_vjp(f, x, batch):
    value, pull = torch.func.vjp(lambda x: f(x, batch), x)
    return pull(torch.ones_like(value))[0]


WAYS = {
    "grad": lambda f, *args: torch.func.grad(f)(*args),
    "vjp": by_vjp,
    "compiled": lambda f, *args: by_backward(torch.compile(f, backend="aot_eager"), *args),
    "compiled with backward": torch.compile(by_backward, backend="aot_eager"),
    "compiled grad": lambda f, *args: torch.compile(torch.func.grad(f), backend="aot_eager")(*args),
}


@each_method
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("settings", [{}, {"chunk_size": 4}, {"distribution": torch.randn}])
def test_transforms_give_the_gradient_of_backward(device, method, way, settings):
    estimated = zogx.zero_order(method=method, num_samples=3, **settings)(objective)

    def f(x, batch):
        return 2 * estimated(x.cos(), batch + 1)

    args = randn(4, device=device), randn((5, 4), device=device)
    torch.manual_seed(1)
    expected = by_backward(f, *args)
    torch.manual_seed(1)
    assert_bits(WAYS[way](f, *args), expected)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_compiled_objective(device, compiler):
    counter, results = CompileCounterWithBackend(compiler), []
    args = randn(4, "float64", device), randn((5, 4), "float64", device)
    for inner in (objective, torch.compile(objective, backend=counter)):
        torch.manual_seed(1)
        results.append(by_backward(zogx.zero_order(num_samples=30)(inner), *args))
    torch.testing.assert_close(*results)
    assert counter.frame_count == 1


def test_under_autocast_it_is_autocast_inside_the_objective(device):
    args, autocast = (
        (randn(4, device=device), randn((5, 4), device=device)),
        torch.autocast(device.type),
    )
    decorate = zogx.zero_order(method="antithetic", num_samples=3)
    torch.manual_seed(1)
    expected = by_backward(decorate(autocast(objective)), *args)
    torch.manual_seed(1)
    with autocast:
        assert_bits(by_backward(decorate(objective), *args), expected)


def test_the_module_under_transforms(device):
    net, x = Net().to(device), randn((4, 3), device=device)
    expected = gradients(net, x)
    assert_bits(gradients(torch.compile(net, backend="aot_eager"), x), expected)
    params = {name: p.detach() for name, p in net.named_parameters() if p.requires_grad}
    torch.manual_seed(1)
    found = torch.func.grad(lambda params: torch.func.functional_call(net, params, x))(params)
    assert_bits(list(found.values()), expected)


def test_an_objective_that_holds_a_tensor_of_the_transform(device):
    def f(x, batch):
        held = batch + 1
        return zogx.zero_order(num_samples=3)(lambda x: objective(x, held))(x)

    args = randn(4, device=device), randn((5, 4), device=device)
    torch.manual_seed(1)
    expected = by_backward(f, *args)
    torch.manual_seed(1)
    assert_bits(torch.func.grad(f)(*args), expected)


def test_vmap_works_where_no_gradient_is_wanted(device):
    x = randn((3, 4), device=device)
    assert_bits(torch.vmap(zogx.zero_order()(torch.amax))(x), x.amax(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_work_says_so(device):
    f, x = zogx.zero_order()(torch.sum), randn(3, device=device)
    for message, attempt in [
        ("under torch.vmap", lambda: torch.vmap(f)(x.clone().requires_grad_())),
        ("under torch.vmap", lambda: torch.vmap(torch.func.grad(f))(x)),
        ("jacrev", lambda: torch.func.jacrev(f)(x)),
        ("forward-mode", lambda: torch.func.jvp(f, (x,), (x,))),
        ("forward-mode", lambda: torch.func.jacfwd(f)(x)),
        ("second derivative", lambda: torch.func.grad(lambda x: torch.func.grad(f)(x).sum())(x)),
        ("forward-mode", lambda: torch.func.jvp(torch.func.grad(f), (x,), (x,))),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attempt()
