"""Solvers as layers: smoothed outputs, many points in a call, Gumbel noise, and the loss."""

import hashlib
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import zogx
from tests import reference
from tests.helpers import SIGMAS, assert_bits, each_method
from zogx import kernels
from zogx.kernels import draw_seed
from zogx.nn import FenchelYoungLoss, ZeroOrderGradientModule

LAYER = {"scalar_output": False, "batch_dims": 1, "smooth": True}
COUNT = 40_000


def argmax(scores):
    return F.one_hot(scores.argmax(-1), scores.shape[-1])


def ranks(scores):
    return scores.argsort().argsort()


def scores_on(device, dtype=torch.float64):
    return torch.tensor(
        [[1.0, 0, -1], [0.2, 0.3, 0.1]], dtype=dtype, device=device, requires_grad=True
    )


def with_gradient(function, x, seed=0):
    torch.manual_seed(seed)
    value = function(x)
    cotangent = torch.arange(value.numel()).cos().view_as(value).to(value)
    return value.detach(), torch.autograd.grad(value, x, cotangent)[0]


@pytest.mark.parametrize("method", ["naive", "forward"])
def test_an_argmax_under_gumbel_noise_is_a_softmax(device, method):
    layer = zogx.zero_order("gumbel", method, 0, COUNT, 0.5, vectorized=True, **LAYER)(argmax)
    value, gradient = with_gradient(layer, x := scores_on(device))
    wanted, wanted_gradient = with_gradient(lambda x: (x / 0.5).softmax(1), x)
    assert ((value - wanted).abs() < SIGMAS * (wanted * (1 - wanted) / COUNT).sqrt()).all()
    # A score has variance 1, and a weight is at most 2 / sigma.
    assert (gradient - wanted_gradient).abs().max() < SIGMAS * 4 / math.sqrt(COUNT)
    assert wanted_gradient.abs().max() > 3 * SIGMAS * 4 / math.sqrt(COUNT)


@each_method
def test_ranks_under_normal_noise_are_sums_of_the_normal_distribution_function(device, method):
    def exact(x):
        return torch.special.ndtr((x[:, :, None] - x[:, None]) / math.sqrt(2)).sum(2) - 0.5

    layer = zogx.zero_order("normal", method, 0, 10 * COUNT, vectorized=True, **LAYER)(ranks)
    (value, gradient), wanted = (with_gradient(f, scores_on(device)) for f in (layer, exact))
    error = SIGMAS / math.sqrt(10 * COUNT)  # a rank's deviation is at most 1, and a weight 4
    assert (value - wanted[0]).abs().max() < error and (
        gradient - wanted[1]
    ).abs().max() < 4 * error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.sanitized
def test_gumbel_noise_is_the_streams_on_every_back_end(backend, dtype):
    """A point from 0 is the draw itself, and a weight of 1 gives the score."""
    seed, zeros = 2**63 + 5, torch.zeros(70_001, dtype=dtype, device=backend)
    draws, scores = zip(*(reference.gumbel(70_001, seed, k, 4) for k in range(5)))
    out = zeros.new_empty(3, 70_001)
    address = {"seed": seed, "distribution": "gumbel", "leaves": [4], "first": 2, "rows": 3}
    kernels.points([out], [zeros], scale=1.0, mirrored=False, **address)
    np.testing.assert_array_equal(out.cpu(), np.stack(draws[2:]))
    number, table = kernels.source("gumbel", zeros, scores=True)
    kernels.row_sums(zeros, torch.tensor(kernels.signed(seed)), torch.eye(5)[3], number, 4, table)
    np.testing.assert_array_equal(zeros.cpu(), scores[3])


def test_no_logarithms_last_bits_could_change_the_tables():
    tables, logs = (
        torch.stack(kernels.gumbel_tables(torch.device("cpu"))).numpy(),
        np.log((np.arange(2**16) + 0.5) / 2**16),
    )
    for table, exact in zip(tables, (-np.log(-logs), 1 + logs)):
        error = 2 * np.spacing(np.maximum(np.abs(exact), 1))
        assert ((exact - error).astype("f4") == table).all()
        assert ((exact + error).astype("f4") == table).all()
    assert hashlib.sha256(tables.astype("<f4").tobytes()).hexdigest()[:16] == "0bdb7ceb598aea9e"


