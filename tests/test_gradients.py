import warnings

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import assert_bits, randn


def test_flatten_is_a_differentiable_copy_in_logical_order(device):
    matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
    flat = zogx.flatten(t for t in (matrix.t(), matrix[0, 0], matrix[:0], matrix.to_sparse()))
    assert flat.tolist() == [1, 3, 2, 4, 1, 1, 2, 3, 4]
    flat.backward(torch.arange(9.0, device=device))
    assert matrix.grad.tolist() == [[0 + 4 + 5, 2 + 6], [1 + 7, 3 + 8]]
    assert zogx.flatten([matrix]).data_ptr() != matrix.data_ptr()
    assert zogx.flatten([]).shape == (0,)


def test_unused_and_frozen_inputs_give_zeros(device):
    a = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    b, frozen = torch.ones(3, device=device, requires_grad=True), torch.ones(1, device=device)
    gradient = zogx.flat_grad(a.square().sum() * frozen, iter([a, b, frozen]))
    assert gradient.tolist() == [2, 4, 0, 0, 0, 0] and not gradient.requires_grad
    assert zogx.flat_grad(b.sum(), [a, frozen]).tolist() == [0, 0, 0]


def test_the_gradient_of_nothing_is_refused():
    model = nn.Linear(2, 1)
    parameters, loss = model.parameters(), model(torch.ones(2)).square().sum()
    gradient = zogx.flat_grad(loss, parameters, retain_graph=True)
    with pytest.raises(RuntimeError, match=r"no graph.*create_graph=True"):
        zogx.flat_grad(gradient.sum(), model.parameters())
    with pytest.raises(ValueError, match=r"inputs is empty.*only once"):
        zogx.flat_grad(loss, parameters)


def test_a_sparse_gradient_is_flattened(device):
    table = nn.Embedding(3, 1, sparse=True).to(device)
    loss = table(torch.tensor([2, 2], device=device)).sum()
    assert zogx.flat_grad(loss, table.parameters()).tolist() == [0, 0, 2]


def test_the_graph_is_freed_unless_asked(device):
    x = torch.ones(2, device=device, requires_grad=True)
    loss = x.exp().sum()
    zogx.flat_grad(loss, [x], create_graph=True)
    zogx.flat_grad(loss, [x], retain_graph=True)
    zogx.flat_grad(loss, [x])
    with pytest.raises(RuntimeError, match="a second time"):
        zogx.flat_grad(loss, [x])


def test_a_hessian_vector_product_against_the_explicit_hessian(device):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).to(device, torch.float64)
    x, v = randn((8, 2), "float64", device), randn(13, "float64", device)

    def loss_of(flat):
        w1, b1, w2, b2 = flat.split([6, 3, 3, 1])
        return ((x @ w1.view(3, 2).t() + b1).tanh() @ w2 + b2).square().mean()

    gradient = zogx.flat_grad(model(x).square().mean(), model.parameters(), create_graph=True)
    hessian = torch.autograd.functional.hessian(loss_of, zogx.get_flat_params(model))
    torch.testing.assert_close(zogx.flat_grad(gradient @ v, model.parameters()), hessian @ v)


@pytest.fixture
def odd(device):
    module = nn.Module()
    module.transposed = nn.Parameter(torch.zeros(3, 2, device=device).t())
    module.tied = module.transposed
    module.empty = nn.Parameter(torch.zeros(0, 4, device=device))
    module.short = nn.Parameter(torch.zeros(2, device=device).bfloat16(), requires_grad=False)
    module.scalar = nn.Parameter(torch.zeros((), device=device, dtype=torch.float64))
    return module


def test_writes_keep_identity_storage_dtype_and_layout(odd):
    def facts():
        return [(id(p), p.data_ptr(), p.dtype, p.stride(), p.is_leaf) for p in odd.parameters()]

    before, loss = facts(), odd.scalar.square()
    zogx.set_flat_params(odd, torch.arange(9.0, requires_grad=True))
    zogx.apply_update(odd, torch.ones(18)[::2])
    flat = zogx.get_flat_params(odd)
    assert flat.tolist() == list(range(1, 10)) and not flat.requires_grad
    assert odd.tied.tolist() == [[1, 2, 3], [4, 5, 6]] and facts() == before
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_vector_that_holds_the_parameters_themselves(device):
    flat = torch.tensor([1.0, 2.0], device=device)
    module = nn.ParameterList([flat[1:], flat[:1]])
    zogx.set_flat_params(module, flat)
    assert zogx.get_flat_params(module).tolist() == [1, 2]


