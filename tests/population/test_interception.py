"""Python's time bounds a step on a GPU, so these count what zogx intercepts and launches."""

import collections
import sys

import pytest
import torch

import zogx
from tests.population.common import language_model


def counts(action):
    """Calls of zogx's hooks into torch, and of its kernels."""
    found = collections.Counter()

    def profile(frame, event, _):
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("zogx.") and name.startswith("__torch_"):
            found[name] += 1

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        sys.setprofile(profile)
        try:
            action()
        finally:
            sys.setprofile(None)
    return found + collections.Counter(event.name for event in profiler.events())


@pytest.fixture(params=["llama", "lora"])
def problem(request, device):
    model, tokens = language_model(request.param).to(device), torch.randint(50, (2, 6))
    trained = sum(param.requires_grad for param in model.parameters())
    return model.eval(), lambda: model(tokens.to(device)).logits.sum(), trained


def test_an_inference_step_intercepts_only_the_reads_of_trained_weights(problem):
    model, closure, trained = problem
    optimizer = zogx.optim.SGD(model.parameters(), 1e-6, sigma=1e-3, memory="inference")
    for _ in range(2):  # the first must leave nothing behind that slows the second
        found = counts(lambda: optimizer.step(closure))
        launches = 2 if next(model.parameters()).is_cpu else 2 * trained  # small ones go together
        assert found["zogx::stack"] == launches
        assert found["zogx::update"] == 1
        assert found["__torch_dispatch__"] == 0
        assert 2 * trained <= found["__torch_function__"] <= 4 * trained  # LoRA asks for dtypes


@pytest.mark.parametrize(("rank", "draws"), [(None, 1), (1, 4)])
def test_a_block_of_members_draws_its_noise_once(problem, rank, draws):
    model, closure, trained = problem
    population = zogx.optim.SGD(model.parameters(), 1e-6, sigma=1e-3, low_rank=rank).ask()

    def three_passes():
        with population.members():
            closure(), closure(), closure()

    three_passes()  # the first block checks the model
    for _ in range(2):
        found = counts(three_passes)
        assert found["zogx::stack"] <= draws and found["__torch_dispatch__"] == 0
        # The low-rank kernel draws its own factors, and LoRA has no other noise.
        assert found["zogx::add_low_rank" if rank else "zogx::stack"] >= 1
        assert 3 * trained <= found["__torch_function__"] <= 9 * trained


def test_parameters_side_by_side_in_one_buffer_need_no_look_at_other_operators(device):
    params = [torch.nn.Parameter(row.detach()) for row in torch.ones(3, 4, device=device)]
    params[1].requires_grad_(False)
    optimizer = zogx.optim.SGD(params, 1e-6, sigma=1e-3, memory="inference")
    found = counts(lambda: optimizer.step(lambda: (params[0] * params[1] + params[2]).sum()))
    assert found["__torch_dispatch__"] == 0
