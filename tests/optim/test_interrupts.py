"""Ctrl-C at each of zogx's lines in turn. These are real signals, sent from a trace function.

The few lines of guards.py and contextlib that enter and leave a block are left out.
"""

import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import zogx
from tests.helpers import ROOT, assert_bits, snapshot
from tests.optim.common import moments
from zogx import guards

TRACED = str(ROOT / "zogx")


@pytest.fixture(params=[signal.SIGINT])
def number(request):
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    assert signal.signal(request.param, before) is signal.default_int_handler


def interrupt(action, line, number, repeats=1):
    """Signals at the action's so-manieth line, and on. Returns False if it has no such line."""
    counter, sent = itertools.count(), []

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(TRACED) or file == guards.__file__:
            return None
        if event == "line" and line <= next(counter) < line + repeats:
            sent.append(True)
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert not sent, f"the signal at line {line} was lost"
    return False


def torch_state():
    modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    flags += torch.backends.mha.get_fastpath_enabled(), torch._C._is_torch_function_enabled()
    level = torch._C._functorch.maybe_current_level()
    return modes, flags, torch.is_autocast_cache_enabled(), level, torch.get_rng_state().tolist()


class Trial:
    def __init__(self, kind=zogx.optim.Adam, **keywords):
        torch.manual_seed(0)
        self.model, self.x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), torch.ones(3, 2)
        self.params = list(self.model.parameters())
        groups = [{"params": [param]} for param in self.params]
        self.optimizer = kind(groups, 0.1, sigma=0.1, num_samples=1, **keywords)
        # The check of a first batch has thousands of lines, and would take a minute to trace.
        self.optimizer._run.evaluator.verified.update(map(id, self.params))

    def step(self):
        self.optimizer.step(lambda: self.model(self.x).sum())

    def tell(self):
        self.optimizer.ask()
        self.optimizer.tell([1.0, 2.0])

    def member(self):
        with self.optimizer.ask().member(1):
            self.model(self.x)

    def members(self):
        with self.optimizer.ask().members():
            self.model(self.x[:2])

    def call(self):
        self.optimizer.ask().call(self.model, self.x, shared=True)

    def values(self):
        assert all(a is b for a, b in zip(self.model.parameters(), self.params))
        assert all(type(param) is nn.Parameter and param.is_leaf for param in self.params)
        return snapshot(self.params) + moments(self.optimizer)


@pytest.mark.parametrize(
    ("action", "keywords", "repeats"),
    [
        ("step", {}, 1),
        ("step", {"memory": "inference"}, 1),
        ("step", {}, 10_000),
        ("tell", {}, 1),
        ("step", {"kind": zogx.optim.PGPE}, 1),
        ("member", {}, 1),
        ("member", {"memory": "inference"}, 10_000),
        ("members", {"low_rank": 1}, 1),
        ("call", {"low_rank": 1}, 1),
    ],
)
def test_an_action_is_whole_or_undone(number, action, keywords, repeats):
    plain = Trial(**keywords)
    history = {}
    for _ in range(2):
        history[plain.optimizer.ask().seed] = plain.values()
        getattr(plain, action)()
    for line in itertools.count():
        trial = Trial(**keywords)
        before = torch_state()
        if not interrupt(getattr(trial, action), line, number, repeats):
            break
        assert torch_state() == before, line
        assert_bits(trial.values(), history[trial.optimizer.ask().seed])
        trial.tell()  # nothing is left locked
    assert line > 100


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], indirect=True)
def test_the_log_stays_in_step(number, tmp_path):
    trial = Trial(log=tmp_path / "log")
    initial, lines = snapshot(trial.params), itertools.count(step=1 + 6 * (number != signal.SIGINT))
    trial.step()
    while interrupt(trial.step, next(lines), number):
        pass
    assert 10 < zogx.replay(initial, tmp_path / "log") < next(lines)
    assert_bits(initial, trial.params)


def test_a_closure_is_interrupted_at_once(number):
    reached = []

    def closure():
        signal.raise_signal(number)
        reached.append(True)

    with pytest.raises(KeyboardInterrupt):
        Trial().optimizer.step(closure)
    assert not reached
