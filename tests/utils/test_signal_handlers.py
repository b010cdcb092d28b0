"""Deferring interrupts leaves the process's handlers as they were, those installed in C too."""

import ctypes
import faulthandler
import signal

import pytest
import torch

import zogx


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM])
def number(request):
    return request.param


@pytest.fixture
def in_python(number):
    """The signals that the handler in Python has got."""
    calls = []
    before = signal.signal(number, handler := lambda number, _: calls.append(number))
    yield calls
    faulthandler.unregister(number)
    assert signal.signal(number, before) is handler


def step(during=lambda: None):
    x = torch.nn.Parameter(torch.ones(2))
    zogx.optim.SGD([x], 0.1, sigma=0.1).step(lambda: (during(), x.sum())[1])


def member(during=lambda: None):
    with zogx.optim.SGD([torch.nn.Parameter(torch.ones(2))], 0.1, sigma=0.1).ask().member(0):
        during()


@pytest.mark.parametrize("work", [step, member])
@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("is_registered_inside", [False, True])
def test_faulthandler_still_dumps(number, in_python, tmp_path, work, chain, is_registered_inside):
    with (tmp_path / "dump").open("w") as file:

        def register():
            faulthandler.register(number, file, all_threads=False, chain=chain)

        if is_registered_inside:
            work(register)
        else:
            register()
            work()
        signal.raise_signal(number)
    assert "most recent call first" in (tmp_path / "dump").read_text()
    assert in_python == [number] * chain


def test_a_handler_from_libc_runs_during_and_after_a_step(number, in_python):
    in_c = []
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(in_c.append)
    ctypes.CDLL(None).signal(number, handler)
    step(lambda: signal.raise_signal(number))
    signal.raise_signal(number)
    assert in_c == [number] * 3 and not in_python
