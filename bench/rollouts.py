"""A whole generation: ask, every member's episodes, and tell."""

from __future__ import annotations

import importlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import zogx
from bench import simulators
from bench.harness import Case, Config, Run, Setup
from bench.peers import release
from bench.peers import rollouts as peers
from bench.peers.rollouts import RATE, SIGMA, Job
from zogx import kernels
from zogx.control import Rollouts, Simulator

SWINGUP = Job(simulators.swingup, 4, (5, 32, 1), starts=4, steps=240)
EVOSAX, JAX, BY_HAND, RELEASE = "evosax Open_ES", "plain JAX", "a loop by hand", "release 0.3"
EAGER = "zogx, eager"


def _drone(width: int, starts: int) -> Job:
    return Job(simulators.drone, 6, (6, width, width, 2), starts, steps=240)


def _optimizer(policy: nn.Module, members: int) -> Any:
    settings: dict[str, Any] = {"sigma": SIGMA, "num_samples": members // 2, "shaping": "rank"}
    return zogx.optim.Adam(policy.parameters(), RATE, maximize=True, **settings)


def learner(widths: tuple[int, ...], members: int, device: torch.device) -> tuple[nn.Module, Any]:
    pairs = itertools.pairwise(widths)
    layers = [layer for sizes in pairs for layer in (nn.Linear(*sizes), nn.Tanh())]
    policy = nn.Sequential(*layers[:-1]).to(device)
    return policy, _optimizer(policy, members)


def scaled_members(count: int, config: Config) -> int:
    return 2 * config.size(count // 2)


def ours(job: Job, members: int, **changed: Any) -> Setup:
    """Does what the peers do, who share their starts and have no normaliser, unless told not to."""

    def setup(config: Config) -> Run:
        start, step = job.simulator(torch)
        simulator = Simulator(lambda count: start(torch.randn(job.draws, count)), step)
        policy, optimizer = learner(job.widths, scaled_members(members, config), config.device)
        options: dict[str, Any] = {"episodes": job.starts, "max_steps": job.steps}
        options |= {"shared_starts": True, "normalize": False, "compile": True} | changed
        rollouts = Rollouts(simulator, policy, **options)
        return lambda: optimizer.tell(rollouts(optimizer.ask()))

    return setup


def users_generation(name: str, members: int) -> Run:
    """Uses only what release 0.3 has too, since that runs it as a peer."""
    if name == "spotlight":
        simulator = Simulator(*simulators.spotlight(), max_steps=50)
        layers = nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten()
        policy = nn.Sequential(*layers, nn.Linear(32, 2))
    else:
        module = importlib.import_module(f"tests.control.users.{name}")
        simulator, policy = module.simulator, module.make_policy()
    rollouts = Rollouts(simulator, policy, episodes=4, shared_starts=True, compile=True)
    optimizer = _optimizer(policy, members)
    return lambda: optimizer.tell(rollouts(optimizer.ask()))


def _users(generation: Callable[[str, int], Run], name: str, members: int) -> Setup:
    return lambda config: generation(name, scaled_members(members, config))


def _first_generation(config: Config) -> Run:
    def run() -> None:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, ZOGX_CACHE=empty):
            users_generation("quadrotor", scaled_members(128, config))()

    return run


def on_one_thread(setup: Setup) -> Setup:
    def single(config: Config) -> Run:
        generation, threads = setup(config), torch.get_num_threads()

        def run() -> None:
            torch.set_num_threads(1)
            generation()
            torch.set_num_threads(threads)

        return run

    return single


def theirs(peer: Callable[[Job, int], Run], job: Job, members: int) -> Setup:
    def setup(config: Config) -> Run:
        import jax

        if config.device.type == "cuda" and jax.default_backend() != "gpu":
            raise ImportError("this JAX does not run on the GPU")
        return peer(job, scaled_members(members, config))

    return setup


def on_vector_environment(name: str, mode: str, members: int, by_hand: bool) -> Setup:
    """Both sides normalise, and play the same generation again and again, from the same starts."""

    def setup(config: Config) -> Run:
        import gymnasium

        from zogx.integrations import gymnasium as adapter

        env = gymnasium.make_vec(name, count := scaled_members(members, config), mode)
        actions = gymnasium.spaces.flatdim(env.single_action_space)
        width = gymnasium.spaces.flatdim(env.single_observation_space)
        policy, optimizer = learner((width, 32, actions), count, config.device)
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


def _against_evosax() -> Iterator[Case]:
    narrow = 4 if kernels.library.instruction_set() == "avx512" else 3
    jobs = [("swing-up", SWINGUP._replace(starts=starts), narrow) for starts in (4, 1)]
    jobs += [
        ("drone", _drone(width, starts), narrow if width <= 32 else 2)
        for width in (24, 32, 64, 256)
        for starts in (4, 1)
    ]
    for label, job, target in jobs:
        members = 128 if max(job.widths) > 64 else 512
        others = {EVOSAX: theirs(peers.evosax, job, members)}
        if job == SWINGUP:
            others |= {JAX: theirs(peers.plain_jax, job, members)}
            others |= {EAGER: ours(job, members, compile=False)}
        widths = "-".join(map(str, job.widths))
        name = f"whole generation, {label}, {widths}, {members} members x {job.starts}"
        yield Case(name, ours(job, members), others, {EVOSAX: target}, threads=1)

    job = _drone(32, starts=1)
    defaults = ours(job, 512, normalize=True, shared_starts=False)
    name, others = "whole generation, drone, the defaults", {EVOSAX: theirs(peers.evosax, job, 512)}
    yield Case(name, defaults, others, {EVOSAX: narrow}, threads=1)


def cases(gpu: bool) -> Iterator[Case]:
    for members in (4096, 65536) if gpu else ():
        contenders = {EVOSAX: peers.evosax, JAX: peers.plain_jax}
        others = {name: theirs(peer, SWINGUP, members) for name, peer in contenders.items()}
        targets: dict[str, float] = dict.fromkeys(others, 2)
        others[EAGER] = ours(SWINGUP, members, compile=False)
        name = f"whole generation, swing-up x {members:,} members"
        yield Case(name, ours(SWINGUP, members), others, targets, in_check=True)
    if gpu:
        return

    yield from _against_evosax()
    labels = {"quadrotor": "quadrotor", "inventory": "warehouse", "spotlight": "convolutions"}
    for name, label in labels.items():
        targets = {} if name == "spotlight" else {RELEASE: 5}  # it runs eagerly
        own, old = (_users(way, name, 128) for way in (users_generation, release.generation))
        yield Case(f"whole generation, {label}", own, {RELEASE: old}, targets, threads=1)
    name = "whole generation, the quadrotor's first, from a cold cache"
    yield Case(name, _first_generation, {}, threads=1, rounds=3)
    for members in (512, 4096):
        name, own = f"whole generation, two threads, {members:,} members", ours(SWINGUP, members)
        yield Case(name, own, {"one thread": on_one_thread(own)}, {"one thread": 1.7}, threads=2)

    others = {
        "ten times the steps": ours(SWINGUP._replace(steps=2400), 16384, normalize=True),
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
        yield Case(name, own, {BY_HAND: other}, {BY_HAND: 0.9}, threads=1)
