"""Swing-up as a whole process on one core: imports, compiling, training and 1,000 new episodes."""

from __future__ import annotations

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import simulators
from bench.peers import rollouts as peers

MEMBERS, GENERATIONS, STARTS, HELD_OUT = 256, 300, 4, 1000
SIGMAS, RATES, TUNING_SEED = (0.05, 0.1, 0.2), (0.02, 0.05, 0.1), 10


def ours(generations: int, sigma: float, rate: float, seed: int) -> float:
    import torch
    from torch import nn

    import zogx
    from zogx.control import Rollouts, swingup

    torch.manual_seed(seed)
    policy = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1))
    rollouts = Rollouts(swingup(), policy, episodes=STARTS, shared_starts=True, compile=True)
    settings: dict[str, Any] = {"num_samples": MEMBERS // 2, "shaping": "rank", "maximize": True}
    optimizer = zogx.optim.Adam(policy.parameters(), rate, sigma=sigma, **settings)
    for _ in range(generations):
        optimizer.tell(rollouts(optimizer.ask()))
    return rollouts.evaluate(HELD_OUT)


def evosax(generations: int, sigma: float, rate: float, seed: int) -> float:
    job = peers.Job(partial(simulators.swingup, end=2.4), 4, (5, 32, 1), STARTS, ticks=240)
    return peers.evosax_trained(job, MEMBERS, generations, sigma, rate, seed, HELD_OUT)


CONTENDERS = {"zogx": ours, "evosax": evosax}


def attempt(cache: str, who: str, *arguments: float) -> dict[str, Any]:
    """Both compilers keep their work in `cache`."""
    caches = {"ZOGX_CACHE": cache, "JAX_COMPILATION_CACHE_DIR": cache, "TMPDIR": cache}
    caches["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    caches["PYTHONDONTWRITEBYTECODE"] = ""  # or each import would compile its source again
    command = sys.executable, "-m", __name__, who, json.dumps(arguments)
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | caches)
    return {"return": float(printed), "seconds": time.perf_counter() - start}


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    """Each chooses its sigma and rate from the same nine pairs, on another seed."""
    generations = math.ceil(scale * GENERATIONS)
    for who in CONTENDERS:
        with tempfile.TemporaryDirectory() as cache:
            tried = {
                pair: attempt(cache, who, generations, *pair, TUNING_SEED)["return"]
                for pair in itertools.product(SIGMAS, RATES)
            }
        sigma, rate = max(tried, key=tried.__getitem__)
        for seed in seeds:
            with tempfile.TemporaryDirectory() as cache:
                first, again = (attempt(cache, who, generations, sigma, rate, seed) for _ in "12")
            chosen = {"who": who, "seed": seed, "sigma": sigma, "rate": rate}
            yield {**chosen, **first, "seconds with the compiler's cache": again["seconds"]}


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(CONTENDERS[sys.argv[1]](*json.loads(sys.argv[2])))
