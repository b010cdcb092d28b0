"""Fine-tuning: the accuracy or the loss on a test set, the CPU seconds and the peak memory."""

from __future__ import annotations

import contextlib
import io
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

from bench.harness import resident
from bench.peers import finetuning
from zogx.cli import main as command
from zogx.language import tables, task
from zogx.language.losses import Scorer
from zogx.language.settings import Settings
from zogx.language.task import Pretrained

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
PYTHIA, BERT = "EleutherAI/pythia-70m", "distilbert/distilbert-base-uncased"
UNRELATED = " ".join(topics["objects"].split())  # from Python's manual
Row = dict[str, Any]


class Data(NamedTuple):
    """To save time, training keeps the rows of up to `longest` tokens."""

    training: str
    test: str | int  # a file, or so many of the last rows
    template: str
    longest: int
    labels: str | None = None
    answer: str | None = None  # the column of a completion


class Case(NamedTuple):
    model: str
    data: Data
    steps: int
    passes: int | None  # for each peer; or else they take as many steps
    rates: Mapping[str, tuple[float, ...]] = {}
    lora: int | None = None


TREC = Data("trec/train.csv", "trec/test.csv", "{text} Type:", 14)
SST2 = Data("sst2/train.tsv", "sst2/dev.tsv", "{text} It was", 16, "terrible,great")
ALPACA = Data(
    "alpaca.json", 199, "Instruction: {instruction}\n{input}\nAnswer:", 110, None, "output"
)
CODE = Data("humaneval.jsonl", 44, "{prompt}", 256, None, "canonical_solution")
PROBE = {"probe": (0.0,)}
CASES = {
    "trec": Case(
        GPT2,
        TREC,
        400,
        500,
        {**PROBE, "last blocks": (1e-4, 3e-4), "LoRA": (1e-3, 3e-3), "MeZO": (2e-5,)},
    ),
    "smol": Case(SMOL, TREC, 240, 300, {**PROBE, "last blocks": (3e-4,), "LoRA": (1e-3,)}),
    "sst2": Case(GPT2, SST2, 240, 300, PROBE),
    "alpaca": Case(GPT2, ALPACA, 40, None, {"backpropagation": (5e-5, 1.5e-4)}),
    "smol-alpaca": Case(SMOL, ALPACA, 40, None, {"backpropagation": (1e-4, 3e-4)}),
    "lora": Case(GPT2, TREC, 240, 300, lora=8),
    "bert": Case(BERT, TREC, 240, 300, PROBE),
    "code": Case(PYTHIA, CODE, 25, None, {"backpropagation": (1e-6, 3e-6, 1e-5, 5e-5)}),
}


def prepared(case: Case, folder: Path, scratch: str) -> tuple[Settings, str]:
    """Writes the rows to train on, and returns the command's settings and the test file."""
    import transformers

    data, tokenizer = case.data, transformers.AutoTokenizer.from_pretrained(case.model)

    def short(rows: list[Row], name: str) -> str:
        with open(path := Path(scratch, name), "w", encoding="utf-8") as file:
            for row in rows:
                text, answer = data.template.format(**row), row.get(data.answer or "", "")
                if len(tokenizer.encode(text + answer, add_special_tokens=False)) <= data.longest:
                    space = " " * (not text[-1].isspace())
                    kept = {"prompt": text, "completion": space + answer} if data.answer else row
                    print(json.dumps(kept), file=file)
        return str(path)

    rows = tables.read(str(folder / data.training)).rows
    if isinstance(data.test, int):
        rows, test = rows[: -data.test], short(rows[-data.test :], "test.jsonl")
    else:
        test = str(folder / data.test)
    options: Row = {"batch": 4} if data.answer else {"template": data.template}
    options |= {"labels": data.labels, "lora": case.lora}
    return Settings(case.model, short(rows, "training.jsonl"), **options), test


