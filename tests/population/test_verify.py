"""verify() and the first batch in members() catch models whose shapes fit only by chance."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_bits, snapshot
from tests.population.common import one_by_one, population_of


class Around(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.drop, self.run = nn.Dropout(), run

    def forward(self, x):
        return self.last(self.run(self.inner, self.drop(self.first(x))))


def routed(layer, x):
    order = x[:, 0, 0].argsort()
    return layer(x[order])[order.argsort()]


UNSUITED = {
    "time first": lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1),
    "flattened": lambda layer, x: layer(x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "routed": routed,
    "mixing": lambda layer, x: layer(x) - x.mean(0),
}


@pytest.mark.parametrize("name", UNSUITED)
@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_module_with_a_leak_is_named(device, name, rank, dtype):
    run, module = UNSUITED[name], "last" if name == "mixing" else "inner"
    model, x = Around(run).to(device, dtype), torch.randn(8, 8, 6).to(device, dtype)
    with pytest.raises(RuntimeError, match=rf"'{module}', a Linear.*population\.member\(\)"):
        population_of(model, rank, sigma=0.01).verify(model, x)


def test_rows_that_the_members_cannot_share_out_go_to_each(device):
    x = torch.randn(3, 6, 6, device=device)
    model = Around(lambda layer, x: layer(x)).to(device)
    population_of(model).verify(model, x)
    model.run = UNSUITED["time first"]
    with pytest.raises(RuntimeError, match="'inner'"):
        population_of(model).verify(model, x)


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_a_suitable_model_passes_and_is_left_as_it_was(device, memory):
    model = Around(lambda layer, x: layer(x)).to(device)
    x, before = torch.randn(4, 6, device=device), snapshot(model.parameters())
    state = torch.get_rng_state()
    population_of(model, memory=memory, seed=1).verify(model, (x,))
    assert_bits(list(model.parameters()), before)
    assert model.drop.training and not model.last._forward_hooks
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_has_passed_is_checked_again_on_another_batch(device):
    model = Around(lambda layer, x: layer(x) if x.ndim == 2 else routed(layer, x)).to(device)
    population = population_of(model)
    population.verify(model, torch.randn(8, 6, device=device))
    with pytest.raises(RuntimeError, match="does not suit"):
        population.verify(model, torch.randn(8, 3, 6, device=device))


def test_a_model_that_fails_does_not_end_the_step_on_other_ranks(device):
    model, reported = Around(routed).to(device), []
    population = population_of(model)
    population._on_error = reported.append
    with pytest.raises(RuntimeError, match="does not suit"):
        population.verify(model, torch.randn(8, 3, 6, device=device))
    assert not reported


def test_frozen_layers_may_move_the_rows(device):
    model = Around(routed).to(device)
    model.inner.requires_grad_(False)
    population_of(model).verify(model, torch.randn(8, 3, 6, device=device))


def test_a_policy_may_sample_its_action(device):
    model = nn.Sequential(nn.Linear(3, 2), nn.Identity()).to(device)
    model[1].forward = lambda mean: mean + torch.randn_like(mean)
    population_of(model).verify(model, torch.randn(4, 3, device=device))


def test_a_recurrent_state_is_shared_out_along_its_own_axis(device):
    model = nn.GRU(3, 5, batch_first=True).to(device)
    inputs = torch.randn(8, 2, 3, device=device), torch.randn(1, 8, 5, device=device)
    population_of(model).verify(model, inputs)


def test_misuse(device):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2, affine=False)).to(device)
    population, x = population_of(model), torch.randn(4, 3, device=device)
    for error, message, arguments in [
        (ValueError, "not a copy", (copy.deepcopy(model), x)),
        (ValueError, "rows on axis 0", (model, ())),
        (TypeError, "must be a torch.nn.Module", (torch.sin, x)),
    ]:
        with pytest.raises(error, match=message):
            population.verify(*arguments)
    assert model[1].num_batches_tracked == 0


def test_positions_that_pass_for_rows_are_caught_at_any_sigma(device):
    table = nn.Embedding(8, 6).to(device)
    model = Around(lambda _, x: x + table(torch.arange(8, device=device))).to(device)
    model.table, x = table, torch.randn(4, 8, 6, device=device)
    with pytest.raises(RuntimeError, match="'last', a Linear"):
        population_of(model, sigma=1e-6).verify(model, x)


def test_keywords_may_be_any_mapping_as_a_tokenizers_are(device):
    model, x = nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    population_of(model).verify(model, (), collections.UserDict(input=x))


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_a_module_may_return_a_function_of_its_parameters(device, memory):
    model = nn.Linear(3, 2).to(device)
    model.forward = lambda x: (model.bias.exp(), model.bias[:1], x @ model.weight.T)
    population_of(model, memory=memory).verify(model, torch.randn(4, 3, device=device))


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(16, 16) / 4), use

    def forward(self, x):
        return self.use(self.weight, x)


def swapped(x):
    return x[(torch.arange(len(x)) ^ 1) % len(x)]


USES = {
    "time first": lambda w, x: (x.transpose(0, 1) @ w).transpose(0, 1),
    "positions": lambda w, x: x + F.embedding(torch.arange(8, device=x.device), w * 4),
    "sorted": lambda w, x: routed(lambda rows: rows @ w, x),
    "flipped": lambda w, x: (x.flip(0) @ w).flip(0),
    "neighbours": lambda w, x: swapped(swapped(x) @ w),
}
PRECISIONS = [(torch.bfloat16, 0.01), (torch.float16, 1e-3), (torch.float32, 1e-5)]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("dtype", "sigma"), [*PRECISIONS, (torch.bfloat16, 1e-6)])
@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.filterwarnings("ignore:.*sigma")
def test_mixed_up_members_are_caught_at_any_dtype_and_sigma(device, use, dtype, sigma, rank):
    model, x = Using(USES[use]).to(device, dtype), torch.randn(8, 8, 16).to(device, dtype)
    population = population_of(model, rank, sigma=sigma, num_samples=4)
    with pytest.raises(RuntimeError, match="does not suit"):
        population.verify(model, x)
    for _ in range(2):  # a model that has failed is checked again
        with pytest.raises(RuntimeError, match="does not suit"), population.members():
            model(x=x)


@pytest.mark.parametrize(("dtype", "sigma"), PRECISIONS)
def test_a_sound_model_passes_at_any_dtype_and_sigma(device, dtype, sigma):
    model, x = Using(lambda w, x: x @ w).to(device, dtype), torch.randn(8, 8, 16).to(device, dtype)
    population_of(model, sigma=sigma, num_samples=4).verify(model, x)


@pytest.mark.parametrize("name", UNSUITED)
def test_the_first_batch_is_checked_without_being_asked(device, name):
    model, x = Around(UNSUITED[name]).to(device), torch.randn(8, 8, 6, device=device)
    population = population_of(model)
    with population.members(0, 1, rows=8):  # one member has no other to be mixed up with
        model(x)
    with pytest.raises(RuntimeError, match="does not suit"), population.members(rows=2):
        model(x)


def test_only_the_first_batch_of_each_model_costs_more_passes(device):
    models, passes = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).to(device), []
    for i, model in enumerate(models):
        model.register_forward_pre_hook(lambda *_, i=i: passes.append(i))
    population, x = population_of(models), torch.randn(4, 3, device=device)
    for i in (0, 0, 1, 1, 0):
        with population.members():
            models[i](x)
            is_hooked = bool(nn.modules.module._global_forward_pre_hooks)
    assert passes == [0] * 5 + [1] * 5 + [0] and not is_hooked


class Memory:
    def __init__(self):
        self.items = []


class Stateful(nn.Linear):
    def forward(self, x, cache):
        self.total += 1
        self.steps += 1
        self.memory.items.append(x.mul_(2))
        cache.items.append(x)
        count = self.total + self.steps + len(self.memory.items) + len(cache.items)
        self.last = super().forward(x) * count + self.last
        return self.last


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_leaves_no_trace_in_the_model_or_its_inputs(device, mode):
    model, x = Stateful(3, 2).to(device), torch.randn(4, 3, device=device)
    population = population_of(model)

    def run(x):
        model.last, model.total, model.steps, model.memory = 0, x.new_zeros(1), 0, Memory()
        x, cache = x.clone(), Memory()
        return [model(x, cache=cache) for _ in range(2)]

    with mode(), population.members():
        found = run(x)
    expected = one_by_one(population, lambda i: run(x[i : i + 1]), range(4), torch.cat)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "sample",
    [
        F.dropout,
        lambda x: torch.distributions.Gamma(x.exp(), 1).sample(),
        lambda x: torch.distributions.Beta(x.exp(), 1).sample() + torch.poisson(x.exp()),
        lambda x: x + torch.from_numpy(np.random.default_rng().normal(size=x.shape)).to(x),
    ],
)
def test_a_model_that_samples_passes_its_first_batch(device, sample):
    model = Around(lambda layer, x: sample(layer(x))).to(device)
    with population_of(model).members(rows=64):
        assert model(torch.randn(256, 6, device=device)).shape == (256, 6)


def test_a_hook_that_runs_once_and_a_layer_that_is_made_late_survive_the_check():
    class Late(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "activation"):
                self.activation, self.calls = nn.Tanh(), 0
            self.calls += 1
            return self.activation(super().forward(x))

    def once(module, _):
        module.is_ready = True
        handle.remove()

    model = nn.Sequential(Late(3, 2))
    handle = model[0].register_forward_pre_hook(once)
    with population_of(model).members(0, 2):
        model(torch.ones(2, 3))
    assert model[0].is_ready and model[0].calls == 1


def test_verify_does_not_let_a_layer_merge_its_weights():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    population_of(model := Merging(3, 2).train()).verify(model, torch.randn(2, 3))
    assert model.training and not model.is_merged
