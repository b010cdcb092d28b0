"""Trains a network with sign activations, whose true gradient is zero, on handwritten digits.

Backpropagation runs on the same network for comparison. It can train only the last layer.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import trange

import zogx

Data = tuple[Tensor, Tensor]


def predict(params: list[Tensor], images: Tensor) -> Tensor:
    w1, b1, w2, b2 = params
    return torch.sign(images @ w1 + b1) @ w2 + b2


def loss(params: list[Tensor], images: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(predict(params, images), labels)


estimated_loss = zogx.zero_order(method="antithetic", num_samples=64, sigma=0.05, chunk_size=64)(
    loss
)


def train(
    name: str, objective: Callable[..., Tensor], data: Data, held_out: Data, steps: int, seed: int
) -> list[float]:
    """Returns the held-out accuracy after each step."""
    torch.manual_seed(seed)
    shapes = (64, 64), (64,), (64, 10), (10,)
    params = [(torch.randn(shape) / 8).to(data[0].device).requires_grad_() for shape in shapes]
    optimizer = torch.optim.Adam(params, lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    accuracies = []
    for _ in (progress := trange(steps, desc=name)):
        batch = torch.randint(len(data[0]), (128,))
        optimizer.zero_grad()
        objective(params, data[0][batch], data[1][batch]).backward()
        optimizer.step()
        schedule.step()
        right = predict(params, held_out[0]).argmax(1) == held_out[1]
        accuracies.append(right.float().mean().item())
        progress.set_postfix_str(f"held out {accuracies[-1]:.1%}", refresh=False)
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default="out/digits.png")
    args = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels, dtype=torch.float32)[order].to(args.device) / 16
    labels = torch.tensor(digits)[order].to(args.device)
    images -= images[360:].mean(0)
    data, held_out = (images[360:], labels[360:]), (images[:360], labels[:360])

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, objective in (("zero_order", estimated_loss), ("backpropagation", loss)):
        accuracies = train(name, objective, data, held_out, args.steps, args.seed)
        print(f"{name}: {accuracies[-1]:.1%} held-out accuracy")
        axes.plot(accuracies, label=f"{name}: {accuracies[-1]:.1%}")
    axes.set(xlabel="step", ylabel="held-out accuracy", title="Digits, with sign activations")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"learning curve: {args.plot}")


if __name__ == "__main__":
    main()
