"""Hopper-v5, 1.5M steps: the mean return of 20 held-out episodes."""

from __future__ import annotations

import contextlib
import io
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from zogx.cli import main as command
from zogx.integrations.gymnasium import Rollouts

ENV, STEPS, LOOKS = "Hopper-v5", 1_500_000, 15
Look = Callable[[int, Callable[[], Rollouts]], None]  # takes the steps so far, and the policy


@contextlib.contextmanager
def time_in_environments() -> Iterator[list[float]]:
    """Of `step` and `reset`, with Gymnasium's own wrappers, of which TimeLimit is the outermost."""
    from gymnasium.wrappers import TimeLimit

    seconds = [0.0]

    def timed(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = method(*args, **kwargs)
            seconds[0] += time.process_time() - start
            return result

        return call

    with mock.patch.multiple(TimeLimit, step=timed(TimeLimit.step), reset=timed(TimeLimit.reset)):
        yield seconds


def ours(seed: int, steps: int, look: Look) -> tuple[float, int]:
    play = Rollouts.__call__

    def generation(rollouts: Rollouts, population: Any) -> Any:
        look(rollouts.steps, lambda: rollouts)
        return play(rollouts, population)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Rollouts, "__call__", generation):
        options = "--device", "cpu", "--seed", str(seed), "--steps", str(steps), "--out", out
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command(["control", ENV, *options])
        metrics = json.loads(Path(out, "metrics.json").read_text())
    return metrics["after"]["return"], metrics["evaluations"]


def evotorch_pgpe(seed: int, steps: int, look: Look) -> tuple[float, int]:
    """A linear policy with ClipUp, by EvoTorch's rule of thumb for MuJoCo."""
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    torch.manual_seed(seed)
    options = {"observation_normalization": True, "decrease_rewards_by": 1.0}
    problem = GymNE(ENV, "Linear(obs_length, act_length)", **options)
    speed = 0.015
    searcher = PGPE(
        problem, popsize=32, center_learning_rate=0.75 * speed, stdev_learning_rate=0.1,
        radius_init=15 * speed, optimizer_config={"max_speed": speed},
    )  # fmt: skip

    def centre() -> Rollouts:
        return Rollouts(ENV, problem.to_policy(searcher.status["center"]), normalize=False)

    while problem.interaction_count < steps:
        searcher.step()
        look(problem.interaction_count, centre)
    return centre().evaluate(), problem.interaction_count


def attempt(train: Callable[..., tuple[float, int]], seed: int, steps: int) -> dict[str, Any]:
    """The curve has the return of 5 held-out episodes, whose time does not count."""
    curve: list[tuple[float, float]] = []
    start = time.process_time()

    def look(done: int, policy: Callable[[], Rollouts]) -> None:
        nonlocal start
        if done * LOOKS >= len(curve) * steps:
            now, so_far = time.process_time(), inside[0]
            curve.append((now - start, policy().evaluate(episodes=5)))
            start, inside[0] = start + time.process_time() - now, so_far

    with time_in_environments() as inside:
        result, steps = train(seed, steps, look)
        seconds = time.process_time() - start
    times = {"CPU seconds": seconds, "share in the environment": inside[0] / seconds}
    return {"return": result, "steps": steps, **times, "curve": [*curve, (seconds, result)]}


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    for name, train in (("zogx", ours), ("EvoTorch's PGPE", evotorch_pgpe)):
        for seed in seeds:
            yield {"who": name, "seed": seed, **attempt(train, seed, math.ceil(scale * STEPS))}
