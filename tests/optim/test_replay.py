import contextlib
import copy
import math
import resource
import signal
import struct
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import zogx
from tests.helpers import ROOT, assert_bits, snapshot
from tests.optim.common import dropout_model, moments, parameters, train, twins
from tests.optim.test_state import fixture_parameters
from zogx.optim import SGD, Adam
from zogx.optim.log import file_header, frame, read_frames


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.log"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (SGD, {"momentum": 0.5, "memory": "inference", "distribution": "rademacher"}),
        (Adam, {"num_samples": 40, "shaping": "rank", "low_rank": 2, "weight_decay": 0.1}),
    ],
)
def test_replay_through_a_scheduler_on_the_cpu(device, log, dtype, kind, keywords):
    model, closure = dropout_model(device, dtype)
    groups = [{"params": model[3].parameters(), "sigma": 0.2}, {"params": model[0].parameters()}]
    optimizer = kind(groups, 0.1, sigma=0.1, log=log, **keywords)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
    history = []
    for _ in range(9):
        history.append(snapshot([*model[3].parameters(), *model[0].parameters()]))
        optimizer.step(closure)
        optimizer.state_dict()
        schedule.step()
        optimizer.param_groups[1]["sigma"] *= 0.9
    for steps in (0, 4, None):
        again, _ = dropout_model("cpu", dtype)
        groups = [{"params": again[3].parameters()}, {"params": again[0].named_parameters()}]
        assert zogx.replay(groups, str(log), steps=steps) == (9 if steps is None else steps)
        expected = (
            [*model[3].parameters(), *model[0].parameters()] if steps is None else history[steps]
        )
        assert_bits([*again[3].parameters(), *again[0].parameters()], expected)


def test_replay_through_freezing_a_new_group_and_an_empty_step(device, log):
    params = parameters(device, shapes=[(4, 3), (5,), (2,)])
    initial = snapshot(params)
    optimizer = Adam(params[:2], 0.1, sigma=0.1, nonfinite="skip", log=log)
    for change in (
        lambda: params[0].requires_grad_(False),
        lambda: optimizer.add_param_group({"params": params[2], "lr": 0.5}),
        lambda: optimizer.step(lambda: math.nan),
        lambda: params[0].requires_grad_(),
    ):
        change()
        optimizer.state_dict()
        train(optimizer, range(2))
    assert zogx.replay(initial, log) == 9
    assert_bits(initial, params)


def checkpoint(optimizer):
    return copy.deepcopy((snapshot(optimizer.param_groups[0]["params"]), optimizer.state_dict()))


def resumed(saved, log, kind=Adam):
    optimizer = kind([torch.nn.Parameter(p.clone()) for p in saved[0]], 1.0, sigma=1.0, log=log)
    optimizer.load_state_dict(saved[1])
    return optimizer


def test_resuming_from_any_checkpoint_only_appends(device, log):
    params = parameters(device)
    initial, optimizer = snapshot(params), Adam(params, 0.1, sigma=0.1, log=log)
    saved = {0: checkpoint(optimizer)}
    for steps in (2, 4):
        train(optimizer, range(2))
        saved[steps] = checkpoint(optimizer)
    for steps in (4, 2, 0, 4):  # the last is on a branch that was left
        before, optimizer = log.read_bytes(), resumed(saved[steps], log)
        train(optimizer, range(10 + steps, 13 + steps))
        assert log.read_bytes().startswith(before)
        again = snapshot(initial)
        assert zogx.replay(again, log) == steps + 3
        assert_bits(again, optimizer.param_groups[0]["params"])


