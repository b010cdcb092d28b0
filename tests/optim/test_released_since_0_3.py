"""What release 0.3.0 and later ones stored opens, and goes on as it did. Never regenerate it."""

import pytest
import torch

import zogx
from tests import released_0_3 as released
from tests import released_0_4
from tests.helpers import assert_bits
from tests.released_0_2 import SAVED_AT, STEPS, start, train
from tests.released_0_3 import FOLDER, RUNS, SEARCHES


@pytest.fixture(params=[FOLDER, released_0_4.FOLDER], ids=lambda folder: folder.name)
def folder(request):
    return request.param


def stored(folder, file):
    return torch.load(folder / file, weights_only=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, form) for name in RUNS for form in ("state dict", "pickle")), ("sgd", "distcp")],
)
def test_an_optimizer_resumes(folder, name, form):
    saved, (params, optimizer) = stored(folder, "optimizers.pt")[name], start(name, RUNS)
    for param, value in zip(params, saved["params"]):
        param.data.copy_(value)
    if form == "state dict":
        optimizer.load_state_dict(saved["optimizer"])
    elif form == "pickle":
        optimizer = torch.load(folder / "optimizers.pickle.pt", weights_only=False)[name]
    else:
        from torch.distributed import checkpoint

        checkpoint.load({"optimizer": optimizer}, checkpoint_id=folder / "sgd.distcp")
    train(optimizer, SAVED_AT, STEPS)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # Processors round exp, matrix products and torch's own optimizers differently.
    compare = assert_bits if name in ("sgd", "adam", "pgpe") else torch.testing.assert_close
    compare(params, saved["final params"])


def test_a_log_replays(folder):
    params, _ = start("adam", RUNS)
    assert zogx.replay(params, folder / "adam.log") == STEPS
    assert_bits(params, stored(folder, "optimizers.pt")["adam"]["final params"])


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_resumes(folder, name):
    saved, search = stored(folder, "searches.pt")[name], released.search(name)
    search.load_state_dict(saved["state"])
    assert (search.result.fun, search.result.nfev) == (saved["fun"], saved["nfev"])
    torch.testing.assert_close(search.result.x, saved["x"])
    points = released.searched(search, 3)
    torch.testing.assert_close(points, saved["later points"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", SEARCHES)
def test_a_pickled_search_resumes(folder, name):
    search = torch.load(folder / "searches.pickle.pt", weights_only=False)[name]
    saved = stored(folder, "searches.pt")[name]
    assert (search.result.nfev, search.result.failures) == (saved["nfev"], 0)
    points = released.searched(search, 3)
    torch.testing.assert_close(points, saved["later points"], rtol=1e-5, atol=1e-5)


def test_a_search_with_loose_bounds_keeps_the_sigma_that_it_had():
    saved, first, second = (
        stored(FOLDER, "loose_search.pt"),
        *(released.loose_search() for _ in "12"),
    )
    first.load_state_dict(saved["state"])
    second.load_state_dict(first.state_dict())
    for search in (first, second):
        torch.testing.assert_close(released.searched(search, 3), saved["later points"])


def test_guided_resumes_through_its_next_check(folder):
    saved, (model, optimizer) = stored(folder, "guided.pt"), released.guided()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    released.train_guided(model, optimizer, 5, 12)
    torch.testing.assert_close(model.state_dict(), saved["final model"], rtol=1e-5, atol=1e-5)


def test_rollouts_scale_their_observations_as_they_did(folder):
    saved, policy = stored(folder, "rollouts.pt"), released.Reader(2, 2)
    policy.load_state_dict(saved["policy"])
    (rollouts := released.rollouts(policy)).load_state_dict(saved["rollouts"])
    assert rollouts.steps == saved["steps"]
    torch.testing.assert_close(rollouts.export().act(saved["observation"]), saved["action"])


def test_an_exports_state_dict_acts_as_it_did():
    saved, export = stored(released_0_4.FOLDER, "export.pt"), released_0_4.gusty()[1].export()
    export.load_state_dict(saved["state"])
    torch.testing.assert_close(export.act(released_0_4.READING), saved["action"])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.skipif(not released.READS_PYTREES, reason="a later torch pickled its pytrees")
@pytest.mark.parametrize("name", ["eager", "compiled"])
def test_pickled_rollouts_give_the_returns_that_they_gave(name):
    saved = torch.load(FOLDER / "rollouts.pickle.pt", weights_only=False)
    settings = {"sigma": 0.1, "num_samples": 4, "maximize": True, "seed": 0}
    population = zogx.optim.SGD(saved["policy"].parameters(), 0.1, **settings).ask()
    torch.testing.assert_close(saved[name](population), saved["returns"], rtol=1e-4, atol=1e-5)
    assert saved[name].compiled == (name == "compiled")
