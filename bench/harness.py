"""Times contenders in turn, and weighs them. One that fails is recorded, and the rest go on."""

from __future__ import annotations

import contextlib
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
import traceback
from collections.abc import Callable, Iterator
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


def _allocated(config: Config) -> int:
    return torch.cuda.memory_allocated() if config.device.type == "cuda" else 0


class Shared:
    """What is built once for all contenders of consecutive cases, such as a large model."""

    def __init__(self, build: Callable[[Config], Any]) -> None:
        self._build, self._built = build, None
        self.gpu_bytes = 0  # counted in each contender's peak

    def get(self, config: Config) -> Any:
        if self._built is None:
            before = _allocated(config)
            self._built = self._build(config)
            self.gpu_bytes = _allocated(config) - before
        return self._built

    def release(self) -> None:
        self._built = None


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
    shared: Shared | None = None
    in_check: bool = False  # whether the GPU check runs it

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


@contextlib.contextmanager
def _recording_failure(entry: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        entry["missing"] = str(error)
    except Exception as error:
        traceback.print_exc()
        entry["failed"] = f"{type(error).__name__}: {error}".splitlines()[0]


def _start(case: Case, name: str, config: Config, entry: dict[str, Any]) -> tuple[Run, int]:
    """Returns a warm run, and how many of it fill a round. On a GPU, it also weighs the run."""
    on_gpu = config.device.type == "cuda"
    torch.manual_seed(0)
    if case.shared:
        case.shared.get(config)
    others = _allocated(config) - (case.shared.gpu_bytes if case.shared else 0)
    start = time.perf_counter()
    run = case.contenders[name](config)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    run()  # compiles, and touches its memory
    entry["first"] = time.perf_counter() - start
    seconds = _clock(run, 1, config.device)
    if on_gpu and case.weigh:
        entry["bytes"] = torch.cuda.max_memory_allocated() - others
    return run, math.ceil(0.01 * config.rounds / seconds)


def _time(case: Case, config: Config, results: dict[str, dict[str, Any]]) -> dict[str, list[float]]:
    """The seconds of each round, for the contenders that got through all of them."""
    runs = {}
    for name in case.contenders:
        with _recording_failure(results[name]):
            runs[name] = _start(case, name, config, results[name])

    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(case.rounds or config.rounds):  # in turn, so a slow spell hits all alike
        for name in list(times):
            with _recording_failure(results[name]):
                times[name].append(_clock(*runs[name], config.device))
            if problem(results[name]):
                del times[name], runs[name]
    return times


def problem(entry: dict[str, Any]) -> str:
    """Why a contender has no result, or nothing if it has one."""
    return next((f"{kind}: {entry[kind]}" for kind in ("missing", "failed") if kind in entry), "")


@contextlib.contextmanager
def _on_threads(count: int, pinned: bool) -> Iterator[None]:
    """JAX has no setting for its threads, so a case on one thread keeps them all to one core."""

    def allow(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task") if pinned else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0)
    torch.set_num_threads(count)
    allow({max(cores)})
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        allow(cores)


def measure(case: Case, config: Config) -> dict[str, Any]:
    results: dict[str, dict[str, Any]] = {name: {} for name in case.contenders}
    with _on_threads(case.threads or torch.get_num_threads(), pinned=case.threads == 1):
        times = _time(case, config, results)

    # Another process would have to build again what is shared.
    weighs_apart = config.device.type == "cpu" and sys.platform == "linux" and not case.shared
    for name, seconds in times.items():
        results[name]["seconds"] = _summary(seconds)
        if name != OURS and OURS in times:
            results[name]["ratio"] = _summary([a / b for a, b in zip(seconds, times[OURS])])
            results[name]["target"] = case.targets.get(name)
        if case.weigh and weighs_apart:
            with _recording_failure(results[name]):
                results[name]["bytes"] = _weigh_apart(case, name, config)
    return {"name": case.name, "moved": case.moved * config.scale, "contenders": results}


def free_memory() -> None:
    gc.collect()
    with contextlib.suppress(RuntimeError):  # a broken context, which the next case reports
        torch.cuda.empty_cache()


def _weigh_apart(case: Case, name: str, config: Config) -> int:
    command = [sys.executable, "-m", "bench", "--weigh", case.name, name]
    command += [
        "--scale",
        str(config.scale),
        "--threads",
        str(case.threads or torch.get_num_threads()),
    ]
    # With a fixed threshold, glibc gives large blocks back when they are freed.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"}
    return int(subprocess.check_output(command, env=environment, text=True).split()[-1])


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def trim() -> None:
    """Gives freed memory back to the system."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


def weigh(setup: Setup, config: Config) -> int:
    """The peak of a run, with all that its setup holds, beyond the code that a tiny run loads."""
    setup(dataclasses.replace(config, scale=config.scale / 1000))()
    trim()
    before = resident("VmRSS")
    run = setup(config)
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    run()
    run()
    return resident("VmHWM") - before
