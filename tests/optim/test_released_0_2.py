"""What release 0.2.0 stored opens, and goes on as it did. Never regenerate it."""

import pytest
import torch

import zogx
from tests.helpers import assert_bits
from tests.released_0_2 import FOLDER, RUNS, SAVED_AT, STEPS, start, train

each_run = pytest.mark.parametrize("name", RUNS)


def stored(name):
    return torch.load(FOLDER / "optimizers.pt", weights_only=True)[name]


def assert_ends_as_released(name, optimizer):
    train(optimizer, SAVED_AT, STEPS)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if name in (
        "snes",
        "sep-cma",
        "zero-order",
    ):  # processors round exp and torch's Adam differently
        torch.testing.assert_close(params, stored(name)["final params"])
    else:
        assert_bits(params, stored(name)["final params"])


def at_the_checkpoint(name):
    params, optimizer = start(name)
    for param, saved in zip(params, stored(name)["params"]):
        param.data.copy_(saved)
    return optimizer


@each_run
def test_a_state_dict_resumes(name):
    (optimizer := at_the_checkpoint(name)).load_state_dict(stored(name)["optimizer"])
    assert_ends_as_released(name, optimizer)


@each_run
def test_a_pickled_optimizer_resumes(name):
    pickled = torch.load(FOLDER / "optimizers.pickle.pt", weights_only=False)
    assert_ends_as_released(name, pickled[name])


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
def test_a_distributed_checkpoint_resumes():
    from torch.distributed import checkpoint

    optimizer = at_the_checkpoint("sgd")
    checkpoint.load({"optimizer": optimizer}, checkpoint_id=FOLDER / "sgd.distcp")
    assert_ends_as_released("sgd", optimizer)


def test_a_log_with_bounds_replays():
    params, _ = start("sgd")
    assert zogx.replay(params, FOLDER / "sgd.log") == STEPS
    assert_bits(params, stored("sgd")["final params"])
