"""A small built-in task for finetune.py, and how release 0.1 held rows out."""

from __future__ import annotations

import random
from typing import TypeVar

Pair = tuple[str, str]
T = TypeVar("T")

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


def split(pairs: list[T]) -> tuple[list[T], list[T]]:
    """Holds out a tenth, and at most 200."""
    shuffled = random.Random(0).sample(pairs, len(pairs))
    count = min(max(len(pairs) // 10, 1), 200)
    return shuffled[count:], shuffled[:count]
