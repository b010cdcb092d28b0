"""When zero_order evaluates, what it leaves alone, and what it refuses."""

import gc
import math
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zogx
from tests.helpers import assert_bits, randn
from zogx._base.random_state import generators_for


@pytest.fixture
def x(device):
    return randn(6, device=device).requires_grad_()


def states(x):
    return [generator.get_state().tolist() for generator in generators_for([x])]


@pytest.mark.parametrize(("method", "more"), [("naive", 5), ("forward", 5), ("antithetic", 10)])
def test_one_evaluation_at_the_call_and_no_graph_inside_any(x, method, more):
    calls = []

    @zogx.zero_order(method=method, num_samples=5)
    def f(x):
        calls.append(torch.is_grad_enabled() or x.requires_grad)
        return torch.tensor(x.cpu().numpy().sum())

    loss = f(x)
    assert calls == [False]
    loss.backward(create_graph=False)
    assert calls == [False] * (1 + more)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_evaluates_once_and_still_draws_a_seed(x, mode):
    calls = []
    f = zogx.zero_order(num_samples=5)(lambda x: calls.append(1) or x.sum())
    torch.manual_seed(0)
    f(x)
    expected = states(x)
    torch.manual_seed(0)
    with mode():
        assert not f(x).requires_grad
    assert states(x) == expected and len(calls) == 2


def test_seeds_come_from_the_generator(x):
    def gradient(generator=None):
        return torch.autograd.grad(zogx.zero_order(generator=generator)(torch.sum)(x), x)[0]

    assert not torch.equal(gradient(), gradient())
    before = states(x)
    first, second = (gradient(torch.Generator(x.device).manual_seed(3)) for _ in range(2))
    assert_bits(first, second)
    assert states(x) == before


def test_backward_leaves_the_random_state_even_when_it_fails(x):
    def f(x):
        noise = torch.rand_like(x)
        if failing:
            raise KeyError("objective")
        return (x * noise).sum()

    failing = False
    loss = zogx.zero_order(num_samples=3)(f)(x)
    torch.rand_like(x)
    before = states(x)
    loss.backward(retain_graph=True)
    assert states(x) == before
    failing = True
    with pytest.raises(KeyError, match="objective"):
        loss.backward()
    assert states(x) == before


@pytest.mark.parametrize("at_call", [True, False])
def test_evaluations_see_the_calls_autocast(x, at_call):
    seen = set()

    @zogx.zero_order(num_samples=2)
    def f(x):
        product = x.view(2, 3) @ x.view(3, 2)
        seen.add(product.dtype)
        return product.sum()

    with torch.autocast(x.device.type, torch.bfloat16, enabled=at_call):
        loss = f(x)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=not at_call):
        loss.backward()
    assert seen == {torch.bfloat16 if at_call else torch.float32}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_plain_gradient(x, reentrant):
    layer = zogx.zero_order(method="forward", num_samples=4, scalar_output=False)(torch.sin)

    def block(x):
        return torch.dropout(layer(2 * x), 0.5, True).square().sum()

    torch.manual_seed(1)
    (expected,) = torch.autograd.grad(block(x), x)
    torch.manual_seed(1)
    checkpoint(block, x, use_reentrant=reentrant).backward()
    assert_bits(x.grad, expected)


def test_the_callers_tensors_are_not_written(x):
    before, version = x.detach().clone(), x._version
    zogx.zero_order(method="antithetic", num_samples=3)(torch.sum)(x).backward()
    assert_bits(x, before)
    assert x._version == version


def test_an_objective_that_moves_its_points_as_cudnn_does(x):
    def gradient(f):
        torch.manual_seed(1)
        return torch.autograd.grad(zogx.zero_order(num_samples=200)(f)(x), x)

    assert_bits(gradient(lambda x: x.set_(x.clone()).sum()), gradient(torch.sum))


