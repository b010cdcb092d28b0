"""What the normaliser leaves alone, and what an export does with it."""

import io

import pytest
import torch
from torch import nn

from tests.control.common import Recurrent, make, perceptron
from tests.control.test_rollouts import Spy, constant
from tests.helpers import assert_bits
from zogx.control import Rollouts, Simulator

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def after_training(observe, read=lambda x: x, **keywords):
    """Returns a function from an observation to what the policy sees of it."""
    rollouts, optimizer, _ = make(Spy(read), constant(observe), episodes=8, **keywords)
    rollouts(optimizer.ask()), rollouts(optimizer.ask())
    exported = rollouts.export()
    return lambda x: (exported(x), exported.policy.seen)[1]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 4)

    def forward(self, x):
        return self.layer(x["position"]).masked_fill(x["mask"] == 0, -torch.inf)


def board():
    """Action 0 is always legal, 3 never, and 1 and 2 take turns. An illegal one costs 1."""

    def observe(position, turn):
        mask = torch.stack([turn * 0 + 1, turn, 1 - turn, turn * 0], 1)
        return (position, turn, mask), {"position": position, "mask": mask}

    def step(state, scores):
        position, turn, mask = state
        reward = mask.gather(1, scores.argmax(1, keepdim=True))[:, 0] - 1
        return *observe(position + 1, 1 - turn), reward, reward > 0

    def reset(count):
        return observe(5 + torch.randn(count, 2), torch.randint(2, (count,)).float())

    return Simulator(reset, step, max_steps=5)


@pytest.mark.parametrize("compile", [False, True])
def test_a_mask_of_floats_allows_no_illegal_action(device, compile):
    rollouts, optimizer, _ = make(Masked().to(device), board(), episodes=4, compile=compile)
    for _ in range(3):
        assert not rollouts(optimizer.ask()).any()
    assert rollouts.evaluate() == 0 and rollouts.export().shift.min() > 5


def test_only_what_is_always_0_or_1_is_a_mask():
    def observe(x):
        return torch.stack([x[:, 0].round(), (3 * x[:, 1]).floor(), 2 * x[:, 2].round() - 1], 1)

    seen = after_training(observe)(torch.tensor([[0.0] * 3, [1.0] * 3]))
    assert seen[:, 0].tolist() == [0, 1] and seen[0, 1] < -0.5 and seen[1, 2] != 1


def one(x):
    return x.float().cos().square() + x.float().sin().square()


@pytest.mark.parametrize(
    ("observe", "value"),
    [
        (lambda x: x * 0 + 0.1, 0.1),
        (one, 1),
        (lambda x: one(x).double(), 1),
        (lambda x: x.float().cos().double().square() + x.float().sin().double().square(), 1),
        (lambda x: one(x) - 1, 0),
        (lambda x: 100 * one(x) - 100, 0),
        (lambda x: x.cos().square() + x.sin().square() - 1, 0),
        (lambda x: x.half().cos().square() + x.half().sin().square(), 1),
    ],
)
def test_what_varies_only_by_rounding_is_left_alone(observe, value):
    x = torch.full((1, 3), value + 1e-4)
    torch.testing.assert_close(after_training(observe)(x), x, rtol=2e-3, atol=0)


def test_a_large_constant_cannot_swamp_the_policy():
    seen = after_training(lambda x: -101_325 * one(x))(torch.full((1, 3), -101_325.0))
    torch.testing.assert_close(seen, -torch.ones(1, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_quantity_is_no_rounding(dtype):
    seen = after_training(lambda x: (x * 1e-9).to(dtype))(1e-9 * torch.rand(500, 3))
    assert 0.7 < seen.std() < 1.5


def two_keys(x):
    return {"a": x + 5, "b": {"c": x - 1e9}, "index": x.argmax(1)}


def test_normalize_takes_the_keys_to_standardise():
    x = two_keys(torch.rand(50, 3))
    seen = after_training(two_keys, lambda x: x["a"], normalize=["a"])(x)
    assert seen["a"].mean().abs() < 1 and torch.equal(seen["b"]["c"], x["b"]["c"])


@pytest.mark.parametrize(
    ("observe", "keys", "message"),
    [
        (two_keys, ["A"], r"names 'A'; choose among \['a', 'b'\]"),
        (two_keys, ["index"], "names 'index'"),
        (two_keys, "a", "a list of keys"),
        (lambda x: x, ["a"], "the observation is no dict"),
    ],
)
def test_keys_that_cannot_be_normalised_are_refused(observe, keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        after_training(observe, normalize=keys)


def test_statistics_for_other_keys_are_refused():
    whole, chosen = (make(Spy(), constant(two_keys), normalize=x)[0] for x in (True, ["a"]))
    chosen.load_state_dict(chosen.state_dict())
    with pytest.raises(ValueError, match="other keys than normalize names"):
        chosen.load_state_dict(whole.state_dict())


def test_the_statistics_of_a_release_keep_their_scaling_as_they_go_on():
    rollouts, optimizer, _ = make(policy := Spy(), constant(lambda x: x * 0 + 1))
    rollouts(optimizer.ask())
    saved = rollouts.state_dict()
    moments = {name: saved["moments"][0][name] for name in ("mask", "mean", "squares")}
    rollouts.load_state_dict({**saved, "format": 2, "moments": {0: moments}})
    rollouts(optimizer.ask())
    rollouts.load_state_dict(rollouts.state_dict())
    rollouts.evaluate()
    assert not policy.seen.any()


def test_an_exports_state_dict_loads_without_running_code():
    rollouts, optimizer, simulator = make(perceptron())
    optimizer.tell(rollouts(optimizer.ask()))
    torch.save(rollouts.export().state_dict(), file := io.BytesIO())
    loaded, x = Rollouts(simulator, perceptron()).export(), torch.randn(4, 3)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_bits(loaded.act(x), rollouts.export().act(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_export_refuses_a_reading_that_is_not_finite_and_keeps_its_state(value):
    exported, x = make(policy := Recurrent())[0].export(), torch.ones(1, 3)
    exported.act(x)
    with pytest.raises(ValueError, match=rf"input\[0, 2\] is {value}"):
        exported.act(torch.tensor([[1, 1, value]]))
    assert_bits(exported.act(x), policy(x, policy(x)[1])[0])
    exported.policy.head.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="output is NaN"):
        exported.act(x)
