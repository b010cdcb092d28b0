"""Splits a generation's episodes into batches that a simulator can hold, and joins the outcomes."""

from __future__ import annotations

import functools

import torch

from zogx._utils import checks
from zogx._utils.torch_private import pytree
from zogx.control.episodes import BatchPlan, Outcome
from zogx.control.extras import check_alike

_HELD_OUT_EPISODES = 1 << 20


@functools.lru_cache(maxsize=1)  # each generation has the same
def training_batches(
    size: int, members: range, episodes: int, shared_starts: bool, capacity: int | None
) -> list[BatchPlan]:
    """Splits the episodes of some of `size` members into batches of at most `capacity` rows.

    An episode has the same row of the same batch, however the members are divided among ranks.
    """
    capacity = capacity or size * episodes
    width = min(episodes, capacity)  # a batch has this many episodes of each of `height` members
    height = capacity // width
    plans = []
    for first in range(members.start // height * height, members.stop, height):
        local = range(max(first, members.start), min(first + height, members.stop))
        everyone = torch.arange(first, min(first + height, size), device="cpu")
        pairs = everyone * 0 if shared_starts else everyone // 2
        for part in torch.arange(episodes, device="cpu").split(width) if local else ():
            rows = slice((local.start - first) * len(part), (local.stop - first) * len(part))
            starts, numbers = ((x[:, None] * episodes + part).view(-1) for x in (pairs, everyone))
            plans.append(BatchPlan(None, starts, rows, local, numbers[rows]))
    return plans


def held_out_batches(first: int, count: int, capacity: int | None) -> list[BatchPlan]:
    first, count = checks.integer("first", first), checks.integer("episodes", count, 1)
    if first + count > _HELD_OUT_EPISODES:
        raise ValueError(
            f"first is {first} and episodes is {count}; together they can be at most"
            f" {_HELD_OUT_EPISODES:,}, the number of held-out starts"
        )
    parts = torch.arange(first, first + count, device="cpu").split(capacity or count)
    return [BatchPlan(None, part, slice(0, len(part)), range(0), part) for part in parts]


def joined(outcomes: list[Outcome]) -> Outcome:
    """Returns several batches' outcomes as one, in the order of their episodes' numbers."""
    if len(outcomes) == 1:
        return outcomes[0]
    for outcome in outcomes[1:]:
        check_alike(outcomes[0].extras.final, outcome.extras.final)
    whole = pytree.tree_map(lambda *parts: torch.cat(parts), *outcomes)
    order = whole.numbers.argsort()
    return pytree.tree_map(lambda x: x[order], whole)