def test_containers_and_the_output_may_change_afterwards(x):
    f = zogx.zero_order("rademacher", "forward", num_samples=3)(lambda x, b: x[0] * b.pop("slope"))
    batch = {"slope": 4.0}
    loss = f(x, batch)
    batch["slope"] = 0.0
    loss.div_(2).backward()
    assert x.grad[0].item() == pytest.approx(2, rel=1e-6)


@pytest.mark.parametrize("changed", range(3))
def test_an_argument_changed_before_backward_is_an_error(x, changed):
    tensors = [x, torch.ones_like(x), torch.ones_like(x)]
    loss = zogx.zero_order()(lambda x, b, key: x @ b[0] + key[0])(x, [tensors[1]], key=tensors[2])
    tensors[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_frees_the_arguments_without_the_garbage_collector(x):
    batch = torch.ones_like(x)
    alive = weakref.ref(batch)
    gc.disable()
    try:
        loss = zogx.zero_order()(torch.dot)(x, batch)
        del batch
        loss.backward()
        assert alive() is None
    finally:
        gc.enable()


def test_a_second_derivative_is_refused(x):
    loss = zogx.zero_order()(torch.sum)(x) + (x**3).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1), (torch.float32, 0)])
def test_one_warning_when_sigma_rounds_away(device, dtype, count):
    x = torch.ones(70, 90, dtype=dtype, device=device, requires_grad=True)
    f = zogx.zero_order(sigma=1e-3)(torch.sum)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            f(x).backward()
    assert ["Raise sigma" in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("sigma", value, ValueError) for value in (0, -1.0, math.inf, math.nan)),
        ("sigma", "1", TypeError),
        ("num_samples", 0, ValueError),
        ("num_samples", 2**32, ValueError),
        ("num_samples", 2.5, TypeError),
        ("method", "central", ValueError),
        ("distribution", "cauchy", ValueError),
        ("distribution", 3, TypeError),
        ("distribution", torch.distributions.Normal, TypeError),
        ("argnums", (), ValueError),
        ("argnums", (0, 0), ValueError),
        ("argnums", "0", TypeError),
        ("chunk_size", 0, ValueError),
        ("generator", 0, TypeError),
        ("scalar_output", "no", TypeError),
    ],
)
def test_nonsense_settings_are_named(name, value, error):
    with pytest.raises(error, match=name):
        zogx.zero_order(**{name: value})


def test_bad_calls(x):
    with pytest.raises(ValueError, match=r"argnums is \(1,\), but the call has 1 positional"):
        zogx.zero_order(argnums=1)(torch.sum)(x)
    with pytest.raises(ValueError, match="name each argument once"):
        zogx.zero_order(argnums=(0, -1))(torch.sum)(x)
    with pytest.raises(TypeError, match="with its parentheses"):
        zogx.zero_order(torch.sum)(x)
    with pytest.raises(TypeError, match=r"must return a tensor, but returned 1\.0"):
        zogx.zero_order()(lambda x: 1.0)(x)
    with pytest.raises(RuntimeError, match=r"shape \[1\]; reduce it, or pass scalar_output=False"):
        zogx.zero_order()(lambda x: x[:1])(x)
    with pytest.raises(TypeError, match="complex64"):
        zogx.zero_order()(torch.norm)(x.to(torch.complex64))
    with pytest.raises(ValueError, match="to_dense"):
        zogx.zero_order()(torch.sum)(x.to_sparse())


def test_bad_evaluations(x):
    with pytest.raises(ValueError, match=r"asked for shape \[6\] and returned \[6, 1\]"):
        zogx.zero_order(torch.distributions.Normal(torch.zeros(1), 1))(torch.sum)(x).backward()
    with pytest.raises(TypeError, match="a sampler's result"):
        zogx.zero_order(lambda _: None)(torch.sum)(x).backward()
    with pytest.raises(RuntimeError, match="keep the shape fixed"):
        zogx.zero_order(scalar_output=False)(lambda y: y[y == x])(x).sum().backward()
    with pytest.raises(RuntimeError, match="leave chunk_size at None"):
        zogx.zero_order(chunk_size=2)(lambda x: x[int(x[0] > 0)])(x).backward()
