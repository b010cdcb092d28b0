"""Finds a policy for each place that a hovercraft can reach in a room, with pyribs' MAP-Elites.

pyribs proposes a matrix of weights, and one kernel plays all of its rows. The step's extras say
where each hovercraft ended. Each cell of the archive keeps the policy that used the least fuel.
It needs pyribs: pip install ribs
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from ribs.archives import GridArchive
from ribs.emitters import IsoLineEmitter
from ribs.schedulers import Scheduler
from torch import Tensor, nn

import zogx
from zogx.control import Rollouts, Simulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--generations", type=int, default=400)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, help="a picture to save, which needs Matplotlib")
args = parser.parse_args()

PILLARS, RADIUS = torch.tensor([[0.0, -0.25], [-0.5, 0.3], [0.5, 0.3]]), 0.25


def reset(count: int) -> tuple[Tensor, Tensor]:
    state = torch.tensor([0, -0.85, 0, 0]).repeat(count, 1)  # the position, and the velocity
    return state, state


def step(state: Tensor, action: Tensor) -> tuple[Any, ...]:
    position, velocity, thrust = state[:, :2], state[:, 2:], action.tanh()
    velocity = 0.9 * velocity + 0.1 * thrust
    ahead = position + 0.05 * velocity
    hits = ((ahead[:, None] - PILLARS).norm(dim=2) < RADIUS).any(1) | (ahead.abs() > 1).any(1)
    state = torch.cat([position.where(hits[:, None], ahead), velocity], 1)
    return state, state, -thrust.square().sum(1), hits, {"position": state[:, :2]}


torch.manual_seed(args.seed)
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
rollouts = Rollouts(Simulator(reset, step, max_steps=100), policy, normalize=False, compile=True)

first = zogx.get_flat_params(policy).numpy()
archive = GridArchive(solution_dim=len(first), dims=[40, 40], ranges=[(-1, 1)] * 2, seed=args.seed)
emitter = IsoLineEmitter(archive, x0=first, iso_sigma=0.05, batch_size=512, seed=args.seed)
scheduler = Scheduler(archive, [emitter])
for generation in range(1, args.generations + 1):
    returns = rollouts(scheduler.ask())
    scheduler.tell(returns, rollouts.last.final["position"].mean(1).numpy())
    if generation % 100 == 0 or generation == args.generations:
        filled, fuel = archive.stats.coverage, -archive.data("objective").mean()
        print(f"generation {generation}: {filled:.1%} of the cells, mean fuel {fuel:.1f}")

if args.plot:
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    cells, paths = figure.subplots(1, 2)
    elites = archive.data()
    image = torch.full((40 * 40,), torch.nan)
    image[elites["index"]] = -torch.from_numpy(elites["objective"]).float()
    shown = cells.imshow(image.view(40, 40).T, origin="lower", extent=(-1, 1, -1, 1))
    figure.colorbar(shown, label="fuel")
    cells.set(title="The best policy for each place")
    for weights in archive.sample_elites(60)["solution"]:
        zogx.set_flat_params(policy, torch.from_numpy(weights))
        path = rollouts.record().extras["position"][0]
        paths.plot(*path.T, "-o", markevery=[-1], lw=0.8, ms=3)
    for centre in PILLARS.tolist():
        paths.add_patch(Circle(centre, RADIUS, color="0.8"))
    paths.set(title="60 of their paths", xlim=(-1, 1), ylim=(-1, 1), aspect="equal")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)
    print(f"picture: {args.plot}")
