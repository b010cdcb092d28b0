"""What release 0.1.0 stored opens, and goes on to the bits that it gave. Never regenerate it."""

import shutil

import pytest
import torch

import zogx
from tests import released
from tests.helpers import assert_bits, python
from tests.released import FOLDER, SAVED_AT, STEPS
from zogx.optim.log import read_frames

each_run = pytest.mark.parametrize("name", released.RUNS)


def stored(name):
    return torch.load(FOLDER / "states.pt", weights_only=True)[name]


def resumed(name, device, **keywords):
    params = released.initial_parameters(name, device)
    for param, saved in zip(params, stored(name)["params"]):
        param.data.copy_(saved)
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = getattr(zogx.optim, released.RUNS[name][0])(groups, 1.0, sigma=1.0, **keywords)
    optimizer.load_state_dict(stored(name)["optimizer"])
    return params, optimizer


@each_run
def test_a_state_dict_resumes(device, name):
    params, optimizer = resumed(name, device)
    released.train(name, optimizer, SAVED_AT, STEPS)
    assert_bits(params, stored(name)["final params"])


@each_run
def test_a_log_replays(device, name):
    params = released.initial_parameters(name, device)
    assert zogx.replay(params, FOLDER / f"{name}.log") == STEPS
    assert_bits(params, stored(name)["final params"])


@each_run
def test_a_log_can_be_continued(name, tmp_path):
    log = shutil.copy(FOLDER / f"{name}.log", tmp_path)
    params, optimizer = resumed(name, "cpu", log=log)
    released.train(name, optimizer, SAVED_AT, STEPS + 1)
    again = released.initial_parameters(name)
    assert zogx.replay(again, log) == STEPS + 1
    assert_bits(again, params)


def test_a_log_can_be_continued_with_bounds(tmp_path):
    log = shutil.copy(FOLDER / "sgd-bf16.log", tmp_path)
    params, optimizer = resumed("sgd-bf16", "cpu", log=log)
    optimizer.param_groups[0]["bounds"] = -0.5, 0.5
    released.train("sgd-bf16", optimizer, SAVED_AT, STEPS)
    again = released.initial_parameters("sgd-bf16")
    assert zogx.replay(again, log) == STEPS
    assert_bits(again, params)
    assert again[0].abs().max() == 0.5


@each_run
def test_the_same_run_stores_the_same_files(device, name, tmp_path):
    params = released.initial_parameters(name, device)
    optimizer = released.optimizer_for(name, params, log=tmp_path / "log")
    released.train(name, optimizer, 0, SAVED_AT)
    state, expected = optimizer.state_dict(), stored(name)["optimizer"]
    torch.testing.assert_close(
        state.pop("state"), expected.pop("state"), rtol=0, atol=0, check_device=False
    )
    expected["zogx"]["format"] = 3
    assert repr(state) == repr(expected)
    released.train(name, optimizer, SAVED_AT, STEPS)
    records = (read_frames(path)[0] for path in (tmp_path / "log", FOLDER / f"{name}.log"))
    assert next(records) == next(records)


@each_run
def test_a_pickled_optimizer_resumes(name):
    optimizer = torch.load(FOLDER / "optimizers.pickle.pt", weights_only=False)[name]
    assert type(optimizer) is getattr(zogx.optim, released.RUNS[name][0])
    released.train(name, optimizer, SAVED_AT, STEPS)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    assert_bits(params, stored(name)["final params"])


def test_a_pickled_module_gives_the_same_gradient():
    saved = torch.load(FOLDER / "module.pickle.pt", weights_only=False)
    assert_bits(released.gradient_of(saved["module"]), saved["gradient"])


@pytest.mark.parametrize(
    "name", ["_noise.perturb", "_flat.flatten", "_backward_graph.make_backward_graph"]
)
def test_a_pickled_function_loads_before_zogx_is_imported(name):
    module, function = name.split(".")
    pickled = f"czogx.{module}\n{function}\n.".encode()
    code = f"import pickle; f = pickle.loads({pickled}); import zogx; print(f is zogx.{function})"
    assert python("-c", code).stdout == "True\n"
