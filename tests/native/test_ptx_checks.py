"""The stand-in for a GPU runs sound kernels, and fails broken ones."""

from pathlib import Path

import numpy as np
import pytest

from tests.native import test_ptx
from tests.native.ptx import build
from tests.native.ptx.device import Device
from tests.native.ptx.emit import translate
from tests.native.ptx.parse import Refused

pytestmark = test_ptx.pytestmark

KERNELS = Path(__file__).parent / "kernels"
FAULTS = {
    "global_overrun": "out of bounds: a global store",
    "global_underrun": "out of bounds: a global store",
    "global_misaligned": "misaligned: a global load of 16 bytes",
    "shared_overrun": "out of bounds: a shared load of 4 bytes at byte 256",
    "shared_misaligned": "misaligned: a shared load",
    "local_overrun": "out of bounds: a local load",
    "parameter_overrun": "out of bounds: a param load",
    "no_barrier_after_write": "race: a shared",
    "no_barrier_after_read": "race: a shared",
    "no_barrier_in_warp": "race: a shared",
    "shuffle_for_barrier": "race: a shared",
    "warp_barrier_across_warps": "race: a shared",
    "two_writers": "race: a shared store",
    "divergent_barrier": "divergent barrier",
    "divergent_shuffle": "deadlock",
    "empty_grid": "an empty grid",
    "tall_grid": "too large a grid",
    "large_block": "too large a block",
    "large_parameters": "parameters of more than 4096 bytes",
}


@pytest.fixture(scope="module")
def device():
    return Device(build.library(KERNELS))


@pytest.fixture
def x():
    return np.arange(1024, dtype=np.int32)


def build_kernel(folder, body):
    kernel = f"__global__ void kernel(int* x) {{ {body} }}"
    entry = f'#include "{KERNELS}/entry.h"\n{kernel}\nENTRY(run, kernel, 1, 1)\n'
    (folder / "kernel.cu").write_text(entry)
    return build.library(folder)


@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_kernel_fails(device, x, name):
    for _ in range(12):  # in whatever order its threads run
        assert str(device.call(name, x.copy())).startswith(FAULTS[name])


def test_an_unknown_instruction_fails(tmp_path):
    with pytest.raises(Refused, match=r"sin\.approx.*unknown instruction"):
        build_kernel(tmp_path, "x[0] = __sinf(x[1]);")


def test_too_much_shared_memory_fails(tmp_path, x):
    body = "volatile __shared__ int cells[12 * 1024 + 1]; x[0] = cells[x[1]];"
    assert "more than 48 KB" in Device(build_kernel(tmp_path, body)).call("run", x)


@pytest.mark.parametrize(
    ("instruction", "problem"),
    [
        ("add.f32 f, f, f", "may fuse"),
        ("mul.f32 f, f, f", "may fuse"),
        ("div.full.f32 f, f, f", "may fuse"),
        ("add.sat.s32 r, r, r", "unknown modifier .sat"),
        ("ld.global.mmio.u32 r, [0]", "unknown modifier .mmio"),
        ("mov.u32 r, %clock", "unknown operand"),
        ("ld.param.u32 r, [p+8]", "out of bounds"),
        ("ld.param.u32 r, [p+2]", "misaligned"),
        ("bar.sync 1, 64", "whole block"),
        ("call.uni vprintf, ()", "does not define"),
    ],
)
def test_what_has_no_known_meaning_is_refused(instruction, problem):
    with pytest.raises(Refused, match=problem):
        translate(f".entry k(.param .u64 p) {{ .reg .f32 f; .reg .b32 r; {instruction}; }}")


def test_threads_that_have_exited_do_not_hold_a_barrier(device, x):
    assert device.call("block_sum", x) is None
    assert x[0] == 1023 * 512


def test_a_barrier_counts_votes(device, x):
    assert device.call("block_votes", x) is None
    assert x[:5].tolist() == [34, 1, 0, 1, 0]


def test_warps(device, x):
    assert device.call("warps", x) is None
    i = np.arange(64)
    expected = [i // 32 * 32 + (i + 3) % 32, i ^ 5, i // 8 * 8 + 3]
    expected += [i - 2 * (i % 16 >= 2), i + 2 * (i % 16 < 14), np.where(i < 32, 23, 15)]
    np.testing.assert_array_equal(x[:384].reshape(6, 64), expected)


def test_a_device_function_reaches_every_space(device, x):
    assert device.call("spaces", x) is None
    assert x[10:17].tolist() == [7, 16, 26, -194, 2006, 12, 37]


def test_unwritten_shared_memory_is_poison(device, x):
    assert device.call("unwritten", x) is None
    assert x[:64].tolist() == [7] + [-1] * 63


def test_blocks_and_threads_run_in_varied_orders(device):
    block_orders, thread_orders = set(), set()
    for x in np.zeros((30, 241), np.int32):
        assert device.call("order", x) is None
        assert sorted(x[1:]) == list(range(240))
        block_orders.add(tuple(x[1::8] // 8))
        thread_orders.update(map(tuple, x[1:].reshape(30, 8) % 8))
    for orders, count in ((block_orders, 30), (thread_orders, 8)):
        assert orders > {tuple(range(count)), tuple(range(count))[::-1]}


def test_launches_are_counted(device, x):
    before = device.launches()
    device.call("order", x)
    changes = {name: count - before[name] for name, count in device.launches().items()}
    assert {name: change for name, change in changes.items() if change} == {"_Z12record_orderPi": 1}


def test_the_environment_sets_what_the_runtime_says(device, x, monkeypatch):
    assert device.call("describe", x) is None
    assert x[:3].tolist() == [132, 9, 0]
    settings = {"MULTIPROCESSORS": 3, "COMPUTE_CAPABILITY": 86, "DRIVER_VERSION": 12040}
    for name, value in (settings | {"SET_DEVICE_ERROR": 35, "ATTRIBUTES_ERROR": 209}).items():
        monkeypatch.setenv(f"ZOGX_PTX_{name}", str(value))
    assert "no kernel image" in device.call("describe", x)
    assert x[:6].tolist() == [3, 8, 6, 12040, 35, 209]
