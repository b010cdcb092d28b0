"""Measures what zogx and its peers reach. Prints every run, and writes them as JSON."""

from __future__ import annotations

import argparse
import json
import logging
import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # for NumPy too, so that CPU time is not spent on waiting

import torch

from bench.results import (
    bbob,
    convergence,
    curves,
    language,
    memory,
    paths,
    ppo,
    reward,
    rotated,
    rows,
    search,
    tuning,
)

SUBJECTS = {
    subject.__name__.rpartition(".")[2]: subject
    for subject in (
        rows,
        paths,
        convergence,
        rotated,
        bbob,
        search,
        tuning,
        ppo,
        language,
        reward,
        memory,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.results", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the budgets")
    parser.add_argument("--out", type=Path, default="out", help="the folder for JSON")
    args = parser.parse_args()

    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        print(SUBJECTS[name].__doc__, flush=True)
        found = []
        for row in SUBJECTS[name].run(args.seeds, args.scale):
            shown = ((k, v) for k, v in row.items() if k != "curve")
            cells = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in shown)
            print(" ", ", ".join(cells), flush=True)
            found.append(row)
            (args.out / f"results-{name}.json").write_text(json.dumps(found, indent=1))
        if name in curves.PLOTS:
            curves.PLOTS[name](found).savefig(args.out / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
