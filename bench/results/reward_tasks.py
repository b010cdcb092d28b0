"""Four tasks with checkable answers, on which SmolLM2-135M-Instruct starts between 10% and 40%.

The prompts are plain text. `tags` played no part in choosing zogx's recipe.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, str]


class Task(NamedTuple):
    """Makes a prompt and its answer from a generator and a list of words."""

    make: Callable[[random.Random, list[str]], tuple[str, str]]
    new_tokens: int
    rows: int  # distinct prompts, of which the last `FRESH` are kept from the run


def _copy(chooser: random.Random, words: list[str]) -> tuple[str, str]:
    three = chooser.sample(words, 3)
    return f"Words: {', '.join(three)}. The second word:", three[1]


def _minimum(chooser: random.Random, words: list[str]) -> tuple[str, str]:
    a, b = chooser.sample(range(10, 100), 2)
    return f"min({a}, {b}) =", str(min(a, b))


def _tags(chooser: random.Random, words: list[str]) -> tuple[str, str]:
    word = chooser.choice(words)
    return f"cat: <cat>, {word}:", f"<{word}>"


def _countdown(chooser: random.Random, words: list[str]) -> tuple[str, str]:
    start = chooser.randrange(104, 1000)
    return f"Count down: {start},", " ".join(f"{start - i}," for i in range(1, 5))


FRESH = 400
TASKS = {
    "copy": Task(_copy, 3, 2400),
    "minimum": Task(_minimum, 4, 2400),
    "tags": Task(_tags, 5, 2000),
    "countdown": Task(_countdown, 20, 896),
}


def rows_of(name: str, tokenizer: Any) -> tuple[list[Row], list[Row]]:
    """Returns the rows for a run, and the fresh ones. The words are common tokens of the model."""
    tokens = tokenizer.convert_ids_to_tokens(range(2001, 9000))
    words = [token[1:] for token in tokens if re.fullmatch("Ġ[a-z]{4,7}", token)]
    task, chooser = TASKS[name], random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < task.rows:
        prompt, answer = task.make(chooser, words)
        answers[prompt] = answer
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    return rows[:-FRESH], rows[-FRESH:]


def begins_with_answer(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Gives 1 if the completion begins with the answer, and no letter or digit follows that."""
    patterns = (rf"\s*{re.escape(right)}(?![^\W_])" for right in answer)
    return [float(bool(re.match(*pair))) for pair in zip(patterns, completions)]