@pytest.mark.parametrize(
    ("distribution", "method"),
    [
        ("normal", "antithetic"),
        ("gumbel", "forward"),
        ("gumbel", "naive"),
        (torch.randn, "forward"),
    ],
)
def test_all_ways_to_evaluate_agree_and_a_vectorized_step_calls_twice(device, distribution, method):
    def solver(x, weights):
        shapes.append(tuple(x.shape))
        return (x * weights).sin().round(decimals=1)

    found, calls, weights = [], [], torch.tensor([1.0, 2, 3], device=device)
    ways = {}, {"vectorized": True}, {"vectorized": True, "chunk_size": 4}, {"chunk_size": 1}
    for way in ways:
        layer, shapes = zogx.zero_order(distribution, method, 0, 5, 0.5, **LAYER, **way)(solver), []
        found.append(with_gradient(lambda x: layer(x, weights), scores_on(device)))  # noqa: B023
        calls.append([shape[0] for shape in shapes])
    for other in found[1:]:
        torch.testing.assert_close(other, found[0])
    assert calls[1:3] == (
        [[1, 10], [1, 4, 4, 2]] if method == "antithetic" else [[1, 5], [1, 4, 1]]
    )


@pytest.mark.parametrize(
    ("distribution", "method"),
    [("normal", "antithetic"), ("gumbel", "forward"), ("uniform", "naive")],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (ranks, LAYER),
        (lambda x: F.dropout(x.mul_(2).sin()), {"scalar_output": False}),
        (lambda x: x.cos().sum(-1), {"batch_dims": 1, "generator": torch.Generator()}),
        (lambda x: x.cos().sum((-1, -2)), {"smooth": True}),
    ],
)
def test_a_layer_of_one_tensor_gives_the_bits_of_the_general_way(
    device, monkeypatch, distribution, method, dtype, function, settings
):
    decorate = zogx.zero_order(distribution, method, 0, 5, 0.3, vectorized=True, **settings)
    layer, x = decorate(lambda x, unused=None: function(x)), scores_on(device, dtype)

    def results(*more):
        settings.get("generator", torch.Generator()).manual_seed(3)
        return *with_gradient(lambda x: layer(x, *more), x), torch.rand(2, device=device)

    expected = results(None)
    monkeypatch.setattr(zogx.estimators, "call", pytest.fail)
    assert_bits(results(), expected)
    assert_bits(x, scores_on(device, dtype))


def test_the_smoothed_output_is_the_mean_at_the_streams_points():
    x = scores_on("cpu")
    value, _ = with_gradient(zogx.zero_order("normal", "forward", 0, 4, 0.5, **LAYER)(torch.exp), x)
    torch.manual_seed(0)
    seed = draw_seed()
    points = torch.stack([zogx.perturb(x, seed, 0.5, sample=k) for k in range(4)])
    torch.testing.assert_close(value, points.exp().mean(0))


def by_numpy(scores):
    assert scores.is_contiguous() and scores.ndim == 3
    return torch.from_numpy(scores.numpy().argsort().argsort())


class Ranks(ZeroOrderGradientModule, num_samples=8, vectorized=True, **LAYER):
    def forward(self, scores, factor):
        return by_numpy(scores) * factor


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("kind", ["function", "module"])
def test_the_value_is_the_same_in_every_grad_mode_and_under_a_checkpoint(kind, smooth):
    (module := Ranks()).smooth, factor = smooth, torch.ones(3)
    settings = {**LAYER, "smooth": smooth, "num_samples": 8, "vectorized": True}
    layer = (
        zogx.zero_order(**settings)(by_numpy) if kind == "function" else lambda x: module(x, factor)
    )
    expected = with_gradient(layer, x := scores_on("cpu", torch.float32))
    assert torch.equal(expected[0], ranks(x).float()) != smooth
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        torch.manual_seed(0)
        with mode():
            assert_bits(layer(x.detach() + 0), expected[0])
    for reentrant in (False, True):
        torch.manual_seed(0)
        value, x.grad = checkpoint(layer, x, use_reentrant=reentrant), None
        value.backward(torch.arange(6).cos().view(2, 3))
        assert_bits([value.detach(), x.grad], list(expected))


