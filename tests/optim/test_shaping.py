"""From losses to weights, against closed forms."""

import math

import pytest
import torch

import zogx
from tests.helpers import assert_bits, snapshot
from tests.optim.common import moments, parameters, train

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
