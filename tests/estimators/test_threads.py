"""One module, called from several threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.estimators.common import Estimated
from tests.helpers import assert_bits
from zogx.estimators import locks


def slow(module, x):
    time.sleep(0.001)  # which lets the other threads in
    return module.layer(x * module.scale).square().sum()


def slow_module(layer):
    scale = nn.Parameter(torch.randn(3))
    return Estimated(slow, layer=layer, scale=scale, num_samples=3, distribution=torch.ones)


@pytest.mark.parametrize("kind", ["one module", "pruned", "a shared child"])
def test_a_pool_gives_the_results_of_one_thread(kind):
    modules = [slow_module(nn.Linear(3, 2))]
    if kind == "pruned":
        prune.l1_unstructured(modules[0], "scale", 1)
    elif kind == "a shared child":
        modules.append(slow_module(modules[0].layer))
    parameters = [list(module.parameters()) for module in modules]

    def work(i):
        with torch.set_grad_enabled(i % 3 > 0):
            loss = modules[i % len(modules)](torch.full((3,), i / 8))
        found = torch.autograd.grad(loss, parameters[i % len(modules)]) if i % 3 else ()
        return [loss, *found]

    expected = list(map(work, range(40)))
    with ThreadPoolExecutor(4) as pool:
        assert_bits(list(pool.map(work, range(40))), expected)
    for module, own in zip(modules, parameters):
        assert list(map(id, module.parameters())) == list(map(id, own))


@pytest.mark.parametrize("shared", [True, False], ids=["without gradients", "separate modules"])
def test_calls_that_cannot_disturb_each_other_run_at_once(shared):
    both = threading.Barrier(2, timeout=30)
    modules = [Estimated(lambda m: m.w + both.wait(), w=nn.Parameter(torch.ones(()))) for _ in "ab"]

    def work(i):
        with torch.set_grad_enabled(not shared):
            return modules[0 if shared else i]().item()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(work, range(2))) == [1, 2]


@pytest.mark.filterwarnings("error")
def test_a_thread_that_would_wait_for_ever_says_so(monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_TO_WARNING", 0.1)
    child = Estimated(lambda m: m.w.sum(), w=nn.Parameter(torch.ones(1)))
    with ThreadPoolExecutor(1) as pool:
        parent = Estimated(lambda m: pool.submit(m.child).result(30), child=child)
        with pytest.raises(RuntimeWarning, match="call the module on that thread"):
            parent()
    assert child().requires_grad