def test_a_modules_parameters_are_smoothed_over_and_its_data_is_not():
    class Threshold(ZeroOrderGradientModule, distribution="gumbel", method="forward", smooth=True):
        num_samples, vectorized, batch_dims = COUNT, True, 1

        def forward(self, x):
            return self.level > x

    module, x = Threshold(), torch.tensor([0.0, 1.0])
    module.level = torch.nn.Parameter(torch.zeros(1))
    (value := module(x)).sum().backward()
    wanted = 1 - (-(-x).exp()).exp()
    assert (value - wanted).abs().max() < SIGMAS * 0.5 / math.sqrt(COUNT)
    assert abs(module.level.grad - ((1 - wanted) * (-x).exp()).sum()) < SIGMAS * 2 / math.sqrt(
        COUNT
    )


def test_no_noise_is_kept_for_the_backward_pass():
    x, sizes = torch.randn(4, 500, requires_grad=True), []
    layer = zogx.zero_order("gumbel", "forward", 0, 16, vectorized=True, batch_dims=1, smooth=True)
    loss = FenchelYoungLoss(argmax, sigma=1.0, num_samples=16)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        layer(lambda x: x.amax(-1))(x)
        assert sum(sizes) == 17 * 4 + 1  # the outputs, and the seed
        loss(x, argmax(x))
    assert sum(sizes) == 17 * 4 + 1 + x.numel()


@pytest.mark.parametrize("maximize", [True, False])
def test_the_loss_of_an_argmax_under_gumbel_noise_is_cross_entropy(device, maximize):
    sign, labels, x = 1 if maximize else -1, torch.tensor([2, 0], device=device), scores_on(device)
    options = {
        "distribution": "gumbel",
        "maximize": maximize,
        "vectorized": True,
        "reduction": "none",
    }
    loss = FenchelYoungLoss(lambda x: argmax(sign * x), sigma=0.5, num_samples=COUNT, **options)
    value, gradient = with_gradient(lambda x: loss(x, F.one_hot(labels, 3)), x)
    wanted = with_gradient(
        lambda x: 0.5 * F.cross_entropy(sign * x / 0.5, labels, reduction="none"), x
    )
    # The loss is a difference of two Gumbel draws, and the gradient a mean of one-hot vectors.
    assert (value - wanted[0]).abs().max() < SIGMAS * 0.5 * math.pi / math.sqrt(3 * COUNT)
    assert (gradient - wanted[1]).abs().max() < SIGMAS * 0.5 / math.sqrt(COUNT)


def test_the_loss_reduces_rows_takes_arrays_and_masks_and_is_the_same_one_by_one():
    def loss(x, solver=argmax, **options):
        return FenchelYoungLoss(solver, sigma=1.0, num_samples=6, **options)(x, torch.eye(3)[:2])

    x = scores_on("cpu", torch.bfloat16)
    x.detach()[:, 2] = -torch.inf
    rows, _ = with_gradient(lambda x: loss(x, reduction="none"), x)
    mean, gradient = with_gradient(lambda x: loss(x, lambda x: argmax(x).numpy()), x)
    total, summed = with_gradient(lambda x: loss(x, vectorized=True, reduction="sum"), x)
    torch.testing.assert_close([rows.mean(), rows.sum(), summed], [mean, total, 2 * gradient])
    assert mean > 0 and not gradient[:, 2].any()


def shifting(x):
    return x[..., : 2 + (len(x) > 1)]


def failing(x):
    return x.sqrt()


