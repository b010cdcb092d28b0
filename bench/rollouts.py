"""A whole generation: ask, every member's episodes, and tell."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import zogx
from bench import simulators
from bench.harness import Case, Config, Run, Setup
from bench.peers import rollouts as peers
from bench.peers.rollouts import RATE, SIGMA, Job
from bench.updates import without_waiting
from zogx.control import Rollouts, Simulator

SWINGUP = Job(simulators.swingup, 4, (5, 32, 1), starts=4, ticks=240)
DRONE = Job(simulators.drone, 6, (6, 64, 64, 2), starts=1, ticks=240)
EVOSAX, JAX, BY_HAND = "evosax Open_ES", "plain JAX", "a loop by hand"


def _learner(widths: tuple[int, ...], members: int, device: torch.device) -> tuple[nn.Module, Any]:
    pairs = itertools.pairwise(widths)
    layers = [layer for sizes in pairs for layer in (nn.Linear(*sizes), nn.Tanh())]
    policy = nn.Sequential(*layers[:-1]).to(device)
    settings: dict[str, Any] = {"sigma": SIGMA, "num_samples": members // 2, "shaping": "rank"}
    settings |= {"maximize": True, "nonfinite": without_waiting(next(policy.parameters()))}
    return policy, zogx.optim.Adam(policy.parameters(), RATE, **settings)


def _members(count: int, config: Config) -> int:
    return 2 * config.size(count // 2)


def ours(job: Job, members: int, compile: bool = True, normalize: bool = False) -> Setup:
    def setup(config: Config) -> Run:
        start, step = job.simulator(torch)
        simulator = Simulator(lambda count: start(torch.randn(job.draws, count)), step)
        policy, optimizer = _learner(job.widths, _members(members, config), config.device)
        options: dict[str, Any] = {"episodes": job.starts, "max_steps": job.ticks}
        options |= {"shared_starts": True, "normalize": normalize, "compile": compile}
        rollouts = Rollouts(simulator, policy, **options)
        return lambda: optimizer.tell(rollouts(optimizer.ask()))

    return setup


def theirs(peer: Callable[[Job, int], Run], job: Job, members: int) -> Setup:
    def setup(config: Config) -> Run:
        import jax

        if config.device.type == "cuda" and jax.default_backend() != "gpu":
            raise ImportError("this JAX does not run on the GPU")
        return peer(job, _members(members, config))

    return setup


def on_vector_environment(name: str, mode: str, members: int, by_hand: bool) -> Setup:
    """Both sides normalise, and play the same generation again and again, from the same starts."""

    def setup(config: Config) -> Run:
        import gymnasium

        from zogx.integrations import gymnasium as adapter

        env = gymnasium.make_vec(name, count := _members(members, config), mode)
        actions = gymnasium.spaces.flatdim(env.single_action_space)
        width = gymnasium.spaces.flatdim(env.single_observation_space)
        policy, optimizer = _learner((width, 32, actions), count, config.device)
        population, is_box = optimizer.ask(), hasattr(env.single_action_space, "low")
        if not by_hand:
            rollouts = adapter.Rollouts(env, policy)
            rollouts(population)
            state = rollouts.state_dict()

            def again() -> None:
                rollouts.load_state_dict(state)
                rollouts(population)

            return again

        seeds: Any = [(population.seed + i // 2) % 2**32 for i in range(count)]
        seeds = seeds if mode == "sync" else seeds[0]

        def play(shift: Any, scale: Any) -> tuple[Any, Any]:
            observation, _ = env.reset(seed=seeds)
            alive, returns, sums = np.ones(count, bool), np.zeros(count), np.zeros((3, width))
            with population.members():
                while alive.any():
                    seen = observation[alive]
                    sums[0] += len(seen)
                    sums[1] += seen.sum(0)
                    sums[2] += (seen * seen).sum(0)
                    outputs = policy(
                        torch.from_numpy((observation - shift) * scale).float()
                    ).numpy()
                    action = outputs.clip(-1, 1) if is_box else outputs.argmax(1)
                    observation, reward, terminated, truncated, _ = env.step(action)
                    returns += reward * alive
                    alive &= ~(terminated | truncated)
            mean = sums[1] / sums[0]
            return mean, 1 / np.sqrt(sums[2] / sums[0] - mean**2)

        return partial(play, *play(0, 1))

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    for members in (4096, 65536) if gpu else ():
        contenders = {EVOSAX: peers.evosax, JAX: peers.plain_jax}
        others = {name: theirs(peer, SWINGUP, members) for name, peer in contenders.items()}
        name = f"whole generation, swing-up x {members:,} members"
        yield Case(name, ours(SWINGUP, members), others, dict.fromkeys(others, 1), in_check=True)
    if gpu:
        return

    for label, job in (("swing-up, 5-32-1, 4 starts", SWINGUP), ("drone, 6-64-64-2", DRONE)):
        others = {
            EVOSAX: theirs(peers.evosax, job, 512),
            JAX: theirs(peers.plain_jax, job, 512),
            "zogx, normalising": ours(job, 512, normalize=True),
            "zogx, eager": ours(job, 512, compile=False),
        }
        name = f"whole generation, {label} x 512 members"
        yield Case(name, ours(job, 512), others, {EVOSAX: 1}, threads=1)

    others = {
        "ten times the ticks": ours(SWINGUP._replace(ticks=2400), 16384, normalize=True),
        "ten times the members": ours(SWINGUP, 163840, normalize=True),
    }
    name, first = "whole generation, memory, 16,384 members", ours(SWINGUP, 16384, normalize=True)
    yield Case(name, first, others, weigh=True, threads=1, rounds=2)

    for env, mode, members in (
        ("CartPole-v1", "vector_entry_point", 64),
        ("CartPole-v1", "vector_entry_point", 1024),
        ("Hopper-v5", "sync", 32),
    ):
        own, other = (
            on_vector_environment(env, mode, members, by_hand) for by_hand in (False, True)
        )
        name = f"vector environment, {env} x {members:,}"
        yield Case(name, own, {BY_HAND: other}, {BY_HAND: 1 / 1.2}, threads=1)
