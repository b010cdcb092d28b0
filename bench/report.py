"""Results as a table, as JSON and as a plot."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from bench.harness import OURS, problem

_PLOTTED = {  # the case and the peer of each bar
    "A generation of the swing-up, against evosax": "whole generation, swing-up.* x 4: evosax",
    "A generation, no objective, against evosax": "generation, 1M x 128 members: evosax",
    "perturb, against torch's normal_ and add": r"perturb, normal, \w+ fp32: normal_",
    "zero_order, against TorchOpt": "zero_order, 10M .*: TorchOpt",
    "An Adam update, against torch's": "Adam.*: normal_, mul_",
    "A step on distilgpt2, against MeZO": "distilgpt2 step, 4 x 32, inference: MeZO",
    "With Rademacher noise, against bare passes": "distilgpt2 step, 4 x 32, inference, rademacher",
    "8 members generating, against a plain batch": "members, low_rank=1, generate",
}


def _duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def table(result: dict[str, Any]) -> str:
    lines = [result["name"]]
    for name, entry in result["contenders"].items():
        if reason := problem(entry):
            lines.append(f"  {name:<26} {reason}")
            continue
        seconds, notes = entry["seconds"], []
        spread = (seconds["high"] - seconds["low"]) / 2 / seconds["median"]
        if name == OURS and result["moved"]:
            notes.append(f"{result['moved'] / seconds['median'] / 1e9:.1f} GB/s")
        if ratio := entry.get("ratio"):
            notes.append(
                f"zogx is {ratio['median']:.3g}x ({ratio['low']:.3g} to {ratio['high']:.3g})"
            )
        if target := entry.get("target"):
            notes.append(f"target {target:.3g}x {'met' if ratio['median'] >= target else 'MISSED'}")
        if entry["first"] > 1 + 10 * seconds["median"]:
            notes.append(f"set-up and first run {entry['first']:.1f} s")
        if "bytes" in entry:
            notes.append(f"peak {entry['bytes'] / 1e6:.1f} MB")
        timing = f"{_duration(seconds['median']):>9} +-{spread:<4.0%}"
        lines.append(f"  {name:<26}{timing} {', '.join(notes)}".rstrip())
    return "\n".join(lines)


def save(results: list[dict[str, Any]], title: str, path: Path) -> None:
    """Atomically: a run that is killed leaves the cases that it finished."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"title": title, "cases": results}, indent=1))
    partial.replace(path)


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {
        f"{result['name']}: {name}": entry
        for result in results
        for name, entry in result["contenders"].items()
        if "ratio" in entry
    }
    rows = [
        (label, entry)
        for label, pattern in reversed(_PLOTTED.items())
        for name, entry in ratios.items()
        if re.match(pattern, name)
    ] or list(ratios.items())[7::-1]
    figure = Figure(figsize=(8, 1.1 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (_, entry) in enumerate(rows):
        ratio = entry["ratio"]
        axes.barh(y, ratio["median"] - 1, left=1, color="C0" if ratio["median"] >= 1 else "C1")
        axes.plot([ratio["low"], ratio["high"]], [y, y], color="black", linewidth=1)
        end = max(ratio["high"], 1)
        axes.text(end * 1.08, y, f"{ratio['median']:.3g}×", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.15, y=0.01)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=9)
    axes.set_xlabel("the peer's time over zogx's (median and quartiles)")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)
