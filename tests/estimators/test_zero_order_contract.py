"""When zero_order evaluates, what it leaves alone, and what it refuses."""

import gc
import math
import re
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zogx
from tests.estimators.common import Estimated
from tests.helpers import assert_bits, randn
from zogx.guards import generators_for


@pytest.fixture
def x(device):
    return randn(6, device=device).requires_grad_()


def states(x):
    return [generator.get_state().tolist() for generator in generators_for([x])]


@pytest.mark.parametrize(("method", "more"), [("naive", 5), ("forward", 5), ("antithetic", 10)])
def test_all_evaluations_are_at_the_call_and_have_no_graph(x, method, more):
    calls = []

    @zogx.zero_order(method=method, num_samples=5)
    def f(x):
        calls.append(torch.is_grad_enabled() or x.requires_grad)
        return torch.tensor(x.cpu().numpy().sum())

    loss = f(x)
    assert calls == [False] * (1 + more)
    loss.backward(create_graph=False)
    assert calls == [False] * (1 + more)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_evaluates_once_and_still_draws_a_seed(x, mode):
    calls = []
    f = zogx.zero_order(num_samples=5)(lambda x: calls.append(1) or x.sum())
    torch.manual_seed(0)
    f(x)
    expected = states(x)
    calls.clear()
    torch.manual_seed(0)
    with mode():
        assert not f(x).requires_grad
    assert states(x) == expected and len(calls) == 1


def test_seeds_come_from_the_generator(x):
    def gradient(generator=None):
        return torch.autograd.grad(zogx.zero_order(generator=generator)(torch.sum)(x), x)[0]

    assert not torch.equal(gradient(), gradient())
    before = states(x)
    first, second = (gradient(torch.Generator(x.device).manual_seed(3)) for _ in range(2))
    assert_bits(first, second)
    assert states(x) == before


def test_perturbed_evaluations_leave_the_random_state_even_when_they_fail(x):
    def f(y):
        noise = torch.rand_like(y)
        if failing and not torch.equal(y, x):
            raise KeyError("objective")
        return (y * noise).sum()

    estimated, failing = zogx.zero_order(num_samples=3)(f), False
    torch.manual_seed(0)
    with torch.no_grad():
        estimated(x)
    expected = states(x)
    torch.manual_seed(0)
    estimated(x).backward()
    assert states(x) == expected
    failing = True
    torch.manual_seed(0)
    with pytest.raises(KeyError, match="objective"):
        estimated(x)
    assert states(x) == expected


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


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("own_generator", [True, False])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_a_checkpoint_that_draws_another_seed_gets_that_seeds_gradient(
    x, reentrant, own_generator, batch_dims
):
    generator = torch.Generator() if own_generator else torch.default_generator
    layer = zogx.zero_order(
        method="antithetic",
        num_samples=4,
        generator=generator if own_generator else None,
        scalar_output=False,
        batch_dims=batch_dims,
    )(torch.sin)

    generator.manual_seed(1)
    layer(x)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    generator.manual_seed(1)
    keywords = {"use_reentrant": reentrant, "preserve_rng_state": own_generator}
    checkpoint(layer, x, **keywords).sum().backward()
    assert_bits(x.grad, expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_sampler_does_not_shift_the_masks_of_a_checkpoint(x, reentrant):
    layer, masks = zogx.zero_order(torch.randn, num_samples=4, scalar_output=False)(torch.sin), []

    def block(x):
        y = layer(x)
        masks.append(torch.rand(6).to(x))
        return (y * masks[-1]).square().sum()

    checkpoint(block, x, use_reentrant=reentrant).backward()
    assert_bits(*masks)
    assert x.grad.all()


@pytest.mark.parametrize("distribution", ["normal", torch.randn])
def test_a_scalar_loss_saves_no_noise(distribution):
    x, sizes = torch.ones(1000, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        zogx.zero_order(distribution, num_samples=9)(torch.sum)(x)
    assert sizes == [9, 1 if distribution == "normal" else 1000]  # the seed, or a running sum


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


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_what_the_objective_reads_may_change_before_backward(make):
    w, s, held = torch.ones((), requires_grad=True), make(4), make(4)
    f = zogx.zero_order("rademacher", "forward")(lambda w, s: w * w * float(s[0] * held[0]))
    loss = f(w, s)
    expected = torch.autograd.grad(loss, w, retain_graph=True)
    s *= -5
    held *= 2
    w.detach().add_(7)
    assert_bits(torch.autograd.grad(loss, w), expected)
    assert expected[0] in (1, 3)  # (f(1 + z) - f(1)) * z, for z = -1 or 1


def test_a_modules_attribute_may_change_before_backward():
    w = torch.nn.Parameter(torch.ones(()))
    module = Estimated(lambda m: m.w * m.slope, w=w, slope=1.0, distribution="rademacher")
    loss = module()
    module.slope = -5.0
    loss.backward()
    assert w.grad == pytest.approx(1)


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


@pytest.mark.parametrize(
    ("values", "dtype", "sigma"),
    [
        ([1, 1, 1, 2048], torch.bfloat16, 1.0),
        ([2048] * 4, torch.bfloat16, 1.0),
        ([1] * 9999 + [-2048, math.inf, math.nan], torch.bfloat16, 1.0),
        ([1], torch.bfloat16, 1e-3),
        ([0], torch.float16, 1e-9),
        ([1, 1e9], torch.float32, 1.0),
    ],
)
def test_a_sigma_that_rounds_away_in_any_element_is_refused(device, values, dtype, sigma):
    x = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"rounds away.*Raise sigma to at least") as error:
        zogx.zero_order(sigma=sigma)(pytest.fail)(x)
    advised = float(re.search(r"at least (\S+),", str(error.value))[1])
    zogx.zero_order(sigma=advised)(torch.sum)(x)
    zogx.zero_order(sigma=sigma)(torch.sum)(x.double())


def test_sigma_is_checked_in_every_call_on_the_cpu():
    f, x = zogx.zero_order()(torch.sum), torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    f(x)
    with pytest.raises(ValueError, match="an element of size 2048"):
        f(2048 * x)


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
