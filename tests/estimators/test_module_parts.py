"""Modules whose weights are derived in hooks, and modules with compiled parts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.estimators.common import SETTINGS, Estimated, assert_same_gradients, gradients
from tests.helpers import assert_bits, randn
from zogx.nn import ZeroOrderGradientModule

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class Layer(ZeroOrderGradientModule, nn.Linear, **SETTINGS):
    def forward(self, x):
        return nn.functional.linear(x, self.weight).square().sum()


def derived_by(function, buffer=False):
    def install(layer):
        layer.raw = layer.weight
        del layer.weight
        if buffer:
            layer.register_buffer("weight", torch.zeros_like(layer.raw))

        def hook(layer, inputs):
            weight = function(layer.raw, *inputs)
            layer.weight = layer.weight.copy_(weight.detach()) if buffer else weight

        layer.register_forward_pre_hook(hook)

    return install


def with_keywords(layer):
    derived_by(lambda w, x: w * x.mean())(layer)
    layer.register_forward_pre_hook(lambda _, a, k: (a, k), with_kwargs=True, prepend=True)


DERIVATIONS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized": parametrizations.weight_norm,
    "rounded": derived_by(lambda w, _: (8 * w).round()),
    "into a buffer": derived_by(lambda w, _: 2 * w, buffer=True),
    "dropped out": derived_by(lambda w, _: torch.dropout(w, 0.5, True)),
    "from the input": with_keywords,
}


def twins(device, derive):
    """A layer that is itself estimated, and a plain one like it inside an estimated module."""
    layers = []
    for kind in (Layer, nn.Linear):
        torch.manual_seed(2)
        layers.append(kind(3, 2, False, device))
        derive(layers[-1])
    return layers[0], Estimated(lambda m, x: m.layer(x).square().sum(), layer=layers[1])


@pytest.mark.parametrize("name", [name for name in DERIVATIONS if name != "parametrized"])
def test_a_hook_that_derives_a_weight_is_refused_on_the_module_itself(device, name):
    own, parent = twins(device, DERIVATIONS[name])
    x = randn((4, 3), device=device)
    with pytest.raises(RuntimeError, match=r"a pre-hook has changed Layer.*a layer inside"):
        own(x)
    assert parent(x).requires_grad
    with torch.no_grad():
        assert own(x) > 0


def test_a_parametrization_on_the_module_acts_as_one_on_a_child(device):
    own, parent = twins(device, DERIVATIONS["parametrized"])
    x = randn((4, 3), device=device).requires_grad_()
    variables = [[x, *module.parameters()] for module in (own, parent)]
    assert_same_gradients(lambda: own(x), lambda: parent(x), *variables)


def test_a_pruned_child_gets_the_masked_gradient(device):
    _, parent = twins(device, DERIVATIONS["pruned"])
    parent.method, parent.num_samples, parent.chunk_size = "antithetic", 40_000, 10_000
    x, layer = randn((4, 3), device=device), parent.layer
    parent(x).backward()
    (true,) = torch.autograd.grad(layer(x).square().sum(), layer.weight_orig)
    assert (layer.weight_orig.grad - true).norm() < 0.05 * true.norm()


def test_a_childs_hook_draws_the_same_numbers_in_each_evaluation(device):
    _, parent = twins(device, DERIVATIONS["dropped out"])
    masks = []
    parent.layer.register_forward_pre_hook(lambda m, _: masks.append((m.weight == 0).tolist()))
    parent(randn((4, 3), device=device)).backward()
    assert masks == masks[:1] * 71


def test_hooks_that_derive_nothing_run_once(device):
    layer, calls = Layer(3, 2, False, device), []
    layer.register_forward_pre_hook(lambda *_: calls.append("before"))
    layer.register_forward_hook(lambda *_: calls.append("after"))
    layer(randn((4, 3), device=device)).backward()
    assert calls == ["before", "after"]


@pytest.mark.parametrize("inside", [False, True])
def test_under_torch_compile(inside):
    def compiled(module):
        return torch.compile(nn.Sequential(module) if inside else module, backend="eager")

    own, parent = twins("cpu", DERIVATIONS["parametrized"])
    x = randn((4, 3))
    variables = [list(module.parameters()) for module in (own, parent)]
    assert_same_gradients(lambda: compiled(own)(x), lambda: parent(x), *variables)
    own, parent = twins("cpu", DERIVATIONS["pruned"])
    assert_same_gradients(lambda: compiled(parent)(x), lambda: parent(x), list(parent.parameters()))
    with pytest.raises(RuntimeError, match="a pre-hook has changed Layer"):
        compiled(own)(x)


def test_a_pruned_child_under_torch_func():
    module, x = twins("cpu", DERIVATIONS["pruned"])[1], randn((4, 3))
    parameters = dict(module.named_parameters())
    expected = gradients(lambda: module(x), list(parameters.values()))
    for _ in range(2):  # the first leaves a tensor of the transform's in the module
        torch.manual_seed(1)
        found = torch.func.grad(lambda p: torch.func.functional_call(module, p, x))(parameters)
        assert_bits(list(found.values()), expected)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_scripted_child_is_as_a_plain_one(device, how):
    child = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
    x = randn((5, 3), device=device)
    twin = copy.deepcopy(child)
    twin = torch.jit.script(twin) if how == "script" else torch.jit.trace(twin, x)
    twin.load_state_dict(child.state_dict())
    results = []
    for part in (child, twin):
        module = Estimated(lambda m, x: m.part(x).square().mean(), part=part)
        torch.manual_seed(1)
        loss = module(x)
        module.eval()
        loss.backward()
        assert not part.training
        results.append([*(p.grad for p in module.parameters()), *module.buffers()])
    torch.testing.assert_close(*results)
