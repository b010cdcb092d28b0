"""Trains a policy by evolution strategies on a Gymnasium environment with vector observations.

python examples/control.py CartPole-v1
torchrun --standalone --nproc-per-node 2 examples/control.py Swimmer-v5
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import runs
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import zogx

# The settings where none is given, and those that suit a particular environment better.
DEFAULTS = {"steps": 1_000_000, "pairs": 8, "sigma": 0.05, "lr": 0.002}
PRESETS = {
    "CartPole-v1": {"steps": 300_000, "pairs": 16, "sigma": 0.3, "lr": 0.1},
    "Swimmer-v5": {"pairs": 4, "sigma": 0.3, "lr": 0.12},
}
HELD_OUT_SEEDS = list(range(2**32, 2**32 + 20))  # those of training lie below


class Normalizer:
    """The count, sum and sum of squares of the observations of all earlier generations."""

    def __init__(self, size: int, enabled: bool) -> None:
        self.sums, self.enabled = np.zeros((3, size)), enabled

    def shift_and_scale(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        if not self.enabled or self.sums[0, 0] == 0:
            return 0.0, 1.0
        mean, square = self.sums[1:] / self.sums[0]
        return mean, 1 / np.sqrt(np.maximum(square - mean**2, 1e-4))


def act(weights: list[Tensor], observations: np.ndarray, space: gym.Space) -> np.ndarray:
    """Member i, on axis 0 of the weights, acts on observation i."""
    h = torch.as_tensor(observations, dtype=torch.float32, device=weights[0].device)[:, None]
    for weight, bias in zip(weights[:-1:2], weights[1::2]):
        h = torch.baddbmm(bias, h, weight).tanh()
    out = torch.bmm(h, weights[-1])[:, 0].cpu().numpy()
    if isinstance(space, gym.spaces.Discrete):
        return out.argmax(1) + space.start
    if isinstance(space, gym.spaces.Box):
        return out.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)
    if isinstance(space, gym.spaces.MultiBinary):
        return (out.reshape(-1, *space.shape) > 0).astype(space.dtype)
    if isinstance(space, gym.spaces.MultiDiscrete):
        parts = np.split(out, space.nvec.ravel().cumsum()[:-1], axis=1)
        return np.stack([p.argmax(1) for p in parts], 1).reshape(-1, *space.shape) + space.start
    sys.exit(f"the action space {space} is not one of Box, Discrete, MultiDiscrete or MultiBinary")


def rollout(
    envs: gym.vector.VectorEnv, weights: list[Tensor], seeds: list[int], normalizer: Normalizer
) -> tuple[np.ndarray, np.ndarray]:
    """One episode for each member. Returns their rewards, and the sums of what they saw."""
    shift, scale = normalizer.shift_and_scale()
    observations, _ = envs.reset(seed=seeds)  # type: ignore[arg-type]
    returns, alive, seen = np.zeros(len(seeds)), np.ones(len(seeds), bool), []
    while alive.any():
        seen.append(observations[alive])
        actions = act(weights, (observations - shift) * scale, envs.single_action_space)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += np.where(alive, rewards, 0)
        alive &= ~(terminated | truncated)
    values = np.concatenate(seen).astype(np.float64)
    return returns, np.stack([(values**power).sum(0) for power in range(3)])


def make_envs(name: str, count: int) -> gym.vector.VectorEnv:
    try:
        horizon = gym.spec(name).max_episode_steps or 1000
        envs = gym.make_vec(name, count, "sync", max_episode_steps=horizon)
    except gym.error.Error as error:
        sys.exit(str(error))
    space = envs.single_observation_space
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
        sys.exit(f"{name} has observations of {space}; choose an environment with vectors")
    return envs


def make_policy(inputs: int, hidden: list[int], outputs: int) -> list[Tensor]:
    """Weights and biases in turn. The last layer has no bias, and starts at zero."""
    sizes, weights = [inputs, *hidden], []
    for fan_in, fan_out in itertools.pairwise(sizes):
        weights += [torch.randn(fan_in, fan_out) / fan_in**0.5, torch.zeros(1, fan_out)]
    return [*weights, torch.zeros(sizes[-1], outputs)]


def parse() -> argparse.Namespace:
    parser = runs.parser(__doc__, device="cpu")  # the environments run there
    parser.add_argument("env", help="such as CartPole-v1")
    parser.add_argument("--hidden", type=int, nargs="*", default=[], help="none means linear")
    parser.add_argument("--normalize", action="store_true", help="standardise the observations")
    parser.add_argument("--top", type=int, help="keep only so many directions")
    for name, value in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(value))
    parser.set_defaults(**DEFAULTS | PRESETS.get(parser.parse_args().env, {}))
    return parser.parse_args()


def main() -> None:
    args = parse()
    out = args.out or Path("out", f"{args.env}-{args.seed}")
    if distributed := dist.is_torchelastic_launched():
        if args.device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    leader = not distributed or dist.get_rank() == 0
    torch.set_num_threads(1)  # the policies are tiny
    torch.manual_seed(args.seed)

    held_out = make_envs(args.env, len(HELD_OUT_SEEDS))
    inputs = gym.spaces.flatdim(held_out.single_observation_space)
    policy = make_policy(inputs, args.hidden, gym.spaces.flatdim(held_out.single_action_space))
    normalizer, curve = Normalizer(inputs, args.normalize), []
    if saved := args.resume and runs.load(out):
        policy, curve = saved["policy"], saved["curve"]
        normalizer.sums, normalizer.enabled = saved["sums"].numpy(), saved["normalize"]
    policy = [weight.to(args.device).requires_grad_() for weight in policy]
    optimizer = zogx.optim.SGD(
        policy,
        args.lr,
        sigma=args.sigma,
        num_samples=args.pairs,
        top=args.top,
        shaping="std",
        maximize=True,
        seed=args.seed,
        process_group=dist.group.WORLD if distributed else None,
    )
    if saved:
        optimizer.load_state_dict(saved["optimizer"])

    local = optimizer.ask().local
    envs = make_envs(args.env, len(local)) if local else None
    done = int(normalizer.sums[0, 0])
    progress = tqdm(total=args.steps, initial=done, unit_scale=True, disable=not leader)
    while done < args.steps:
        # Shaping keeps the steps large to the end, so the last half of the run shrinks them.
        optimizer.param_groups[0]["lr"] = args.lr * min(1, 2 * (1 - done / args.steps))
        population = optimizer.ask()
        returns, sums = np.zeros(0), np.zeros_like(normalizer.sums)
        if envs:
            seeds = [(population.seed + i // 2) % 2**32 for i in local]  # a pair starts alike
            weights = population.stack(local.start, local.stop)
            returns, sums = rollout(envs, weights, seeds, normalizer)
        mean = optimizer.tell(returns).item()
        total = torch.from_numpy(sums).to(args.device)
        if distributed:
            dist.all_reduce(total)
        normalizer.sums += total.cpu().numpy()

        done = int(normalizer.sums[0, 0])
        curve.append((done, mean))
        progress.set_postfix_str(f"mean return {mean:.1f}", refresh=False)
        progress.update(min(done, args.steps) - progress.n)
        if leader:
            state = {"sums": torch.from_numpy(normalizer.sums), "normalize": normalizer.enabled}
            detached = [weight.detach() for weight in policy]
            runs.save(out, policy=detached, optimizer=optimizer.state_dict(), curve=curve, **state)
    progress.close()

    if leader:
        weights = [weight.detach().expand(len(HELD_OUT_SEEDS), -1, -1) for weight in policy]
        returns, _ = rollout(held_out, weights, HELD_OUT_SEEDS, normalizer)
        print(f"held-out return: {returns.mean():.1f} (least {returns.min():.1f}), {done} steps")
        runs.plot(out, curve, xlabel="steps", ylabel="the members' mean return", title=args.env)
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
