"""The peak memory of `zogx finetune` on distilgpt2, and of a process that only evaluates."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.harness import resident
from zogx._cli.finetune import task
from zogx._cli.finetune.scoring import Scorer
from zogx._cli.finetune.settings import Settings
from zogx._cli.main import main as command

WORDS = "the a red old cat dog sees finds near under tree house river and then".split()  # noqa: SIM905


def train(data: str) -> None:
    if command(["finetune", f"--data={data}", "--steps=5", f"--out={data}.out", "--device=cpu"]):
        raise RuntimeError("zogx finetune failed")


def evaluate(data: str) -> None:
    """The same rows, in batches of the same size, by the same loss."""
    job = task.load(settings := Settings(data=data))
    scorer = Scorer(task.models(settings, False, torch.device("cpu"))[1])
    scorer.evaluate(job.training + job.held_out, settings.batch)


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    chooser, peaks = random.Random(seeds[0]), {}
    parts = {"prompt": 16, "completion": 16}
    rows = ({k: " ".join(chooser.choices(WORDS, k=n)) for k, n in parts.items()} for _ in range(40))
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "data.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        for name in ("train", "evaluate"):
            output = subprocess.check_output(
                [sys.executable, "-m", __name__, name, data],
                env={**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"},  # freed blocks go back
            )
            peaks[f"MB to {name}"] = int(output.split()[-1]) / 1e6
    yield {**peaks, "ratio": peaks["MB to train"] / peaks["MB to evaluate"]}


if __name__ == "__main__":
    {"train": train, "evaluate": evaluate}[sys.argv[1]](sys.argv[2])
    print(resident("VmHWM"))