def reducing(x):
    return x.sum(0)


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (shifting, "shifting returned .* shape"),
        (failing, "failing returned NaN"),
        (reducing, "reducing returned .*shape"),
    ],
)
def test_a_solver_that_returns_another_shape_or_nan_is_named(solver, message):
    x = torch.full((2, 3), 0.1, requires_grad=True)
    with pytest.raises((RuntimeError, ValueError), match=message):
        zogx.zero_order(num_samples=8, vectorized=True, **LAYER)(solver)(x)
    with pytest.raises((RuntimeError, ValueError), match=message):
        FenchelYoungLoss(
            solver, sigma=1.0, num_samples=1 + 7 * (solver is failing), vectorized=True
        )(x, x)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: zogx.zero_order("gumbel", "antithetic"), "no antithetic form"),
        (lambda: zogx.zero_order(smooth=True)(torch.sum)(torch.arange(3)), "floating-point tensor"),
        (
            lambda: FenchelYoungLoss(argmax, sigma=1, num_samples=1)(torch.eye(3), torch.arange(3)),
            "shape",
        ),
        (lambda: FenchelYoungLoss(argmax, sigma=0, num_samples=1), "sigma is 0"),
        (lambda: zogx.zero_order(torch.distributions.Gumbel(0.0, 1.0)), "distribution='gumbel'"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def standard_gumbel(shape):
    return -torch.empty(shape).exponential_().log()


@pytest.mark.parametrize("samples", [1, 500])
@pytest.mark.parametrize(
    "sampler", [standard_gumbel, lambda s: standard_gumbel(s) - np.euler_gamma]
)
def test_a_sampler_that_is_plainly_not_symmetric_is_refused(sampler, samples):
    layer, x = (
        zogx.zero_order(sampler, num_samples=samples)(torch.sum),
        torch.ones(50).requires_grad_(),
    )
    with pytest.raises(ValueError, match="not symmetric about 0.*'gumbel'"):  # noqa: RUF043
        for _ in range(500 // samples):
            layer(x)


@pytest.mark.parametrize(
    "sampler",
    [
        torch.distributions.Cauchy(0.0, 1.0),
        lambda shape: torch.randn(()),
        lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)),
    ],
)
def test_symmetric_noise_passes_however_its_elements_and_calls_depend_on_each_other(sampler):
    layer, x = zogx.zero_order(sampler)(torch.sum), torch.ones(500).requires_grad_()
    assert all(layer(x) == 500 for _ in range(200))


class Shifted(zogx.nn.ZeroOrderGradientModule, smooth=True, scalar_output=False, num_samples=8):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.tensor([0.1, 0.2, 0.3]))

    def forward(self, x):
        return (x + self.shift).square()


@pytest.mark.parametrize("kind", ["module", "module in argnums", "record"])
def test_a_smoothed_value_is_the_same_in_any_grad_mode(kind):
    module, linear = Shifted(), torch.nn.Linear(3, 3)
    smoothed = zogx.zero_order(argnums=(0, 1), num_samples=8, scalar_output=False, smooth=True)
    layer = {
        "module in argnums": lambda x: smoothed(lambda m, x: m(x).square())(linear, x),
        "record": lambda x: smoothed(lambda r, _: r.x.square())(types.SimpleNamespace(x=x), x + 1),
    }.get(kind, lambda x: module(x.detach()))
    x, values = torch.ones(3, requires_grad=True), []
    for mode in (torch.enable_grad, torch.no_grad):
        torch.manual_seed(0)
        with mode():
            values.append(layer(2 * x))
    assert torch.equal(*values)


def test_a_module_that_was_made_in_inference_mode_is_smoothed():
    class Normed(Shifted):
        def forward(self, x):
            return self.norm(super().forward(x))

    values = []
    for mode in (torch.no_grad, torch.inference_mode):
        module = Normed()
        with mode():
            module.norm = torch.nn.BatchNorm1d(3, affine=False).eval()
            torch.manual_seed(0)
            values.append(module(torch.ones(2, 3)))
    assert torch.equal(*values)


