"""Fine-tuning with equal forward passes, in batches of 16: the accuracy on the test set."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import zogx
from bench.peers.mezo import mezo
from zogx._cli.finetune import tables, task
from zogx._cli.finetune.encoding import collate
from zogx._cli.finetune.scoring import Scorer
from zogx._cli.finetune.settings import Settings
from zogx._cli.main import main as command

CPU, SIGMA, BATCH = torch.device("cpu"), 1e-3, 16
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
Curve = list[dict[str, float]]


class Data(NamedTuple):
    training: str
    test: str
    template: str
    labels: str | None
    longest: int  # training keeps the prompts of up to so many tokens, to save time


class Case(NamedTuple):
    model: str
    data: Data
    passes: int
    overhead: int  # what zogx takes of them to calibrate, and to balance the labels
    rates: dict[str, tuple[float, ...]]
    lora: int | None = None
    seeds: int = 1


TREC = Data("trec/train.csv", "trec/test.csv", "{text} Type:", None, 14)
SST2 = Data("sst2/train.tsv", "sst2/dev.tsv", "{text} It was", "terrible,great", 16)
BACKPROPAGATION = {"backpropagation": (5e-5,)}
CASES = {
    "trec": Case(
        GPT2,
        TREC,
        1000,
        117,
        {"MeZO": (2e-5, 6e-5), "FZOO": (3e-3, 8e-3), **BACKPROPAGATION},
        seeds=2,
    ),
    "sst2": Case(GPT2, SST2, 1000, 117, {"MeZO": (2e-6, 1e-5), **BACKPROPAGATION}),
    "lora": Case(GPT2, TREC, 1000, 53, {"MeZO": (3e-4, 1e-3, 3e-3)}, lora=8),
    "smol": Case(SMOL, TREC, 500, 102, {"MeZO": (2e-5, 5e-5)}),
}


def prepared(case: Case, folder: Path, scratch: str) -> Settings:
    """Writes the short training rows to a file."""
    import transformers

    table, data = tables.read(str(folder / case.data.training)), case.data
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    with open(path := Path(scratch, "short.csv"), "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, table.columns)
        writer.writeheader()
        for row in table.rows:
            if len(tokenizer.encode(data.template.format(**row))) <= data.longest:
                writer.writerow(row)
    return Settings(
        case.model, str(path), template=data.template, labels=data.labels, lora=case.lora
    )


def ours(settings: Settings, steps: int, out: str) -> tuple[Any, Curve, int]:
    """The command itself, with no rate and no sigma."""
    import peft
    import transformers

    names = "model", "data", "template", "labels", "lora", "seed"
    flags = [f"--{k}={v}" for k in names if (v := getattr(settings, k)) is not None]
    if command(["finetune", *flags, f"--steps={steps}", f"--out={out}", "--device=cpu"]):
        raise RuntimeError("zogx finetune failed")
    metrics = json.loads(Path(out, "metrics.json").read_text())
    if settings.lora:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(f"{out}/model").merge_and_unload()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{out}/model")
    return model, metrics["curve"], metrics["evaluations"]


def peer(name: str, rate: float, settings: Settings, passes: int) -> tuple[Any, Curve, int]:
    """With the command's rows and schedule, and its choice of the best of ten checkpoints.

    MeZO and FZOO are settings of zogx's SGD here, which saves time and changes no formula.
    """
    job = task.load(settings)
    _, model = task.models(settings, False, CPU)
    scorer, params = Scorer(model, job.choices), [p for p in model.parameters() if p.requires_grad]
    shared: dict[str, Any] = {"sigma": SIGMA, "seed": settings.seed, "memory": "inference"}
    optimizer: torch.optim.Optimizer
    if name == "MeZO":
        optimizer, cost = zogx.optim.SGD(params, rate, **shared), 2
    elif name == "FZOO":
        shared |= {"method": "forward", "distribution": "rademacher", "shaping": "std"}
        optimizer, cost = zogx.optim.SGD(params, rate * SIGMA, num_samples=8, **shared), 9
    else:  # a backward pass costs two forward passes
        optimizer, cost = torch.optim.AdamW(params, rate, fused=True), 3
    steps, chooser = max(passes // cost, 1), random.Random(settings.seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 2 - 2 * t / steps))
    curve: Curve = []
    for step in range(steps + 1):
        if step % -(-steps // 10) == 0 or step == steps:
            point = {"evaluations": step * cost, **scorer.evaluate(job.held_out, BATCH)}
            if all(point["loss"] < earlier["loss"] for earlier in curve):
                best = [param.detach().clone() for param in params]
            curve.append(point)
        if step < steps:
            loss = partial(scorer.loss, collate(chooser.sample(job.training, BATCH)))
            if name in BACKPROPAGATION:
                optimizer.zero_grad()
                loss().backward()
            optimizer.step(None if name in BACKPROPAGATION else loss)
            schedule.step()
    for param, value in zip(params, best):
        param.detach().copy_(value)
    return model, curve, steps * cost


def attempt(
    train: Callable[[], tuple[Any, Curve, int]], settings: Settings, test: Path
) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        model, curve, passes = train()
        job = task.load(replace(settings, eval_data=str(test)))
    found = Scorer(model, job.choices).evaluate(job.held_out, BATCH)
    best = min(curve, key=lambda point: point["loss"])
    points = [(point["evaluations"], point["loss"], point["accuracy"]) for point in curve]
    held_out = {f"held-out {name}": best[name] for name in ("loss", "accuracy")}
    return {"passes": passes, **found, **held_out, "curve": points}


def seconds_for_a_pass(settings: Settings, rounds: int = 10) -> dict[str, float]:
    """In turns, on the same batches: half of a step of zogx's, and of a real MeZO step."""
    with contextlib.redirect_stdout(io.StringIO()):
        job = task.load(settings)
    _, model = task.models(settings, False, CPU)
    scorer = Scorer(model, job.choices)
    batch: dict[str, torch.Tensor] = {}
    trained = torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    closure = partial(scorer.loss, batch)
    options: dict[str, Any] = {"sigma": SIGMA, "memory": "inference", "distribution": "rademacher"}
    own = partial(zogx.optim.SGD(trained.parameters(), 1e-9, **options).step, closure)
    steps: dict[str, Callable[[], Any]] = {"zogx": own, "MeZO": mezo(trained, closure, 1e-9, SIGMA)}
    seconds: dict[str, float] = {}
    for turn in range(rounds + 1):
        batch.update(collate(random.Random(turn).sample(job.training, BATCH)))
        for name, step in steps.items():
            start = time.process_time()
            step()
            spent = (time.process_time() - start) / (2 * rounds)
            seconds[name] = seconds[name] + spent if turn else 0.0  # the first turn warms up
    return {f"{name}'s seconds for a pass": value for name, value in seconds.items()}


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    """ZOGX_DATA is the folder with trec/ and sst2/. ZOGX_RUNS may name cases and contenders."""
    if "ZOGX_DATA" not in os.environ:
        print("  skipped: set ZOGX_DATA, as docs/results.md explains")
        return
    folder, named = Path(os.environ["ZOGX_DATA"]), set(os.environ.get("ZOGX_RUNS", "").split())
    contenders = named - set(CASES) or {"zogx", "time", *CASES["trec"].rates}
    for title in [title for title in CASES if title in named] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            for row in _runs(CASES[title], contenders, folder, scratch, seeds, scale):
                yield {"case": title, **row}


def _runs(
    case: Case, contenders: set[str], folder: Path, scratch: str, seeds: list[int], scale: float
) -> Iterator[dict[str, Any]]:
    base, test = prepared(case, folder, scratch), folder / case.data.test
    passes, each = int(scale * case.passes), [replace(base, seed=s) for s in seeds[: case.seeds]]
    if "time" in contenders:
        yield seconds_for_a_pass(base)
    for settings in each if "zogx" in contenders else ():
        steps = max((passes - case.overhead) // 2, 1)
        train = partial(ours, settings, steps, f"{scratch}/{settings.seed}")
        yield {"who": "zogx", "seed": settings.seed, **attempt(train, settings, test)}
    for name in filter(contenders.__contains__, case.rates):
        rates = case.rates[name]
        for settings in each[:1] if name in BACKPROPAGATION else each:
            losses = {}
            for rate in rates:
                found = attempt(partial(peer, name, rate, settings, passes), settings, test)
                losses[rate] = found["held-out loss"]
                yield {"who": name, "rate": rate, "seed": settings.seed, **found}
            rates = (min(losses, key=losses.__getitem__),)  # the first seed chooses the rate
