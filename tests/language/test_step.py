"""Guided's step, on a small residual network. Run as a program, it is one rank of two."""

import copy
import functools
import io
import math
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import zogx
from tests.helpers import SIGMAS, assert_bits, snapshot, torchrun
from tests.language.guided_common import guided, loss_of, problem
from tests.optim.test_launches import Recording
from tests.waits import counting_waits
from zogx.directions import METHODS, Directions
from zogx.language import guided as module
from zogx.language import layers


def reference(model, x, y):
    """Each layer's move at a rate of 1, as ridge regression in its primal form, in NumPy."""
    stream, seen = x, []
    for into, out in zip(model.into, model.out):
        seen.append((inputs := into(stream).tanh(), outputs := out(inputs)))
        stream = stream + outputs
    (errors,) = torch.autograd.grad(F.cross_entropy(model.classes(model.norm(stream)), y), stream)
    errors, moves = errors.cpu().numpy(), []
    for inputs, outputs in ((a.detach().cpu().numpy(), b.detach().cpu().numpy()) for a, b in seen):
        variance = inputs.var(0)
        spread = np.sqrt(variance + 0.1 * variance.mean() + 1e-6 * np.mean(inputs.mean(0) ** 2))
        z = inputs / spread
        ridge = z.var(0).sum() + 1e-4 * (z**2).sum(1).mean()
        wanted = -errors * np.sqrt(np.mean(outputs**2) / np.mean(errors**2))
        fit = np.linalg.solve(z.T @ z + ridge * np.eye(12), z.T @ wanted)
        moves.append(torch.tensor(fit.T / spread, device=x.device))
    return moves


def weights(model):
    return snapshot(layer.weight for layer in model.out)


def test_a_step_is_ridge_regression_on_the_error_at_the_top(device):
    model, x, y = problem(device=device)
    moves, before, closure = reference(model, x, y), weights(model), loss_of(model, x, y)
    others = snapshot([*model.into.parameters(), *model.classes.parameters()])
    expected = closure().item()
    assert guided(model, 0.03).step(closure).item() == pytest.approx(expected, rel=1e-12)
    torch.testing.assert_close(weights(model), [w + 0.03 * m for w, m in zip(before, moves)])
    assert_bits([*model.into.parameters(), *model.classes.parameters()], others)
    assert all(param.grad is None for param in model.parameters()) and torch.is_grad_enabled()


def test_the_rate_is_a_share_of_the_newton_step_that_autograd_gives():
    model, x, y = problem(rows=64)
    moves, before, newton = reference(model, x, y), weights(model), []
    for i, move in enumerate(moves):
        t = torch.zeros((), dtype=torch.float64, requires_grad=True)
        logits = torch.func.functional_call(model, {f"out.{i}.weight": before[i] + t * move}, x)
        (slope,) = torch.autograd.grad(F.cross_entropy(logits, y), t, create_graph=True)
        newton.append((-slope.item(), torch.autograd.grad(slope, t)[0].item()))
    (optimizer := guided(model)).step(loss_of(model, x, y))
    for group, (slope, _), old, new, move in zip(
        optimizer.param_groups, newton, before, weights(model), moves
    ):
        assert group["slope"] == pytest.approx(slope, rel=0.1)  # the probe is no infinitesimal
        torch.testing.assert_close(new - old, layers.rate_of(group, 64) * move)


@pytest.mark.parametrize("newton", [0.004, 0.2, 2.0])
def test_differences_find_a_parabola_from_any_first_probe(newton):
    def both_sides(t):
        return [1 - 3 * s + 1.5 / newton * s**2 for s in (t, -t)]

    group = {"lr": 0.5, "chooses_rate": True, **layers.UNMEASURED}
    group |= layers.measure_direction(group, 1.0, both_sides)
    assert (group["slope"], group["curvature"]) == pytest.approx((3, 3 / newton))
    expected = {0.004: 0.001, 0.2: math.sqrt(0.006 * 0.02), 2.0: math.sqrt(0.06 * 0.02)}[newton]
    assert layers.rate_of(group, 400) == pytest.approx(0.5 * expected)


