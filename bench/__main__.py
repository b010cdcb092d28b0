"""Measures zogx against its peers. Prints a table, and writes JSON and a plot."""

from __future__ import annotations

import argparse
import json
import platform
import re
from pathlib import Path

import torch

from bench import evolution, flat, harness, kernels, language, report, zero_order
from zogx import _native

SUBJECTS = (kernels, zero_order, flat, evolution, language)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {_native.library.instruction_set()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--quick", action="store_true", help="small sizes, few rounds, no targets")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scale", type=float, help="multiplies the sizes")
    parser.add_argument("--out", type=Path, default="out", help="the folder for JSON and the plot")
    parser.add_argument("--weigh", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    scale = args.scale or (1 / 64 if args.quick else 1)
    config = harness.Config(args.device, scale, rounds=3 if args.quick else 9)
    cases = {case.name: case for subject in SUBJECTS for case in subject.cases(args.device)}
    if args.weigh:
        print(harness.weigh(cases[args.weigh[0]].contenders[args.weigh[1]], config))
        return
    chosen = [case for name, case in cases.items() if re.search(args.filter, name)]
    if not chosen:
        parser.error(f"no case matches {args.filter!r}; they are:\n" + "\n".join(cases))

    title = f"{hardware(args.device)}; torch {torch.__version__}"
    title += "" if scale == 1 else f"; sizes times {scale:g}"
    print(title, flush=True)
    results = []
    for case in chosen:
        if scale != 1:
            case.targets.clear()  # they hold for the sizes in the names
        results.append(harness.measure(case, config))
        print(report.table(results[-1]), flush=True)

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "bench.json").write_text(json.dumps({"title": title, "cases": results}, indent=1))
    try:
        report.plot(results, title, args.out / "bench.png")
    except ImportError:
        print("there is no plot, since matplotlib is missing")
    print(f"written to {args.out}")


if __name__ == "__main__":
    main()
