"""torch.distributed.checkpoint, in each of the ways that it is used."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as by_name

from tests.helpers import assert_bits
from tests.optim.common import dropout_model, moments
from zogx.optim import SGD, Adam

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is ", "error::RuntimeWarning")


def named(model, optimizer, folder, load):
    state = {"model": model, "optimizer": by_name.get_optimizer_state_dict(model, optimizer)}
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
    if load:
        by_name.set_optimizer_state_dict(model, optimizer, state["optimizer"])


def stateful(model, optimizer, folder, load):
    (dcp.load if load else dcp.save)({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def plain(model, optimizer, folder, load):
    state = {"model": model, "optimizer": optimizer.state_dict()}
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
    if load:
        optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize("way", [named, stateful, plain])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(("kind", "keywords"), [(Adam, {}), (SGD, {"momentum": 0.9}), (SGD, {})])
def test_a_fresh_optimizer_resumes_exactly(device, tmp_path, way, steps, kind, keywords):
    results = []
    for load in (False, True):
        model, closure = dropout_model(device, torch.bfloat16)
        model[0].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters()}, {"params": model[3].parameters()}]
        own = {"seed": 2**64 - 1, "num_samples": 3, "top": 2} if not load else {}
        optimizer = kind(groups, 1.0 if load else 0.05, sigma=0.1, **keywords, **own)
        for _ in range(0 if load else steps):
            optimizer.step(closure)
        way(model, optimizer, tmp_path, load)
        for _ in range(2):
            optimizer.step(closure)
        assert [group["lr"] for group in optimizer.param_groups] == [0.05] * 2
        results.append([*model.parameters(), *moments(optimizer)])
    assert_bits(*results)


@pytest.mark.parametrize("way", [named, stateful, plain])
@pytest.mark.parametrize(
    ("keywords", "lost"), [({"momentum": 0.9}, "momentum_buffer"), ({"bounds": (0, 2)}, "bounds")]
)
def test_what_had_no_place_to_load_into_is_refused(tmp_path, way, keywords, lost):
    model, closure = dropout_model("cpu")
    (optimizer := SGD(model.parameters(), 0.1, sigma=0.1, **keywords)).step(closure)
    way(model, optimizer, tmp_path, load=False)
    with pytest.raises((ValueError, dcp.CheckpointException), match=f"has lost.*{lost}"):
        way(model, SGD(model.parameters(), 0.1, sigma=0.1), tmp_path, load=True)


def test_momentum_that_was_just_switched_on_is_saved_as_zero():
    model, closure = dropout_model("cpu")
    (optimizer := SGD(model.parameters(), 0.1, sigma=0.1)).step(closure)
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(found := moments(optimizer)) == 4 and not any(x.any() for x in found)
