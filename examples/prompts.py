"""Prompts and completions for finetune.py: from a JSON Lines file, or a small built-in task."""

from __future__ import annotations

import codecs
import json
import random
import re
from pathlib import Path

Pair = tuple[str, str]

# Model-labelled. The first two thirds of each list are for training, and the rest is held out.
KINDS = {
    "animal": "dog cat horse lion tiger wolf bear mouse rabbit monkey elephant deer fox snake frog"
    " whale shark eagle owl spider goat zebra camel squirrel dolphin giraffe turtle rat leopard"
    " bee",
    "food": "bread cheese rice pasta soup pizza salad cake butter sandwich steak sausage pie cookie"
    " yogurt bacon noodles cereal chocolate potato burger pancake sushi curry toast stew pudding"
    " tomato biscuit ham",
    "place": "Paris London Tokyo Berlin Canada Brazil Egypt India Rome Sydney Mexico Spain Moscow"
    " Kenya Norway Chicago Vienna Peru Dublin Texas Madrid Sweden Cairo Boston Poland Lisbon"
    " Nigeria Toronto Athens Vietnam",
    "job": "teacher doctor lawyer nurse farmer pilot engineer chef dentist plumber baker soldier"
    " waiter driver architect painter judge mechanic banker journalist surgeon carpenter librarian"
    " accountant professor electrician scientist firefighter cashier tailor",
}
TEMPLATES = ("{} is a kind of", "The word {} names a", "Word: {}. Category:")


def built_in() -> tuple[list[Pair], list[Pair]]:
    """Name the kind of a word. No held-out word occurs in training."""
    training: list[Pair] = []
    held_out: list[Pair] = []
    for kind, words in KINDS.items():
        for i, word in enumerate(words.split()):
            pairs = [(template.format(word), f" {kind}") for template in TEMPLATES]
            (training if i < 20 else held_out).extend(pairs)
    return training, held_out


def _lines(path: Path) -> list[str]:
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = data[: error.start].decode(encoding).count("\n") + 1
        raise ValueError(
            f"{path}, line {number}: this is not UTF-8; save the file as that"
        ) from None
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    return [line.lstrip("\ufeff") for line in re.split(r"\r\n|\r|\n", text)]


def read(path: Path) -> list[Pair]:
    pairs = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        expected = 'each line must be like {"prompt": "...", "completion": "..."}'
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: {error.msg}; {expected}") from None
        for key in ("prompt", "completion"):
            if (
                not isinstance(record, dict)
                or not isinstance(record.get(key), str)
                or not record[key]
            ):
                raise ValueError(f"{path}, line {number}: there is no text for {key!r}; {expected}")
        pairs.append((record["prompt"], record["completion"]))
    if len(pairs) < 2:
        raise ValueError(f"{path} has {len(pairs)} example(s); it needs one more to hold out")
    return pairs


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Holds out a tenth, and at most 200."""
    shuffled = random.Random(0).sample(pairs, len(pairs))
    count = min(max(len(pairs) // 10, 1), 200)
    return shuffled[count:], shuffled[:count]