def ours(settings: Settings, out: str) -> tuple[Any, Row]:
    """Runs the command itself, with no rate. Returns a function that loads its model."""
    import peft

    names = "model", "data", "template", "labels", "lora", "seed", "steps", "batch"
    flags = [f"--{k}={v}" for k in names if (v := getattr(settings, k)) is not None]
    if command(["finetune", *flags, f"--out={out}", "--device=cpu"]):
        raise RuntimeError("zogx finetune failed")
    metrics = json.loads(Path(out, "metrics.json").read_text())

    def load() -> Any:
        if settings.lora:
            return peft.AutoPeftModelForCausalLM.from_pretrained(f"{out}/model").merge_and_unload()
        return Pretrained(replace(settings, model=f"{out}/model")).weights()

    return load, {"passes": metrics["evaluations"], "held-out loss": metrics["after"]["loss"]}


@torch.no_grad()
def on_other_text(model: Any, tokenizer: Any) -> Row:
    tokens = torch.tensor([tokenizer.encode(UNRELATED)[:512]])
    start = tokenizer("The best way to spend a rainy afternoon is", return_tensors="pt")
    sample = model.generate(**start, max_new_tokens=20, do_sample=False, no_repeat_ngram_size=3)
    loss = model(tokens, labels=tokens).loss.item()
    return {"unrelated loss": loss, "sample": repr(tokenizer.decode(sample[0]))}


def attempt(who: str, rate: float, settings: Settings, test: str, out: str) -> Row:
    """The seconds and the peak are those of loading and training, without the test."""
    with contextlib.redirect_stdout(io.StringIO()):
        start, job = time.process_time(), task.load_task(settings)
        tested = task.load_task(replace(settings, eval_data=test))
        rows = tested.held_out + tested.test
        found: Row = {}
        if who == "zogx":
            load, found = ours(settings, out)
        else:
            model = job.model.weights()
        if who == "probe":
            found = finetuning.probe(model, job, rows, settings.batch)
        elif rate:
            finetuning.train(who, rate, model, job, settings)
            passes = round(settings.steps * finetuning.passes_for_a_step(who))
            held_out = Scorer(model, job.choices).evaluate(job.held_out, settings.batch)
            found = {"rate": rate, "passes": passes, "held-out loss": held_out["loss"]}
    found |= {"seconds": time.process_time() - start, "MB": resident("VmHWM") / 1e6}
    if who != "probe":
        model = load() if who == "zogx" else model.eval()
        found |= Scorer(model, job.choices).evaluate(rows, settings.batch)
        found |= {} if job.model.is_masked else on_other_text(model, job.model.encoder.tokenizer)
    return {"who": who, "seed": settings.seed, **found}


def in_a_process(*arguments: Any) -> Row:
    """So that each run has a peak of its own."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(attempt, arguments)


def run(seeds: list[int], scale: float) -> Iterator[Row]:
    """ZOGX_DATA is the folder with the data. ZOGX_RUNS may name cases and contenders, by commas."""
    if "ZOGX_DATA" not in os.environ:
        print("  skipped: set ZOGX_DATA, as docs/results.md explains")
        return
    import zogx.language.finetune  # noqa: F401  (once, for all processes)

    folder = Path(os.environ["ZOGX_DATA"])
    named = set(filter(None, os.environ.get("ZOGX_RUNS", "").split(",")))
    for title in [title for title in CASES if title in named] or CASES:
        case, contenders = CASES[title], named - set(CASES)
        with tempfile.TemporaryDirectory() as scratch:
            base, test = prepared(case, folder, scratch)
            runs = [("untrained", 0.0, seeds[0]), *(("zogx", 0.0, seed) for seed in seeds)]
            runs += [(who, rate, seeds[0]) for who, rates in case.rates.items() for rate in rates]
            for who, rate, seed in (run for run in runs if not contenders or run[0] in contenders):
                steps = case.steps
                if rate and case.passes:
                    steps = int(case.passes / finetuning.passes_for_a_step(who))
                settings = replace(base, seed=seed, steps=max(int(scale * steps), 1))
                yield {
                    "case": title,
                    **in_a_process(who, rate, settings, test, f"{scratch}/{seed}"),
                }
