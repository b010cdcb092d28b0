import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from zogx import _native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def need_gpu():
    problem = _native.cuda_problem or (not torch.cuda.is_available() and "there is no GPU")
    if problem:
        (pytest.fail if os.environ.get("ZOGX_REQUIRE_GPU") == "1" else pytest.skip)(problem)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return torch.device(request.param)


@pytest.fixture
def cuda():
    need_gpu()
    return torch.device("cuda")


@pytest.fixture(params=[*_native.library.instruction_sets(), "cuda"])
def backend(request):
    """A device, once for each instruction set that this processor runs."""
    if request.param == "cuda":
        need_gpu()
        yield torch.device("cuda")
        return
    before = _native.library.instruction_set()
    assert _native.library.select_instruction_set(request.param)
    yield torch.device("cpu")
    _native.library.select_instruction_set(before)


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
