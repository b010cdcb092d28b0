import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from zogx._kernels import native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        fixtures = getattr(item, "fixturenames", ())
        if "cuda" in (params.get("device"), params.get("backend")) or "cuda" in fixtures:
            item.add_marker(pytest.mark.gpu)


def fail_if_skipped(report):
    if report.skipped and os.environ.get("ZOGX_REQUIRE_GPU") == "1":
        reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome, report.longrepr = "failed", f"ZOGX_REQUIRE_GPU=1 allows no skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


def need_gpu():
    problem = native.cuda_problem or (not torch.cuda.is_available() and "there is no GPU")
    if problem:
        pytest.skip(problem)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return torch.device(request.param)


@pytest.fixture
def cuda():
    need_gpu()
    return torch.device("cuda")


@pytest.fixture(params=[*native.library.instruction_sets(), "cuda"])
def backend(request):
    """A device, once for each instruction set that this processor runs."""
    if request.param == "cuda":
        need_gpu()
        yield torch.device("cuda")
        return
    before = native.library.instruction_set()
    assert native.library.select_instruction_set(request.param)
    yield torch.device("cpu")
    native.library.select_instruction_set(before)


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
