"""The course of a step, and that nothing is lost when it fails."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, each_method, randn, snapshot
from tests.optim.common import dropout_model, given_losses, moments, parameters, train, twins
from zogx.guards import generators_for
from zogx.optim import SGD, Adam

each_memory = pytest.mark.parametrize("memory", ["copy", "inference"])


@each_memory
@pytest.mark.parametrize("sign", [1, -1])
def test_the_sign_and_size_of_a_step(device, memory, sign):
    x = nn.Parameter(torch.ones((), dtype=torch.float64, device=device))
    optimizer = SGD([x], 0.01, sigma=0.3, maximize=sign < 0, memory=memory)
    z = zogx.noise(x, optimizer.ask().seed).item()
    mean = optimizer.step(lambda: sign * x * x)
    assert x.item() == pytest.approx(1 - 0.02 * z * z, rel=1e-14)
    assert mean.item() == pytest.approx(sign * (1 + 0.09 * z * z), rel=1e-14)


@each_method
@each_memory
def test_step_is_ask_member_and_tell(device, method, memory):
    results = []
    for by_hand in (False, True):
        model, closure = dropout_model(device)
        optimizer = Adam(
            model.parameters(), 0.1, sigma=0.1, method=method, num_samples=3, memory=memory
        )
        for _ in range(3):
            if not by_hand:
                optimizer.step(closure)
                continue
            population, losses = optimizer.ask(), []
            for i in population.local:
                with population.member(i), torch.no_grad():
                    losses.append(closure())
            assert optimizer.ask() is population
            optimizer.tell(losses)
        results.append(list(model.parameters()))
    assert_bits(*results)


def test_losses_come_in_many_forms(device):
    params, results = parameters(device), []
    for losses in (
        [3.0, 1.0],
        (3, np.float32(1)),
        np.array([1, 3])[::-1],
        torch.tensor([3, 1], device=device),
        torch.tensor([3.0, 1.0], requires_grad=True).bfloat16(),
        [torch.tensor([3.0], device=device), 1.0],
    ):
        results.append(twins(params))
        optimizer = SGD(results[-1], 0.1, sigma=0.1, seed=1)
        optimizer.ask()
        assert optimizer.tell(losses) == 2
        assert_bits(results[-1], results[0])


@each_memory
def test_a_loss_that_is_a_view_of_a_weight(device, memory):
    x = nn.Parameter(torch.zeros(3, dtype=torch.float64, device=device))
    SGD([x], 1.0, sigma=0.5, distribution="rademacher", memory=memory).step(lambda: x[0])
    assert x[0] == -1


@each_memory
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_evaluation_does_not_drift(device, dtype, memory):
    x = nn.Parameter(torch.cat([torch.randn(99), torch.tensor([-0.0])]).to(device, dtype))
    before, optimizer = x.detach().clone(), SGD([x], 0.0, sigma=0.1, memory=memory)
    for _ in range(1000):
        optimizer.step(x.sum)
    assert_bits(x, before)


def test_a_closure_may_average_batches(device):
    x, results = randn((64, 4), "float64", device), []
    for parts in (1, 4):
        torch.manual_seed(0)
        model = nn.Linear(4, 1).to(x)

        def closure(model=model, parts=parts):
            assert not torch.is_grad_enabled()
            return sum(model(part).square().mean() for part in x.chunk(parts)) / parts

        SGD(model.parameters(), 0.1, sigma=0.1, num_samples=4).step(closure)
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@each_memory
def test_an_outer_autocast_does_not_cache_a_weight(device, memory):
    results = []
    for outer in (False, True):
        model, closure = dropout_model(device)
        optimizer = SGD(model.parameters(), 0.1, sigma=0.1, num_samples=2, memory=memory)
        closure = closure if outer else torch.autocast(device.type)(closure)
        with torch.autocast(device.type, enabled=True) if outer else torch.no_grad():
            closure()
            for _ in range(2):
                optimizer.step(closure)
            results.append([*model.parameters(), closure()])
    assert_bits(*results)


def test_members_share_dropout_and_the_callers_generators_are_left_alone(device):
    params, draws = parameters(device), []
    optimizer = SGD(params, 0.1, sigma=0.1, num_samples=2)
    before = [generator.get_state() for generator in generators_for(params)]
    for _ in range(2):
        optimizer.step(lambda: draws.append(torch.rand((), device=device).item()) or 0.0)
    assert len(set(draws[:4])) == len(set(draws[4:])) == 1 and draws[0] != draws[4]
    assert all(torch.equal(g.get_state(), s) for g, s in zip(generators_for(params), before))


def test_frozen_parameters_keep_their_numbers_and_tied_ones_count_once(device):
    frozen = nn.Parameter(torch.ones(3, dtype=torch.int8, device=device), requires_grad=False)
    a, b = parameters(device)
    optimizer = Adam([{"params": [a, frozen, a]}, {"params": b, "sigma": 0.5}], 0.1, sigma=0.1)
    population = optimizer.ask()
    _, rows, members = population.stack()
    assert rows.shape == (2, 3) and rows.data_ptr() == frozen.data_ptr() and rows.stride(0) == 0
    assert_bits(members[0], zogx.perturb(b, population.seed, 0.5, leaves=[2]))
    train(optimizer, [0])
    assert frozen.tolist() == [1] * 3 and frozen not in optimizer.state


def test_a_parameter_that_thaws_starts_its_own_bias_correction(device):
    a, b = parameters(device, "float64")
    optimizer = Adam({"a": a, "b": b.requires_grad_(False)}.items(), 0.1, sigma=0.1, eps=1e-30)
    before = b.detach().clone()
    train(optimizer, range(5))
    assert_bits(b, before)
    b.requires_grad_()
    train(optimizer, [5])
    torch.testing.assert_close((b - before).abs(), torch.full_like(b, 0.1))


@pytest.mark.filterwarnings("error")
def test_tell_counts_for_schedulers_and_hooks(device):
    params, events = parameters(device), []
    copies = twins(params)
    optimizer, by_hand = (SGD(p, 1.0, sigma=0.1, seed=1) for p in (params, copies))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    for step in range(3):
        train(optimizer, [step])
        schedule.step()
        by_hand.param_groups[0]["lr"] = torch.tensor(0.5**step)
        train(by_hand, [step])
    optimizer.step(lambda: 0.0)
    assert events == ["before", "after"] * 4
    assert_bits(params, copies)


def test_tell_uses_the_sigma_that_the_members_had(device):
    params = parameters(device)
    copies = twins(params)
    changed, plain = (SGD(p, 1.0, sigma=0.1, seed=1) for p in (params, copies))
    changed.ask()
    changed.param_groups[0]["sigma"] = 5.0
    train(changed, [0])
    train(plain, [0])
    assert_bits(params, copies)


def test_autograd_notices_an_update(device):
    params = parameters(device)
    loss = params[0].square().sum()
    train(SGD(params, 0.1, sigma=0.1), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_first_step_under_inference_mode_does_not_spoil_later_ones(device):
    model, closure = dropout_model(device)
    optimizer = Adam(model.parameters(), 0.1, sigma=0.1)
    with torch.inference_mode():
        optimizer.step(closure)
    assert optimizer.step(closure).isfinite()
    assert not any(
        moment.is_inference()
        for moment in optimizer.state[model[0].bias].values()
        if torch.is_tensor(moment)
    )


@each_memory
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_failed_step_changes_nothing_and_can_be_repeated(device, memory, error):
    results = []
    for failing in (False, True):
        model, closure = dropout_model(device, torch.bfloat16)
        optimizer = Adam(model.parameters(), 0.1, sigma=0.1, num_samples=2, memory=memory)
        optimizer.step(closure)
        if failing:
            before, calls = snapshot(model.parameters()) + moments(optimizer), []

            def broken(closure=closure, calls=calls):
                calls.append(closure())
                if len(calls) == 3:
                    raise error
                return calls[-1]

            with pytest.raises(error):
                optimizer.step(broken)
            assert_bits(list(model.parameters()) + moments(optimizer), before)
        optimizer.step(closure)
        results.append(list(model.parameters()))
    assert_bits(*results)


def test_misuse(device):
    params = parameters(device)
    optimizer, before = SGD(params, 0.1, sigma=0.1), snapshot(params)
    with pytest.raises(RuntimeError, match=r"needs an ask\(\) first"):
        optimizer.tell([1.0, 2.0])
    with pytest.raises(TypeError, match="needs a function"):
        optimizer.step()
    with pytest.raises(TypeError, match=r"closure's loss must be a real number, but is None"):
        optimizer.step(lambda: None)
    with pytest.raises(ValueError, match=r"shape \[9\]; reduce it"):
        optimizer.step(lambda: params[1])
    population = optimizer.ask()
    for losses in ([1.0], [1.0] * 3, torch.ones(2, 1), np.ones(3)):
        with pytest.raises(ValueError, match="needs 2 real losses"):
            optimizer.tell(losses)
    with pytest.raises(TypeError, match="losses must be a tensor"):
        optimizer.tell(1.0)
    saved = optimizer.state_dict()
    with population.member(0):
        for action in (
            lambda: optimizer.tell([1.0, 2.0]),
            lambda: optimizer.step(lambda: 1.0),
            lambda: optimizer.load_state_dict(saved),
            lambda: population.member(1).__enter__(),
            optimizer.state_dict,
            population.stack,
        ):
            with pytest.raises(RuntimeError, match="inside a member"):
                action()
    assert_bits(params, before)
    optimizer.tell(given_losses(optimizer))
    for action in (population.stack, lambda: population.member(0).__enter__()):
        with pytest.raises(RuntimeError, match="stale population"):
            action()


@pytest.mark.parametrize(
    ("kind", "keywords", "error"),
    [
        (SGD, {"lr": -1}, ValueError),
        (SGD, {"lr": 1e39}, ValueError),
        (SGD, {"sigma": 0}, ValueError),
        (SGD, {"momentum": math.nan}, ValueError),
        (SGD, {"weight_decay": "0"}, TypeError),
        (Adam, {"betas": (0.9, 1.0)}, ValueError),
        (Adam, {"betas": 0.9}, TypeError),
        (Adam, {"eps": 1e-50}, ValueError),
        (SGD, {"num_samples": 0}, ValueError),
        (SGD, {"method": "central"}, ValueError),
        (SGD, {"distribution": torch.randn}, ValueError),
        (SGD, {"seed": -1}, ValueError),
        (SGD, {"maximize": "yes"}, TypeError),
        (SGD, {"nonfinite": "ignore"}, ValueError),
        (SGD, {"top": 2}, ValueError),
        (SGD, {"shaping": "z"}, ValueError),
        (SGD, {"shaping": "rank", "method": "naive"}, ValueError),
        (SGD, {"shaping": "std", "method": "naive", "num_samples": 5, "top": 1}, ValueError),
        (SGD, {"memory": "none"}, ValueError),
        (SGD, {"low_rank": 0}, ValueError),
        (SGD, {"process_group": "world"}, TypeError),
        (SGD, {"parallel": "model"}, ValueError),
        (SGD, {"log": 3}, TypeError),
    ],
)
def test_nonsense_settings_are_named(kind, keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        kind(parameters("cpu"), **{"lr": 0.1, "sigma": 0.1, **keywords})


def test_bad_parameters(device):
    a, b = parameters(device)
    with pytest.raises(ValueError, match="num_samples holds for all groups"):
        SGD([{"params": [a], "num_samples": 4}], 0.1, sigma=0.1)
    with pytest.raises(ValueError, match="sigma is -1"):
        SGD([{"params": [a], "sigma": -1}], 0.1, sigma=0.1)
    with pytest.raises(TypeError, match="complex64"):
        SGD([nn.Parameter(a.to(torch.complex64))], 0.1, sigma=0.1)
    with pytest.raises(ValueError, match="all parameters are frozen"):
        SGD([a.detach()], 0.1, sigma=0.1).ask()
    with pytest.raises(ValueError, match="of the parameters overlaps"):
        SGD([{"params": [a]}, {"params": [nn.Parameter(a.data[1])]}], 0.1, sigma=0.1).ask()
    optimizer, before = SGD([{"params": [a]}, {"params": [b]}], 0.1, sigma=0.1), snapshot([a, b])
    optimizer.ask()
    optimizer.param_groups[1]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr is nan"):
        optimizer.tell([1.0, 2.0])
    assert_bits([a, b], before)


def test_one_warning_when_sigma_rounds_away(device):
    x = nn.Parameter(torch.ones(1000, dtype=torch.bfloat16, device=device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(SGD([x], 0.0, sigma=1e-3), range(3))
    assert ["Raise sigma" in str(warning.message) for warning in caught] == [True]
