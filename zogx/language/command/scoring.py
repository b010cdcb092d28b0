"""A language model's loss, from the logits of the scored positions alone."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zogx.cli import runs
from zogx.language.command.batches import collate
from zogx.language.command.labels import Choices

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 64}


class Scorer:
    """`model` is transformers' own. PEFT's adapters are inside of it."""

    def __init__(
        self, model: Any, choices: Choices | None = None, longest: int | None = None
    ) -> None:
        self._longest = longest or 0
        self.model, self._choices, self.head = model, choices, model.get_output_embeddings()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        # Some models scale or cap what the head gives. Those get all scored positions at once.
        probe = collate([torch.arange(8).repeat(2, 1)])
        with torch.no_grad():
            logits, hidden = self.forward(self._on_device(probe), None)
            self.is_plain = torch.equal(logits.float(), self.head(hidden).float())
        self._chunk = max(_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1], 1)

    def collate(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        step = _LENGTH_STEP[self.model.device.type]
        rounded = -(-max(row.shape[1] for row in rows) // step) * step
        return collate(rows, min(rounded, self._longest))

    def _on_device(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = "input_ids", "attention_mask", "targets", "places"
        return {name: batch[name].to(self.model.device, non_blocking=True) for name in names}

    def forward(self, batch: Mapping[str, Tensor], count: int | None) -> tuple[Tensor, Tensor]:
        """The logits of the first `count` scored positions, and the head's input for all."""
        found = []

        def select(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            found.append(args[0].flatten(0, 1).index_select(0, batch["places"]))
            return found[0][None, :count]

        with self.head.register_forward_pre_hook(select):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logits = self.model(**inputs, **self._options).logits
        return logits[0], found[0]

    def tokens(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each scored position, its loss, and for labels the likeliest of its choices."""
        batch = self._on_device(batch)
        targets = batch["targets"].flatten()[batch["places"]]
        size = self._chunk if self.is_plain else len(targets)
        logits, hidden = self.forward(batch, size)
        parts = []
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            parts.append(self._judge(self.head(hidden[part]) if start else logits, targets[part]))
        losses, chosen = map(torch.cat, zip(*parts))
        return losses, chosen

    def _judge(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self._choices:  # as the likeliest token would take another pass over the logits
            losses = F.cross_entropy(logits.float(), targets, reduction="none")
            return losses, targets
        logits = self._choices.among_rivals(logits, targets).float()
        return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1)

    def loss(self, batch: Mapping[str, Tensor], for_guided: bool = False) -> Tensor:
        """The mean loss of a token. `for_guided`, its graph holds no logits."""
        if not (for_guided and self.is_plain):
            return self.tokens(batch)[0].double().mean()
        batch = self._on_device(batch)
        targets, hidden = batch["targets"].flatten()[batch["places"]], self.forward(batch, 0)[1]
        total = hidden.new_zeros((), dtype=torch.float64)
        for own, wanted in zip(hidden.split(self._chunk), targets.split(self._chunk)):
            loss = self._judge(self.head(own), wanted)[0].double().sum()
            if own.requires_grad:  # a term of 0 carries the gradient, and the logits can go
                (error,) = torch.autograd.grad(loss, own)
                loss = loss.detach() + (error * (own - own.detach())).sum()
            total = total + loss
        return total / len(targets)

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Tensor], size: int) -> dict[str, float]:
        """The mean loss of a token, and for labels the accuracy. Processes share the work."""
        rows = sorted(rows, key=lambda row: row.shape[1])
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sums = torch.zeros(3, dtype=torch.float64, device=self.model.device)
        for start in range(rank * size, len(rows) + rank * size, ranks * size):
            own = rows[start : start + size]  # with none, it still has to gather its shards
            batch = self._on_device(self.collate(own or rows[:1]))
            losses, chosen = self.tokens(batch)
            runs.tick("evaluating rows", min(start + size, len(rows)), len(rows))
            is_wrong = chosen != batch["targets"].flatten()[batch["places"]]
            owners = batch["places"] // batch["targets"].shape[1]
            mistakes = owners.new_zeros(size).index_add_(0, owners, is_wrong.long())
            if own:
                sums[0] += losses.double().sum()
                sums[1] += len(losses)
                sums[2] += mistakes.count_nonzero()
        if ranks > 1:
            dist.all_reduce(sums)
        total, count, wrong = sums.tolist()
        return {"loss": total / count} | (
            {"accuracy": 1 - wrong / len(rows)} if self._choices else {}
        )
