import math
import pickle

import pytest
import torch

import zogx
from zogx.hook import nan_to_num_hook, zero_nan_hook

BAD = [[math.nan, math.inf], [-math.inf, 2.0]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["clone", "to_sparse", "to_sparse_csr"])
def test_values(device, form):
    g = getattr(torch.tensor(BAD, device=device), form)()
    most = torch.finfo(torch.float32).max
    assert zero_nan_hook(g).to_dense().tolist() == [[0, most], [-most, 2]]
    hook = pickle.loads(pickle.dumps(nan_to_num_hook(1, 3, -4)))
    assert hook(g).layout == g.layout and hook(g).to_dense().tolist() == [[1, 3], [-4, 2]]
    assert g.to_dense()[0, 0].isnan()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_repeated_sparse_entries_are_summed_first(device):
    g = torch.sparse_coo_tensor([[0, 0]], [math.inf, -math.inf], (2,), device=device)
    assert nan_to_num_hook(7.0)(g).to_dense().tolist() == [7, 0]


@pytest.mark.parametrize("hook", [zero_nan_hook, nan_to_num_hook()])
def test_a_hook_that_gets_none(device, hook):
    x = torch.ones(2, device=device, requires_grad=True)
    halves = x.unbind()
    for half in halves:
        half.register_hook(hook)
    halves[1].backward()
    assert x.grad.tolist() == [0, 1] and hook(None) is None


def test_register_hook_changes_nothing_and_hooks_each_leaf_once(device):
    g = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    transformation = zogx.register_hook(lambda g: 2 * zero_nan_hook(g))
    updates, state = {"a": [g, None, g], "b": g.detach()}, transformation.init([g])
    result = transformation.update(updates, state, params=None, inplace=False)
    assert result[0] is updates and result[1] is state
    assert torch.autograd.grad(g.square().sqrt().sum(), g)[0].tolist() == [0, 2]


def test_bad_arguments():
    with pytest.raises(TypeError, match="posinf must be a number"):
        nan_to_num_hook(posinf="big")
    with pytest.raises(TypeError, match="hook must be a function"):
        zogx.register_hook(0.0)
