"""Deferring interrupts leaves the process's handlers as they were, those installed in C too."""

import ctypes
import faulthandler
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zogx
from zogx import guards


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


def test_deferred_signals_all_arrive_at_the_end_of_the_outer_block(number, in_python):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), guards.signals_deferred():
            with guards.signals_deferred():
                signal.raise_signal(signal.SIGALRM)
                signal.raise_signal(number)
            seen = list(in_python)
    finally:
        assert signal.signal(signal.SIGALRM, before) is signal.default_int_handler
    assert seen == [] and in_python == [number]


def test_a_block_on_another_thread_defers_nothing(number, in_python):
    has_begun, may_end = threading.Event(), threading.Event()

    def block():
        with guards.signals_deferred():
            has_begun.set()
            return may_end.wait(30)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(block)
        assert has_begun.wait(30)
        signal.raise_signal(number)
        seen = list(in_python)
        may_end.set()
    assert result.result() and seen == [number]


@pytest.mark.parametrize("order", [1, -1])
def test_ctrl_c_prevails_over_another_handlers_error(order):
    def time_out(*_):
        raise TimeoutError

    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGALRM: time_out}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(KeyboardInterrupt) as caught, guards.signals_deferred():
            for number in list(handlers)[::order]:
                signal.raise_signal(number)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert isinstance(caught.value.__context__, TimeoutError)
