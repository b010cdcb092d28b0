"""Learns to swing a pole up and balance it. One kernel plays all the members' episodes."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import nn

import zogx
from zogx.control import Rollouts, swingup

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", type=torch.device, default=zogx.get_device())
parser.add_argument("--members", type=int, help="by default 4096 on a GPU, and else 256")
parser.add_argument("--generations", type=int, default=300)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, help="a picture to save, which needs Matplotlib")
args = parser.parse_args()
pairs = (args.members or (4096 if args.device.type == "cuda" else 256)) // 2

torch.manual_seed(args.seed)
simulator = swingup()  # or your own: Simulator(reset, step)
policy = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1)).to(args.device)
rollouts = Rollouts(simulator, policy, episodes=4, shared_starts=True, compile=True)
optimizer = zogx.optim.Adam(
    policy.parameters(), lr=0.1, sigma=0.1, num_samples=pairs, shaping="rank", maximize=True
)
curve = []
for generation in range(1, args.generations + 1):
    curve.append(optimizer.tell(rollouts(optimizer.ask())))
    if generation % 25 == 0:
        mean = curve[-1].item()
        print(f"generation {generation} of {args.generations}: mean return {mean:.1f}", flush=True)

# Use the trained policy, and count the poles that spend their last 40 steps upright.
trained, upright, film = rollouts.export().cpu(), torch.ones(1000, dtype=torch.bool), []
state, observation = simulator.reset(len(upright))
for step in range(240):
    film.append(observation[0].tolist())
    state, observation, _, done = simulator.step(state, trained.act(observation))
    upright &= ~done & ((observation[:, 3] > 0.95) | (step < 200))
share = upright.float().mean().item()
print(f"held-out return: {rollouts.evaluate(1000):.1f}; {share:.1%} of episodes end upright")

if args.plot:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.4), layout="constrained")
    learning, episode = figure.subplots(1, 2, width_ratios=(2, 3))
    learning.plot(torch.stack(curve).tolist())
    learning.set(xlabel="generation", ylabel="mean return")
    for step, (_, _, sin, cos, _) in list(enumerate(film))[:121:3]:
        seconds = step * 0.025
        episode.plot([seconds, seconds + 0.5 * sin], [0, 0.5 * cos], "C1-o", markevery=[1], ms=4)
    episode.set(xlabel="seconds", title="The trained policy's pole", yticks=[], aspect="equal")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)
    print(f"picture: {args.plot}")
