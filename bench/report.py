"""Results as a table, as JSON and as a plot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from bench.harness import OURS, problem

HEADLINES = {  # a case's name, and what the summary calls it. Its first peer is the one shown.
    "whole generation, swing-up, 5-32-1, 512 members x 4": "A generation on the swing-up, 4 starts",
    "whole generation, swing-up, 5-32-1, 512 members x 1": "The same with 1 start",
    "whole generation, drone, the defaults": "A generation on a drone, with the defaults",
    "whole generation, drone, 6-256-256-2, 128 members x 1": "A drone with a wide policy",
    "gymnax, Reacher-misc, 64-64, 256 members x 2, 100 steps, the defaults": "gymnax's Reacher",
    "MuJoCo, quadruped, 512 members": "A generation on a MuJoCo model",
    "vector environment, Hopper-v5 x 32": "A generation on Gymnasium's Hopper",
    "generation, 1M x 128 members": "ask and tell for 1M weights",
    "perturb, normal, 16M fp32": "Adding noise to 16M weights",
    "zero_order, 10M x 16 samples": "zero_order on 10M elements",
    "layer, shortest paths, Fenchel-Young loss": "A solver of shortest paths as a layer",
    "small model, 4-8-2, a step, 8 pairs": "A step on a tiny MLP",
    "distilgpt2 step, 4 x 32, inference": "A step with noise on distilgpt2",
    "members, low_rank=1, generate() on 135M x 8": "Eight members generating text",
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


def _main_rows(results: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    """Returns each headline's label, zogx's entry, and its first peer's name and entry.

    If no headline was run, it returns those of every case that has a peer.
    """
    by_name = {result["name"]: list(result["contenders"].items()) for result in results}
    names = [name for name in HEADLINES if name in by_name] or list(by_name)
    return [
        (HEADLINES.get(name, name), by_name[name][0][1], *by_name[name][1])
        for name in names
        if len(by_name[name]) > 1
    ]


def summary(results: list[dict[str, Any]]) -> str:
    """Returns one table of zogx against its peers, in Markdown."""

    def timing(entry: dict[str, Any]) -> str:
        return problem(entry).partition(":")[0] or _duration(entry["seconds"]["median"])

    rows = [["Work", OURS, "Peer", "Its time", "Its time over zogx's"]]
    for label, ours, peer, entry in _main_rows(results):
        ratio = f"{entry['ratio']['median']:.3g}" if "ratio" in entry else ""
        rows.append([label, timing(ours), peer, timing(entry), ratio])
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def save(results: list[dict[str, Any]], title: str, path: Path) -> None:
    """Atomically: a run that is killed leaves the cases that it finished."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"title": title, "cases": results}, indent=1))
    partial.replace(path)


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(f"{label}: {peer}", entry) for label, _, peer, entry in _main_rows(results)]
    rows = [row for row in reversed(rows) if "ratio" in row[1]][-len(HEADLINES) :]
    figure = Figure(figsize=(9, 1.6 + 0.26 * len(rows)), layout="constrained")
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
