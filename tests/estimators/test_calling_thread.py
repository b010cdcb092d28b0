"""With a loss on a GPU, the objective still runs on the thread that called it."""

import contextlib
import json
import os
import sqlite3
import threading
import traceback

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zogx
from tests import other_device
from tests.helpers import assert_bits, python
from tests.waits import counting_waits

# The variables are on the CPU, and the noise is torch's, so that any device can hold the loss.
estimated = zogx.zero_order(torch.ones, "forward", num_samples=2)


def variable():
    return torch.ones(3, requires_grad=True)


def an_objective_may_use_sqlite(device):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        @estimated
        def objective(x):
            (doubled,) = database.execute("select 2 * ?", [x.sum().item()]).fetchone()
            return torch.tensor(doubled).to(device)

        x = variable()
        (5 * objective(x)).backward()
    assert x.grad.tolist() == [30] * 3


def backward_on_another_thread_evaluates_nothing(device):
    threads = []
    loss = estimated(lambda x: threads.append(threading.get_ident()) or x.sum().to(device))
    thread = threading.Thread(target=loss(x := variable()).backward)
    thread.start()
    thread.join()
    assert threads == [threading.get_ident()] * 3
    assert x.grad.tolist() == [3] * 3


def an_objective_may_run_a_backward_pass(device):
    @estimated
    def objective(x):
        with torch.enable_grad():
            y = x.sum().to(device).requires_grad_()
            return torch.autograd.grad(y * y, y)[0]

    x = variable()
    objective(x).backward()
    assert x.grad.tolist() == [6] * 3


def two_calls_share_a_backward_pass(device):
    objective, x = estimated(lambda x: x.sum().to(device)), variable()
    (objective(x) + 10 * objective(2 * x)).backward()
    assert x.grad.tolist() == [63] * 3


def a_reentrant_checkpoint_does_not_wait_for_itself(device):
    objective, x = estimated(lambda x: x.sum().to(device)), variable()
    checkpoint(objective, x, use_reentrant=True).backward()
    assert x.grad.tolist() == [3] * 3


SCENARIOS = [
    an_objective_may_use_sqlite,
    backward_on_another_thread_evaluates_nothing,
    an_objective_may_run_a_backward_pass,
    two_calls_share_a_backward_pass,
    a_reentrant_checkpoint_does_not_wait_for_itself,
]
each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda f: f.__name__)


def print_errors():
    other_device.install()
    errors = {}
    for scenario in SCENARIOS:
        try:
            scenario(other_device.DEVICE)
            errors[scenario.__name__] = None
        except Exception:
            errors[scenario.__name__] = traceback.format_exc()
    print(json.dumps(errors), flush=True)
    os._exit(0)  # the device's thread may still be calling into Python


@pytest.fixture(scope="module")
def errors():
    code = f"from {__name__} import print_errors; print_errors()"
    return json.loads(python("-c", code, timeout=120).stdout)


@each_scenario
def test_on_a_stand_in(errors, scenario):
    assert errors[scenario.__name__] is None, errors[scenario.__name__]


@each_scenario
def test_on_a_gpu(cuda, scenario):
    scenario(cuda)


def test_the_objective_runs_on_the_stream_of_the_call(cuda):
    seen, stream = set(), torch.cuda.Stream()

    @zogx.zero_order("rademacher", "antithetic", num_samples=4)
    def objective(x):
        seen.add((threading.get_ident(), torch.cuda.current_stream().cuda_stream))
        torch.cuda._sleep(10**6)  # a gradient that was read on another stream would not be ready
        return x.sum()

    with torch.cuda.stream(stream):
        x = torch.ones(1, device=cuda, requires_grad=True)
        loss = objective(x)
    torch.cuda.current_stream().wait_stream(stream)
    (3 * loss).backward()
    assert x.grad.tolist() == [3]
    assert seen == {(threading.get_ident(), stream.cuda_stream)}
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_backward_does_not_wait_for_the_gpu(cuda):
    objective = zogx.zero_order(method="antithetic", num_samples=4)(torch.sum)
    x = torch.ones(9, device=cuda, requires_grad=True)
    objective(x).backward()  # the first one checks sigma against the weights, which waits
    with counting_waits() as waits:
        objective(x).backward()
    assert not waits


def test_the_gradient_does_not_depend_on_autograds_threads(cuda):
    x = torch.ones(9, device=cuda, requires_grad=True)
    loss = zogx.zero_order(num_samples=4)(lambda x: torch.dropout(x, 0.5, True).sum())(x)
    with torch.autograd.set_multithreading_enabled(False):
        expected = torch.autograd.grad(loss, x, retain_graph=True)
    assert_bits(torch.autograd.grad(loss, x), expected)
