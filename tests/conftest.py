import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from zogx import kernels

LEFT_OUT = "left out for want of "

os.environ.setdefault("ZOGX_CACHE", str(Path(__file__).parents[1] / "build/kernels"))

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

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


def reason_of(report):
    """The message of a skip or an error."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[-1]
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else str(report.longrepr)


def missing_package(reason):
    """The package that the last line could not import, if it is really not installed."""
    found = re.search(r"No module named '(\w+)", reason.strip().rpartition("\n")[2])
    return found[1] if found and importlib.util.find_spec(found[1]) is None else None


def apply_gpu_rules(report):
    """Under ZOGX_REQUIRE_GPU=1, what lacks a package is left out, and any other skip fails."""
    if report.passed or os.environ.get("ZOGX_REQUIRE_GPU") != "1":
        return report
    reason = reason_of(report)
    if package := missing_package(reason):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, LEFT_OUT + package)
    elif report.skipped:
        report.outcome, report.longrepr = "failed", f"ZOGX_REQUIRE_GPU=1 allows no skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return apply_gpu_rules((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return apply_gpu_rules((yield))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    for line in sorted(f"{reason_of(report)}: {report.nodeid}" for report in skipped):
        if line.startswith(LEFT_OUT):
            terminalreporter.write_line(line)


def need_gpu():
    problem = kernels.cuda_problem or (not torch.cuda.is_available() and "there is no GPU")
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


@pytest.fixture(params=[*kernels.library.instruction_sets(), "cuda"])
def backend(request):
    """A device, once for each instruction set that this processor runs."""
    if request.param == "cuda":
        need_gpu()
        yield torch.device("cuda")
        return
    before = kernels.library.instruction_set()
    assert kernels.library.select_instruction_set(request.param)
    yield torch.device("cpu")
    kernels.library.select_instruction_set(before)


@pytest.fixture
def one_rank(request, tmp_path_factory):
    """A process group of this process alone. It is NCCL's if the test's `device` is a GPU."""
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device").type == "cuda"
    store = f"file://{tmp_path_factory.mktemp('group')}/store"
    dist.init_process_group("nccl" if on_gpu else "gloo", store, world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
