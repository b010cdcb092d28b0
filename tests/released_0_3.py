"""The runs behind tests/fixtures/0.3.0."""

import torch
from torch import nn

import zogx
from tests import released, released_0_2
from tests.helpers import ROOT
from zogx.control import Rollouts, Simulator

FOLDER, optim = ROOT / "tests/fixtures/0.3.0", zogx.optim
# A pickled Rollouts holds a pytree's structure, which an older torch than its own cannot read.
READS_PYTREES = torch.__version__ >= "2.13"

# name: the dtype, and what makes the optimizer from its groups
RUNS = released_0_2.RUNS | {
    "adam": (
        torch.float16,
        lambda g, **k: optim.Adam(g, 0.1, sigma=0.1, num_samples=3, low_rank=2, **k),
    ),
    "cma": (torch.float64, lambda g, **k: optim.CMA(g, sigma=0.3, bounds=(-0.9, 1), **k)),
    "lmma": (torch.float32, lambda g, **k: optim.LMMA(g, sigma=0.3, **k)),
    "zero-order-bf16": (
        torch.bfloat16,
        lambda g, **k: optim.ZeroOrder(torch.optim.SGD(g, 0.01, 0.5), sigma=0.1, **k),
    ),
}

# name: the keywords of Search, and how often it had been told when it was saved
MIXED = {"bounds": [(-3, 3), (0.01, 9), (None, 2)], "integer": [0], "log_scale": [1]}
SEARCHES = {
    "descent": ({}, 5),
    "restarted": ({}, 101),
    "mixed": (MIXED, 8),
    "noisy": ({"noisy": True}, 8),
    **{name: ({"method": name}, 8) for name in ("cma", "lm-ma", "sep-cma", "snes", "pgpe")},
}


def search(name):
    start = torch.ones(3, dtype=torch.float64)
    return zogx.Search(start, 0.5, max_evaluations=20_000, seed=1, **SEARCHES[name][0])


def loose_search():
    """Release 0.3 took its sigma from these bounds. It was saved after 8 rounds."""
    start = torch.ones(3, dtype=torch.float64)
    return zogx.Search(start, bounds=(-1e6, 1e6), method="cma", max_evaluations=20_000, seed=1)


def searched(search, count):
    """Tells a rough function's values so many times, and returns the next points."""
    for _ in range(count):
        points = search.ask()
        search.tell((points.square() - (5 * points).cos()).sum(1))
    return search.ask()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, dtype=torch.float64) for _ in range(3))
        self.head = nn.LayerNorm(6, dtype=torch.float64)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.tanh())
        return self.head(x)


def guided():
    model = Residual()
    return model, optim.Guided(model, layers=list(model.layers), head=model.head)


def train_guided(model, optimizer, first, stop):
    for step in range(first, stop):
        x = zogx.noise(torch.empty(16, 6, dtype=torch.float64), step)
        optimizer.step(lambda x=x: (model(x) - x.flip(1)).square().mean())


def rollouts(policy):
    """Its observation is a dict, of which the normaliser scales one tensor."""

    def observed(x):
        return x, {"place": 100 + x, "side": (x[:, 0] > 0).long()}

    def step(x, action):
        return *observed(x + action), -x.norm(dim=1), x[:, 0] > 9

    simulator = Simulator(lambda count: observed(torch.randn(count, 2)), step, max_steps=5)
    return Rollouts(simulator, policy)


class Reader(nn.Linear):
    def forward(self, observation):
        return super().forward(observation["place"]) * observation["side"][:, None]


def best_one(scores):
    return nn.functional.one_hot(scores.argmax(-1), 3)


def loss_and_gradient(loss):
    torch.manual_seed(0)
    scores = torch.tensor([[0.0, 0.5, 1.0]], requires_grad=True)
    value = loss(scores, torch.tensor([[1, 0, 0]]))
    return value.detach(), *torch.autograd.grad(value, scores)


def guided_steps(pair):
    train_guided(*pair, 0, 4)
    return pair[0].state_dict()


def with_policy(kind, environment, inputs):
    policy = nn.Sequential(nn.Linear(inputs, 1))
    return policy, kind(environment, policy, max_steps=5)


def gymnasiums_rollouts():
    from zogx.integrations.gymnasium import Rollouts

    return with_policy(Rollouts, "Pendulum-v1", 3)


def generation(pair):
    optimizer = optim.SGD(pair[0].parameters(), 0.1, sigma=0.1, maximize=True, seed=0)
    return pair[1](optimizer.ask()), pair[1].steps


def scheduled():
    optimizer = optim.SGD([nn.Parameter(torch.ones(2))], 0.1, sigma=0.1, seed=0)
    return optimizer, optim.SigmaScheduler(optimizer, lambda_for_sigma)


def lambda_for_sigma(step):
    return 0.5**step


def scheduled_step(pair):
    released_0_2.train(pair[0], 0, 1)
    pair[1].step()
    return pair[0].param_groups[0]["sigma"], pair[0].param_groups[0]["params"]


def records():
    optimizer = scheduled()[0]
    released_0_2.train(optimizer, 0, 1)
    searched(found := search("cma"), 2)
    return optimizer.stats, found.result


# name: what makes the value that was pickled after one use, and what uses it
PICKLED = {
    "module": (released.Quantiser, released.gradient_of),
    "loss": (
        lambda: zogx.nn.FenchelYoungLoss(best_one, sigma=1.0, num_samples=16),
        loss_and_gradient,
    ),
    "guided": (guided, guided_steps),
    "rollouts": (lambda: with_policy(Rollouts, zogx.control.swingup(), 5), generation),
    "gymnasium": (gymnasiums_rollouts, generation),
    "scheduler": (scheduled, scheduled_step),
    "records": (records, lambda pair: (pair[0].mean, pair[0].directions, pair[1].fun, pair[1].x)),
    "functions": (
        lambda: (zogx.noise, zogx.flatten, zogx.hook.zero_nan_hook, zogx.minimize, zogx.replay),
        lambda functions: [len(function.__name__) for function in functions],
    ),
    **{
        f"search-{name}": (lambda name=name: search(name), lambda search: searched(search, 5))
        for name in SEARCHES
        if name != "restarted"
    },
}
