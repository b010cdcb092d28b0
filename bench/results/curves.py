"""Draws the manual's pictures from the rows that a subject gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from bench.results import bbob, ppo

Rows = list[dict[str, Any]]
_TITLES = {"swingup": "Swing-up", "legged": "MuJoCo robot"}


def shares_of_targets(rows: Rows) -> Any:
    """Each line is the mean over BBOB's instances, for a contender that ran them all."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    complete = [who for who, contender in bbob.CONTENDERS.items() if contender[1] == 1]
    for axes, n in zip(figure.subplots(1, len(bbob.DIMENSIONS), sharey=True), bbob.DIMENSIONS):
        for number, who in enumerate(complete):
            if curves := [row["curve"] for row in rows if (row["n"], row["who"]) == (n, who)]:
                shares = 100 * np.mean(curves, 0)
                axes.semilogx(bbob.MARKS[: len(shares)], shares, f"C{number}", label=who)
        axes.set(title=f"BBOB in {n} dimensions", xlabel="evaluations for each dimension")
    figure.axes[0].set(ylabel="targets reached, %")
    figure.axes[0].legend()
    return figure


def returns_against_seconds(rows: Rows) -> Any:
    """Each line is one seed. It begins when the first update, with any compiling, has ended."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    targets = {row["task"]: row["target"] for row in rows}
    for axes, task in zip(figure.subplots(1, len(targets), squeeze=False)[0], targets):
        for number, who in enumerate(ppo.CONTENDERS):
            curves = [row["curve"] for row in rows if (row["task"], row["who"]) == (task, who)]
            for i, curve in enumerate(curves):
                axes.plot(*zip(*curve), f"C{number}", linewidth=1, label=None if i else who)
        axes.axhline(targets[task], color="grey", linestyle=":", label="target")
        axes.set(title=_TITLES.get(task, task.capitalize()), xlabel="seconds on one core")
        axes.set_xlim(0, ppo.TASKS[task].seconds if ppo.TASKS[task].is_mujoco else 6)
        axes.set_ylim(bottom=0)
    figure.axes[0].set(ylabel="held-out return")
    figure.axes[0].legend(loc="lower right", fontsize=8)
    return figure


PLOTS = {"bbob": shares_of_targets, "ppo": returns_against_seconds}
