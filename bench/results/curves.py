"""Draws BBOB's share of the targets against evaluations: python -m bench.results.curves FOLDER"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

from bench.results.bbob import CONTENDERS, DIMENSIONS, MARKS


def plot(folder: Path) -> None:
    """Each line is the mean over the instances, for a contender that ran them all."""
    from matplotlib.figure import Figure

    rows = json.loads((folder / "results-bbob.json").read_text())
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, n in zip(figure.subplots(1, len(DIMENSIONS), sharey=True), DIMENSIONS):
        for number, who in enumerate(name for name in CONTENDERS if CONTENDERS[name][1] == 1):
            if curves := [row["curve"] for row in rows if (row["n"], row["who"]) == (n, who)]:
                shares = 100 * np.mean(curves, 0)
                axes.semilogx(MARKS[: len(shares)], shares, f"C{number}", label=who)
        axes.set(title=f"BBOB in {n} dimensions", xlabel="evaluations for each dimension")
    figure.axes[0].set(ylabel="targets reached, %")
    figure.axes[0].legend()
    figure.savefig(folder / "curves.png", dpi=100)


if __name__ == "__main__":
    plot(Path(sys.argv[1]))
