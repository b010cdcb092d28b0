"""One module, called from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import zogx
from tests.estimators.common import Estimated


def call_in(grad_mode, function, *args):
    with torch.set_grad_enabled(grad_mode):
        return function(*args)


@pytest.mark.parametrize(
    ("first_has_grad", "second_has_grad", "smooth"),
    [(True, True, False), (True, False, False), (False, True, False), (False, False, True)],
)
@pytest.mark.parametrize("shared", ["the module", "a child"])
def test_a_second_thread_is_refused_if_either_call_perturbs(
    first_has_grad, second_has_grad, smooth, shared
):
    entered, refused = threading.Event(), threading.Event()

    def body(module):
        entered.set()
        assert refused.wait(30)
        return module.layer.weight.sum()

    first = Estimated(body, layer=nn.Linear(2, 1), smooth=smooth)
    second = first if shared == "the module" else Estimated(body, layer=first.layer, smooth=smooth)
    weight = first.layer.weight
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call_in, first_has_grad, first)
        assert entered.wait(30)
        try:
            with pytest.raises(RuntimeError, match="another thread is using this Estimated"):
                call_in(second_has_grad, second)
        finally:
            refused.set()
        assert running.result(30).requires_grad == first_has_grad
    assert first.layer.weight is weight
    assert second().requires_grad


def test_a_module_in_argnums_is_refused_to_a_second_thread():
    layer, inner = nn.Linear(2, 1), zogx.zero_order()(lambda layer: layer.weight.sum())
    with ThreadPoolExecutor(1) as pool:
        outer = zogx.zero_order()(lambda layer: pool.submit(inner, layer).result(30))
        with pytest.raises(RuntimeError, match="give each thread a copy"):
            outer(layer)
    assert inner(layer).requires_grad


@pytest.mark.parametrize("shared", [True, False], ids=["without gradients", "separate modules"])
def test_calls_that_cannot_disturb_each_other_run_at_once(shared):
    both = threading.Barrier(2, timeout=30)
    modules = [Estimated(lambda m: m.w + both.wait(), w=nn.Parameter(torch.ones(()))) for _ in "ab"]

    def work(i):
        with torch.set_grad_enabled(not shared):
            return modules[0 if shared else i]().item()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(work, range(2))) == [1, 2]
