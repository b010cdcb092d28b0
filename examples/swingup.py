"""Learns to swing a pole up and balance it. The members and their simulator are compiled as one."""

from __future__ import annotations

import argparse

import torch
from torch import nn

import zogx
from zogx.control import Rollouts, swingup

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", type=torch.device, default=zogx.get_device())
parser.add_argument("--members", type=int, help="by default 4096 on a GPU, and else 256")
parser.add_argument("--generations", type=int, default=300)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
pairs = (args.members or (4096 if args.device.type == "cuda" else 256)) // 2

torch.manual_seed(args.seed)
simulator = swingup()  # or your own: Simulator(reset, step)
policy = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1)).to(args.device)
rollouts = Rollouts(simulator, policy, episodes=4, shared_starts=True, compile=True)
optimizer = zogx.optim.Adam(
    policy.parameters(), lr=0.05, sigma=0.2, num_samples=pairs, shaping="rank", maximize=True
)
for generation in range(args.generations):
    mean = optimizer.tell(rollouts(optimizer.ask()))
    if generation % 25 == 0:
        print(f"generation {generation}: the members' mean return is {mean.item():.1f}", flush=True)

# Use the trained policy, and count the poles that spend their last 40 steps upright.
trained, upright = rollouts.export().cpu(), torch.ones(1000, dtype=torch.bool)
state, observation = simulator.reset(len(upright))
for step in range(240):
    state, observation, _, done = simulator.step(state, trained.act(observation))
    upright &= ~done & ((observation[:, 3] > 0.95) | (step < 200))
share = upright.float().mean().item()
print(f"held-out return: {rollouts.evaluate(1000):.1f}; {share:.1%} of episodes end upright")
