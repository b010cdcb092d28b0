"""`zogx finetune` against evaluation of the same rows: the peak memory, and the time of a step."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import zogx
from bench.harness import resident
from bench.results.language import GPT2, SMOL
from zogx.cli import main as command
from zogx.language import task
from zogx.language.encoding import UNSCORED
from zogx.language.losses import Scorer, with_fewer_targets
from zogx.language.settings import Settings

WORDS = "the a red old cat dog sees finds near under tree house river and then".split()  # noqa: SIM905
# The model, the rows of a batch, and the tokens of a prompt and of its completion or label.
CASES = (
    (GPT2, 16, 14, 0),
    (SMOL, 16, 14, 0),
    (GPT2, 16, 16, 16),
    (GPT2, 2, 512, 511),
    (SMOL, 1, 512, 511),
)
STEPS_OF_A_RUN, TIMED_STEPS = 500, 2


def train(settings: Settings) -> dict[str, float]:
    flags = [f"--{name}={getattr(settings, name)}" for name in ("model", "data", "batch")]
    if command(["finetune", *flags, "--steps=2", f"--out={settings.data}.out", "--device=cpu"]):
        raise RuntimeError("zogx finetune failed")
    return {"MB to train": resident("VmHWM") / 1e6}


def evaluate(settings: Settings) -> dict[str, float]:
    """The same rows, in batches of the same size, by the same loss."""
    job = task.load_task(settings)
    scorer = Scorer(job.model.weights(), job.choices)
    scorer.evaluate(job.training, settings.batch)
    return {"MB to evaluate": resident("VmHWM") / 1e6}


def timed(settings: Settings) -> dict[str, float]:
    """In turns: a forward pass, and a step as the command takes it. Step 0 checks the direction."""
    model = (job := task.load_task(settings)).model.weights()
    scorer, optimizer = Scorer(model, job.choices), zogx.optim.Guided(model)
    batch = scorer.collate(job.training[: settings.batch])
    fewer = with_fewer_targets(batch, optimizer.max_positions, 0)
    forward, steps = [], []
    for _ in range(1 + TIMED_STEPS):
        start = time.process_time()
        with torch.no_grad():
            scorer.loss(batch)
        forward.append(time.process_time() - start)
        optimizer.step(lambda: scorer.loss(fewer, for_guided=True), fewer["targets"] != UNSCORED)
        steps.append(time.process_time() - start - forward[-1])
    check, plain = (
        TIMED_STEPS * s / sum(forward[1:]) for s in (steps[0], sum(steps[1:]) / TIMED_STEPS)
    )
    share = (STEPS_OF_A_RUN // 100 + 1) / STEPS_OF_A_RUN
    return {"passes in a step": plain, "with the checks": plain + share * (check - plain)}


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    chooser = random.Random(seeds[0])

    def text(count: int) -> str:
        return "".join(" " + word for word in chooser.choices(WORDS, k=count))

    for model, batch, prompt, answer in CASES:
        rows = [
            {"prompt": text(prompt), "completion": text(answer)}
            if answer
            else {"text": text(prompt), "label": WORDS[i % 2]}
            for i in range(batch + batch // 8 + 1)
        ]
        found: dict[str, Any] = {"model": model, "batch": f"{batch} x {prompt + answer}"}
        with tempfile.TemporaryDirectory() as scratch:
            (data := Path(scratch, "data.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            for name in ("train", "evaluate", "timed"):
                frees = {} if name == "timed" else {"MALLOC_MMAP_THRESHOLD_": "131072"}
                arguments = [sys.executable, "-m", __name__, name, model, str(data), str(batch)]
                output = subprocess.check_output(arguments, env={**os.environ, **frees})
                found |= json.loads(output.splitlines()[-1])
        yield {**found, "ratio": found["MB to train"] / found["MB to evaluate"]}


if __name__ == "__main__":
    import zogx.language.finetune  # so that both peaks have the same libraries in them

    measure = {"train": train, "evaluate": evaluate, "timed": timed}[sys.argv[1]]
    print(json.dumps(measure(Settings(sys.argv[2], sys.argv[3], batch=int(sys.argv[4])))))
