"""Keeps a model's overall liking for each label word out of the training.

Noise on the weights mostly shifts a label's logit for all rows alike. That says nothing about the
rows, and drowns out what does. So the loss sees the logits under the shift that fits its batch
best, and the one that fits all rows is written into the model before each evaluation.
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

_LEAST_BATCH, _SAMPLE, _ROUNDS = 8, 64, 30
# Of calibration's walk. This loss hardly exceeds a guess's, so it understates the harm of noise.
CAUTION = 0.5
_ABSENT = 0.01  # the rows that a label without any counts as, so that its shift is finite


def suits(scorer: Scorer, choices: Choices, batch: int) -> bool:
    """In a small batch the shift would fit too much, and a frozen head cannot take the shift."""
    takes_shift = scorer.is_plain and scorer.head.weight.requires_grad
    return takes_shift and bool(choices.rivals.all()) and batch >= _LEAST_BATCH


def _best_shift(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The one with the least weighted loss. It makes each label as likely as it is frequent."""
    counts = weights @ F.one_hot(targets, logits.shape[1]).to(weights)
    wanted, log_weights = counts.clamp(min=_ABSENT).log(), weights.log()[:, None]
    shift = wanted - logits.mean(0)
    for _ in range(_ROUNDS):  # of iterative scaling
        shift += wanted - ((logits + shift).log_softmax(1) + log_weights).logsumexp(0)
    return shift - shift.mean()


def _constant_direction(hidden: Tensor) -> Tensor:
    """One along which every row's state measures about 1, by ridge regression."""
    gram, ones = hidden @ hidden.T, hidden.new_ones(len(hidden))
    ridge = hidden.var(0, correction=0).sum() + 1e-6 * gram.diagonal().mean()
    direction = torch.linalg.solve(gram + ridge * ones.diag(), ones) @ hidden
    return direction / (hidden @ direction).mean()


class Balance:
    """For label words that all part ways at one token, so that each row has one target."""

    def __init__(self, scorer: Scorer, choices: Choices, rows: list[Tensor], batch: int) -> None:
        self._scorer, self._tokens = scorer, choices.tokens.tolist()
        labels = torch.stack([row[1].max() for row in rows]).long()
        spare, sample, weights = max(_SAMPLE - 2 * len(self._tokens), 0), [], []
        for label in labels.unique():  # two rows of each, and the rest by its share
            own = (labels == label).nonzero()[:, 0].tolist()
            count = min(2 + spare * len(own) // len(rows), len(own))
            sample += [rows[own[i * len(own) // count]] for i in range(count)]
            weights += [len(own) / count] * count
        self._weights = torch.tensor(weights, dtype=torch.float64)
        self.batches = [collate(sample[i : i + batch]) for i in range(0, len(sample), batch)]

    def _read(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, hidden, targets = self._scorer.outputs(batch)
        return logits[:, self._tokens].double(), hidden, targets

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        logits, _, targets = self._read(batch)
        shift = _best_shift(logits.detach(), targets, logits.new_ones(len(logits)))
        return F.cross_entropy(logits + shift, targets)

    @torch.no_grad()
    def settle(self) -> None:
        """Moves the labels' rows of the head, since it may have no bias."""
        logits, hidden, targets = map(torch.cat, zip(*map(self._read, self.batches)))
        shift = _best_shift(logits, targets, self._weights.to(logits.device))
        moves = torch.outer(shift, _constant_direction(hidden.double()))
        if dist.is_initialized():
            dist.broadcast(moves, 0)
        reshard(self._scorer.model.modules())
        weight = self._scorer.head.weight
        own, first = shards.local(weight), shards.first_row(weight)
        for token, move in zip(self._tokens, moves):
            if 0 <= token - first < len(own):
                own[token - first] += move
