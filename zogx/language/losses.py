"""Batches of encoded rows, and a language model's loss on them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zogx.cli import runs
from zogx.language.encoding import UNSCORED, Choices

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 64}


def collate(rows: Sequence[Tensor], length: int = 0) -> dict[str, Tensor]:
    """Makes a batch of at least this length. It pads on the right, so that no position moves."""
    padded = torch.nn.utils.rnn.pad_sequence([row.T for row in rows], True, UNSCORED)
    padded = F.pad(padded, (0, 0, 0, max(length - padded.shape[1], 0)), value=UNSCORED)
    ids, targets = padded.long().unbind(2)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "targets": targets}
    # Found here, since a mask would make each forward pass wait for a GPU.
    return {**batch, "places": (targets != UNSCORED).flatten().nonzero()[:, 0]}


def with_fewer_targets(batch: Mapping[str, Tensor], most: int, seed: int) -> dict[str, Tensor]:
    """Returns the batch with a random sample of its scored positions."""
    places, targets = batch["places"], batch["targets"]
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(seed))
    order = order.to(places.device)
    fewer = targets.flatten().index_fill(0, places[order[most:]], UNSCORED).view_as(targets)
    return {**batch, "targets": fewer, "places": places[order[:most].sort().values]}


class Scorer:
    """Computes a language model's loss from the logits of the scored positions alone.

    `model` is transformers' model, with any of PEFT's adapters inside it.
    """

    def __init__(
        self, model: Any, choices: Choices | None = None, longest: int | None = None
    ) -> None:
        self._longest = longest or 0
        self.model, self._choices = model, choices
        self.head = model.get_output_embeddings()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        # Some models scale or cap what the head gives. Those get all scored positions at once.
        probe = collate([torch.arange(8).repeat(2, 1)])
        with torch.no_grad():
            logits, hidden = self.forward(self._on_device(probe), None)
            self.is_plain = torch.equal(logits.float(), self.head(hidden).float())
        self._chunk = max(_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1], 1)

    def rows_at_once(self, scored: int) -> int | None:
        """Returns how many rows with so many scored tokens a batch may have, or None for any."""
        return None if self.is_plain else max(self._chunk // scored, 1)

    def collate(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        step = _LENGTH_STEP[self.model.device.type]
        rounded = -(-max(row.shape[1] for row in rows) // step) * step
        return collate(rows, min(rounded, self._longest))

    def _on_device(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = "input_ids", "attention_mask", "targets", "places"
        return {name: batch[name].to(self.model.device, non_blocking=True) for name in names}

    def forward(self, batch: Mapping[str, Tensor], count: int | None) -> tuple[Tensor, Tensor]:
        """Returns the logits of the first `count` scored positions, and the head's input at all."""
        hidden = []

        def select(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0].flatten(0, 1).index_select(0, batch["places"]))
            return hidden[0][None, :count]

        with self.head.register_forward_pre_hook(select):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logits = self.model(**inputs, **self._options).logits
        return logits[0], hidden[0]

    def tokens(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns each scored position's loss, and for labels the likeliest of its choices."""
        batch = self._on_device(batch)
        targets = batch["targets"].flatten()[batch["places"]]
        size = self._chunk if self.is_plain else len(targets)
        logits, hidden = self.forward(batch, size)
        parts = []
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            parts.append(self._score(self.head(hidden[part]) if start else logits, targets[part]))
        losses, chosen = map(torch.cat, zip(*parts))
        return losses, chosen

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self._choices:  # as the likeliest token would take another pass over the logits
            return F.cross_entropy(logits.float(), targets, reduction="none"), targets
        logits = self._choices.among_rivals(logits, targets).float()
        return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1)

    def loss(self, batch: Mapping[str, Tensor], for_guided: bool = False) -> Tensor:
        """Returns the mean loss of a token. With `for_guided`, its graph holds no logits."""
        if not (for_guided and self.is_plain):
            return self.tokens(batch)[0].double().mean()
        batch = self._on_device(batch)
        targets = batch["targets"].flatten()[batch["places"]]
        hidden = self.forward(batch, 0)[1]
        total = hidden.new_zeros((), dtype=torch.float64)
        for states, wanted in zip(hidden.split(self._chunk), targets.split(self._chunk)):
            loss = self._score(self.head(states), wanted)[0].double().sum()
            if states.requires_grad:  # a term of 0 carries the gradient, and the logits can go
                (error,) = torch.autograd.grad(loss, states)
                loss = loss.detach() + (error * (states - states.detach())).sum()
            total = total + loss
        return total / len(targets)

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Tensor], size: int, errors: bool = False) -> dict[str, float]:
        """Returns the mean loss of a token, and the accuracy of labels. Ranks share the work.

        With `errors`, each figure also has its standard error over the rows.
        """
        rows = sorted(rows, key=lambda row: row.shape[1])
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sums = torch.zeros(len(rows), 3, dtype=torch.float64)  # the loss, tokens and mistakes
        for start in range(rank * size, len(rows) + rank * size, ranks * size):
            part = rows[start : start + size]  # with none, a rank still has to gather its shards
            batch = self._on_device(self.collate(part or rows[:1]))
            losses, chosen = self.tokens(batch)
            runs.print_progress("evaluating rows", min(start + size, len(rows)), len(rows))
            is_wrong = chosen != batch["targets"].flatten()[batch["places"]]
            owners = start + batch["places"].cpu() // batch["targets"].shape[1]
            if part:
                values = torch.stack([losses, torch.ones_like(losses), is_wrong.float()], 1)
                sums.index_add_(0, owners, values.cpu().double())
        if ranks > 1:
            dist.all_reduce(sums := sums.to(self.model.device))
        totals, counts, mistakes = sums.cpu().unbind(1)
        figures = mean_of("loss", totals, counts, errors)
        if self._choices:
            figures |= mean_of(
                "accuracy", (mistakes == 0).double(), torch.ones_like(counts), errors
            )
        return figures


def mean_of(name: str, totals: Tensor, counts: Tensor, with_error: bool) -> dict[str, float]:
    """Returns a mean over the items of some rows, and its standard error over those rows."""
    mean = totals.sum() / counts.sum()
    if not (with_error and len(totals) > 1):
        return {name: mean.item()}
    error = (totals - mean * counts).std() / math.sqrt(len(totals)) / counts.mean()
    return {name: mean.item(), f"{name}_error": error.item()}
