"""Teaches a network to aim a cannon, through a NumPy simulator that autograd cannot see.

The network maps a target and the wind to a launch. The simulator flies the shot, and is given a
gradient by zero_order. Nothing tells the network what the right launch is.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import zogx


def fly(launch: np.ndarray, wind: np.ndarray) -> np.ndarray:
    """Paths under gravity and quadratic drag, as [time, shot, (x, y)], for 1.5 seconds."""
    air = np.stack([wind, np.zeros_like(wind)], axis=1)
    velocity, path = launch.copy(), [np.zeros_like(launch)]
    for _ in range(15):
        relative = velocity - air
        velocity -= 0.1 * (0.05 * np.hypot(*relative.T)[:, None] * relative + [0, 9.81])
        path.append(path[-1] + 0.1 * velocity)
    return np.stack(path)


# Each shot lands by its own launch alone, which batch_dims=1 tells the estimator.
@zogx.zero_order(method="antithetic", num_samples=16, sigma=0.1, scalar_output=False, batch_dims=1)
def landing(launch: Tensor, wind: Tensor) -> Tensor:
    return torch.from_numpy(fly(launch.cpu().numpy(), wind.cpu().numpy())[-1]).to(launch)


def tasks(count: int, device: str) -> Tensor:
    """Rows of (target x, target y, wind)."""
    return torch.rand(count, 3, device=device) * torch.tensor([10, 6, 10], device=device) - (
        torch.tensor([-2, 0, 5], device=device)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=str(zogx.get_device()))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--plot", type=Path, default="out/black_box_layer.png")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    aim = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, 2)).to(args.device)
    optimizer = torch.optim.Adam(aim.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    def miss(task: Tensor) -> Tensor:
        return (landing(aim(task), task[:, 2]) - task[:, :2]).norm(dim=1).mean()

    held_out, misses = tasks(256, args.device), []
    for _ in trange(args.steps):
        with torch.no_grad():
            misses.append(miss(held_out).item())
        optimizer.zero_grad()
        miss(tasks(16, args.device)).backward()
        optimizer.step()
        schedule.step()
    print(f"mean miss on held-out targets: {misses[0]:.2f} m before, {misses[-1]:.2f} m after")

    figure = Figure(figsize=(10, 4), layout="constrained")
    curve, shots = figure.subplots(1, 2)
    curve.semilogy(misses)
    curve.set(xlabel="step", ylabel="mean miss on held-out targets (m)")
    shown = held_out[:8].cpu().numpy()
    paths = fly(aim(held_out[:8]).detach().cpu().numpy(), shown[:, 2])
    shots.plot(paths[..., 0], paths[..., 1])
    shots.scatter(shown[:, 0], shown[:, 1], marker="x", color="black", zorder=3)
    shots.set(xlabel="m", ylabel="m", title="Shots at eight held-out targets")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
