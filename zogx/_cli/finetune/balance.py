"""Keeps a model's overall liking for each label word out of the training.

Noise on the weights mostly shifts a label's logit for all rows alike. That says nothing about the
rows, and drowns out what does. So the loss sees the logits less their mean over the batch, and the
shift that this stands for is written into the model before each evaluation.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zogx._base import shards
from zogx._cli.finetune.encoding import Choices, collate
from zogx._cli.finetune.scoring import Scorer
from zogx._members.sharded import reshard

_LEAST_BATCH, _SAMPLE = 8, 64


def suits(scorer: Scorer, choices: Choices, batch: int) -> bool:
    """A small batch has no mean to speak of, and a frozen head cannot take the shift."""
    takes_shift = scorer.is_plain and scorer.head.weight.requires_grad
    return takes_shift and bool(choices.rivals.all()) and batch >= _LEAST_BATCH


class Balance:
    """For label words that all part ways at one token, so that each row has one target."""

    def __init__(self, scorer: Scorer, choices: Choices, rows: list[Tensor], batch: int) -> None:
        self._scorer, self._tokens = scorer, choices.tokens.tolist()
        labels = torch.stack([row[1].max() for row in rows]).long()
        self._log_counts = (labels.bincount(minlength=len(self._tokens)) + 0.5).log()
        places = torch.linspace(0, len(rows) - 1, min(_SAMPLE, len(rows))).round().long()
        sample = labels.argsort(stable=True)[places]  # with each label in its own share
        self.batches = [collate([rows[i] for i in part]) for part in sample.split(batch)]

    def _shift(self, logits: Tensor) -> Tensor:
        """What makes the labels as likely, on average, as they are frequent."""
        shift = self._log_counts.to(logits.device) - logits.mean(0)
        return shift - shift.mean()

    def _read(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, hidden, targets = self._scorer.outputs(batch)
        return logits[:, self._tokens].double(), hidden, targets

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        logits, _, targets = self._read(batch)
        return F.cross_entropy(logits + self._shift(logits), targets)

    @torch.no_grad()
    def settle(self) -> None:
        """Moves the labels' rows of the head along its mean input, since it may have no bias."""
        logits, hidden, _ = map(torch.cat, zip(*map(self._read, self.batches)))
        mean = hidden.double().mean(0)
        moves = torch.outer(self._shift(logits), mean / mean.square().sum())
        if dist.is_initialized():
            dist.broadcast(moves, 0)
        reshard(self._scorer.model.modules())
        weight = self._scorer.head.weight
        own, first = shards.local(weight), shards.first_row(weight)
        for token, move in zip(self._tokens, moves):
            if 0 <= token - first < len(own):
                own[token - first] += move