def test_a_log_is_never_overwritten(device, log, tmp_path):
    params = parameters(device)
    optimizer = Adam(params, 0.1, sigma=0.1, seed=1, log=log)
    train(optimizer, range(2))
    saved, before = checkpoint(optimizer), log.read_bytes()
    fresh = Adam(twins(params), 0.1, sigma=0.1, seed=1, log=log)
    fresh.state_dict()
    with pytest.raises(FileExistsError, match="never overwritten"):
        fresh.step(lambda: 1.0)
    with pytest.raises(ValueError, match="no checkpoint of this run at step 2 with these weights"):
        train(resumed(([p + 1 for p in saved[0]], saved[1]), log), [0])
    with pytest.raises(
        FileNotFoundError, match="could not replay this resumed optimizer's moments"
    ):
        train(resumed(saved, tmp_path / "new"), [0])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(optimizer)
    assert log.read_bytes() == before
    train(resumed(saved, log), [0])
    with pytest.raises(RuntimeError, match="something else has written"):
        train(optimizer, [0])


def test_plain_sgd_may_begin_a_log_at_a_checkpoint(device, log):
    optimizer = SGD(parameters(device), 0.1, sigma=0.1)
    train(optimizer, range(3))
    saved = checkpoint(optimizer)
    train(optimizer := resumed(saved, log, SGD), range(2))
    assert zogx.replay(saved[0], log) == 2
    assert_bits(saved[0], optimizer.param_groups[0]["params"])


def test_ten_thousand_scheduled_steps_fit_in_300_kb(log):
    x = torch.nn.Parameter(torch.ones(2))
    optimizer = Adam([x], 0.1, sigma=0.1, log=log)
    for step in range(10_000):
        optimizer.param_groups[0]["lr"] = 1 / (step + 9)
        optimizer.ask()
        optimizer.tell([step / 7, 1.0])
    assert log.stat().st_size < 300_000
    again = torch.ones(2)
    assert zogx.replay([again], log) == 10_000
    assert_bits(again, x)


def test_an_outside_edit_is_noticed(device, log):
    params = parameters(device)
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    train(optimizer, range(2))
    params[1].data[3] = 0
    optimizer.state_dict()
    assert zogx.replay(snapshot(initial), log, steps=2) == 2
    with pytest.raises(RuntimeError, match=r"after 2 steps.* edited them"):
        zogx.replay(initial, log)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_edits_between_steps_warn_once_and_stop_a_replay_without_a_checkpoint(device, log, dtype):
    params = parameters(device, dtype)
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    with pytest.warns(RuntimeWarning, match="edited the parameters before step 2") as caught:
        for step in range(4):
            train(optimizer, [step])
            params[0].data.clamp_(-1, 1)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=r"after 1 steps.* edited them"):
        zogx.replay(initial, log)


def swap_distant_elements(x):
    x.view(-1)[[5, 5 + 2**17]] = x.view(-1)[[5 + 2**17, 5]]


