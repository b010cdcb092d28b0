"""A quadrotor and a warehouse, written with no thought of the kernel, run in it."""

import pytest
import torch

import zogx
from tests.control.users import inventory, quadrotor
from zogx.control import Rollouts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def first_generation(module, sigma, compile):
    torch.manual_seed(0)
    policy = module.make_policy()
    rollouts = Rollouts(module.simulator, policy, episodes=4, shared_starts=True, compile=compile)
    settings = {"sigma": sigma, "num_samples": 9, "maximize": True, "seed": 0}
    returns = rollouts(zogx.optim.SGD(policy.parameters(), 0.0, **settings).ask())
    return returns, *rollouts.play(7), rollouts.state_dict()["moments"]


@pytest.mark.parametrize("module", [quadrotor, inventory])
def test_the_kernel_gives_the_eager_returns(module):
    found, expected = (first_generation(module, 0.1, compile) for compile in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("compile", [False, True])
def test_members_that_barely_differ_meet_the_same_demand(compile):
    assert len(first_generation(inventory, 1e-6, compile)[0].unique()) == 1
