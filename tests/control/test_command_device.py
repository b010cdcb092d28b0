"""The device that `zogx control` chooses on a machine with a GPU."""

import pytest
import torch

from zogx.cli import main

pytest.importorskip("gymnasium")

ON_GPU = """
import gymnasium, torch

class Posing(torch.Tensor):
    def __dlpack_device__(self):
        return 2, 0

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, **_):
        return {"x": torch.zeros(2).as_subclass(Posing)}, {}
"""


class GpuTakenError(BaseException):
    pass


@pytest.fixture
def taken(monkeypatch, tmp_path):
    """Pretends that there are two GPUs, and ends the command when it takes one."""

    def take(device):
        raise GpuTakenError(device)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", take)


def test_an_environment_on_the_host_gets_the_cpu(taken, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")  # so the processes need no GPU each
    assert main(["control", "CartPole-v1", "--steps", "0"]) == 0


def test_an_environment_on_the_host_leaves_a_real_gpu_alone(cuda, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    assert main(["control", "CartPole-v1", "--steps", "100", "--out", str(tmp_path)]) == 0
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize(
    "arguments", [["swingup"], ["on_gpu.py:Env"], ["CartPole-v1", "--device", "cuda"]]
)
def test_all_else_gets_the_gpu(taken, monkeypatch, tmp_path, arguments):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "on_gpu.py").write_text(ON_GPU)
    with pytest.raises(GpuTakenError):
        main(["control", *arguments])


def test_a_process_takes_its_gpu_before_it_loads_the_users_file(taken, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(GpuTakenError, match="1"):
        main(["control", "absent.py:Env"])