EDITS = {
    "halve": lambda x: x.mul_(0.5),
    "negate": torch.Tensor.neg_,
    "negate two": lambda x: x[0, :2].neg_(),
    "flip": lambda x: x.copy_(x.flip(0)),
    "swap": swap_distant_elements,
    "last bit": lambda x: x.view(-1).view(torch.int16)[-1:].bitwise_xor_(1),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_any_edit_is_refused_with_the_weights_untouched(device, log, edit, dtype, is_frozen):
    params = parameters(device, dtype, shapes=[(3,), (260, 512)])
    params[1].requires_grad_(not is_frozen)
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    train(optimizer, range(2))
    before_the_edit = snapshot(params)
    EDITS[edit](params[1].data)
    with pytest.warns(RuntimeWarning, match="edited the parameters before step 3"):
        train(optimizer, range(2, 4))
    again = [initial[0].clone(), initial[1].t().contiguous().t()]
    with pytest.raises(RuntimeError, match=r"after 2 steps.* edited them.* steps=2"):
        zogx.replay(again, log)
    assert_bits(again, initial)
    assert zogx.replay(again, log, steps=2) == 2
    assert_bits(again, before_the_edit)


@pytest.mark.filterwarnings("error")
def test_scalar_empty_and_strided_parameters_are_hashed_and_restored(device, log):
    def make():
        ones = torch.ones(4, dtype=torch.float64, device=device)
        return [ones[0].clone(), ones[:0].clone(), ones.clone()[1::4], ones.half()[1:]]

    params = [torch.nn.Parameter(x) for x in make()]
    optimizer = SGD(params, 0.1, sigma=0.1, log=log)
    train(optimizer, range(2))
    params[0].data.neg_()
    with pytest.warns(RuntimeWarning, match="before step 3"):
        train(optimizer, [2])
    with pytest.raises(RuntimeError, match="edited them"):
        zogx.replay(again := make(), log)
    assert_bits(again, make())


def test_no_room_for_the_backup_is_refused_before_any_write(log):
    params = parameters("cpu")
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    train(optimizer, [0])
    optimizer.state_dict()
    tempfile.gettempdir()  # which writes a file to find it
    with room_for(5), pytest.raises(OSError, match="set TMPDIR"):
        zogx.replay(again := snapshot(initial), log)
    assert_bits(again, initial)


def test_a_new_log_has_format_2_and_takes_bounds_later(log):
    x = torch.nn.Parameter(torch.zeros(3))
    optimizer = SGD([x], 0.5, sigma=0.1, log=log)
    optimizer.step(x.sum)
    optimizer.param_groups[0]["bounds"] = 0, 1
    optimizer.step(x.sum)
    assert log.read_bytes()[8:12] == struct.pack("<I", 2)
    again = torch.zeros(3)
    assert zogx.replay([again], log) == 2
    assert_bits(again, x)


@pytest.mark.filterwarnings("error")
def test_an_edit_that_is_undone_is_none(device, log):
    params = parameters(device)
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    for step in range(3):
        train(optimizer, [step])
        params[0].data = params[0].data.neg().t().contiguous().t().neg()
    assert zogx.replay(initial, log) == 3
    assert_bits(initial, params)


@pytest.mark.parametrize("damage", [Path.unlink, lambda log: log.write_bytes(b"other")])
def test_a_lost_log_does_not_hold_back_a_checkpoint(device, log, damage):
    params = parameters(device)
    optimizer = Adam(params, 0.1, sigma=0.1, log=log)
    train(optimizer, range(2))
    damage(log)
    with pytest.warns(RuntimeWarning, match="state dict is whole"):
        saved = checkpoint(optimizer)
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"is gone|something else"):
        train(optimizer, [2])
    assert_bits(params, saved[0])
    assert_bits(moments(resumed(saved, None)), moments(optimizer))


@pytest.mark.parametrize("record", [0, -1])
def test_an_unknown_field_is_refused(log, record):
    params = parameters("cpu")
    initial, optimizer = snapshot(params), SGD(params, 0.1, sigma=0.1, log=log)
    train(optimizer, [0])
    optimizer.state_dict()
    payloads, content = read_frames(log)[0], file_header(1)
    payloads[record] = payloads[record][:-1] + b',"novel":1}'
    for payload in payloads:
        content += frame(content, payload)
    log.write_bytes(content)
    with pytest.raises(ValueError, match=r"'novel'.*upgrade zogx"):
        zogx.replay(again := snapshot(initial), log)
    assert_bits(again, initial)


@contextlib.contextmanager
def room_for(size):
    """No file can grow beyond so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_log_and_weights_in_step(device, log):
    params = parameters(device)
    initial, optimizer = snapshot(params), Adam(params, 0.1, sigma=0.1, log=log)
    for _ in range(2):  # at the first record, and at a later one
        before, data = (
            snapshot(params) + moments(optimizer),
            log.read_bytes() if log.exists() else b"",
        )
        with room_for(len(data) + 5), pytest.raises(OSError, match="make room"):
            optimizer.step(params[0].sum)
        assert log.read_bytes() == data
        assert_bits(params + moments(optimizer), before)
        optimizer.step(params[0].sum)
    assert zogx.replay(initial, log) == 2
    assert_bits(initial, params)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A log, and after each step its size and the weights."""
    path, params = tmp_path_factory.mktemp("run") / "log", parameters("cpu")
    optimizer, sizes, weights = SGD(params, 0.1, sigma=0.1, log=path), [0], [snapshot(params)]
    for step in range(6):
        train(optimizer, [step])
        sizes.append(path.stat().st_size)
        weights.append(snapshot(params))
    return path.read_bytes(), sizes, weights


