"""Teaches the quadruped in legged.xml to walk at 0.6 m/s. It needs the `mujoco` extra."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import zogx
from zogx.control import Rollouts, Simulator
from zogx.integrations import mujoco as zm

MODEL = Path(__file__).with_name("legged.xml")
SUBSTEPS, MAX_STEPS = 4, 125  # 25 actions a second, for 5 seconds
OBSERVATIONS, ACTIONS = 29, 8
SPEED = 0.6  # in m/s


def reset(data: Any) -> None:
    data.qpos[:, 7:] += 0.1 * torch.randn(len(data), 8)
    data.qpos[:, 2] += 0.02
    data.qvel += 0.1 * torch.randn_like(data.qvel)


def clock(data: Any) -> Tensor:
    """Returns the phase of the stride, of which there are 2.5 a second."""
    return 5 * torch.pi * data.time[:, None]


def observe(data: Any) -> Tensor:
    """Returns the pose without its place on the floor, the velocities, and the clock."""
    phase = clock(data)
    return torch.cat([data.qpos[:, 2:], data.qvel, phase.sin(), phase.cos()], 1)


def reward(data: Any) -> Tensor:
    """Pays at most 1, for SPEED along x, with a steady torso and diagonal feet lifted in turn."""
    speed, drift, spin = data.qvel[:, 0], data.qvel[:, 1:3], data.qvel[:, 3:6]
    turn = data.qpos[:, 4:7]  # the quaternion's axis, which is zero when level and facing along x
    wobble = drift.square().sum(1) + 0.05 * spin.square().sum(1) + 10 * turn.square().sum(1)
    lift = 0.05 * clock(data).sin()
    heights = 0.015 + torch.cat([lift, -lift, -lift, lift], 1).relu()
    misstep = 500 * (data.site_xpos[:, :, 2] - heights).square().sum(1)
    return (1 - (speed / SPEED - 1).abs() + 1 / (1 + misstep)) / (2 + 2 * wobble)


def done(data: Any) -> Tensor:
    """Ends an episode when the torso is low, or tilted by more than 37 degrees."""
    torso = data.body("torso")
    return (torso.xpos[:, 2] < 0.18) | (torso.xmat[:, 8] < 0.8)


def extras(data: Any) -> dict[str, Tensor]:
    return {"x": data.qpos[:, 0], "bodies": data.xpos, "feet": data.site_xpos}


def simulator(**options: Any) -> Simulator:
    task: dict[str, Any] = {"observe": observe, "reward": reward, "done": done, "reset": reset}
    return zm.simulator(MODEL, **task, substeps=SUBSTEPS, max_steps=MAX_STEPS, **options)


def draw(curve: list[float], bodies: Tensor, feet: Tensor, path: Path) -> None:
    """Draws the learning curve, when each foot is on the floor, and the last stride's poses."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplot_mosaic("ab;cc", width_ratios=(2, 3), height_ratios=(3, 2))
    axes["a"].plot(curve)
    axes["a"].set(xlabel="generation", ylabel="mean return")
    seconds, colors = 0.04 * torch.arange(1, len(feet) + 1), ("C0", "C1", "C1", "C0")
    for leg, color in enumerate(colors):
        is_down = feet[:, leg, 2] < 0.02
        axes["b"].fill_between(seconds, leg - 0.3, leg + 0.3, is_down, step="mid", color=color)
    axes["b"].set_yticks(range(4), ["front left", "front right", "hind left", "hind right"])
    axes["b"].set(xlabel="seconds", title="Feet on the floor")
    for place, (body, foot) in enumerate(zip(bodies[-10::2], feet[-10::2])):
        legs = torch.stack([body[2::2], body[3::2], foot], 1)  # each one's hip, knee and foot
        x, z = legs[..., 0] - body[1, 0] + 0.7 * place, legs[..., 2]
        for leg, color in enumerate(colors):
            axes["c"].plot(x[leg], z[leg], color, lw=2.5)
        axes["c"].plot(x[::2, 0], z[::2, 0], "0.3", x[1::2, 0], z[1::2, 0], "0.3", lw=8)
    axes["c"].set(aspect="equal", ylim=(0, 0.35), xticks=[], yticks=[], title="One stride")
    axes["c"].spines[["left", "right", "top"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"picture: {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cuda runs MuJoCo Warp")
    parser.add_argument("--members", type=int, default=64)
    parser.add_argument("--generations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="a picture to save, which needs Matplotlib")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    last = nn.Linear(32, ACTIONS)
    for parameter in last.parameters():  # the robot begins by standing still
        nn.init.zeros_(parameter)
    policy = nn.Sequential(nn.Linear(OBSERVATIONS, 32), nn.Tanh(), last).to(args.device)
    rollouts = Rollouts(simulator(extras=extras), policy, shared_starts=True)
    settings: dict[str, Any] = {"sigma": 0.03, "num_samples": args.members // 2, "shaping": "rank"}
    optimizer = zogx.optim.Adam(policy.parameters(), lr=0.01, maximize=True, **settings)
    curve = []
    for generation in range(1, args.generations + 1):
        curve.append(mean := optimizer.tell(rollouts(optimizer.ask())).item())
        if generation % 20 == 0:
            print(f"generation {generation}: mean return {mean:.1f}", flush=True)

    returns, lengths = rollouts.play(100)
    distance, falls = rollouts.last.final["x"].mean(), (lengths < MAX_STEPS).sum()
    print(f"held-out return: {returns.mean():.1f}; {distance:.2f} m in 5 s; {falls} of 100 fall")
    if args.plot:
        film = rollouts.record().extras
        draw(curve, film["bodies"][0].cpu(), film["feet"][0].cpu(), args.plot)


if __name__ == "__main__":
    main()