def test_a_module_refuses_what_it_cannot_smooth():
    module, x = Shifted(), torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="an input without its gradient"):
        module(x)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"do not run under torch\.vmap"):
        torch.vmap(module, randomness="same")(torch.ones(2, 3))
    prune.l1_unstructured(module, "shift", 1)
    with torch.no_grad(), pytest.raises(RuntimeError, match="a pre-hook has changed Shifted"):
        module(x.detach())


def test_a_smoothed_sampler_in_a_reentrant_checkpoint():
    layer = zogx.zero_order(torch.randn, "forward", scalar_output=False, smooth=True)(torch.round)
    x, w = torch.ones(2, 16, requires_grad=True)
    output = checkpoint(
        lambda x, w: torch.dropout(layer(x) + 5, 0.5, True) * w, x, w, use_reentrant=True
    )
    w.retain_grad()
    output.sum().backward()
    assert torch.equal(w.grad, output)


def test_a_sampler_may_go_through_the_coordinates():
    x, directions = torch.ones(100, requires_grad=True), iter(10 * torch.eye(100))
    decorate = zogx.zero_order(lambda _: next(directions), "antithetic", 0, 100, 0.1)
    decorate(lambda x: x.square().sum())(x).backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())


def test_the_loss_with_a_numpy_solver_under_torch_func():
    def ranks(scores):
        return scores.numpy()[..., ::-1].argsort().argsort()[..., ::-1]

    loss = zogx.nn.FenchelYoungLoss(ranks, sigma=0.01, num_samples=2)
    scores, best = torch.tensor([[0.0, 1.0, 2.0]]), torch.tensor([[2, 1, 0]])
    assert torch.func.grad(loss)(scores, best).tolist() == [[-2, 0, 2]]
    assert loss(torch.full((1, 3), torch.nan), best).isnan()
    value = loss(scores.requires_grad_(), best)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(value, scores, create_graph=True)[0].sum().backward()
    loss.reduction = "avg"
    with pytest.raises(ValueError, match="reduction"):
        loss(scores, best)


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize("options", [{"num_samples": 1}, {"num_samples": 4, "vectorized": True}])
def test_a_solver_that_goes_the_other_way_is_refused(device, maximize, options):
    def solver(scores):
        assert (scores > 0).all()  # as a shortest path needs
        return argmax(-scores if maximize else scores)

    loss = FenchelYoungLoss(solver, sigma=0.01, maximize=maximize, **options)
    scores = torch.tensor([[1.0, 2.0, 3.0]], device=device)
    with pytest.raises(ValueError, match=f"pass maximize={not maximize}"):
        loss(scores, torch.tensor([[0, 1, 0]]))


def test_the_loss_has_a_jacobian_and_refuses_vmap():
    loss = FenchelYoungLoss(argmax, sigma=0.01, num_samples=2, reduction="none")
    scores, best = torch.eye(2), torch.eye(2).flip(0)
    jacobian = torch.func.jacrev(loss)(scores, best)
    assert jacobian.tolist() == [[[1, -1], [0, 0]], [[0, 0], [-1, 1]]]
    with pytest.raises(RuntimeError, match=r"do not run under torch\.vmap"):
        torch.vmap(loss)(scores, best)


def test_an_approximate_solver_may_lose_to_the_given_solution():
    def second_best(scores):
        return F.one_hot(scores.argsort(-1)[..., -2], 5)

    loss = FenchelYoungLoss(second_best, sigma=1e-3, num_samples=3)
    assert loss(torch.arange(5.0)[None], torch.eye(5)[4:]).item() == pytest.approx(-1, abs=0.01)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_an_empty_batch_has_no_loss(device, reduction):
    scores = torch.empty(0, 3, device=device, requires_grad=True)
    loss = FenchelYoungLoss(argmax, sigma=0.5, num_samples=3, reduction=reduction)(
        scores, scores.detach()
    )
    assert loss.sum() == 0 and torch.autograd.grad(loss.sum(), scores)[0].shape == (0, 3)
