"""Splits a generation's episodes into batches that fit the simulator, and joins their outcomes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zogx._utils.torch_private import pytree
from zogx.control.normalizer import Sums
from zogx.population import Population


class Turn(NamedTuple):
    """Episodes that are played as one batch. The first three fields go to `Simulator.start`."""

    seed: int | None
    starts: Tensor
    rows: slice
    members: range
    numbers: Tensor  # for each of `rows`: member * episodes + episode, or a held-out number


class Outcome(NamedTuple):
    """The results of a batch of episodes, with a row for each."""

    numbers: Tensor
    returns: Tensor  # NaN if a reward or an observation was not finite
    lengths: Tensor
    sums: dict[int, Sums]


def of_members(
    population: Population, members: range, episodes: int, shared_starts: bool, capacity: int | None
) -> list[Turn]:
    """Splits the members' episodes into batches of at most `capacity` rows.

    An episode has the same row of the same batch, however the members are divided among ranks.
    """
    layout = _layout(len(population), members, episodes, shared_starts, capacity)
    return [turn._replace(seed=population.seed, starts=turn.starts.clone()) for turn in layout]


@functools.lru_cache(maxsize=1)  # each generation has the same
def _layout(
    size: int, members: range, episodes: int, shared_starts: bool, capacity: int | None
) -> list[Turn]:
    capacity, found = capacity or size * episodes, []
    width = min(episodes, capacity)
    height = capacity // width
    for first in range(members.start // height * height, members.stop, height):
        own = range(max(first, members.start), min(first + height, members.stop))
        everyone = torch.arange(first, min(first + height, size), device="cpu")
        pairs = everyone * 0 if shared_starts else everyone // 2
        for part in torch.arange(episodes, device="cpu").split(width) if own else ():
            rows = slice((own.start - first) * len(part), (own.stop - first) * len(part))
            starts, numbers = ((x[:, None] * episodes + part).view(-1) for x in (pairs, everyone))
            found.append(Turn(None, starts, rows, own, numbers[rows]))
    return found


def held_out(first: int, count: int, capacity: int | None) -> Iterator[Turn]:
    for part in torch.arange(first, first + count, device="cpu").split(capacity or count):
        yield Turn(None, part, slice(0, len(part)), range(0), part)


def joined(outcomes: list[Outcome]) -> Outcome:
    if len(outcomes) == 1:
        return outcomes[0]
    whole = pytree.tree_map(lambda *parts: torch.cat(parts), *outcomes)
    order = whole.numbers.argsort()
    return pytree.tree_map(lambda x: x[order], whole)
