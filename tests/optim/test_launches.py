"""Each torch operator is a launch on a GPU, so a generation may issue only a few."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zogx
from tests.optim.common import parameters
from tests.waits import counting_waits
from zogx import kernels


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.operators.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [zogx.optim.SGD, zogx.optim.Adam])
@pytest.mark.parametrize("nonfinite", ["raise", "skip", "worst"])
@pytest.mark.parametrize(("shaping", "top"), [(None, None), ("rank", None), ("std", 8)])
def test_a_generation_issues_at_most_15_operators(device, kind, nonfinite, shaping, top):
    x = torch.nn.Parameter(torch.zeros(100, device=device))
    settings = {"nonfinite": nonfinite, "shaping": shaping, "top": top}
    optimizer = kind([x], 0.1, sigma=0.1, num_samples=16, **settings)
    losses = torch.randn(32, device=device)
    for _ in range(2):  # the first one allocates the moments
        with Recording() as recording:
            optimizer.ask().stack()
            optimizer.tell(losses)
    assert "zogx.update.default" in recording.operators
    assert len(recording.operators) <= 15, recording.operators


def generations(optimizer, losses, count):
    for _ in range(count):
        optimizer.ask().stack()
        optimizer.tell(losses)


@pytest.mark.parametrize(("nonfinite", "count"), [("raise", 20), ("skip", 1), ("worst", 1)])
def test_the_losses_stay_on_their_device(device, nonfinite, count):
    settings = {"num_samples": 500, "shaping": "rank", "nonfinite": nonfinite}
    optimizer = zogx.optim.Adam(parameters(device), 0.1, sigma=0.1, **settings)
    losses = torch.randn(1000, device=device)
    generations(optimizer, losses, 20)  # the first one compares sigma with the weights on a CPU
    with counting_waits(device) as waits:
        generations(optimizer, losses, 20)
    assert len(waits) == count
    if device.type == "cpu":
        assert sum(size for _, size in waits) <= 4 * 20


@pytest.mark.parametrize("bounds", [None, (-1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_generation_of_lmma_waits_once(device, dtype, bounds):
    optimizer = zogx.optim.LMMA(parameters(device, dtype), sigma=0.1, num_samples=8, bounds=bounds)
    losses = torch.randn(8, device=device)
    generations(optimizer, losses, optimizer.defaults["learnt"])  # from here on, all are in use
    with counting_waits(device) as waits:
        generations(optimizer, losses, 1)
    assert len(waits) == 1, waits


def test_pgpe_sorts_its_losses_once(monkeypatch):
    def weigh(*args, plain=kernels.weigh):
        shapings.append(args[-2])
        return plain(*args)

    shapings = []
    monkeypatch.setattr(kernels, "weigh", weigh)
    optimizer = zogx.optim.PGPE(parameters("cpu"), 0.1, sigma=0.1, num_samples=8)
    generations(optimizer, torch.randn(16), 1)
    assert shapings == [kernels.SHAPINGS[None]]


def test_a_step_refuses_to_be_captured(monkeypatch):
    x = torch.nn.Parameter(torch.zeros(3))
    (optimizer := zogx.optim.SGD([x], 0.1, sigma=0.1, nonfinite="skip")).ask()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        optimizer.tell([1.0, 2.0])
    assert not x.any()
