import copy
import io

import pytest
import torch
from torch import nn

import zogx
from tests.helpers import SIGMAS, assert_bits, randn, snapshot
from zogx.nn import ZeroOrderGradientModule


class Net(ZeroOrderGradientModule, method="antithetic", num_samples=6, sigma=0.1):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, x, *, power=2):
        return self.second(self.first(x).tanh()).pow(power).mean()


def gradients(module, *args, **kwargs):
    torch.manual_seed(1)
    module.zero_grad()
    module(*args, **kwargs).sum().backward()
    return [p.grad for p in module.parameters() if p.requires_grad]


def test_it_is_the_decorator_over_parameters_and_then_inputs(device):
    net, x = Net().to(device), randn((4, 3), device=device).requires_grad_()
    params = list(net.parameters())

    @zogx.zero_order("normal", "antithetic", (0, 1), 6, 0.1)
    def plain(p, x):
        return (
            nn.functional.linear(nn.functional.linear(x, p[0], p[1]).tanh(), p[0], p[2])
            .pow(3)
            .mean()
        )

    torch.manual_seed(1)
    expected = torch.autograd.grad(plain(params, x), [params[0], params[2], x])
    assert_bits([*gradients(net, x=x, power=3), x.grad], expected)
    assert net.first.bias.grad is None
    assert all(a is b for a, b in zip(net.parameters(), params))
    assert net.second.weight is net.first.weight


def test_copies_conversions_and_state(device):
    net, x = Net().to(device), randn((4, 3), device=device)
    net.sigma = 0.3
    expected = gradients(net, x)
    torch.save(net, file := io.BytesIO())
    loaded = Net().to(device)
    loaded.load_state_dict(net.state_dict())
    loaded.sigma = 0.3
    for twin in (
        copy.deepcopy(net),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        loaded,
    ):
        assert_bits(gradients(twin, x), expected)
    assert list(net.state_dict()) == ["first.weight", "first.bias", "second.weight", "second.bias"]
    wide = [g.float() for g in gradients(copy.deepcopy(net).double(), x.double())]
    torch.testing.assert_close(wide, expected)


def test_subclasses_inherit_settings_and_super_is_a_plain_call(device):
    calls = []

    class Child(Net, num_samples=2):
        def forward(self, x):
            calls.append(1)
            return 2 * super().forward(x)

    class Grandchild(Child, method="forward"):
        pass

    assert (Grandchild.sigma, Grandchild.num_samples, Net.num_samples) == (0.1, 2, 6)
    child, x = Grandchild().to(device), randn((4, 3), device=device)
    doubled = gradients(child, x)
    assert len(calls) == 3
    net = Net().to(device)
    net.load_state_dict(child.state_dict())
    net.method, net.num_samples = "forward", 2
    assert_bits(doubled, [2 * g for g in gradients(net, x)])


def test_settings_are_read_at_the_call(device):
    net, x = Net().to(device), randn((4, 3), device=device)
    expected = gradients(net, x)
    torch.manual_seed(1)
    loss = net(x)
    net.sigma = -1
    assert_bits(torch.autograd.grad(loss, [net.first.weight, net.second.bias]), expected)
    with pytest.raises(ValueError, match="sigma is -1"):
        net(x)


def test_the_nearest_of_sample_and_distribution_wins(device):
    class Sampling(ZeroOrderGradientModule, nn.Linear, method="antithetic", scalar_output=False):
        def sample(self, sample_shape=()):
            return 2.0

    class Function(Sampling, distribution=lambda shape: 3.0):
        pass

    x = torch.ones(1, device=device)
    named = Function(1, 1, False, device)
    named.distribution = "rademacher"
    modules = Sampling(1, 1, False, device), Function(1, 1, False, device), named
    assert [gradients(m, x)[0].item() for m in modules] == pytest.approx([4, 9, 1])


class Normed(ZeroOrderGradientModule, method="forward", num_samples=5, sigma=0.1):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.layers(x).square().mean() + 100 * self.calls


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_perturbed_evaluations_see_the_calls_buffers_and_mode_and_leave_them(device, chunk_size):
    net, x = Normed().to(device, torch.float64), randn((8, 3), "float64", device)
    layers = copy.deepcopy(net.layers)
    net.chunk_size = chunk_size
    torch.manual_seed(1)
    loss = net(x)
    after = snapshot(net.buffers())
    net.eval()
    loss.backward()
    assert_bits(list(net.buffers()), after)
    assert net.calls == net.layers[1].num_batches_tracked == 1 and not net.layers[1].training

    @zogx.zero_order("normal", "forward", 0, 5, 0.1)
    def plain(params):
        return torch.func.functional_call(layers, params, x).square().mean()

    torch.manual_seed(1)
    params = dict(layers.named_parameters())
    expected = torch.autograd.grad(plain(params), list(params.values()))
    torch.testing.assert_close(tuple(p.grad for p in net.parameters()), expected)


def test_a_recurrent_layer_sees_its_perturbed_weights(device):
    class Recurrent(ZeroOrderGradientModule, method="antithetic", num_samples=2000, sigma=1e-4):
        def __init__(self, lstm):
            super().__init__()
            self.lstm = lstm

        def forward(self, x):
            return self.lstm(x)[0].sum()

    lstm, x = nn.LSTM(1, 1).to(device, torch.float64), randn((3, 1), "float64", device)
    true = zogx.flat_grad(lstm(x)[0].sum(), lstm.parameters())
    error = ((true.square().sum() + true.square()) / 2000).sqrt()
    assert ((zogx.flatten(gradients(Recurrent(lstm), x)) - true).abs() < SIGMAS * error).all()
    assert (true.abs() > SIGMAS * error).any()  # so that zero would not pass


class Rounding(ZeroOrderGradientModule, method="antithetic", num_samples=16, scalar_output=False):
    def forward(self, x):
        return x.round()


def test_layers_before_it_learn_by_backpropagation(device):
    x = randn((4, 4), device=device)
    target = torch.tensor([[3.0], [-2.0], [0.0], [5.0]], device=device)
    network = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 1), Rounding()).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        (network(x) - target).square().sum().backward()
        optimizer.step()
    assert torch.equal(network(x), target)


def test_an_exception_puts_the_parameters_back(device):
    net = Net().to(device)
    params = list(net.parameters())
    with pytest.raises(RuntimeError, match="shapes"):
        net(torch.ones(2, 5, device=device))
    assert all(a is b for a, b in zip(net.parameters(), params))
    assert net(torch.ones(2, 3, device=device)).requires_grad


def test_errors(device):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="Rounding has no parameters"):
        Rounding()(x)
    with torch.no_grad():
        assert_bits(Rounding()(x), x)
    with pytest.raises(ValueError, match="num_samples is 0"):
        type("Bad", (ZeroOrderGradientModule,), {}, num_samples=0)
    with pytest.raises(TypeError, match=r"\['argnums'\]; the settings are"):
        type("Bad", (ZeroOrderGradientModule,), {}, argnums=0)
