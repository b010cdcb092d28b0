"""Times contenders in turn, and weighs each in a process of its own."""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

OURS = "zogx"


@dataclasses.dataclass(frozen=True)
class Config:
    device: torch.device
    scale: float  # multiplies the sizes
    rounds: int

    def size(self, count: int) -> int:
        return max(round(count * self.scale), 1)


Run = Callable[[], Any]
Setup = Callable[[Config], Run]  # raises ImportError if its peer is not installed


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Setup
    peers: dict[str, Setup]
    targets: dict[str, float] = dataclasses.field(default_factory=dict)  # peer's time over ours
    moved: int = 0  # bytes that ours must read and write, at scale 1
    weigh: bool = False
    threads: int | None = None
    rounds: int | None = None  # for a case so slow that the usual number would take too long

    @property
    def contenders(self) -> dict[str, Setup]:
        return {OURS: self.ours, **self.peers}


def _clock(run: Run, repeats: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def _summary(values: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": median, "low": low, "high": high}


def measure(case: Case, config: Config) -> dict[str, Any]:
    results: dict[str, dict[str, Any]] = {name: {} for name in case.contenders}
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads or threads)
    runs = {}
    for name, setup in case.contenders.items():
        try:
            torch.manual_seed(0)
            run = setup(config)
        except ImportError as error:
            results[name]["missing"] = str(error)
            continue
        run()  # compiles, and touches its memory
        runs[name] = run, math.ceil(0.01 * config.rounds / _clock(run, 1, config.device))

    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(case.rounds or config.rounds):  # in turn, so a slow spell hits all alike
        for name, (run, repeats) in runs.items():
            times[name].append(_clock(run, repeats, config.device))
    torch.set_num_threads(threads)
    runs.clear()

    for name, seconds in times.items():
        results[name]["seconds"] = _summary(seconds)
        if name != OURS and OURS in times:
            results[name]["ratio"] = _summary([a / b for a, b in zip(seconds, times[OURS])])
            results[name]["target"] = case.targets.get(name)
        if case.weigh and sys.platform == "linux":
            results[name]["bytes"] = _weigh_apart(case, name, config)
    return {"name": case.name, "moved": case.moved * config.scale, "contenders": results}


def _weigh_apart(case: Case, name: str, config: Config) -> int:
    command = [sys.executable, "-m", "bench", "--weigh", case.name, name]
    command += ["--device", str(config.device), "--scale", str(config.scale)]
    command += ["--threads", str(torch.get_num_threads())]
    # With a fixed threshold, glibc gives large blocks back when they are freed.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"}
    return int(subprocess.check_output(command, env=environment, text=True).split()[-1])


def _resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def weigh(setup: Setup, config: Config) -> int:
    """The peak of a run, with all that its setup holds, beyond the code that a tiny run loads."""
    setup(dataclasses.replace(config, scale=config.scale / 1000))()
    gc.collect()
    on_gpu = config.device.type == "cuda"
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
    trim(0)
    before = torch.cuda.memory_allocated() if on_gpu else _resident("VmRSS")
    run = setup(config)
    gc.collect()
    trim(0)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    run()
    run()
    return (torch.cuda.max_memory_allocated() if on_gpu else _resident("VmHWM")) - before