def test_it_learns_with_about_one_pass_a_step(device):
    model, x, y = problem(256, torch.float32, device)
    calls, optimizer = [], guided(model)
    model.register_forward_hook(lambda *_: calls.append(1))
    found = [optimizer.step(loss_of(model, x, y)).item() for _ in range(100)]
    assert found[-1] < found[0] - 0.5 and len(calls) < 140


@pytest.mark.parametrize("lr", [None, 0.03])
def test_a_guess_that_leads_uphill_is_refused(lr):
    model, x, y = problem(sign=-1)
    before = weights(model)
    with pytest.raises(ValueError, match="does not lead downhill"):
        guided(model, lr).step(loss_of(model, x, y))
    assert_bits(weights(model), before)

    model.sign, flipped = 1, nn.Sequential(model.out[1], nn.Linear(8, 8, False).double())
    flipped[1].weight.data = -torch.eye(8, dtype=torch.float64)
    layers, model.out[1] = list(model.out), flipped
    guided(model, lr, layers=layers).step(loss_of(model, x, y))
    assert [torch.equal(a.weight, b) for a, b in zip(layers, before)] == [False, True, False]


def test_micro_batches_and_two_calls_in_a_closure_are_one_batch():
    found = []
    for how in ("whole", "list", "one closure"):
        model, x, y = problem()
        halves = [loss_of(model, *part) for part in zip(x.split(12), y.split(12))]
        closure = {
            "whole": loss_of(model, x, y),
            "list": [lambda half=half: half() / 2 for half in halves],
            "one closure": lambda halves=halves: (halves[0]() + halves[1]()) / 2,
        }[how]
        optimizer = guided(model)
        found.append([*(optimizer.step(closure) for _ in range(3)), *weights(model)])
    torch.testing.assert_close(found[1], found[0])
    torch.testing.assert_close(found[2], found[0])


def test_a_few_scored_positions_among_many_are_found_with_or_without_a_hint():
    found, passes = [], []
    for how in ("alone", "hint", "none", "wrong hint", "half a hint"):
        model, x, y = problem(20_000)
        scored, calls = torch.arange(20_000) % 1000 == 0, []
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        batch = (x[scored], y[scored]) if how == "alone" else (x, y.where(scored, -100))
        most = scored & (torch.arange(20_000) > 0)
        hint = {"hint": scored, "wrong hint": scored.roll(1), "half a hint": most}.get(how)
        guided(model, 0.03).step(loss_of(model, *batch), hint)
        found.append(weights(model))
        passes.append(len(calls))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0])
    assert [count - passes[0] for count in passes] == [0, 0, 1, 1, 1]


def test_a_call_under_no_grad_is_a_constant():
    def distilled(model, teacher):
        with torch.no_grad():
            wanted = teacher(2 * x).softmax(1)
        loss = F.cross_entropy(model(x), wanted)
        assert f"{loss:.1f}" and type(loss.detach()) is torch.Tensor
        return loss

    (model, x, _), (twin, _, _) = problem(), problem()
    teacher = copy.deepcopy(twin)
    guided(model).step(lambda: distilled(model, model))
    guided(twin).step(lambda: distilled(twin, teacher))
    assert_bits(weights(model), weights(twin))


def test_a_micro_batch_keeps_its_weight_when_it_is_sampled(monkeypatch):
    def directions(errors, *args, plain=module.directions):
        seen.append(errors)
        return plain(errors, *args)

    model, x, y = problem()
    seen, closures = [], [loss_of(model, x[:1].expand(n, 8), y[:1].expand(n)) for n in (2000, 100)]
    monkeypatch.setattr(module, "directions", directions)
    guided(model).step(closures)  # whose mean losses are equal
    torch.testing.assert_close(seen[0][:-100].sum(0), seen[0][-100:].sum(0))


def test_a_loss_of_bf16_logits_has_the_slopes_of_fp32():
    slopes = []
    for dtype in (torch.bfloat16, torch.float32):
        model, x, y = problem(256, torch.bfloat16)
        (optimizer := guided(model.to(dtype))).step(lambda: F.cross_entropy(model(x.to(dtype)), y))  # noqa: B023
        slopes.append([group["slope"] for group in optimizer.param_groups])
    assert slopes[0] == pytest.approx(slopes[1], rel=0.05)


