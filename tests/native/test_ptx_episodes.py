"""Episode kernels as NVRTC compiles them, through their real launch code, on the host."""

import gc
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import ROOT
from tests.native import episodes, test_ptx
from tests.native.ptx.driver import Driver
from zogx.control import Rollouts, Simulator
from zogx.control.kernel import backends
from zogx.control.kernel.graph import UnsupportedError

pytestmark = test_ptx.pytestmark

# Cards that NVRTC does not know, which therefore get PTX. From sm_100 on it has another optimiser.
AFTER_HOPPER, AFTER_BLACKWELL = (9, 9), (12, 9)
BUILT = re.search(r"foreach\(architecture ([\d ]+)", (ROOT / "csrc/cuda/library.cmake").read_text())


@pytest.fixture
def card(request, monkeypatch, tmp_path):
    driver = Driver(tmp_path, getattr(request, "param", AFTER_HOPPER))
    bindings = backends._bindings
    monkeypatch.setenv("ZOGX_CACHE", str(tmp_path))
    monkeypatch.setattr(backends, "_bindings", lambda x: driver if x == "driver" else bindings(x))
    for name, function in driver.torch_cuda().items():
        monkeypatch.setattr(torch.cuda, name, function)
    episodes.emulate(monkeypatch, backends.CudaKernel, driver.memory)
    yield driver
    assert not driver.faults


def source_of(name):
    """Returns the last kernel that a case compiles, which is the one for most steps."""
    simulator, make_policy = episodes.CASES[name]
    rollouts = Rollouts(simulator, make_policy(), max_steps=3, compile=True)
    rollouts.play(1)
    return episodes.kernels_of(rollouts)[-1].source


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("narrow", 1),
        ("swing-up", 2),
        ("market", 8),
        ("recurrent", 16),
        ("wide", 32),
        ("float32", 1),
        ("float64", 2),
    ],
)
def test_a_kernel_gives_the_eager_loops_results(card, name, split):
    """The 30 rows of a generation, and the 7 held-out ones, leave part of a warp or block over."""
    rollouts, _ = episodes.compare(name)
    assert f"#define ZOGX_SPLIT {split}\n" in episodes.kernels_of(rollouts)[-1].source
    assert card.launches >= 3


@pytest.mark.parametrize("card", [AFTER_BLACKWELL], indirect=True)
@pytest.mark.parametrize("name", ["swing-up", "market", "recurrent"])
def test_so_does_the_kernel_for_the_newest_cards(card, name):
    episodes.compare(name, episodes=1)


@pytest.mark.parametrize("split", [1, 32])
def test_rows_end_at_different_steps_with_any_split(card, monkeypatch, split):
    monkeypatch.setattr(backends, "cuda_layout", lambda printer: split)
    _, lengths = episodes.compare("market", max_steps=40)
    assert len(lengths.unique()) > 3


def test_a_generation_is_one_launch_unless_it_is_long(card, monkeypatch):
    episodes.compare("market", max_steps=40)
    assert card.launches == 4  # the comparison before the first use, two generations and `play`
    monkeypatch.setattr(backends.CudaKernel, "work", 1)
    monkeypatch.setattr(backends.CudaKernel, "least_members", 3)
    _, lengths = episodes.compare("market", max_steps=40)
    assert lengths.max() > 16  # the steps of the shortest launch
    assert card.launches > 4 + 1 + 2 * 4 + 3  # more than one for each three members


def test_an_index_out_of_range_reads_nothing_and_gives_the_users_error(card):
    table = torch.arange(20.0)

    def step(place, action):
        place = place + 1 + (action[:, 0] > 0)
        return place, place[:, None].float(), table[place], place < 0

    simulator = Simulator(lambda n: (torch.zeros(n).long(), torch.zeros(n, 1)), step)
    Rollouts(simulator, episodes.mlp(1, 1), max_steps=9, compile=True).play(3)
    before = card.launches
    with pytest.raises(IndexError, match="out of bounds"):
        Rollouts(simulator, episodes.mlp(1, 1), max_steps=30, compile=True).play(3)
    assert card.launches == 2 * before > 0


def test_a_launch_outside_of_its_tensors_is_caught(card, monkeypatch):
    launch = backends.CudaKernel.launch

    def with_another_row(self, job, packs):
        job[0] += 1
        launch(self, job, packs + 1)

    monkeypatch.setattr(backends.CudaKernel, "launch", with_another_row)
    with pytest.raises(RuntimeWarning, match="run eagerly: CUDA reports"):
        episodes.compare("narrow")
    assert card.faults.pop().startswith("out of bounds")


def test_another_thread_can_launch_and_free_a_kernel(card):
    rollouts, _ = episodes.compare("narrow")
    expected, before = rollouts.play(3), card.launches
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(rollouts.play, 3).result(), expected)
        assert card.launches == before + 1 and card.modules
        pool.submit(lambda: (rollouts.close(), gc.collect())).result()
    assert not card.modules


@pytest.mark.parametrize(
    ("card", "expected"),
    [((8, 9), "sm_89"), ((12, 0), "sm_120"), (AFTER_HOPPER, "compute_90")],
    indirect=["card"],
)
def test_a_card_that_nvrtc_knows_gets_its_own_code(card, expected):
    assert backends.architecture_of(torch.device("cuda", 0)) == expected


@pytest.mark.parametrize("card", [(3, 0)], indirect=True)
def test_a_card_that_is_too_old_plays_eagerly(card):
    with pytest.raises(RuntimeWarning, match=r"eagerly: .* compute capability 3\.0"):
        episodes.compare("narrow")


def test_an_error_of_nvrtc_is_quoted(card):
    with pytest.raises(UnsupportedError, match='"missing" is undefined'):
        backends.compile_for_cuda("int x = missing;", "sm_90")


@pytest.mark.parametrize("name", ["swing-up", "wide", "market", "float64"])
def test_the_kernels_compile_for_each_card_of_the_build(card, name):
    source = source_of(name)
    for architecture in BUILT[1].split():
        code = backends.compile_for_cuda(source, f"sm_{architecture}")
        assert code.startswith(b"\x7fELF") and b".text.zogx_episodes" in code


@pytest.mark.parametrize("architecture", BUILT[1].split())
def test_a_small_policys_weights_stay_in_registers(card, tmp_path, architecture):
    ptx = tmp_path / "small.ptx"
    ptx.write_bytes(
        backends.compile_for_cuda(source_of("swing-up"), f"compute_{architecture}")[:-1]
    )
    command = ["nvcc", f"-arch=sm_{architecture}", "-cubin", "-Xptxas", "-v", ptx]
    report = subprocess.run([*command, "-o", tmp_path / "out"], capture_output=True, text=True)
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores"
    ((stack, spills),) = re.findall(pattern, report.stderr)
    assert int(spills) == 0
    assert int(stack) <= 32  # which the sine of a huge angle takes
