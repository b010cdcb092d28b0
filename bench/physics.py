"""A whole generation on a MuJoCo model, against the bare physics and against one thread.

Every run plays the same generation. The bare physics replays its steps, with the same controls and
the same live rows, and copies no derived field out.
"""

from __future__ import annotations

import copy
import importlib.resources
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.rollouts import on_one_thread
from examples import legged
from zogx.control import Rollouts, Simulator
from zogx.integrations import mujoco as zm

BARE, ONE_THREAD = "mujoco.batch alone", "one thread"


def hopper() -> Simulator:
    """Gymnasium's model, which hops forward until it falls."""

    def reset(data: Any) -> None:
        for field in (data.qpos, data.qvel):
            field += torch.empty_like(field).uniform_(-0.005, 0.005)

    def reward(data: Any) -> Tensor:
        return 1 + data.qvel[:, 0] - 0.001 * data.ctrl.square().sum(1)

    return zm.simulator(
        importlib.resources.files("gymnasium") / "envs/mujoco/assets/hopper.xml",
        observe=lambda data: torch.cat([data.qpos[:, 1:], data.qvel.clamp(-10, 10)], 1),
        reward=reward,
        done=lambda data: (data.qpos[:, 1] < 0.7) | (data.qpos[:, 2].abs() > 0.2),
        reset=reset,
        substeps=4,
    )


def generation(make: Callable[[], Simulator], members: int) -> Setup:
    def setup(config: Config) -> Run:
        simulator = make()
        inputs, last = simulator.reset(1)[1].shape[1], nn.Linear(32, simulator.actions or 0)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        policy = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), last)
        rollouts = Rollouts(simulator, policy)
        settings: dict[str, Any] = {"num_samples": config.size(members // 2), "shaping": "rank"}
        optimizer = zogx.optim.Adam(
            policy.parameters(), 0.01, sigma=0.03, maximize=True, **settings
        )
        optimizer.tell(rollouts(optimizer.ask()))
        parts: list[Any] = [policy, optimizer, rollouts]
        states = copy.deepcopy([part.state_dict() for part in parts])

        def run() -> None:
            for part, state in zip(parts, copy.deepcopy(states)):
                part.load_state_dict(state)
            optimizer.tell(rollouts(optimizer.ask()))

        return run

    return setup


def bare(ours: Setup) -> Setup:
    def setup(config: Config) -> Run:
        from mujoco.batch import Batch

        play, step, calls = ours(config), Batch.step, []

        def recording(batch: Any, *args: Any) -> None:
            calls.append((batch, batch.state.copy(), batch.ctrl.copy(), args))
            step(batch, *args)

        with mock.patch.object(Batch, "step", recording):
            play()
        played, start = calls[0][:2]
        batch = Batch(played.model, played.nsim, played.nthread)
        ctrl = batch.ctrl

        def run() -> None:
            batch.state[:] = start
            for _, _, controls, args in calls:
                ctrl[:] = controls
                batch.step(*args)

        run()
        assert (batch.state == played.state).all(), "the replay took other steps"
        return run

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    for label, make in () if gpu else (("quadruped", legged.simulator), ("hopper", hopper)):
        for members in (64, 512):
            name, ours = f"MuJoCo, {label}, {members} members", generation(make, members)
            yield Case(name, ours, {BARE: bare(ours)}, {BARE: 0.85}, threads=1, rounds=5)
            peers = {ONE_THREAD: on_one_thread(ours), BARE: bare(ours)}
            peers[f"{BARE}, {ONE_THREAD}"] = _built_on_one_thread(bare(ours))
            targets = {ONE_THREAD: 1.7}
            yield Case(f"{name}, two threads", ours, peers, targets, threads=2, rounds=5)


def _built_on_one_thread(setup: Setup) -> Setup:
    def single(config: Config) -> Run:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return setup(config)
        finally:
            torch.set_num_threads(threads)

    return single
