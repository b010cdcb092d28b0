"""Learns to swing a pole up and balance it. Members and their environments stay on the device."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import runs
import torch
from torch import Tensor
from tqdm import trange

import zogx

CART, POLE, HALF_LENGTH, GRAVITY, FORCE = 1.0, 0.1, 0.5, 9.81, 15.0  # in SI units
TRACK, TICK, TICKS = 2.4, 0.025, 240


def episode(weights: list[Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
    """Runs every member, on axis 0 of the weights, from every start.

    Returns each member's mean reward, which is at most 1, and the share of its episodes that spend
    their last second upright.
    """
    w1, b1, w2 = weights
    x, speed, angle, spin = start[:, None].expand(4, len(w1), -1)  # an angle of 0 is upright
    reward, on_track = torch.zeros_like(x), torch.ones_like(x, dtype=torch.bool)
    upright = on_track.clone()
    for tick in range(TICKS):
        sin, cos = angle.sin(), angle.cos()
        seen = torch.stack([x, speed, sin, cos, spin / 4], dim=2)
        force = FORCE * (torch.baddbmm(b1, seen, w1).tanh() @ w2).tanh()[..., 0]

        push = (force + POLE * HALF_LENGTH * spin**2 * sin) / (CART + POLE)
        inertia = HALF_LENGTH * (4 / 3 - POLE * cos**2 / (CART + POLE))
        turn = (GRAVITY * sin - cos * push) / inertia
        speed = speed + TICK * (push - POLE * HALF_LENGTH * turn * cos / (CART + POLE))
        spin = spin + TICK * turn
        x, angle = x + TICK * speed, angle + TICK * spin

        on_track &= x.abs() < TRACK
        centred, calm = 1 - 0.5 * (x / TRACK) ** 2, 0.5 + 0.5 / (1 + spin**2 / 8)
        reward += torch.where(on_track, (1 + cos) / 2 * centred * calm, 0)
        if tick >= TICKS - 1 / TICK:
            upright &= on_track & (cos > 0.95)
    return reward.mean(1) / TICKS, upright.float().mean(1)


def as_graph(weights: list[Tensor], start: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    """`episode` for these shapes, as a CUDA graph: one launch in place of some 12,000 tiny ones."""
    inputs = [tensor.clone() for tensor in (*weights, start)]
    episode(inputs[:-1], inputs[-1])  # libraries cannot start up during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = episode(inputs[:-1], inputs[-1])

    def replay(weights: list[Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
        for kept, given in zip(inputs, (*weights, start)):
            kept.copy_(given)
        graph.replay()
        return outputs

    return replay


def hanging(count: int, seed: int, device: torch.device) -> Tensor:
    start = 0.1 * zogx.noise(torch.empty(4, count, device=device), seed, leaves=[99])
    start[2] += torch.pi
    return start


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--members", type=int, help="by default 4096 on a GPU, and else 256")
    parser.add_argument("--generations", type=int, default=300)
    args = parser.parse_args()
    out = args.out or Path("out", f"swingup-{args.seed}")
    members = args.members or (4096 if args.device.type == "cuda" else 256)

    torch.manual_seed(args.seed)
    policy, curve = [torch.randn(5, 16) / 2, torch.zeros(1, 16), torch.zeros(16, 1)], []
    if saved := args.resume and runs.load(out):
        policy, curve = saved["policy"], saved["curve"]
    policy = [weight.to(args.device).requires_grad_() for weight in policy]
    optimizer = zogx.optim.Adam(
        policy,
        lr=0.03,
        sigma=0.1,
        num_samples=members // 2,
        shaping="rank",
        maximize=True,
        nonfinite="worst",
        seed=args.seed,
    )
    if saved:
        optimizer.load_state_dict(saved["optimizer"])

    run: Callable[..., tuple[Tensor, Tensor]] = episode
    if args.device.type == "cuda":
        torch.cuda.set_device(policy[0].device)
        run = as_graph(optimizer.ask().stack(), hanging(4, 0, args.device))

    own = [weight.detach() for weight in policy]
    for generation in (progress := trange(len(curve), args.generations)):
        population = optimizer.ask()
        rewards, _ = run(population.stack(), hanging(4, population.seed, args.device))
        curve.append((generation, optimizer.tell(rewards).item()))
        progress.set_postfix_str(f"mean reward {curve[-1][1]:.3f}", refresh=False)
        if len(curve) % 10 == 0 or len(curve) == args.generations:
            runs.save(out, policy=own, optimizer=optimizer.state_dict(), curve=curve)

    reward, upright = episode([weight[None] for weight in own], hanging(1000, 0, args.device))
    print(f"held-out reward: {reward.item():.3f}; {upright.item():.1%} of episodes end upright")
    runs.plot(out, curve, xlabel="generation", ylabel="the members' mean reward", title="Swing-up")


if __name__ == "__main__":
    main()
