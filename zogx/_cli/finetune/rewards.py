"""What `--reward` trains on: the user's function and prompts, or a small built-in task."""

from __future__ import annotations

import importlib.util
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zogx._cli.finetune import examples
from zogx._cli.finetune.encoding import render
from zogx._cli.finetune.tables import Row, Table
from zogx._cli.runs import UsageError

BUILT_IN = "built-in"


def comparisons(count: int = 2200, seed: int = 0) -> Table:
    """Which of two numbers is the smaller? No pair of numbers occurs twice."""
    chooser = random.Random(seed)
    pairs = chooser.sample([(a, b) for a in range(10, 100) for b in range(a + 1, 100)], count)
    rows = [
        {"prompt": "min({}, {}) =".format(*chooser.sample(pair, 2)), "answer": pair[0]}
        for pair in pairs
    ]
    return Table("the built-in task", ["prompt", "answer"], rows, {})


def first_number_is_right(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    numbers = (re.findall(r"-?\d+", completion)[:1] for completion in completions)
    return [float(found == [str(right)]) for found, right in zip(numbers, answer)]


def function_named(name: str) -> Callable[..., Any]:
    if name == BUILT_IN:
        return first_number_is_right
    file, _, function = name.rpartition(":")
    spec = importlib.util.spec_from_file_location("zogx_reward", file)
    if not (spec and spec.loader and Path(file).is_file()):
        raise UsageError(f"--reward is {name!r}; give a file that exists, as in FILE.py:FUNCTION")
    sys.path.append(str(Path(file).resolve().parent))  # for what it imports from beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(found := getattr(module, function, None)):
        raise UsageError(f"{file} has no function {function!r}")
    return found


def prompts_of(
    table: Table, tokenizer: Any, text_column: str | None, template: str | None, longest: int
) -> list[Row]:
    """Each row gets a `prompt`, and keeps its other columns for the reward function."""
    column = examples.column_named(table, text_column, examples.PROMPT_COLUMNS)
    if not (column or template):
        raise table.lacks("--reward needs `prompt`; name another with --text-column")
    fill = examples.filler(table, template or "{text}", column)

    def convert(row: Row) -> Row:
        prompt: Any
        if template or not column:
            text = prompt = fill(row)
        elif isinstance(row[column], list):
            text = render(tokenizer, prompt := examples.messages_in(row, column))
        else:
            text = prompt = examples.prompt_in(table, row, column)
        if len(tokenizer.encode(text, verbose=False)) > longest:
            raise examples.UnusableRowError(f"with a prompt of more than {longest} tokens")
        return {**row, "prompt": prompt}

    return examples.usable(table.rows, convert, table.name)
