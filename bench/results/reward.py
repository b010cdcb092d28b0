"""Rewards on SmolLM2-135M-Instruct in bf16: `zogx finetune --reward` beside TRL's GRPO."""

from __future__ import annotations

import contextlib
import io
import json
import math
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from bench.harness import resident
from bench.peers import grpo
from bench.results import reward_tasks
from bench.results.language import UNRELATED
from bench.results.reward_tasks import TASKS, begins_with_answer, rows_of
from zogx.cli import main as command

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 100
EARLY_STEPS = 10, 20, 40
Row = dict[str, Any]


def load(name: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()


@torch.no_grad()
def measure(model: Any, base: str, task: str, rows: list[Any] | None = None) -> Row:
    """Returns the greedy reward on fresh rows, and a token's KL from the base on other text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    rows = rows or rows_of(task, tokenizer)[1]
    batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    options = {"max_new_tokens": TASKS[task].new_tokens, "do_sample": False, "use_cache": True}
    tokens = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    reward = statistics.fmean(begins_with_answer(texts, [row["answer"] for row in rows]))
    text = torch.tensor([tokenizer.encode(UNRELATED)[:512]])
    before, after = (one(text).logits[0].float().log_softmax(1) for one in (load(base), model))
    return {"reward": reward, "KL": (before.exp() * (before - after)).sum(1).mean().item()}


def _after(cls: type, name: str, watch: Callable[..., Any]) -> None:
    """Calls `watch` with the result and the arguments of a method, for the rest of the process."""
    plain = getattr(cls, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        watch(result := plain(*args, **kwargs), *args, **kwargs)
        return result

    setattr(cls, name, method)


def ours(base: str, task: str, rows: list[Any], out: str, seed: int, steps: int) -> dict[Path, int]:
    """Runs the command. Returns its best model at a few early evaluations, and at the end.

    Each comes with the number of sequences that the command had generated or scored by then.
    """
    from zogx.language import generation, run_folder, scoring

    data, best = Path(out, "rows.jsonl"), Path(out, "run/model")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    counts: list[int] = []
    models = {}

    def keep(_: Any, progress: Any, point: Row, model: Any) -> None:
        if point["step"] in EARLY_STEPS:
            copy = shutil.copytree(best, Path(out, str(point["step"])), copy_function=os.link)
            models[copy] = sum(counts)

    _after(generation.Generator, "batch", lambda done, *_, **__: counts.append(len(done)))
    _after(scoring.Scorer, "tokens", lambda _, __, batch: counts.append(len(batch["input_ids"])))
    _after(run_folder.Progress, "add", keep)
    flags = [f"--model={base}", f"--data={data}", "--template={prompt}", f"--out={out}/run"]
    flags += [f"--reward={reward_tasks.__file__}:begins_with_answer", f"--steps={steps}"]
    flags += [f"--max-new-tokens={TASKS[task].new_tokens}", f"--seed={seed}"]
    if command(["finetune", *flags, "--bf16", "--device=cpu"]):
        raise RuntimeError("zogx finetune failed")
    return {**models, best: sum(counts)}


def attempt(who: str, base: str, task: str, seed: int, scale: float) -> Row:
    """The seconds and the peak are those of loading and training, without the test."""
    import transformers

    transformers.logging.disable_progress_bar()
    rows = rows_of(task, transformers.AutoTokenizer.from_pretrained(base))[0]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        start, folders, sequences = time.process_time(), {}, 0
        if who == "zogx":
            folders = ours(base, task, rows, out, seed, math.ceil(scale * STEPS))
        elif who == "untrained":
            model = load(base)
        else:
            steps, longest = math.ceil(scale * grpo.STEPS), TASKS[task].new_tokens
            options = {"seed": seed, "max_completion_length": longest}
            model = grpo.train(who, load(base), rows, begins_with_answer, out, steps, **options)
            sequences = steps * grpo.PROMPTS * grpo.SAMPLES
        costs = {"seconds": time.process_time() - start, "MB": resident("VmHWM") / 1e6}
        models = ((load(str(folder)), count) for folder, count in folders.items())
        curve = [
            {**measure(trained, base, task), "sequences": count}
            for trained, count in (models if folders else [(model, sequences)])
        ]
    return {"task": task, "who": who, "seed": seed, **curve[-1], **costs, "curve": curve}


def run(seeds: list[int], scale: float) -> Iterator[Row]:
    """ZOGX_RUNS may name tasks and contenders, by semicolons. ZOGX_MODEL names another model."""
    named = os.environ.get("ZOGX_RUNS", "").split(";")
    base, everyone = os.environ.get("ZOGX_MODEL", MODEL), ["untrained", "zogx", *grpo.RATES]
    for task in [task for task in TASKS if task in named] or TASKS:
        for who in [who for who in everyone if who in named] or everyone:
            for seed in seeds[: 1 if who == "untrained" else None]:
                with multiprocessing.get_context("fork").Pool(1) as pool:  # for a peak of its own
                    yield pool.apply(attempt, (who, base, task, seed, scale))
