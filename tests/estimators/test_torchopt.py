"""zogx in TorchOpt's place, with TorchOpt itself as the reference."""

import pytest
import torch

import zogx
from tests.helpers import randn

torchopt = pytest.importorskip("torchopt")

each_right_method = pytest.mark.parametrize("method", ["naive", "antithetic"])


@each_right_method
@pytest.mark.parametrize("spelling", ["diff.zero_order", "diff.zero_order.zero_order"])
def test_the_decorator_agrees(device, method, spelling):
    params = [randn(shape, "float64", device).requires_grad_() for shape in ((3, 2), (2,))]
    x = randn((5, 3), "float64", device)
    laplace = torch.distributions.Laplace(x.new_zeros(()), x.new_ones(()))

    def gradients(package):
        for name in spelling.split("."):
            package = getattr(package, name)

        @package(distribution=laplace, method=method, argnums=0, num_samples=20, sigma=0.1)
        def loss(params, x):
            return (x @ params[0] + params[1]).tanh().square().mean()

        torch.manual_seed(0)
        value = loss(params, x)
        return torch.autograd.grad(3 * value, params, retain_graph=False), value

    # zogx takes a seed from the generator before the sampler draws, so replay the same draws.
    draws = [laplace.sample(p.shape) for _ in range(20) for p in params] * 2
    laplace.sample = lambda sample_shape: draws.pop(0)
    torch.testing.assert_close(gradients(zogx), gradients(torchopt))
    assert not draws


@each_right_method
def test_the_module_agrees(device, method):
    x = randn((5, 3), "float64", device)

    def gradients(package):
        generator = torch.Generator().manual_seed(1)

        class Net(package.nn.ZeroOrderGradientModule, method=method, num_samples=20, sigma=0.1):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 2).to(x)

            def forward(self, x):
                return self.layer(x).tanh().square().mean()

            def sample(self, sample_shape=()):
                return torch.randn(sample_shape, generator=generator).to(x)

        torch.manual_seed(0)
        net = Net()
        net(x).backward()
        return [p.grad for p in net.parameters()]

    torch.testing.assert_close(gradients(zogx), gradients(torchopt))


def test_forward_differs_as_the_docs_say():
    def slope(package):
        x = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
        f = package.diff.zero_order(lambda _: 1.0, "forward", sigma=0.1)(lambda x: 3 * x)
        return torch.autograd.grad(f(x), x)[0].item()

    assert (slope(zogx), slope(torchopt)) == pytest.approx((3, 0.03))


def test_imports_spelled_as_torchopts():
    from zogx.diff.zero_order import ZeroOrderGradientModule, zero_order

    assert zero_order is zogx.zero_order
    assert ZeroOrderGradientModule is zogx.diff.ZeroOrderGradientModule
    assert ZeroOrderGradientModule is zogx.diff.zero_order.nn.ZeroOrderGradientModule
    assert set(torchopt.hook.__all__) == set(zogx.hook.__all__)


def test_a_meta_gradient_that_is_nan_without_the_hook(device):
    def meta_gradient(*hooks):
        meta = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
        weights = torch.ones(2, device=device, requires_grad=True)
        optimizer = torchopt.chain(*hooks, torchopt.adam(1.0, eps=1.0, moment_requires_grad=True))
        inner = torch.autograd.grad(meta @ weights, weights, create_graph=True)
        (update,), _ = optimizer.update(inner, optimizer.init((weights,)), inplace=False)
        return torch.autograd.grad((weights + update).sum(), meta)[0]

    plain, hooked = meta_gradient(), meta_gradient(zogx.register_hook(zogx.hook.zero_nan_hook))
    assert plain[0].isnan() and hooked[0] == 0
    assert hooked[1] == plain[1] == pytest.approx(-1 / 4, rel=1e-3)  # of -g / (|g| + 1), at 1
