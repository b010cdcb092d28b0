"""What only a GPU can show: streams, graphs and synchronisation."""

import contextlib
import warnings

import pytest
import torch

import zogx
from tests.helpers import assert_bits
from tests.optim.common import dropout_model


@contextlib.contextmanager
def counting_waits():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [w for w in caught if "called a synchronizing" in str(w.message)]


def test_the_kernels_do_not_wait(cuda):
    x = [torch.ones(1000, device=cuda) for _ in range(100)]
    with counting_waits() as waits:
        zogx.accumulate(zogx.perturb(x, 1, 0.5), 1, [0.5] * 100)
    assert not waits


@pytest.mark.parametrize(("nonfinite", "count"), [("raise", 1), ("skip", 0), ("worst", 0)])
@pytest.mark.parametrize("shaping", ["rank", "std"])
def test_a_step_waits_at_most_once(cuda, nonfinite, count, shaping):
    model, closure = dropout_model(cuda)
    settings = {"nonfinite": nonfinite, "shaping": shaping, "num_samples": 20, "top": 9}
    optimizer = zogx.optim.Adam(model.parameters(), 0.1, sigma=0.1, **settings)
    with counting_waits() as waits:
        optimizer.step(closure)
    assert len(waits) == count


def test_the_current_stream_is_used(cuda):
    x, stream = torch.zeros(1000, device=cuda), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        zogx.accumulate(x.fill_(1), 1, [1.0])  # on another stream it would come before the fill
    stream.synchronize()
    assert_bits(x, zogx.accumulate(torch.ones(1000), 1, [1.0]))


def test_a_graph_reads_its_numbers_at_each_replay(cuda):
    x, out = torch.ones(1000, device=cuda), torch.empty(1000, device=cuda)
    seed, scale, weights = torch.tensor(0, device=cuda), x.new_zeros(()), x.new_zeros(40)

    def run(x, seed, scale, weights, out=None):
        return zogx.accumulate(zogx.perturb(x, seed, scale, out=out), seed, weights)

    run(x, seed, scale, weights, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run(x, seed, scale, weights, out)
    for number in (1, 2):
        for tensor in (seed, scale, weights):
            tensor.fill_(number)
        graph.replay()
        assert_bits(out, run(x.cpu(), number, float(number), [float(number)] * 40))


def test_a_list_across_all_devices(cuda):
    x = [torch.ones(99, device=f"cuda:{i}") for i in reversed(range(torch.cuda.device_count()))]
    current = torch.cuda.current_device()
    assert_bits(zogx.perturb(x, 1, 0.5), zogx.perturb([t.cpu() for t in x], 1, 0.5))
    assert torch.cuda.current_device() == current
