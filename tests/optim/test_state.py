import copy
import io

import pytest
import torch

import zogx
from tests.helpers import ROOT, assert_bits, python
from tests.optim.common import dropout_model, moments, parameters, train, twins
from zogx.optim import SGD, Adam


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resume(path, device):
    """Runs in a new process."""
    model, closure = dropout_model(device)
    torch.manual_seed(99)
    optimizer = Adam(model.parameters(), 1.0, sigma=1.0)
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for _ in range(5):
        optimizer.step(closure)
    torch.save(list(model.parameters()), path)


def test_a_new_process_resumes_to_the_same_bits_with_dropout(device, tmp_path):
    model, closure = dropout_model(device)
    settings = {"num_samples": 4, "method": "forward", "shaping": "std", "top": 3, "maximize": True}
    optimizer = Adam(model.parameters(), 0.05, sigma=0.1, seed=2**64 - 1, low_rank=2, **settings)
    for step in range(10):
        if step == 5:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run"
            )
        optimizer.step(closure)
    python("-c", f"from {__name__} import resume; resume({str(tmp_path / 'run')!r}, '{device}')")
    assert_bits(torch.load(tmp_path / "run"), list(model.parameters()))


@pytest.mark.parametrize(("kind", "keywords"), [(Adam, {}), (SGD, {"momentum": 0.9})])
def test_fp32_moments_of_half_parameters_load_whole_on_another_device(device, kind, keywords):
    params = parameters("cpu", "bfloat16")
    first = kind(params, 0.1, sigma=0.1, distribution="uniform", **keywords)
    train(first, range(3))
    copies = [torch.nn.Parameter(p.detach().to(device, copy=True)) for p in params]
    second = kind(copies, 1.0, sigma=1.0)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert {moment.dtype for moment in moments(second)} == {torch.float32}
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    assert_bits(copies + moments(second), params + moments(first))


def test_loading_and_deep_copies_share_no_memory(device):
    params = parameters(device)
    first, second = (Adam(p, 0.1, sigma=0.1) for p in (params, twins(params)))
    train(first, range(2))
    stale = second.ask()
    second.load_state_dict(first.state_dict())
    third, before = copy.deepcopy(first), moments(first)
    for optimizer in (second, third):
        train(optimizer, [2])
    assert_bits(moments(first), before)
    train(first, [2])
    assert_bits(third.param_groups[0]["params"] + moments(second), params + moments(first))
    with pytest.raises(RuntimeError, match="stale"):
        stale.stack()


def test_a_wrong_state_dict_is_refused_and_changes_nothing(device):
    params = parameters(device)
    optimizer = Adam(params, 0.1, sigma=0.1)
    train(optimizer, [0])

    def edited(edit):
        state = through_a_file(optimizer.state_dict())
        state["zogx"]["seed"] = 1
        edit(state)
        return state

    def of(kind, params):
        return kind(params, 0.1, sigma=0.1).state_dict()

    before, seed = moments(optimizer), optimizer.ask().seed
    for message, state in [
        ("no 'zogx' entry", torch.optim.Adam(params).state_dict()),
        ("format 4.*upgrade zogx", edited(lambda s: s["zogx"].update(format=4))),
        ("zogx.optim.SGD, not of Adam", of(SGD, params)),
        (r"have \[1\] parameters", of(Adam, params[:1])),
        (r"parameter 0 has shape \[9\]", of(Adam, params[::-1])),
        ("damaged", edited(lambda s: s["zogx"].pop("step"))),
        ("damaged", edited(lambda s: s["state"][1].update(exp_avg=torch.ones(1)))),
        ("no 'exp_avg_sq'", edited(lambda s: s["state"][1].pop("exp_avg_sq"))),
        ("entry 'novel'", edited(lambda s: s["state"][1].update(novel=1))),
        ("entry 'novel'", edited(lambda s: s["zogx"].update(novel=1))),
        ("entry 'novel'", edited(lambda s: s["zogx"]["options"].update(novel=1))),
        ("entry '7'", edited(lambda s: s["state"].update({7: s["state"][1]}))),
        ("its format is 0", edited(lambda s: s["zogx"].update(format=0))),
        ("pass what", None),
        ("lr is -1", edited(lambda s: s["param_groups"][0].update(lr=-1))),
        ("method is", edited(lambda s: s["zogx"]["options"].update(method="?"))),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_bits(moments(optimizer), before)
    assert optimizer.ask().seed == seed


def test_string_keys_load_whole_and_hooks_see_the_state(device):
    params, seen = parameters(device), []
    first, second = (Adam(p, 0.1, sigma=0.1) for p in (params, twins(params)))
    train(first, range(2))
    saved = first.state_dict()
    saved["state"] = {str(key): entry for key, entry in saved["state"].items()}

    def doubled(_, state):
        state["state"] = {
            key: {**entry, "exp_avg": 2 * entry["exp_avg"]} for key, entry in state["state"].items()
        }

    second.register_load_state_dict_pre_hook(doubled)
    second.register_load_state_dict_post_hook(lambda optimizer: seen.extend(moments(optimizer)))
    second.load_state_dict(saved)
    assert_bits(seen, [m * (2 - i % 2) for i, m in enumerate(moments(first))])


def test_a_stepped_adam_without_any_moments_warns():
    train(optimizer := Adam(parameters("cpu"), 0.1, sigma=0.1), range(2))
    with pytest.warns(RuntimeWarning, match="step 2 and has no moments"):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})


def test_a_fresh_state_dict_has_no_moments():
    code = "zogx.optim.Adam([torch.ones(1, requires_grad=True)], 1, sigma=1).state_dict()['state']"
    assert python("-c", f"import torch, zogx; print({code})").stdout == "{}\n"


def fixture_parameters(device):
    like = [torch.empty(5, 7, dtype=torch.bfloat16), torch.empty(9), torch.empty(2, 3).double()]
    return [torch.nn.Parameter(z.to(device)) for z in zogx.noise(like, 1)]


def test_a_stored_state_of_format_1_resumes(device):
    stored = torch.load(ROOT / "tests/fixtures/state-1.pt", weights_only=True)
    params = [torch.nn.Parameter(p.to(device)) for p in stored["params"]]
    optimizer = Adam([{"params": params[:1]}, {"params": params[1:]}], 1.0, sigma=1.0)
    optimizer.load_state_dict(stored["optimizer"])
    train(optimizer, range(4, 8))
    assert_bits(params, stored["params after 8 steps"])
