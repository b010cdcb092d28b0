"""Small simulators and policies, with which an emulated episode kernel meets the eager loop."""

import copy
import itertools
import warnings

import torch
from torch import nn

import zogx
from zogx._utils.torch_private import pytree
from zogx.control import Rollouts, Simulator, swingup
from zogx.control.kernel import backends, program

PRICES = torch.linspace(1, 3, 40).view(8, 5)


def mlp(*sizes):
    layers = [x for a, b in itertools.pairwise(sizes) for x in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Recurrent(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.cell, self.norm = nn.GRUCell(inputs, width), nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)

    def forward(self, x, hidden=None):
        hidden = self.cell(x, hidden)
        return self.head(self.norm(hidden)), hidden


def market():
    """Has each kind of draw, 8-byte state and look-ups. Its rows end at different steps."""

    def observed(stock, cash, history, key):
        seen = torch.cat([stock / 8, cash[:, None].float() / 8, history], 1)
        return (stock, cash, history, key), seen

    def reset(count):
        stock, key = torch.randint(4, 9, (count, 2)), torch.randint(1 << 40, (count,))
        return observed(stock, torch.rand(count).double(), torch.randn(count, 19), key)

    def step(state, action):
        stock, cash, history, key = state
        choice = torch.distributions.Categorical(logits=action[:, :5]).sample()
        price = PRICES[torch.randint(8, choice.shape), choice]
        sold = torch.poisson(torch.stack([price, 4 - price], 1)).long().minimum(stock)
        stock = stock - sold + (action[:, 5:7] > 0) + choice[:, None] // 3
        key = key * 6364136223846793005 + 1
        overflows = key + (1 << 62) < key
        past = history.gather(1, (key % 19)[:, None])[:, 0]
        reward = sold.sum(1) * price.double() + past + overflows - torch.rand_like(cash)
        history = history.roll(1, 1) * 0.9 + 0.3 * torch.randn_like(history)
        return *observed(stock, cash + reward, history, key), reward, stock.sum(1) < 3

    return Simulator(reset, step, max_steps=40)


def functions(dtype):
    """Each function of the kernels' libraries counts in the reward."""
    small = "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 log1p erf erfc"
    large = "acosh log log2 log10 lgamma sqrt round floor ceil trunc"

    def step(x, action):
        a, b = 0.9 * x.sin(), 1 + x.abs()
        terms = [getattr(a, name)() for name in small.split()]
        terms += [getattr(b, name)() for name in large.split()]
        terms += [b.pow(a), a.atan2(b), a.hypot(b), b.fmod(0.7), b.copysign(a)]
        terms += [((b.floor() * 2**40).sin()), (-b).round(), (-b).floor(), (-b).trunc()]
        x = (x + 1).where(action[:, 0] > 0, -x)
        reward = sum((1 + i / 8) * term for i, term in enumerate(terms))
        return x, x[:, None], reward, x > 6

    def reset(count):
        x = 2 * torch.randn(count, dtype=dtype)
        return x, x[:, None]

    return Simulator(reset, step, max_steps=5)


# For each name: a simulator, and what makes its policy.
CASES = {
    "swing-up": (swingup(), lambda: mlp(5, 32, 1)),
    "narrow": (swingup(), lambda: mlp(5, 4, 1)),
    "wide": (swingup(), lambda: mlp(5, 100, 100, 1)),
    "recurrent": (swingup(), lambda: Recurrent(5, 20, 1)),
    "market": (market(), lambda: mlp(22, 18, 7)),
    "float32": (functions(torch.float32), lambda: mlp(1, 1)),
    "float64": (functions(torch.float64), lambda: mlp(1, 20, 1).double()),
}


def played(rollouts, policy, pairs):
    """Returns the results of two generations and of held-out episodes, and the steps taken."""
    optimizer = zogx.optim.Adam(
        policy.parameters(), 0.0, sigma=0.1, num_samples=pairs, maximize=True, seed=0
    )
    results = []
    for _ in range(2):
        results.append(rollouts(optimizer.ask()))
        optimizer.tell(results[-1])
    return *results, *rollouts.play(7), rollouts.state_dict()["moments"], rollouts.steps


def compare(name, episodes=3, pairs=5, max_steps=24):
    """Holds compiled rollouts to eager ones. Returns them, and the held-out episodes' lengths."""
    simulator, make_policy = CASES[name]
    torch.manual_seed(0)
    policy, results = make_policy(), []
    settings = {"episodes": episodes, "max_steps": min(max_steps, simulator.max_steps)}
    for is_compiled in (False, True):
        own = copy.deepcopy(policy)
        rollouts = Rollouts(simulator, own, compile=is_compiled, **settings)
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # as for a fallback to the eager loop
            results.append(played(rollouts, own, pairs))
    assert rollouts._compiled.is_ready
    tolerance = 1e-10 if name == "float64" else 1e-4
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    return rollouts, results[1][3]


def kernels_of(rollouts):
    return [own.kernel for own in rollouts._compiled._programs]


def emulate(monkeypatch, kernel, memory):
    """Plays the CPU's tensors with this class. At a launch, `memory` has their places and sizes."""
    launch = program.Program.launch

    def launch_with_memory(self, *arguments):
        tensors = (x for x in pytree.tree_leaves(arguments) if torch.is_tensor(x) and x.numel())
        memory[:] = [(x.data_ptr(), span(x) * x.itemsize) for x in tensors]
        launch(self, *arguments)

    monkeypatch.setitem(backends.KERNELS, "cpu", kernel)
    monkeypatch.setattr(program.Program, "launch", launch_with_memory)


def span(x):
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
