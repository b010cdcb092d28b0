import math
import warnings

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, snapshot
from tests.optim.common import dropout_model


def numbers(groups):
    return [(group["kind"], group["lr"], group["sigma"]) for group in groups]


class Stack(nn.Module):
    def __init__(self, depth, attribute="layers.{}"):
        super().__init__()
        blocks = [nn.ModuleDict({f"fc{i}": nn.Linear(8, 8) for i in (1, 2)}) for _ in range(depth)]
        if attribute == "layers.{}":
            self.layers = nn.ModuleList(blocks)
        else:
            for i, block in enumerate(blocks):
                setattr(self, attribute.format(i), block)
        self.blocks, self.calls, self.x = blocks, 0, torch.randn(16, 8)

    def loss(self):
        self.calls += 1
        x = self.x
        for block in self.blocks:
            x = x + 0.3 * block["fc2"](block["fc1"](x).tanh())
        return (x - self.x.flip(1)).square().mean()


@pytest.mark.parametrize("attribute", ["layers.{}", "block{}"])
@pytest.mark.parametrize("depth", [5, 40])
def test_kinds_and_cost_do_not_depend_on_depth(depth, attribute):
    model = Stack(depth, attribute)
    groups = zogx.calibrate(model, model.loss, steps=100)
    stem = attribute.format("*")
    assert [g["kind"] for g in groups] == [
        f"{stem}.fc{i}.{name}" for i in (1, 2) for name in ("weight", "bias")
    ]
    assert model.calls == 3 * 4 + 29
    named = dict(model.named_parameters())
    assert sorted(name for group in groups for name in group["names"]) == sorted(named)
    assert all(named[n] is p for g in groups for n, p in zip(g["names"], g["params"], strict=True))


def test_nothing_is_touched_and_the_result_repeats(device):
    model, closure = dropout_model(device)
    before, state = snapshot(model.parameters()), torch.get_rng_state()
    versions = [p._version for p in model.parameters()]
    first, again = (numbers(zogx.calibrate(model, closure, steps=10)) for _ in range(2))
    assert first == again != numbers(zogx.calibrate(model, closure, steps=10, seed=1))
    assert_bits(list(model.parameters()), before)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    assert versions == [p._version for p in model.parameters()]
    assert all(p.grad is None and type(p) is nn.Parameter for p in model.parameters())


def test_a_quadratic_gets_the_rate_of_its_closed_form():
    """For f = a |x - c|^2 / 2 in d dimensions, lr = 2.6 / (a d sqrt(steps)), whatever the slope."""
    model = nn.ParameterDict({"x": torch.randn(40, 50, dtype=torch.float64)})
    centre = model["x"].detach() + 3 * torch.randn(40, 50)
    (group,) = zogx.calibrate(model, lambda: 3.5 * (model["x"] - centre).square().sum(), steps=400)
    assert group["lr"] == pytest.approx(2.6 / (7 * 2000 * 20), rel=0.1)


def test_rates_follow_the_scale_of_the_loss_and_the_length_of_the_run():
    model = Stack(2).double()
    model.x = model.x.double()

    def rates(scale=1, steps=400, **keywords):
        groups = zogx.calibrate(model, lambda: scale * model.loss(), steps=steps, **keywords)
        return torch.tensor([[group["lr"], group["sigma"]] for group in groups])

    for keywords, factor in (
        ({"scale": 64}, 1 / 64),
        ({"steps": 1600}, 0.5),
        ({"num_samples": 9}, 3),
    ):
        torch.testing.assert_close(rates(**keywords), rates() * torch.tensor([factor, 1]))
    assert torch.equal(rates(steps=1), rates(steps=100))
    assert (rates(method="naive")[:, 0] < rates()[:, 0] / 5).all()


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("method", ["antithetic", "forward"])
def test_it_trains_a_model_whose_kinds_differ_a_thousandfold(scale, method):
    model = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 1)})
    x = torch.randn(64, 4)
    for param in model["first"].parameters():
        param.detach().div_(scale)

    def closure():
        return (model["second"]((scale * model["first"](x)).tanh()) - x[:, :1]).square().mean()

    groups = zogx.calibrate(model, closure, steps=400, method=method)
    optimizer, start = zogx.optim.SGD(groups, lr=0, sigma=1, method=method), closure().item()
    for _ in range(400):
        optimizer.step(closure)
    assert closure() < start / 4


def test_a_steep_kind_is_held_back_and_frozen_and_unused_ones_do_no_harm():
    model = nn.ParameterDict(
        {name: torch.randn(30, 30) for name in ("a", "b", "c", "steep", "idle")}
    )
    model["frozen"] = nn.Parameter(torch.ones(3), requires_grad=False)

    def closure():
        return (model["a"] + model["b"] + model["c"] + 1000 * model["steep"]).sum()

    sigmas = {kind: sigma for kind, _, sigma in numbers(zogx.calibrate(model, closure, steps=100))}
    assert set(sigmas) == {"a", "b", "c", "steep", "idle"} and sigmas["idle"] > 0
    assert sigmas["steep"] < sigmas["a"] / 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_resolve_every_sigma(dtype):
    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 1)).to(dtype)
    x = torch.randn(32, 8, dtype=dtype)
    groups = zogx.calibrate(model, lambda: model(x).float().square().mean(), steps=100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        population = zogx.optim.SGD(groups, 0, sigma=1, distribution="rademacher").ask()
    for members, param in zip(population.stack(), (p for g in groups for p in g["params"])):
        assert (members[0] != param).float().mean() > 0.8


def test_a_loss_that_is_only_finite_nearby_gets_a_sigma_that_stays_there():
    model = nn.ParameterDict({"x": torch.ones(9)})
    (group,) = zogx.calibrate(model, lambda: (model["x"] - 0.99).log().square().sum(), steps=100)
    assert 0 < group["sigma"] < 0.01 and 0 < group["lr"] < math.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"num_samples": 2.0}, "num_samples must be an int"),
        ({"method": "central"}, "method is 'central'"),
        ({"model": [torch.ones(1)]}, "pass the nn.Module"),
        ({"model": nn.Linear(1, 1).requires_grad_(False)}, "all parameters are frozen"),
        ({"model": nn.ReLU()}, "all parameters are frozen"),
        ({"closure": 1.0}, "pass a function"),
        ({"closure": lambda: 1.0}, "no torch operator read a parameter"),
        ({"factor": 0.0}, "does not change"),
        ({"factor": math.nan}, "not finite at the model's own weights"),
        ({"factor": torch.ones(2)}, "one real number"),
    ],
)
def test_bad_input_is_named(change, message):
    model, change = Stack(1), dict(change)
    factor, before = change.pop("factor", 1.0), snapshot(model.parameters())
    arguments = {"model": model, "closure": lambda: factor * model.loss(), "steps": 9} | change
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        zogx.calibrate(**arguments)
    assert_bits(list(model.parameters()), before)


def test_a_loss_that_is_finite_only_close_by_gets_a_rate():
    model = nn.ParameterList([torch.tensor([1.0] + [5e-5] * 9)])
    (group,) = zogx.calibrate(model, lambda: model[0].log().square().sum(), steps=100, seed=0)
    assert 0 < group["lr"] < math.inf and group["sigma"] < 5e-5