def test_a_run_killed_at_any_byte_replays_its_whole_steps(run, log):
    data, sizes, weights = run
    for size in set(range(sizes[1], len(data))) - set(sizes):
        log.write_bytes(data[:size])
        with pytest.warns(RuntimeWarning, match="torn record"):
            steps = zogx.replay(params := snapshot(weights[0]), log)
        assert sizes[steps] <= size < sizes[steps + 1]
        assert_bits(params, weights[steps])


@pytest.mark.filterwarnings("error")
def test_a_log_that_ends_in_zeros_replays_only_with_steps(run, log):
    data, sizes, weights = run
    for size in range(sizes[1], len(data.rstrip(b"\0"))):
        log.write_bytes(zeroed := data[:size].ljust(len(data), b"\0"))
        steps = max(step for step, end in enumerate(sizes) if zeroed[:end] == data[:end])
        with pytest.raises(ValueError, match=f"damaged after {steps} steps.* steps={steps}"):
            zogx.replay(params := snapshot(weights[0]), log)
        assert_bits(params, weights[0])
        assert zogx.replay(params, log, steps=steps) == steps
        assert_bits(params, weights[steps])


@pytest.mark.parametrize("zeros", [0, 40])
def test_a_killed_run_resumes(log, zeros):
    params = parameters("cpu")
    initial, optimizer = snapshot(params), Adam(params, 0.1, sigma=0.1, log=log)
    train(optimizer, range(2))
    saved = checkpoint(optimizer)
    train(optimizer, range(2))
    log.write_bytes(log.read_bytes()[:-3] + bytes(zeros))
    train(optimizer := resumed(saved, log), [7])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert zogx.replay(initial, log) == 3
    assert_bits(initial, optimizer.param_groups[0]["params"])


def test_damage_to_any_bit_before_the_last_record_is_refused(run, log):
    data, sizes, weights = run
    params = snapshot(weights[0])
    damaged = [data[: sizes[2]] + data[sizes[3] :], data[: sizes[3]] + data[sizes[2] :]]
    for bit in range(8 * sizes[-2]):
        damaged.append(bytearray(data))
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for content in damaged:
        log.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|not a zogx log|upgrade zogx"):
            zogx.replay(params, log)
    assert_bits(params, weights[0])


def test_other_refusals_come_before_any_write(run, log):
    data, _, weights = run
    params = snapshot(weights[0])
    for content, tensors, steps, message in [
        (b"", params, None, "not a zogx log"),
        (b"PK\x03\x04" + bytes(99), params, None, "not a zogx log"),
        (data[:8] + struct.pack("<I", 99) + data[12:], params, None, "format 99.*upgrade zogx"),
        (data[:30], params, None, "before its first record"),
        (data, params[:1], None, "of 2 parameters, not 1"),
        (data, params[::-1], None, r"parameter 0 is float32\[9\]"),
        (data, [params[0], params[1].nextafter(params[1] + 1)], None, "began from other weights"),
        (data, params, 7, "steps is 7, but .* holds 6"),
        (data, params, -1, "steps is -1"),
    ]:
        log.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            zogx.replay(tensors, log, steps=steps)
    assert_bits(params, weights[0])


FIXTURE = ROOT / "tests/fixtures/format-1.log"


def test_a_stored_log_of_format_1_replays(device):
    params = fixture_parameters(device)
    assert zogx.replay(params, FIXTURE) == 8
    assert_bits(params, torch.load(ROOT / "tests/fixtures/state-1.pt")["params after 8 steps"])
