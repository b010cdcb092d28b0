"""From losses to weights, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import zogx
from tests.helpers import METHODS, assert_bits, snapshot
from tests.optim.common import moments, parameters, train
from zogx._search import shaping
from zogx._search.options import Options

NAN, INF = math.nan, math.inf


def weights_used(losses, device, method="naive", **keywords):
    """Read back from a step of SGD, by solving for the directions' coefficients."""
    count = {"naive": len(losses), "forward": len(losses) - 1}.get(method, len(losses) // 2)
    x = torch.nn.Parameter(torch.zeros(200, dtype=torch.float64, device=device))
    optimizer = zogx.optim.SGD([x], 1.0, sigma=1.0, method=method, num_samples=count, **keywords)
    zs = torch.stack([zogx.noise(x, optimizer.ask().seed, sample=k) for k in range(count)]).cpu()
    optimizer.tell(torch.tensor(losses, dtype=torch.float64, device=device))
    return torch.linalg.solve(zs @ zs.t(), zs @ -x.detach().cpu()).tolist()


@pytest.mark.parametrize(
    ("losses", "keywords", "times_the_count", "count"),
    [
        ([1, 1, 1, 5], {"shaping": "rank"}, [-1 / 6, -1 / 6, -1 / 6, 1 / 2], 4),
        ([1, 3], {"shaping": "std"}, [-1, 1], 2),
        ([1e308, -1e308], {"shaping": "std"}, [1, -1], 2),
        ([1, 3], {"maximize": True}, [-1, -3], 2),
        ([1, NAN, 3, -INF], {"nonfinite": "skip"}, [1, 0, 3, 0], 2),
        ([1, NAN, 3, -INF], {"nonfinite": "worst"}, [1, 3, 3, 3], 4),
        ([1, INF, 3], {"nonfinite": "worst", "maximize": True}, [-1, -1, -3], 3),
        ([5, 2, 2, 2], {"top": 2}, [0, 2, 2, 0], 2),
        ([9, 1, 2, 3, 4, 0], {"top": 2, "method": "antithetic"}, [4, 0, 2], 2),
        ([1, NAN, 5, 3], {"nonfinite": "skip", "method": "antithetic"}, [0, 1], 1),
        ([2, 9, 1, 3], {"top": 2, "method": "forward", "shaping": "rank"}, [0, -0.5, 0.5], 2),
    ],
)
def test_closed_forms(device, losses, keywords, times_the_count, count):
    expected = [weight / count for weight in times_the_count]
    assert weights_used(losses, device, **keywords) == pytest.approx(expected, abs=1e-12)


@pytest.mark.sanitized
@pytest.mark.parametrize("kind", ["rank", "std"])
@pytest.mark.parametrize("losses", [[7, 7, 7, 7], [0.1] * 3, [0.0, -0.0]])
def test_equal_losses_give_exactly_zero(device, kind, losses):
    assert not any(weights_used(losses, device, shaping=kind))


def by_scipy(losses, options):
    f = -np.array(losses) if options.maximize else np.array(losses)
    if options.nonfinite == "worst" and np.isfinite(f).any():
        f[~np.isfinite(f)] = f[np.isfinite(f)].max()
    base = [0] if options.method == "forward" else []
    sides = np.arange(len(base), len(f)).reshape(options.num_samples, -1).tolist()
    kept = [k for k, members in enumerate(sides) if np.isfinite(f[base + members]).all()]
    kept = sorted(kept, key=lambda k: f[sides[k]].min())[: options.top]
    weights = np.zeros(options.num_samples)
    if kept:
        at = base + [member for k in kept for member in sides[k]]
        if options.shaping and np.ptp(f[at]) == 0:
            f[at] = 0
        elif options.shaping == "rank":
            f[at] = (stats.rankdata(f[at]) - 1) / (len(at) - 1) - 0.5
        elif options.shaping == "std":
            f[at] = stats.zscore(f[at])
        for k in kept:
            own = f[sides[k]]
            weights[k] = (own[0] - own[1]) / 2 if len(own) == 2 else own[0] - f[base].sum()
    return weights / max(len(kept), 1), len(kept)


@settings(max_examples=300)
@given(st.data())
def test_any_settings_match_scipy_and_the_cpus_bits(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    count = pick(3, 4, 9)
    options = Options(
        count, pick(*METHODS), "normal", pick(False, True), pick("skip", "worst"),
        pick(None, 2, 3), pick(None, "rank", "std"), None,
    )  # fmt: skip
    loss = st.integers(-9, 9).map(lambda n: n / 7) | st.sampled_from(
        [1.0, 0.0, -0.0, NAN, INF, -INF]
    )
    losses = data.draw(st.lists(loss, min_size=options.members, max_size=options.members))
    on_cpu = torch.tensor(losses, dtype=torch.float64)
    slopes, kept, _ = shaping.weigh(on_cpu.to(device), options, INF)
    expected, left = by_scipy(losses, options)
    assert slopes.tolist() == pytest.approx(expected, abs=1e-13) and kept == left
    assert torch.equal(slopes.cpu(), shaping.weigh(on_cpu, options, INF).slopes)


@pytest.mark.parametrize("bad", [NAN, INF, -INF, 1e300])
@pytest.mark.parametrize("nonfinite", ["raise", "skip", "worst"])
@pytest.mark.parametrize("kind", [zogx.optim.SGD, zogx.optim.Adam])
def test_no_bad_loss_reaches_the_weights(device, bad, nonfinite, kind):
    params = parameters(device)
    optimizer = kind(params, 0.1, sigma=0.1, num_samples=2, nonfinite=nonfinite)
    train(optimizer, range(2))
    before, losses = snapshot(params), iter([1.0, 2.0, bad, 4.0])
    if nonfinite == "raise":
        with pytest.raises(ValueError, match="Nothing has changed"):
            optimizer.step(lambda: next(losses))
        assert_bits(params, before)
    else:
        mean = optimizer.step(lambda: next(losses))
        assert mean.shape == () and mean == pytest.approx(bad / 4 if bad == 1e300 else 7 / 3)
    assert all(tensor.isfinite().all() for tensor in params + moments(optimizer))


@pytest.mark.parametrize(
    ("nonfinite", "losses"), [("skip", [NAN, 1.0, 2.0]), ("worst", [NAN, INF, -INF])]
)
def test_with_no_direction_left_the_step_only_counts(device, nonfinite, losses):
    params = parameters(device, "bfloat16")
    settings = {"method": "forward", "num_samples": 2, "nonfinite": nonfinite, "weight_decay": 0.5}
    optimizer = zogx.optim.Adam(params, 0.1, sigma=0.1, **settings)
    train(optimizer, range(2))
    before, seed = snapshot(params) + moments(optimizer), optimizer.ask().seed
    optimizer.step(iter(torch.tensor(losses, device=device)).__next__)
    assert_bits(params + moments(optimizer), before)
    assert optimizer.ask().seed != seed
