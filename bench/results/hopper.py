"""Hopper-v5, 1.5M steps: the mean return of 20 held-out episodes."""

from __future__ import annotations

import contextlib
import io
import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from zogx._cli.main import main as command
from zogx.integrations.gymnasium import Rollouts

ENV, STEPS = "Hopper-v5", 1_500_000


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


def ours(seed: int, steps: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as out:
        options = "--device", "cpu", "--seed", str(seed), "--steps", str(steps), "--out", out
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command(["control", ENV, *options])
        metrics = json.loads(Path(out, "metrics.json").read_text())
    return metrics["after"]["return"], metrics["evaluations"]


def evotorch_pgpe(seed: int, steps: int) -> tuple[float, int]:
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
    while problem.interaction_count < steps:
        searcher.step()
    policy = problem.to_policy(searcher.status["center"])
    return Rollouts(ENV, policy, normalize=False).evaluate(), problem.interaction_count


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    runs = [*(("zogx", ours, seed) for seed in seeds), ("EvoTorch PGPE", evotorch_pgpe, seeds[0])]
    for name, train, seed in runs:
        with time_in_environments() as inside:
            start = time.process_time()
            result, steps = train(seed, math.ceil(scale * STEPS))
            seconds = time.process_time() - start
        times = {"CPU seconds": seconds, "share in the environment": inside[0] / seconds}
        yield {"who": name, "seed": seed, "return": result, "steps": steps, **times}
