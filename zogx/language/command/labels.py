"""The word for each label, and the choice among those words."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx.cli.runs import UsageError

UNSCORED = -1
_MAX_CLASSES, _LONGEST_WORD = 1000, 200
_ADVICE = "For answers that are not a few classes, give --completion-column in its place."


class Tokens(NamedTuple):
    """One row. The output at a position is scored on its target, where it has one."""

    ids: list[int]
    targets: list[int]


def label_words(labels: Iterable[str], given: str | None, names: list[str]) -> dict[str, str]:
    """The word for each value of the label column. `names` are the data's own, if it has any."""
    counts = collections.Counter(labels)
    values = sorted(counts)
    if all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in values):
        values.sort(key=float)
    if given:
        words = [word.strip() for word in given.split(",")]
    else:
        named = {str(number): name for number, name in enumerate(names)}
        words = [named.get(value, value).replace("_", " ") for value in values]
    shown = f"{len(values)} values, {[v[:40] for v in values[:12]]}{'...' * (len(values) > 12)}"
    if not 2 <= len(values) <= _MAX_CLASSES or max(map(len, words)) > _LONGEST_WORD:
        raise UsageError(
            f"the label column has {shown}; it needs from 2 to {_MAX_CLASSES:,}, of up to"
            f" {_LONGEST_WORD} characters. {_ADVICE}"
        )
    if len(words) != len(values) or not all(words):
        raise UsageError(f"--labels has the words {words}, but the label column has {shown}")
    spellings = {unicodedata.normalize("NFKC", word).lower().removesuffix(".") for word in words}
    if not given and len(spellings) < len(words):
        raise UsageError(f"the label column has {shown}; spell each label in one way")
    rare = [value for value in values if counts[value] == 1]
    if 2 * len(rare) > counts.total():
        print(f"warning: nearly each row has a label of its own. {_ADVICE}")
    elif rare:
        print(f"warning: only one row has each of the labels {rare[:12]}; check that they are real")
    return dict(zip(values, words))


class Choices:
    """Label words as a tree of tokens. Only the tokens at which words part ways are scored.

    A target is then an edge of the tree, and it competes with the other edges of its fork.
    """

    def __init__(self, tokenizer: Any, words: dict[str, str], space: str) -> None:
        self.spelt = {value: space + word for value, word in words.items()}
        options = {"add_special_tokens": False, "split_special_tokens": True}
        spelt = {v: tuple(tokenizer(w, **options)["input_ids"]) for v, w in self.spelt.items()}
        distinct = set(spelt.values())
        if len(distinct) < len(set(words.values())) or len(distinct) < 2 or () in distinct:
            raise UsageError(
                f"the tokenizer cannot tell {list(words.values())} apart; see --labels"
            )
        if any(word[:end] in distinct for word in distinct for end in range(len(word))):
            stop = tokenizer.encode("a.", add_special_tokens=False)[-1]  # as for "card, card lost"
            spelt = {value: (*word, stop) for value, word in spelt.items()}
        forks: dict[tuple[int, ...], set[int]] = {}
        for word in spelt.values():
            for at, token in enumerate(word):
                forks.setdefault(word[:at], set()).add(token)
        edges = [(*stem, t) for stem, ends in forks.items() if len(ends) > 1 for t in sorted(ends)]
        numbers = {edge: number for number, edge in enumerate(edges)}
        self.tokens = torch.tensor([edge[-1] for edge in edges])
        self.rivals = torch.tensor([[a[:-1] == b[:-1] for b in edges] for a in edges])
        self.words: dict[str, Tokens] = {}
        for value, word in spelt.items():
            path = [numbers.get(word[: at + 1], UNSCORED) for at in range(len(word))]
            depth = max(at for at, edge in enumerate(path) if edge != UNSCORED) + 1
            self.words[value] = Tokens(list(word[:depth]), path[:depth])
        self.depth = max(len(word.ids) for word in self.words.values())

    def among_rivals(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.tokens, self.rivals = self.tokens.to(logits.device), self.rivals.to(logits.device)
        return logits[:, self.tokens].masked_fill(~self.rivals[targets], -torch.inf)
