"""Short training runs of a small language model. As a program, it runs them through the PTX."""

import functools
import sys

import torch
from torch import nn

from tests.native import as_cuda

STEPS, WORDS, WIDTH = 5, 50, 72

# The model's dtype, whether all members run at once, and the keywords of Adam, or else of SNES.
RUNS = {
    "bf16": (torch.bfloat16, False, {"num_samples": 8}),
    "bf16 at low rank": (torch.bfloat16, False, {"num_samples": 8, "low_rank": 2}),
    "fp32 at low rank, batched": (
        torch.float32,
        True,
        {"num_samples": 40, "low_rank": 1, "distribution": "rademacher", "shaping": "rank"},
    ),
    "SNES in bf16": (torch.bfloat16, False, {"num_samples": 8, "adapts": True}),
}


def train(dtype, batched, keywords):
    """Returns the losses, and the last weights and moments, by name."""
    import zogx  # only now, since as_cuda must come first

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Embedding(WORDS, WIDTH),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, WORDS),
    ).to(dtype)
    tokens = torch.randint(WORDS, (9,))

    def loss(logits):
        return nn.functional.cross_entropy(logits.float(), tokens[1:])

    def evaluate():
        return loss(model(tokens[:-1])).detach()

    keywords = {"sigma": 0.02, "seed": 1, **keywords}
    if keywords.pop("adapts", False):
        optimizer = zogx.optim.SNES(model.parameters(), **keywords)
    else:
        optimizer = zogx.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1, **keywords)
    results = {"loss before": evaluate()}
    for step in range(STEPS):
        if batched:
            logits = optimizer.ask().call(model, tokens[:-1], shared=True)
            results[f"loss {step}"] = optimizer.tell(torch.vmap(loss)(logits))
        else:
            results[f"loss {step}"] = optimizer.step(evaluate)
    for name, weight in model.named_parameters():
        results[name] = weight.detach()
        for moment in sorted(optimizer.state[weight].keys() - {"step"}):
            results[f"{name} {moment}"] = optimizer.state[weight][moment]
    return results | {"loss after": evaluate()}


def layers():
    """Returns outputs of members(), and gradients of zero_order, on which back ends round apart."""
    import zogx

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.LayerNorm(16), nn.Linear(16, 3))
    x, results = torch.randn(14, 5), []
    for rank in (None, 2):
        settings = {"num_samples": 6, "method": "forward", "low_rank": rank}
        with zogx.optim.SGD(model.parameters(), 0.1, sigma=0.1, **settings).ask().members(rows=2):
            results.append(model(x))
    for distribution in ("normal", "gumbel"):
        settings = {"scalar_output": False, "batch_dims": 1, "vectorized": True}
        layer = zogx.zero_order(distribution, "forward", 0, 20, 0.1, **settings)(torch.sin)
        results += torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x)
    return results


def main(out, *libraries):
    device, runs = as_cuda.load(*libraries), {}
    works = {name: functools.partial(train, *run) for name, run in RUNS.items()}
    for name, work in {**works, "layers": layers}.items():
        before, results = device.launches(), work()
        runs[name] = results, {k: count - before[k] for k, count in device.launches().items()}
    torch.save(runs, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
