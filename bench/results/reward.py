"""`zogx finetune --reward` on SmolLM2-135M: the reward on prompts that the run never saw."""

from __future__ import annotations

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

from bench.results.language import SMOL
from zogx.cli import main as command
from zogx.language import task

STEPS, FRESH, PAIRS = 40, 500, 90 * 89 // 2


def fresh_rows() -> list[dict[str, Any]]:
    """Their pairs of numbers are neither trained on nor used to choose the checkpoint."""

    def pair(row: dict[str, Any]) -> frozenset[str]:
        return frozenset((row["prompt"][4:6], row["prompt"][8:10]))

    used = set(map(pair, task.comparisons().rows))
    return [row for row in task.comparisons(PAIRS, seed=1).rows if pair(row) not in used][:FRESH]


def scores(name: str, rows: list[dict[str, Any]]) -> torch.Tensor:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = tokenizer([row["prompt"] for row in rows], return_tensors="pt")  # all of one length
    tokens = model.generate(**batch, max_new_tokens=4, do_sample=False)
    texts = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :])
    return torch.tensor(task.first_number_is_right(texts, [row["answer"] for row in rows]))


def run(seeds: list[int], scale: float) -> Iterator[dict[str, Any]]:
    rows, flags = fresh_rows(), [f"--seed={seeds[0]}", f"--steps={math.ceil(scale * STEPS)}"]
    flags.append("--device=cpu")
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        if command(["finetune", "--reward", f"--model={SMOL}", f"--out={out}", *flags]):
            raise RuntimeError("zogx finetune failed")
        minutes = (time.process_time() - start) / 60
        before, after = scores(SMOL, rows), scores(f"{out}/model", rows)
    error = (after - before).std().item() / math.sqrt(len(rows))
    means = {"before": before.mean().item(), "after": after.mean().item()}
    yield {"seed": seeds[0], **means, "standard error of the rise": error, "CPU minutes": minutes}
