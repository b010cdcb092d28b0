"""What only a GPU can show: streams, graphs, waits, and the kernels for large tensors."""

import pytest
import torch

import zogx
from tests.helpers import assert_bits, each_distribution, each_dtype
from tests.optim.common import dropout_model, moments, parameters, train
from tests.waits import counting_waits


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


def test_a_graph_keeps_weights_that_were_on_the_host(cuda):
    x, weights = torch.zeros(1000, device=cuda), torch.randn(600, dtype=torch.float64)
    expected = zogx.accumulate(torch.zeros(1000), 1, weights)
    zogx.accumulate(x, 1, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        zogx.accumulate(x.zero_(), 1, weights)
    weights.zero_()
    graph.replay()
    assert_bits(x, expected)


def test_a_hundred_million_normals_have_the_cpus_bits(cuda):
    """The GPU's root starts from an approximation that only the card itself can give."""
    like = torch.empty(2**27)
    assert torch.equal(zogx.noise(like.to(cuda), 3).cpu(), zogx.noise(like, 3))


def assert_trains_as_on_the_cpu(cuda, kind, dtype, shapes, **keywords):
    results = []
    for device in (cuda, "cpu"):
        torch.manual_seed(0)
        params = parameters(device, dtype, shapes)
        optimizer = kind(params, 0.01, sigma=0.1, weight_decay=0.1, seed=1, **keywords)
        members = optimizer.ask().stack(0, 2)
        train(optimizer, range(2))
        results.append([tensor.detach().cpu() for tensor in members + params + moments(optimizer)])
    assert all(map(torch.equal, *results))


LARGE = [(1500, 1001), (77,)]  # enough to fill a GPU, and no whole number of lines


@each_dtype
@each_distribution
@pytest.mark.parametrize(("kind", "samples"), [(zogx.optim.SGD, 1), (zogx.optim.Adam, 67)])
def test_large_tensors_train_as_on_the_cpu(cuda, dtype, distribution, kind, samples):
    settings = {"distribution": distribution, "num_samples": samples}
    assert_trains_as_on_the_cpu(cuda, kind, dtype, LARGE, **settings)


@each_dtype
@pytest.mark.parametrize("rank", [1, 3, 40])
def test_low_rank_tiles_train_as_on_the_cpu(cuda, dtype, rank):
    shapes, settings = [(200, 264), (131, 301), (9,)], {"num_samples": 70, "top": 60}
    assert_trains_as_on_the_cpu(cuda, zogx.optim.Adam, dtype, shapes, low_rank=rank, **settings)


@pytest.mark.parametrize("shaping", [None, "rank", "std"])
def test_many_losses_on_the_gpu_are_weighed_as_on_the_cpu(cuda, shaping):
    losses, results = (torch.randn(20_002) * 100).round(), []
    losses[::97] = torch.nan
    for device in (cuda, "cpu"):
        x = torch.nn.Parameter(torch.zeros(50, device=device))
        settings = {"num_samples": 10_001, "top": 7000, "nonfinite": "worst", "shaping": shaping}
        optimizer = zogx.optim.SGD([x], 1.0, sigma=1.0, seed=1, **settings)
        optimizer.ask()
        results.append([optimizer.tell(losses.to(device)), x])
    assert_bits(*results)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        (LARGE, {}),
        (LARGE, {"distribution": "rademacher", "momentum": 0.5}),
        ([(70, 136), (67, 131)], {"low_rank": 1, "num_samples": 35}),
        ([(40, 136)], {"low_rank": 3, "num_samples": 7}),
    ],
)
def test_each_kind_of_update_at_a_size_for_the_sanitizers(cuda, shapes, keywords):
    assert_trains_as_on_the_cpu(cuda, zogx.optim.SGD, "bfloat16", shapes, **keywords)
