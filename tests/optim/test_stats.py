"""What an optimizer says about its run, and the schedule for sigma."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from tests.waits import AsOnGpu
from zogx.optim import SGD, SigmaScheduler
from zogx.optim.diagnostics import coarsest

pytestmark = pytest.mark.filterwarnings("error")


def optimizer_of(device="cpu", lr=0.0, **keywords):
    return SGD([nn.Parameter(torch.ones(3, device=device))], lr, **{"sigma": 0.1, **keywords})


def warned(optimizer, rounds):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for losses in rounds:
            optimizer.ask()
            optimizer.tell(losses)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_stats_describe_the_last_step(device, maximize, kind):
    optimizer = optimizer_of(device, num_samples=3, nonfinite="skip", maximize=maximize)
    assert optimizer.stats is None
    losses = kind([1.0, 2.0, math.nan if kind is torch.tensor else None, 3.0, 7.0, 2.0])
    losses = losses.to(device) if kind is torch.tensor else losses
    optimizer.ask()
    optimizer.tell(losses)
    losses[0] = 100
    stats = optimizer.stats
    assert (stats.best, stats.directions) == (7 if maximize else 1, 2)
    assert (stats.mean, stats.std) == pytest.approx((3, np.std([1, 2, 3, 7, 2])))


@pytest.mark.parametrize(("method", "losses"), [("antithetic", [None, 1]), ("forward", [None, 1])])
def test_a_step_that_keeps_no_direction_warns_once(method, losses):
    optimizer = optimizer_of(method=method, nonfinite="skip")
    (message,) = warned(optimizer, [losses] * 3)
    assert "kept no direction" in message and optimizer.stats.directions == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_a_run_that_has_diverged_warns_once(sign):
    rounds = [[sign * level, sign * (level + 0.1)] for level in (6, 7, 50, 60, 55, 70, 80, 90)]
    (message,) = warned(optimizer_of(maximize=sign < 0), rounds)
    assert "diverged" in message
    assert not warned(optimizer_of(maximize=sign > 0), rounds)


def test_losses_that_nearly_always_tie_warn_once():
    rounds = [[1, 1]] * 25 + [[1, 2]] + [[1, 1]] * 25
    (message,) = warned(optimizer_of(), rounds)
    assert "Raise sigma" in message


def test_noise_a_spike_and_a_solved_problem_give_no_warning():
    rounds = (1 + torch.rand(200, 2)).tolist()
    rounds[50] = [1e6, 1e7]
    assert not warned(optimizer_of(), rounds + [[0, 0]] * 5000)


def test_the_schedule_scales_each_groups_first_sigma_and_resumes():
    def make():
        groups = [{"params": [nn.Parameter(torch.ones(1))], "sigma": s} for s in (0.5, 2.0)]
        optimizer = SGD(groups, 0.1, sigma=1.0)
        return optimizer, SigmaScheduler(optimizer, lambda step: 0.5 / (1 + step))

    optimizer, scheduler = make()
    assert scheduler.get_last_sigma() == [0.25, 1]
    for _ in range(3):
        scheduler.step()
    other, resumed = make()
    other.load_state_dict(optimizer.state_dict())
    resumed.load_state_dict(scheduler.state_dict())
    assert [group["sigma"] for group in other.param_groups] == [0.0625, 0.25]
    resumed.step()
    assert resumed.get_last_sigma() == [0.05, 0.2]


def test_a_schedule_that_reaches_zero_is_refused():
    scheduler = SigmaScheduler(optimizer_of(), lambda step: 1 - step)
    with pytest.raises(ValueError, match=r"fn\(1\) is 0"):
        scheduler.step()
    assert (scheduler.last_epoch, scheduler.get_last_sigma()) == (0, [0.1])


def test_losses_on_a_gpu_give_the_warnings_some_steps_late(device):
    optimizer = optimizer_of(device, nonfinite="skip")
    losses = torch.tensor([[math.nan, 1]] + [[1, 2]] * 19, device=device)
    with AsOnGpu([]):
        assert not warned(optimizer, losses[:19])
        (message,) = warned(optimizer, losses[19:])
    assert "kept no direction" in message


@pytest.mark.parametrize("sigma", [1e-5, 1e-2])
def test_sigma_is_checked_against_autocast(sigma):
    layer, x = nn.Linear(64, 64), torch.randn(32, 64)

    with warnings.catch_warnings(record=True) as caught, torch.autocast("cpu", torch.bfloat16):
        warnings.simplefilter("always")
        optimizer = SGD(layer.parameters(), 0.0, sigma=sigma)
        for _ in range(3):
            optimizer.step(lambda: layer(x).float().square().mean())
    assert sum("resolution of these torch.bfloat16" in str(w.message) for w in caught) == (
        sigma < 1e-3
    )


def test_sigma_is_checked_again_as_it_shrinks():
    optimizer = optimizer_of()
    assert not warned(optimizer, [[1, 2]])
    optimizer.param_groups[0]["sigma"] = 1e-9
    (message,) = warned(optimizer, [[1, 2]] * 3)
    assert "sigma=1e-09" in message


def test_a_cast_to_bf16_is_coarser_than_fp16_weights():
    weight = torch.ones(1, dtype=torch.float16)
    assert coarsest(weight, {weight: torch.bfloat16}) == torch.bfloat16
    assert coarsest(weight, {weight: torch.float32}) == torch.float16