@pytest.mark.parametrize("write", [zogx.set_flat_params, zogx.apply_update])
def test_a_bad_vector_writes_nothing(odd, write):
    for vector, error, message in [
        (torch.ones(8), ValueError, r"shape \[8\].* 9 parameter elements"),
        (torch.ones(10), ValueError, r"shape \[10\]"),
        (torch.ones(3, 3), ValueError, r"shape \[3, 3\]"),
        (torch.ones(9, dtype=torch.complex64), TypeError, "complex64"),
        ([1.0] * 9, TypeError, "as_tensor"),
    ]:
        with pytest.raises(error, match=message):
            write(odd, vector)
    assert not zogx.get_flat_params(odd).any()
    write(nn.ReLU(), torch.empty(0))


def test_other_bad_arguments():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="entry 1 is None"):
        zogx.flatten([x, None])
    with pytest.raises(TypeError, match="must be a module, but is a list"):
        zogx.get_flat_params([x])
    with pytest.raises(RuntimeError, match=r"shape \[2\]; reduce it"):
        zogx.flat_grad(x * 2, [x])


@pytest.mark.parametrize(("available", "kind"), [(True, "cuda"), (False, "cpu")])
def test_get_device(monkeypatch, available, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert zogx.get_device() == torch.device(kind)


def test_a_spring_is_learnt_from_its_forces(device):
    positions = randn((64, 2, 3), "float64", device).requires_grad_()
    bond = (positions[:, 0] - positions[:, 1]).detach()
    true_forces = -3.0 * (1 - 1.5 / bond.norm(dim=1, keepdim=True)) * bond
    spring = torch.ones(2, dtype=torch.float64, device=device, requires_grad=True)
    optimizer = torch.optim.LBFGS([spring], max_iter=100, line_search_fn="strong_wolfe")

    def force_loss():
        optimizer.zero_grad()
        length = (positions[:, 0] - positions[:, 1]).norm(dim=1)
        energy = spring[0] / 2 * (length - spring[1]) ** 2
        (gradient,) = zogx.compute_gradient(energy, [positions], True, True)
        loss = (-gradient[:, 0] - true_forces).square().mean()
        loss.backward()
        return loss

    optimizer.step(force_loss)
    assert spring.tolist() == pytest.approx([3.0, 1.5], abs=1e-3)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("destroy_graph", [False, True])
def test_compute_gradient_keeps_the_graph_as_told(device, is_training, destroy_graph):
    x, unused = (randn(3, device=device).requires_grad_() for _ in range(2))
    target = x.exp()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gradients = zogx.compute_gradient(target, [x, unused], is_training, destroy_graph)
    assert_bits(gradients, [target, torch.zeros_like(x)])
    assert isinstance(gradients, list) and gradients[0].requires_grad == is_training
    if is_training or not destroy_graph:
        target.sum().backward()
    else:
        with pytest.raises(RuntimeError, match="a second time"):
            zogx.compute_gradient(target, [x], False, False)


def test_forces_in_a_closure_need_gradients_enabled():
    net, x = nn.Linear(2, 1), torch.ones(3, 2, requires_grad=True)
    optimizer = zogx.optim.SGD(net.parameters(), 0.1, sigma=0.1, num_samples=8, seed=0)

    def loss():
        return (zogx.compute_gradient(net(x), [x], False, True)[0] - 2).square().mean()

    with pytest.raises(RuntimeError, match=r"under torch\.enable_grad\(\)"):
        optimizer.step(loss)
    before = loss()
    for _ in range(30):
        optimizer.step(torch.enable_grad()(loss))
    assert loss() < before / 10


def test_a_target_with_a_graph_needs_no_gradients_enabled():
    x = torch.ones(2, requires_grad=True)
    target = x * x
    with torch.no_grad():
        assert zogx.compute_gradient(target, [x], False, True)[0].tolist() == [2, 2]


def test_a_constant_target_warns_and_other_errors_pass(device):
    x, other = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    for target in (torch.ones(5, device=device), other * 2):
        with pytest.warns(RuntimeWarning, match="^GRADIENT WARNING"):
            assert zogx.compute_gradient(target, [x], True, False)[0].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="does not require grad"):
        zogx.compute_gradient(x * 2, [x.detach()], False, False)
