"""Each torch operator is a launch on a GPU, so a generation may issue only a few."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zogx


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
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


def test_a_step_refuses_to_be_captured(monkeypatch):
    x = torch.nn.Parameter(torch.zeros(3))
    (optimizer := zogx.optim.SGD([x], 0.1, sigma=0.1, nonfinite="skip")).ask()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        optimizer.tell([1.0, 2.0])
    assert not x.any()
