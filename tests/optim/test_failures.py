"""An update prepares all that can fail, and threads cannot leave a member in the model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, python, snapshot
from tests.optim.common import dropout_model, moments, parameters, train, twins
from zogx.optim import SGD, Adam


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update(exp_avg=torch.ones(2)), r"exp_avg has shape \[2\]"),
        (lambda state: state.update(exp_avg=state["exp_avg_sq"]), "overlaps"),
    ],
)
def test_a_fault_in_the_last_group_changes_and_logs_nothing(device, tmp_path, spoil, message):
    params, log = parameters(device), tmp_path / "log"
    initial = snapshot(params)
    optimizer = Adam([{"params": p} for p in params], 0.1, sigma=0.1, low_rank=1, log=log)
    train(optimizer, [0])
    before, written = snapshot(params) + moments(optimizer), log.read_bytes()
    sound = dict(optimizer.state[params[1]])
    spoil(optimizer.state[params[1]])
    with pytest.raises(ValueError, match=message):
        optimizer.step(params[0].sum)
    optimizer.state[params[1]] = sound
    assert_bits(params + moments(optimizer), before)
    assert log.read_bytes() == written
    optimizer.step(params[0].sum)
    assert zogx.replay(initial, log) == 2
    assert_bits(initial, params)


def test_a_closure_that_converts_the_model_changes_and_logs_nothing(device, tmp_path):
    model, _ = dropout_model(device)
    before = [p.double() for p in snapshot(model.parameters())]
    optimizer = SGD(model.parameters(), 0.1, sigma=0.1, method="naive", log=tmp_path / "log")
    with pytest.raises(RuntimeError, match=r"turned parameter 0 into a torch\.float64"):
        optimizer.step(lambda: model.double()[0].weight.sum())
    assert_bits(list(model.parameters()), before)
    assert not (tmp_path / "log").exists()


GROWTH = """
import resource, torch, zogx
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
def grown(run):
    run(2)
    before = peak()
    run({})
    print(peak() - before)
def population(params, count):
    optimizer = zogx.optim.SGD(params, 0.1, sigma=0.1, num_samples=count // 2, low_rank=1)
    return optimizer, optimizer.ask()
def update(count):
    optimizer, _ = population([torch.nn.Parameter(torch.zeros(40000, 2))], count)
    optimizer.tell(torch.randn(count))
def built(count):
    layer = torch.nn.Linear(512, 512)
    layer.forward = lambda x: layer.weight.tanh() @ x
    population(layer.parameters(), count)[1].call(layer, torch.ones(512), shared=True)
def wide(count):
    model = torch.nn.Sequential(torch.nn.Linear(2, 4000), torch.nn.Linear(4000, 1))
    population(model.parameters(), count)[1].call(model, torch.ones(64, 2), shared=True)
grown({})
"""


@pytest.mark.parametrize(("work", "members"), [("update", 4000), ("built", 2000), ("wide", 2000)])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_members(work, members):
    """Megabytes. Unbounded, these would take 320, 4,000 and 2,000."""
    grown = int(python("-c", GROWTH.format(members, work)).stdout)
    assert grown < (20 if work == "update" else 300)


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_a_second_thread_is_refused_while_one_holds_a_member(device, memory):
    model, closure = dropout_model(device)
    optimizer = SGD(model.parameters(), 0.1, sigma=0.1, memory=memory)
    population, before = optimizer.ask(), snapshot(model.parameters())
    with population.member(0), ThreadPoolExecutor(1) as pool:
        first = closure()
        for action in (
            lambda: population.member(1).__enter__(),
            lambda: optimizer.step(closure),
            lambda: optimizer.tell([1.0, 2.0]),
            population.stack,
            optimizer.state_dict,
        ):
            with pytest.raises(RuntimeError, match="another thread is inside"):
                pool.submit(action).result()
    assert_bits(list(model.parameters()), before)
    with population.member(0):
        assert_bits(closure(), first)


def test_members_from_a_pool_are_right_or_refused(device):
    params = [nn.Parameter(torch.randn(50_000, device=device))]
    population, before = SGD(params, 0.1, sigma=0.1, num_samples=32).ask(), snapshot(params)
    (expected,), start = population.stack(), threading.Barrier(4)

    def evaluate(i):
        start.wait()
        try:
            with population.member(i):
                return torch.equal(params[0], expected[i])
        except RuntimeError as error:
            return "another thread" in str(error)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(evaluate, range(64)))
    assert_bits(params, before)


def test_calls_from_a_pool_are_right(device):
    model, _ = dropout_model(device)
    params, x = list(model.parameters()), torch.randn(5, 4, device=device)
    optimizer = SGD(params, 0.1, sigma=0.1, num_samples=16)

    def evaluate(i):
        return optimizer.ask().call(model, x, shared=True, start=i, stop=i + 1)

    with ThreadPoolExecutor(4) as pool:
        assert_bits(list(pool.map(evaluate, range(32))), list(map(evaluate, range(32))))
    assert all(a is b for a, b in zip(model.parameters(), params))


@pytest.mark.parametrize(
    ("name", "value"), [("num_samples", 64), ("seed", 2), ("memory", "inference"), ("top", 1)]
)
def test_a_keyword_that_is_set_too_late_is_an_error(name, value):
    optimizer = SGD(parameters("cpu"), 0.1, sigma=0.1, seed=1)
    with pytest.raises(ValueError, match=f"pass {name}={value!r} to a new optimizer"):
        setattr(optimizer, name, value)
    optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match=f"pass {name}={value!r} to a new optimizer"):
        optimizer.ask()


def test_a_groups_setting_on_the_optimizer_is_an_error():
    with pytest.raises(ValueError, match=r"set group\['sigma'\]"):
        SGD(parameters("cpu"), 0.1, sigma=0.1).sigma = 0.2


def test_a_subclass_may_note_its_settings_and_wrap_step():
    class Counting(SGD):
        def __init__(self, params):
            super().__init__(params, 0.1, sigma=0.1, num_samples=3, seed=1)
            self.num_samples, self.sigma, self.steps = 3, 0.1, 0

        def step(self, closure):
            self.steps += 1
            return super().step(closure)

    params = parameters("cpu")
    copies = twins(params)
    train(optimizer := Counting(params), range(2))
    train(plain := SGD(copies, 0.1, sigma=0.1, num_samples=3, seed=1), range(2))
    optimizer.step(params[0].sum), plain.step(copies[0].sum)
    assert optimizer.steps == 1
    assert_bits(params, copies)


@pytest.mark.parametrize(("name", "value"), [("num_samples", 10**9), ("low_rank", 10**6)])
def test_absurd_sizes_are_refused(name, value):
    with pytest.raises(ValueError, match=rf"{name} is {value}; .* below 2\*\*"):
        SGD(parameters("cpu"), 0.1, sigma=0.1, **{name: value})
