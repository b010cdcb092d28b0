"""Chooses the settings of zogx, PPO and evosax by the same search, and each task's target return.

It rewrites the named tasks in ppo.json: python -m bench.results.ppo_search [TASK ...]
"""

from __future__ import annotations

import json
import random
import statistics
import sys
from typing import Any

import numpy as np
from torch import nn

from bench.results.ppo import CHOSEN, EVOSAX, TASKS, Curve, Settings, curve, scores, seconds_to

SHORT_SEED, FULL_SEEDS = 10, (11, 12)
SHARE = 0.9  # of the way from doing nothing to the weaker side's best return
POLICIES: dict[str, list[Any]] = {
    "hidden": [[16], [32], [16, 16], [32, 32], [64, 64]],
    "activation": ["tanh", "relu"],
}
VALUES: dict[str, dict[str, list[Any]]] = {
    "zogx": {
        **POLICIES,
        "pairs": [8, 16, 32, 64, 128, 256],
        "episodes": [1, 2, 4, 8],
        "sigma": [0.02, 0.05, 0.1, 0.2, 0.4],
        "lr": [0.01, 0.02, 0.05, 0.1, 0.2],
        "halve_at": [20, 60, 200, 600],
    },
    "PPO": {
        **POLICIES,
        "critic": [[64], [32, 32], [64, 64], [128, 128]],
        "environments": [64, 128, 256, 512, 1024],
        "steps": [8, 16, 32, 64],
        "epochs": [1, 2, 4, 8],
        "batches": [2, 4, 8, 16],
        "gamma": [0.9, 0.95, 0.98, 0.99],
        "lam": [0.8, 0.9, 0.95, 0.98],
        "kl": [0.005, 0.01, 0.02, 0.04],
        "entropy": [0.0, 0.005, 0.01, 0.02, 0.04],
        "std": [0.3, 0.5, 0.7, 1.0],
    },
}
# The robot's steps are dear and its controls are small. zogx may train on shorter episodes.
VALUES_BY_TASK: dict[tuple[str, str], dict[str, list[Any]]] = {
    ("legged", "zogx"): {
        "hidden": [[], [16], [32], [32, 32]],
        "sigma": [0.01, 0.02, 0.03, 0.05, 0.1],
        "lr": [0.003, 0.005, 0.01, 0.02, 0.05],
        "max_steps": [20, 30, 50, 125],
    },
    ("legged", "PPO"): {"std": [0.1, 0.2, 0.3, 0.5], "environments": [32, 64, 128, 256]},
}
# The search begins at the best settings of some trial runs on seed 20.
FIRST: dict[str, Settings] = {
    "zogx": {
        **{"hidden": [32], "activation": "tanh", "pairs": 64, "episodes": 2},
        **{"sigma": 0.1, "lr": 0.05, "halve_at": 200},
    },
    "PPO": {
        **{"hidden": [32], "activation": "relu", "critic": [32, 32], "environments": 256},
        **{"steps": 16, "epochs": 4, "batches": 4, "gamma": 0.98, "lam": 0.9, "kl": 0.02},
        **{"entropy": 0.02, "std": 0.7},
    },
}
FIRST_BY_TASK: dict[tuple[str, str], Settings] = {
    ("swingup", "zogx"): {"hidden": [16, 16], "pairs": 128, "episodes": 1, "lr": 0.1},
    ("swingup", "PPO"): {
        **{"hidden": [32, 32], "steps": 32, "epochs": 2, "batches": 8},
        **{"lam": 0.95, "std": 1.0},
    },
    ("quadrotor", "PPO"): {"entropy": 0.0},
    ("warehouse", "PPO"): {"critic": [64], "gamma": 0.95, "lam": 0.8},
    ("legged", "zogx"): {"pairs": 32, "episodes": 1, "sigma": 0.03, "lr": 0.01, "max_steps": 30},
    ("legged", "PPO"): {
        **{"hidden": [32, 32], "critic": [64, 64], "environments": 64, "gamma": 0.95},
        **{"lam": 0.8, "kl": 0.04, "entropy": 0.0, "std": 0.2},
    },
}


