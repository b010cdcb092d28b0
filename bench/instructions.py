"""Counts all the instructions that zogx's CUDA kernels execute, with Nsight Compute.

One process runs every workload once, each inside an NVTX range. All of zogx's kernels in a range
count, whatever their names and number. A warp's instruction counts for each of its 32 lanes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench import kernels, updates
from bench.harness import Config, Setup

ELEMENTS, LANES = 2**26, 32
INSTRUCTIONS = "smsp__inst_executed.sum"
REGISTERS = "launch__registers_per_thread"
NANOSECONDS = "gpu__time_duration.sum"
METRICS = INSTRUCTIONS, REGISTERS, NANOSECONDS
NCU_OPTIONS = (
    *("--clock-control", "none", "--csv", "--print-units", "base"),
    *("--nvtx", "--print-nvtx-rename", "kernel"),
    # ncu shortens demangled names, and may drop the namespace.
    *("--kernel-name-base", "mangled", "--kernel-name", "regex:zogx"),
    *("--metrics", ",".join(METRICS)),
)
NO_COUNTERS = re.compile("ERR_NVGPUCTRPERM|Failed to initialize the profiler")

Counts = dict[int, dict[str, list[float]]]  # by workload and metric, a value for each launch


class Workload(NamedTuple):
    name: str
    setup: Setup
    units: int  # elements, times samples or directions
    target: float | None = None  # instructions for each unit, at most


def workloads() -> Iterator[Workload]:
    for distribution in ("normal", "rademacher"):
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            perturb = partial(kernels.perturb, distribution=distribution)
            setup = kernels.on_pair(perturb, ELEMENTS, dtype)
            yield Workload(f"perturb, {distribution}, {label}", setup, ELEMENTS)
    for distribution, target in (("normal", 60), ("rademacher", 35)):
        setup = updates.sgd_tell(distribution, ELEMENTS, torch.bfloat16)
        yield Workload(f"SGD update, {distribution}, bf16", setup, ELEMENTS, target)
    for distribution, samples, most in (("normal", 16, None), ("rademacher", 64, 5)):
        setup = kernels.accumulate_case(distribution, samples, ELEMENTS, "", 0).ours
        yield Workload(f"sums, {distribution}, {samples} samples", setup, ELEMENTS * samples, most)
    name = f"low-rank update, {updates.DIRECTIONS} directions"
    yield Workload(name, updates.low_rank_tell(), updates.SIDE**2 * updates.DIRECTIONS, 3)


def run_workloads(config: Config) -> None:
    for number, workload in enumerate(workloads()):
        run = workload.setup(config)
        on_gpu = config.device.type == "cuda"
        with torch.cuda.nvtx.range(f"workload_{number}_") if on_gpu else contextlib.nullcontext():
            run()
        if on_gpu:
            torch.cuda.synchronize()


def parse(output: str) -> Counts:
    """ncu prints a row for each launch and metric. Its columns vary, so they are not counted."""
    counts: Counts = defaultdict(lambda: defaultdict(list))
    metric_unit_value = rf'"({"|".join(map(re.escape, METRICS))})","[^"]*","([\d,.]+)"'
    for line in output.splitlines():
        workload, cells = re.search(r"workload_(\d+)_", line), re.search(metric_unit_value, line)
        if workload and cells:
            counts[int(workload[1])][cells[1]].append(float(cells[2].replace(",", "")))
    return counts


def report(counts: Counts, scale: float) -> bool:
    """Prints the table, and returns whether every workload was counted."""
    print("instructions for each element, and each sample or direction")
    complete = True
    for number, (name, _, units, target) in enumerate(workloads()):
        launches = counts.get(number, {})
        if not all(metric in launches for metric in METRICS):
            print(f"  {name:<34} ncu did not count it")
            complete = False
            continue
        each = sum(launches[INSTRUCTIONS]) * LANES / (units * scale)
        notes = [
            f"launches {len(launches[INSTRUCTIONS])}",
            f"registers {max(launches[REGISTERS]):.0f}",
            f"{sum(launches[NANOSECONDS]) / 1e3:.0f} us",
        ]
        if target and scale == 1:
            notes.append(f"target {target:g} {'met' if each <= target else 'MISSED'}")
        print(f"  {name:<34}{each:7.2f}  {', '.join(notes)}")
    return complete


def count(ncu: str, config: Config) -> bool:
    """Returns False if counting failed, where the machine does allow it."""
    command = [ncu, *NCU_OPTIONS, sys.executable, "-m", "bench.instructions", "--bare"]
    command += ["--device", str(config.device), "--scale", str(config.scale)]
    output, environment = "", {**os.environ, "LC_ALL": "C"}  # the locale decides the decimal mark
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            output += line
    if NO_COUNTERS.search(output):
        print("nothing was counted: ncu may not read this GPU's counters")
        return True
    return report(parse(output), config.scale) and process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.instructions", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--bare", action="store_true", help="only run the workloads")
    args = parser.parse_args()

    config = Config(args.device, args.scale, rounds=1)
    if args.bare or args.device.type != "cuda":
        run_workloads(config)
        print(f"the workloads ran on {args.device}")
    elif (ncu := shutil.which("ncu")) is None:
        print("nothing was counted: ncu is not on the PATH")
    elif not count(ncu, config):
        sys.exit("counting failed")


if __name__ == "__main__":
    main()
