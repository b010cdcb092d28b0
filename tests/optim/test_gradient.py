"""ZeroOrder, against zogx's own SGD and torch's optimizers."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.helpers import SIGMAS, assert_bits, each_method, snapshot
from tests.optim.common import dropout_model
from zogx.optim import SGD, ZeroOrder


@each_method
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_around_torchs_sgd_it_is_zogxs_own(device, method, rank, memory):
    keywords = {"sigma": 0.1, "num_samples": 5, "seed": 1, "method": method, "low_rank": rank}
    keywords |= {"shaping": "rank", "maximize": True, "memory": memory, "top": 4}
    results = []
    for wrapped in (False, True):
        model, closure = dropout_model(device, torch.float64)
        params = list(model.parameters())
        params[1].requires_grad_(False).grad = torch.ones_like(params[1])
        if wrapped:
            optimizer = ZeroOrder(torch.optim.SGD(params, 0.01, momentum=0.9), **keywords)
        else:
            optimizer = SGD(params, 0.01, momentum=0.9, **keywords)
        results.append([*(optimizer.step(closure) for _ in range(3)), *params])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_schedulers_and_hooks_of_the_inner_optimizer_work(device):
    x = nn.Parameter(torch.zeros(4, device=device))
    inner = torch.optim.SGD([x], 1.0)
    optimizer = ZeroOrder(inner, sigma=0.1, num_samples=3)
    inner.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(x, 1) and None)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (inner, optimizer)]
    for length in (1, 0.25, 0.0625):
        before = x.detach().clone()
        optimizer.step(lambda: 1000 * x.sum())
        assert (x - before).norm().item() == pytest.approx(length, rel=1e-4)
        for scheduler in schedulers:
            scheduler.step()
        inner.load_state_dict(inner.state_dict())  # which replaces its groups


def adamw(device, **keywords):
    model, closure = dropout_model(device)
    optimizer = ZeroOrder(torch.optim.AdamW(model[0].parameters(), 0.01), sigma=0.1, **keywords)
    optimizer.add_param_group({"params": model[3].parameters(), "sigma": 0.2, "lr": 0.02})
    return model, optimizer, closure


def test_a_resumed_run_has_the_same_bits(device):
    model, optimizer, closure = adamw(device, num_samples=3, bounds=(-0.3, 0.3))
    optimizer.step(closure)
    other, resumed, other_closure = adamw(device)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step(closure), resumed.step(other_closure)
    assert_bits(list(model.parameters()), list(other.parameters()))
    twin = pickle.loads(pickle.dumps(optimizer))
    for run in (optimizer, twin):
        run.ask()
        run.tell(torch.arange(6.0))
    assert_bits(twin.param_groups[1]["params"], list(model[3].parameters()))
    groups = [{"params": group["params"]} for group in optimizer.param_groups]
    with pytest.raises(ValueError, match="around AdamW, not around RMSprop"):
        ZeroOrder(torch.optim.RMSprop(groups), sigma=0.1).load_state_dict(optimizer.state_dict())


def test_a_step_with_no_direction_leaves_the_inner_optimizer_alone(device):
    model, optimizer, _ = adamw(device, nonfinite="skip")
    before = snapshot(model.parameters())
    with pytest.warns(RuntimeWarning, match="kept no direction"):
        optimizer.step(lambda: torch.nan)
    assert_bits(list(model.parameters()), before)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (list, {}, "pass one of torch's"),
        (lambda params: SGD(params, 0.1, sigma=0.1), {}, "pass one of torch's"),
        (torch.optim.LBFGS, {}, "evaluates a closure itself"),
        (lambda params: torch.optim.Adam(params, maximize=True), {}, "to ZeroOrder instead"),
        (torch.optim.Adam, {"log": "file"}, "takes no log"),
        (torch.optim.Adam, {"memory": "none"}, "memory is 'none'"),
    ],
)
def test_what_cannot_work_is_refused(make, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ZeroOrder(make([nn.Parameter(torch.ones(2))]), sigma=0.1, **keywords)


def test_a_loaded_state_is_a_copy_that_outlives_inference_mode(device):
    _, first, closure = adamw(device)
    first.step(closure)
    _, second, closure = adamw(device)
    with torch.inference_mode():
        second.load_state_dict(first.state_dict())
        second.load_state_dict(copy.deepcopy(second.state_dict()))
    second.step(closure)
    second.load_state_dict(first.state_dict())
    second.step(closure)
    assert all(state["step"] == 1 for state in first.state.values())


def test_hooks_and_the_inner_optimizers_own_entries_take_part_in_a_state_dict():
    class Counting(torch.optim.SGD):
        def state_dict(self):
            return {**super().state_dict(), "count": 3}

        def load_state_dict(self, state_dict):
            seen.append(state_dict["count"])
            super().load_state_dict(state_dict)

    optimizer, seen = ZeroOrder(Counting([nn.Parameter(torch.ones(2))]), sigma=0.1), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_load_state_dict_post_hook(lambda *_: seen.append("after"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["before", 3, "after"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_loaded_whole_or_refused(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    from torch.distributed.checkpoint import state_dict as helpers

    (model, first, closure), (other, second, _) = adamw("cpu"), adamw("cpu")
    first.step(closure)
    checkpoint.save({"plain": first}, checkpoint_id=tmp_path / "a")
    with pytest.raises(BaseException, match="lost the AdamW's state"):
        checkpoint.load({"plain": second}, checkpoint_id=tmp_path / "a")
    checkpoint.save(helpers.get_optimizer_state_dict(model, first), checkpoint_id=tmp_path / "b")
    places = helpers.get_optimizer_state_dict(other, second)
    checkpoint.load(places, checkpoint_id=tmp_path / "b")
    helpers.set_optimizer_state_dict(other, second, places)
    assert_bits(*([state["exp_avg"] for state in o.state.values()] for o in (first, second)))


def test_the_inner_optimizer_takes_groups_and_is_wrapped_only_once():
    x, y = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    inner = torch.optim.SGD([x], 1.0)
    plain = inner.state_dict()
    optimizer = ZeroOrder(inner, sigma=0.1, bounds=(-0.5, 0.5), distribution="rademacher")
    with pytest.raises(ValueError, match="has a sigma already"):
        ZeroOrder(inner, sigma=0.2)
    whole = optimizer.state_dict()
    inner.load_state_dict(plain)
    with pytest.raises(ValueError, match="before you wrap it"):
        optimizer.ask()
    optimizer.load_state_dict(whole)
    inner.add_param_group({"params": [y]})
    optimizer.step(lambda: y[0])
    assert y[0] == -0.5


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1e-3)])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_small_steps_add_up_in_half_types_and_resume(device, dtype, scale, kind):
    def run(dtype, pause=None):
        x = nn.Parameter(torch.ones(16, dtype=dtype, device=device))
        make = lambda: ZeroOrder(kind([x], 1e-3), sigma=0.05, num_samples=4, seed=0)  # noqa: E731
        optimizer = make()
        for step in range(100):
            if step == pause:
                saved, optimizer = optimizer.state_dict(), make()
                optimizer.load_state_dict(saved)
            optimizer.step(lambda: scale * x.float().square().mean())
        return x.detach()

    # Each of the 1,600 roundings has a deviation of at most half of the spacing below 1.
    tolerance = SIGMAS * torch.finfo(dtype).eps / 4 * 1600**0.5 / 16
    half, exact = run(dtype), run(torch.float32).mean()
    assert abs(half.float().mean() - exact) < tolerance < 1 - exact
    assert_bits(run(dtype, pause=50), half)


def test_a_frozen_half_parameter_resumes_with_its_float32_state(device):
    x, y = (nn.Parameter(torch.ones(2, dtype=torch.float16, device=device)) for _ in range(2))
    first, second = (ZeroOrder(torch.optim.Adam([x, y]), sigma=0.1, seed=0) for _ in range(2))
    first.step(lambda: 1e-3 * (x + y).float().sum())
    y.requires_grad_(False)
    second.load_state_dict(first.state_dict())
    assert_bits(second.state[y]["exp_avg_sq"], first.state[y]["exp_avg_sq"])