def values_of(name: str, who: str) -> dict[str, list[Any]]:
    who = "zogx" if who == EVOSAX else who
    return VALUES[who] | VALUES_BY_TASK.get((name, who), {})


def first_of(name: str, who: str) -> Settings:
    who = "zogx" if who == EVOSAX else who
    return FIRST[who] | FIRST_BY_TASK.get((name, who), {})


def neighbour(settings: Settings, values: dict[str, list[Any]], chooser: random.Random) -> Settings:
    """Moves three of the settings, each to the next value above or below."""
    changed = dict(settings)
    for key in chooser.sample(sorted(values), 3):
        place = values[key].index(settings[key])
        near = [i for i in (place - 1, place + 1) if 0 <= i < len(values[key])]
        changed[key] = values[key][chooser.choice(near)]
    return changed


def mean_over_time(points: Curve) -> float:
    """Returns the mean height of the curve, which rewards both an early rise and a high end."""
    seconds, returns = np.array(points).T
    return float(np.interp(np.linspace(seconds[0], seconds[-1], 1000), seconds, returns).mean())


def finalists(name: str, who: str) -> list[Settings]:
    """Each trial takes a quarter of the task's time, at a new neighbour of the best so far."""
    task, chooser = TASKS[name], random.Random(f"{name} {who}")
    settings = first_of(name, who)
    tried: list[tuple[float, Settings]] = []
    for _ in range(task.trials):
        while settings in [old for _, old in tried]:
            settings = neighbour(tried[0][1], values_of(name, who), chooser)
        points = curve(name, who, settings, SHORT_SEED, task.seconds / 4)
        tried.append((height := mean_over_time(points), settings))
        tried.sort(key=lambda trial: -trial[0])
        print(f"{name}, {who}: mean {height:.1f}, end {points[-1][1]:.1f}, {settings}", flush=True)
    return [settings for _, settings in tried[: task.finalists]]


def idle_return(name: str) -> float:
    """Returns the score of a policy whose outputs are all zero."""
    task = TASKS[name]
    policy = nn.Linear(task.observations, task.simulator().actions or 0)
    for param in policy.parameters():
        nn.init.zeros_(param)
    return scores(task, [policy])[0]


def decide(idle: float, runs: dict[str, list[tuple[Settings, list[Curve]]]]) -> dict[str, Any]:
    """Sets the target from the finalists' curves, and picks each side's quickest to reach it.

    A finalist's best return is the mean of its seeds' best. A run that misses the target counts
    as twice its length. evosax runs only one of the tasks, so it has no say in the target.
    """
    best = {
        who: max(statistics.mean(max(y for _, y in c) for c in curves) for _, curves in finals)
        for who, finals in runs.items()
    }
    target = round(idle + SHARE * (min(y for who, y in best.items() if who != EVOSAX) - idle), 1)

    def seconds(final: tuple[Settings, list[Curve]]) -> float:
        return statistics.mean(seconds_to(target, c) or 2 * c[-1][0] for c in final[1])

    quickest = {who: min(finals, key=seconds) for who, finals in runs.items()}
    return {
        "idle": round(idle, 1),
        "best": {who: round(value, 1) for who, value in best.items()},
        "target": target,
        "settings": {who: final[0] for who, final in quickest.items()},
    }


def search(name: str) -> dict[str, Any]:
    task = TASKS[name]
    runs: dict[str, list[tuple[Settings, list[Curve]]]] = {who: [] for who in task.contenders}
    for who in task.contenders:
        for settings in finalists(name, who):
            curves = [curve(name, who, settings, seed, task.seconds) for seed in FULL_SEEDS]
            runs[who].append((settings, curves))
    chosen = decide(idle_return(name), runs)
    for who, finals in runs.items():
        for settings, curves in finals:
            found = [(seconds_to(chosen["target"], c), c[-1][1]) for c in curves]
            print(f"{name}, {who}: seconds to the target and end {found}, {settings}", flush=True)
    return chosen


if __name__ == "__main__":
    for task_name in sys.argv[1:] or TASKS:
        found = {task_name: search(task_name)}
        CHOSEN.write_text(json.dumps(json.loads(CHOSEN.read_text()) | found, indent=1) + "\n")
