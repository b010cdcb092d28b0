"""Measures zogx against its peers. Prints each case and a summary, and writes JSON and a plot."""

from __future__ import annotations

import argparse
import os
import platform
import re
import sys
from pathlib import Path

import torch

from bench import (
    evolution,
    harness,
    jax_simulators,
    kernels,
    language,
    layers,
    llama,
    members,
    physics,
    report,
    rewards,
    rollout_interfaces,
    rollouts,
    small_models,
    updates,
    zero_order,
)
from zogx.kernels import library

SUBJECTS = (
    kernels,
    updates,
    zero_order,
    layers,
    evolution,
    rollouts,
    rollout_interfaces,
    jax_simulators,
    physics,
    members,
    small_models,
    language,
    llama,
    rewards,
)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {library.instruction_set()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--quick", action="store_true", help="small sizes, few rounds, no targets")
    parser.add_argument("--headlines", action="store_true", help="only the summary's cases")
    parser.add_argument("--check", action="store_true", help="the GPU check's cases, on any device")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scale", type=float, help="multiplies the sizes")
    parser.add_argument("--out", type=Path, default="out", help="the folder for JSON and the plot")
    parser.add_argument("--weigh", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU
    torch.set_num_threads(args.threads)
    scale = args.scale or (1 / 64 if args.quick else 1)
    config = harness.Config(args.device, scale, rounds=3 if args.quick else 9)
    gpu = args.check or args.device.type == "cuda"
    cases = {case.name: case for subject in SUBJECTS for case in subject.cases(gpu)}
    if args.check:
        cases = {name: case for name, case in cases.items() if case.in_check}
    if args.headlines:
        cases = {name: case for name, case in cases.items() if name in report.HEADLINES}
    if args.weigh:
        print(harness.weigh(cases[args.weigh[0]].contenders[args.weigh[1]], config))
        return
    chosen = [case for name, case in cases.items() if re.search(args.filter, name)]
    if not chosen:
        parser.error(f"no case matches {args.filter!r}; they are:\n" + "\n".join(cases))

    title = f"{hardware(args.device)}; torch {torch.__version__}"
    title += "" if scale == 1 else f"; sizes times {scale:g}"
    print(title, flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    for case, following in zip(chosen, [*chosen[1:], None]):
        if scale != 1:
            case.targets.clear()  # they hold for the sizes in the names
        results.append(harness.measure(case, config))
        print(report.table(results[-1]), flush=True)
        report.save(results, title, args.out / "bench.json")
        if case.shared and not (following and following.shared is case.shared):
            case.shared.release()
        harness.free_memory()

    try:
        report.plot(results, title, args.out / "bench.png")
    except ImportError:
        print("there is no plot, since matplotlib is missing")
    print(f"written to {args.out}")
    if not args.check:  # the GPU check writes a summary of its own
        print(f"\n{report.summary(results)}")
    if failed := [r["name"] for r in results if harness.problem(r["contenders"][harness.OURS])]:
        sys.exit(f"zogx failed in: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
