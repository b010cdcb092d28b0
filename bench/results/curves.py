"""Learning curves against time, from the JSON of the runs: python -m bench.results.curves FOLDER"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

Line = tuple[str, list[float], list[float]]  # who, the seconds and the figures


def hopper(rows: list[dict[str, Any]]) -> list[Line]:
    return [(r["who"], [p[0] for p in r["curve"]], [p[1] for p in r["curve"]]) for r in rows]


def trec(rows: list[dict[str, Any]]) -> list[Line]:
    """At MeZO's chosen rate, which is that of its last run. A pass takes its measured time."""
    rows = [row for row in rows if row["case"] == "trec"]
    (times,) = (row for row in rows if "who" not in row)
    rate = [row["rate"] for row in rows if row.get("who") == "MeZO"][-1]
    return [
        (
            row["who"],
            [passes * times[f"{row['who']}'s seconds for a pass"] for passes, _, _ in row["curve"]],
            [100 * accuracy for _, _, accuracy in row["curve"]],
        )
        for row in rows
        if row.get("who") == "zogx" or (row.get("who"), row.get("rate")) == ("MeZO", rate)
    ]


def plot(folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = (
        ("hopper", hopper, "A policy for Hopper", "held-out return", "CPU seconds"),
        (
            "language",
            trec,
            "distilgpt2 on TREC",
            "held-out accuracy, %",
            "CPU seconds, from the time of a pass",
        ),
    )
    for axes, (name, lines, title, label, unit) in zip(figure.subplots(1, 2), panels):
        named = {}
        for who, seconds, values in lines(
            json.loads((folder / f"results-{name}.json").read_text())
        ):
            (named[who],) = axes.plot(seconds, values, color="C0" if who == "zogx" else "C1")
        axes.set(title=title, xlabel=unit, ylabel=label)
        axes.legend(named.values(), named, loc="best")
    figure.savefig(folder / "curves.png", dpi=100)


if __name__ == "__main__":
    plot(Path(sys.argv[1]))
