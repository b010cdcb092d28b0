"""verify() catches the models that pass the check of shapes by chance."""

import collections
import copy

import pytest
import torch
from torch import nn

from tests.helpers import assert_bits, snapshot
from tests.members.common import population_of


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
    "time first": (lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1), "inner"),
    "flattened": (lambda layer, x: layer(x.transpose(0, 1).flatten(0, 1)).view(x.shape), "inner"),
    "routed": (routed, "inner"),
    "mixing": (lambda layer, x: layer(x) - x.mean(0), "last"),
}


@pytest.mark.parametrize("name", UNSUITED)
@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_module_that_differs_is_named(device, name, rank, dtype):
    run, module = UNSUITED[name]
    model, x = Around(run).to(device, dtype), torch.randn(8, 8, 6).to(device, dtype)
    with pytest.raises(RuntimeError, match=rf"'{module}', a Linear.*population\.member\(\)"):
        population_of(model, rank, sigma=0.01).verify(model, x)


def test_rows_that_the_members_cannot_share_out_go_to_each(device):
    x = torch.randn(3, 6, 6, device=device)
    model = Around(lambda layer, x: layer(x)).to(device)
    population_of(model).verify(model, x)
    model.run = UNSUITED["time first"][0]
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
        (RuntimeError, "'1' is a BatchNorm1d in training mode", (model, x)),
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
    with pytest.raises(RuntimeError, match="'table', a Embedding"):
        population_of(model, sigma=1e-6).verify(model, x)


def test_keywords_may_be_any_mapping_as_a_tokenizers_are(device):
    model, x = nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    population_of(model).verify(model, (), collections.UserDict(input=x))


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_a_module_may_return_a_function_of_its_parameters(device, memory):
    model = nn.Linear(3, 2).to(device)
    model.forward = lambda x: (model.bias.exp(), model.bias[:1], x @ model.weight.T)
    population_of(model, memory=memory).verify(model, torch.randn(4, 3, device=device))
