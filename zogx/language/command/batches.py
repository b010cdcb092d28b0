"""Rows of tokens as a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx.language.command.labels import UNSCORED


def collate(rows: Sequence[Tensor], length: int = 0) -> dict[str, Tensor]:
    """Pads on the right, so that no position moves, to at least this length."""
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
