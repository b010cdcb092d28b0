"""Ctrl-C at each line of zogx's code in turn, during a call and during its backward pass.

The lines that enter and leave the blocks of guards.py are left out, there and in their callers.
"""

import itertools
import linecache
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import zogx
from tests.estimators.common import Estimated, gradients
from tests.helpers import assert_bits, snapshot
from zogx import guards

PACKAGE = str(Path(zogx.__file__).parent)


@pytest.fixture(autouse=True)
def _handler(monkeypatch):
    # The check of a sampler runs in the first calls only, and each call has to take the same lines.
    monkeypatch.setattr("zogx.estimators.settings._ENOUGH_DRAWS", 0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(work, due):
    """Raises SIGINT at the lines that `due` picks, and returns whether that stopped the work."""
    sent = []

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) or file == guards.__file__:
            return None
        is_border = re.match(r" *with .*guards\.signals_", linecache.getline(file, frame.f_lineno))
        if event == "line" and not is_border and due((frame.f_code, frame.f_lineno)):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert not sent, "a Ctrl-C was lost"
    return False


def lines_of(work):
    """Each line, on its first and on its last visit, with the number of that visit."""
    visits = []
    interrupt(work, visits.append)
    last = {line: number for number, line in enumerate(visits)}
    return sorted({*last.values(), *map(visits.index, last)})


def from_visit(number):
    """At that visit, and at every later one: someone who holds the keys down."""
    visits = itertools.count()
    return lambda _: next(visits) >= number


def torch_modes():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._functorch.maybe_current_level(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        signal.getsignal(signal.SIGINT),
        sys.exc_info(),
    )


def problem(kind):
    """A module, and a function that gives its loss."""
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.25))
    module = Estimated(lambda m, x: m.layers(x * m.scale).float().var(), layers=layers)
    module.scale, module.num_samples, x = nn.Parameter(torch.ones(2)), 2, torch.randn(8, 2)
    if kind == "decorator":
        f = zogx.zero_order(torch.randn, num_samples=2)(module.body)
        return module, lambda: f(module, x)
    if kind == "layer":
        layer = zogx.zero_order(num_samples=2, scalar_output=False, vectorized=True)(layers[2])
        module = nn.ParameterList([module.scale])
        return module, lambda: layer(module[0]).sum()
    if kind == "pruned and chunked":
        prune.l1_unstructured(layers[0], "weight", 1)
        module.chunk_size = 3
        return module, lambda: module(x)
    return module, lambda: module(x)


@pytest.mark.parametrize("kind", ["module", "pruned and chunked", "decorator", "layer"])
@pytest.mark.parametrize("phase", ["call", "call without gradients", "backward"])
def test_everything_is_as_before(kind, phase):
    module, loss = problem(kind)
    parameters = list(module.parameters())
    values, expected = snapshot(parameters), gradients(loss, parameters)
    if phase == "backward":
        with torch.autocast("cpu", enabled=kind == "module"):
            value = loss()
        module.eval()

    def work():
        if phase == "backward":
            return torch.autograd.grad(value, parameters, retain_graph=True)
        return loss()

    def held():
        modes = [part.training for part in module.modules()]
        return torch_modes(), modes, list(map(id, (*module.parameters(), *module.buffers())))

    with torch.set_grad_enabled(phase != "call without gradients"):
        before, start = held(), torch.get_rng_state()
        work()
        end, finished = torch.get_rng_state(), []
        for number in lines_of(work):
            torch.set_rng_state(start)
            assert interrupt(work, from_visit(number))
            assert held() == before
            finished.append(not torch.equal(torch.get_rng_state(), start))
            assert not finished[-1] or torch.equal(torch.get_rng_state(), end)
    # A call that was complete has used its random numbers. That leaves only the way out.
    assert finished == sorted(finished) and sum(finished) < len(finished) / 4
    assert_bits(parameters, values)
    module.train()
    assert_bits(gradients(loss, parameters), expected)
    with ThreadPoolExecutor(1) as pool:  # this thread no longer claims the module
        assert pool.submit(loss).result(30).requires_grad


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("evaluation", [1, 2])
def test_an_objective_is_stopped_at_once(chunk_size, evaluation):
    finished = []

    @zogx.zero_order(num_samples=4, chunk_size=chunk_size)
    def f(x):
        if len(finished) + 1 == evaluation:
            signal.raise_signal(signal.SIGINT)
        finished.append(True)
        return x.sum()

    with pytest.raises(KeyboardInterrupt):
        f(torch.ones(2, requires_grad=True)).backward()
    assert len(finished) == evaluation - 1
