"""A kernel is cached, copied, interrupted and freed, and needs none of torch's compiler."""

import copy
import gc
import os
import pickle
import signal
import threading
import weakref

import pytest
import torch
from torch import nn

from tests.control import common
from tests.control.common import Recording, assert_plays_as_by_hand, make, perceptron
from tests.helpers import assert_bits, python
from zogx.control.kernel import backends

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_closing_or_dropping_it_frees_the_kernel_and_the_weights():
    def mapped():
        with open("/proc/self/maps") as file:
            return sum(".so (deleted)" in line for line in file)

    gc.collect()
    before, (rollouts, optimizer, simulator) = mapped(), make(policy := perceptron(), compile=True)
    first = rollouts(optimizer.ask())
    assert mapped() > before
    rollouts.close(), gc.collect()
    assert mapped() == before
    rollouts.load_state_dict(make(policy)[0].state_dict())
    assert_bits(rollouts(optimizer.ask()), first)

    weight = weakref.ref(policy[0].weight)
    del rollouts, optimizer, simulator, policy
    gc.collect()
    assert weight() is None and mapped() == before


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_can_be_copied_after_its_first_call(copied):
    rollouts, optimizer, _ = make(perceptron(), compile=True)
    rollouts(optimizer.ask())
    assert_bits((other := copied(rollouts)).play(), rollouts.play())
    assert other.compiled


def test_the_cache_spares_the_compiler_and_mends_a_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOGX_CACHE", str(tmp_path / "new"))
    runs, run = [], backends.subprocess.run
    monkeypatch.setattr(backends.subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    policy = nn.Linear(3, 2)
    first, again = (make(policy, compile=True)[0].play() for _ in range(2))
    (file,) = backends.cache_folder().iterdir()
    assert len(runs) == 1
    file.write_bytes(file.read_bytes()[:5000])
    assert_bits([again, make(policy, compile=True)[0].play()], [first, first])
    assert len(runs) == 2 and file.stat().st_size > 5000


def test_it_runs_where_the_cache_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ZOGX_CACHE", str(tmp_path / "file/cache"))
    assert_plays_as_by_hand(nn.Linear(3, 2), compile=True)


def test_ctrl_c_ends_a_long_generation_and_changes_nothing(launches):
    """Without a way out between launches, this would run for hours."""
    simulator = Recording(step=common.noisy_step, max_steps=2**31 - 1)
    rollouts, optimizer, _ = make(perceptron(), simulator, compile=True)
    before, generator, is_over = rollouts.state_dict(), torch.get_rng_state(), threading.Event()

    def interrupt():
        while len(launches) < 3 and not is_over.wait(0.01):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    population, thread = optimizer.ask(), threading.Thread(target=interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            thread.start(), rollouts(population)
    finally:
        is_over.set(), thread.join(), signal.signal(signal.SIGINT, handler)
    torch.testing.assert_close(rollouts.state_dict(), before, rtol=0, atol=0)
    assert generator.equal(torch.get_rng_state()) and rollouts.compiled


@pytest.mark.slow
def test_the_main_job_imports_neither_torchs_compiler_nor_sympy():
    code = """if True:
        import sys, torch, zogx
        from zogx.control import Rollouts, swingup
        from torch import nn
        policy = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1))
        rollouts = Rollouts(swingup(), policy, episodes=4, compile=True)
        optimizer = zogx.optim.Adam(policy.parameters(), 0.1, sigma=0.1, maximize=True)
        optimizer.tell(rollouts(optimizer.ask())), rollouts.evaluate()
        print(rollouts.compiled, {"sympy", "torch._dynamo"}.intersection(sys.modules))
    """
    assert python("-c", code).stdout == "True set()\n"
