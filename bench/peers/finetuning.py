"""What a user with little memory could do instead of `zogx finetune`, on its rows and its loss."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.peers.mezo import mezo
from zogx.language.layers import blocks_of
from zogx.language.losses import Scorer
from zogx.language.settings import Settings
from zogx.language.task import Task

SIGMA, RANK = 1e-3, 8
Prepare = Callable[[Any], None]


def _last_blocks(model: Any) -> None:
    blocks = blocks_of(model.requires_grad_(False))
    blocks[len(blocks) * 2 // 3 :].requires_grad_()


def _lora(model: Any) -> None:
    import peft

    transposed = type(model).__name__.startswith("GPT2")
    config = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", fan_in_fan_out=transposed
    )
    peft.inject_adapter_in_model(config, model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in blocks_of(model):
        block.training = True  # which turns checkpointing on, and no dropout


# Each with the forward passes that a step counts as. A backward pass costs two through its layers,
# or one if their weights are frozen.
BACKPROPAGATION: dict[str, tuple[Prepare, float]] = {
    "backpropagation": (lambda _: None, 3),
    "last blocks": (_last_blocks, 1 + 2 / 3),
    "LoRA": (_lora, 3),
}


def passes_for_a_step(name: str) -> float:
    return 2 if name == "MeZO" else BACKPROPAGATION[name][1]


def train(name: str, rate: float, model: Any, job: Task, settings: Settings) -> None:
    """Trains in place. AdamW has the command's schedule, and MeZO its own constant rate."""
    torch.manual_seed(settings.seed)
    scorer, chooser, steps = (
        Scorer(model, job.choices),
        random.Random(settings.seed),
        settings.steps,
    )
    batch: dict[str, Tensor] = {}
    if name == "MeZO":
        step = mezo(model, partial(scorer.loss, batch), rate, SIGMA)
    else:
        BACKPROPAGATION[name][0](model)
        params = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(params, rate, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, 2 - 2 * t / steps))

        def step() -> None:
            scorer.loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    for _ in range(steps):
        batch.update(scorer.collate(chooser.sample(job.training, settings.batch)))
        step()


@torch.no_grad()
def probe(model: Any, job: Task, test: list[Tensor], batch: int) -> dict[str, float]:
    """Logistic regression on the last hidden state, with the penalty that suits held-out rows."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scorer = Scorer(model, job.choices)

    def features(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        rows = sorted(rows, key=lambda row: row.shape[1])
        batches = (scorer.collate(rows[i : i + batch]) for i in range(0, len(rows), batch))
        states = torch.cat([scorer.forward(each, 0)[1] for each in batches])
        return states, torch.stack([row[1].max() for row in rows])

    training, held_out = features(job.training), features(job.held_out)
    fits = [
        make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000)).fit(*training)
        for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1)
    ]
    best = max(fits, key=lambda fit: fit.score(*held_out))
    return {"passes": -(-len(job.training) // batch), "accuracy": best.score(*features(test))}