def test_only_the_head_is_saved_for_a_backward_pass():
    model, x, y = problem()
    widths = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: widths.update(t.shape) or t, lambda t: t
    ):
        guided(model).step(lambda: loss_of(model, x, y)() + loss_of(model, x, y)())
    assert 8 in widths and 12 not in widths


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
def test_its_own_derivative_of_cross_entropy_is_torchs(reduction, options):
    def by_torch(logits, y):  # which is not intercepted
        return torch._C._nn.cross_entropy_loss(
            logits, y, None, {"none": 0, "mean": 1, "sum": 2}[reduction], -100, **options
        )

    found = []
    for loss in (by_torch, lambda z, y: F.cross_entropy(z, y, reduction=reduction, **options)):
        model, x, y = problem()
        y[::3], factors = -100, torch.rand(24, dtype=torch.float64)
        optimizer = guided(model)
        value = optimizer.step(lambda: (loss(model(x), y) * factors).sum())  # noqa: B023
        found.append([value, *weights(model)])
    torch.testing.assert_close(found[1], found[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_of_a_step_far_below_the_spacing(device, dtype):
    count, spacing = 200_000, torch.finfo(dtype).eps
    noise = Directions(METHODS["antithetic"], 7, "uniform")
    for sign in (1, -1):
        param = torch.full((count, 1), sign, dtype=dtype, device=device)
        noise.add_rounded(0, param, param.clone(), spacing / 50)
        ups = (sign * param.double() - 1) / spacing
        assert set(ups.unique().tolist()) == {0, 1}
        assert abs(ups.mean() - 0.02) < SIGMAS * math.sqrt(0.02 * 0.98 / count)


def test_a_step_waits_no_more_often_for_more_layers(device):
    counts = []
    for depth in (3, 12):
        model, x, y = problem(24, torch.bfloat16, device, depth=depth)
        optimizer, closure = guided(model, 0.01), loss_of(model, x, y)
        optimizer.step(closure)  # the one with the checks
        with counting_waits(device) as waits:
            optimizer.step(closure)
        counts.append(len(waits))
    assert 0 < counts[0] == counts[1]


def test_a_large_bf16_layer_moves_in_three_launches(device):
    module = nn.Linear(4096, 1024, dtype=torch.bfloat16, device=device)
    (layer,) = layers.trained_layers(module, [module])
    move = layers.Move(*(module.weight.new_ones(1, size) for size in (1024, 4096)))
    add = functools.partial(Directions(METHODS["antithetic"], 7, "uniform").add_rounded, 0)
    with torch.no_grad():
        module.weight.zero_()
        with Recording() as recording:
            layer.apply(move, 0.5, add)
    launches = [name for name in recording.operators if name != "aten.zeros.default"]  # the host's
    assert len(launches) == 3 and (module.weight == 0.5).all()


def test_steps_that_bf16_would_round_away_add_up(device):
    falls = []
    for dtype in (torch.float32, torch.bfloat16):
        model, x, y = problem(256, torch.bfloat16, device)
        model, x = model.to(dtype), x.to(dtype)
        optimizer, closure = guided(model, 2e-4), loss_of(model, x, y)
        found = [optimizer.step(closure).item() for _ in range(150)]
        falls.append(found[0] - found[-1])
    assert falls[1] == pytest.approx(falls[0], rel=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_or_copied_run_has_the_same_bits(device, dtype):
    def run(model, optimizer, steps):
        for _ in range(steps):
            optimizer.step(loss_of(model, x, y))

    model, x, y = problem(1500, dtype, device)  # of which a step takes a sample
    run(model, optimizer := guided(model), 4)
    twin, copied = copy.deepcopy((model, optimizer))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    fresh = guided(resumed := copy.deepcopy(model), seed=1)
    fresh.load_state_dict(saved := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in ((model, optimizer), (twin, copied), (resumed, fresh)):
        run(*pair, 9)
    assert_bits(weights(twin), weights(model))
    assert_bits(weights(resumed), weights(model))
    assert all(state == {"step": 0} for state in saved["state"].values())


def test_a_scheduler_scales_the_measured_rate_and_hooks_run():
    moves, seen = [], []
    for factor in (1, 0.25):
        model, x, y = problem()
        optimizer, before = guided(model), weights(model)
        optimizer.register_step_post_hook(lambda *_: seen.append(1))
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _, factor=factor: factor)
        optimizer.step(loss_of(model, x, y))
        moves.append(zogx.flatten(weights(model)) - zogx.flatten(before))
    torch.testing.assert_close(moves[1], moves[0] / 4)
    assert len(seen) == 2


def test_all_passes_share_their_dropout_and_buffers_move_once():
    model, x, y = problem()
    model.into[0], masks = (
        nn.Sequential(model.into[0], nn.BatchNorm1d(12), nn.Dropout()).double(),
        [],
    )
    model.into[0].register_forward_hook(lambda _, __, out: masks.append(out == 0))
    state = torch.get_rng_state()
    guided(model).step(loss_of(model, x, y))
    assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
    assert model.into[0][1].num_batches_tracked == 1 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rows", [1, 2])
def test_one_row_and_identical_rows_take_a_finite_step_downhill(rows):
    model, x, y = problem(dtype=torch.float32)
    closure = loss_of(model, x[:1].repeat(rows, 1), y[:1].repeat(rows))
    assert guided(model).step(closure) > closure()


def test_a_loss_that_is_not_finite_raises_or_is_skipped():
    model, x, y = problem()
    x[0, 0], before = torch.nan, weights(model)
    with pytest.raises(ValueError, match="the loss is nan"):
        guided(model).step(loss_of(model, x, y))
    with pytest.warns(RuntimeWarning, match="kept no direction"):
        assert guided(model, nonfinite="skip").step(loss_of(model, x, y)).isnan()
    assert_bits(weights(model), before)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m, f: zogx.optim.Guided(m.parameters()), "pass the nn.Module itself"),
        (lambda m, f: zogx.optim.Guided(m), "give layers= and head="),
        (lambda m, f: guided(m, -1.0), "lr is -1"),
        (lambda m, f: guided(m, layers=[nn.Linear(1, 1)]), "give modules of the model"),
        (lambda m, f: guided(m, layers=[m.norm]), "norm is a LayerNorm"),
        (lambda m, f: guided(m.requires_grad_(False)), "are all frozen"),
        (lambda m, f: guided(m, layers=m.into).step(f), r"into.0 has another shape"),
        (lambda m, f: guided(m, head=m.into[1]).step(f), "does not run before the head"),
        (lambda m, f: guided(m).step(lambda: f().item()), "has no gradient"),
        (lambda m, f: guided(m).step(lambda: f().expand(2)), "return one number"),
        (lambda m, f: guided(m).step(lambda: torch.ones(())), "has to run the model"),
        (lambda m, f: guided(m).step(torch.no_grad()(f)), "not under no_grad"),
        (lambda m, f: guided(m).step(lambda: f().half()), r"from logits.float\(\)"),
        (lambda m, f: guided(m).step(f()), "needs a function"),
        (lambda m, f: guided(m).step(f, torch.arange(3)), "boolean mask"),
        (lambda m, f: guided(m).ask(), "has no population"),
        (lambda m, f: guided(m).add_param_group({"params": [m.norm.bias]}), "its own groups"),
    ],
)
def test_mistakes_are_named_and_change_nothing(use, message):
    model, x, y = problem()
    before = snapshot(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        use(model, loss_of(model, x, y))
    assert_bits(list(model.parameters()), before)
    assert torch.is_grad_enabled()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.slow
def test_two_ranks_with_uneven_batches_take_one_processs_steps(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_bits(first["weights"], second["weights"])
    assert "ZeroDivisionError" in first["error"] and "failed on rank(s) [0]" in second["error"]
    model, x, y = problem()
    optimizer, parts = guided(model), [loss_of(model, x[s], y[s]) for s in PARTS]
    for _ in range(3):
        optimizer.step(lambda: (parts[0]() + parts[1]()) / 2)
    torch.testing.assert_close(first["weights"], weights(model))


PARTS = slice(0, 7), slice(7, 24)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    (model, x, y), rank = problem(), dist.get_rank()
    optimizer = guided(model, process_group=dist.group.WORLD)
    closure = loss_of(model, x[PARTS[rank]], y[PARTS[rank]])
    with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
        optimizer.step(lambda: closure() * (1 / rank))
    for _ in range(3):
        optimizer.step(closure)
    torch.save({"weights": weights(model), "error": repr(caught.value)}, f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
