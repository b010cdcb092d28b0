"""What `--reward` trains on: the user's function and prompts, or a small built-in task."""

from __future__ import annotations

import contextlib
import importlib.util
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.command.encoding import Encoder
from zogx.language.command.examples import Converter, Example
from zogx.language.command.layout import Layout
from zogx.language.command.messages import messages_in
from zogx.language.command.rows import UnusableRowError, usable
from zogx.language.command.settings import BUILT_IN, Settings
from zogx.language.command.tables import Row, Table


def new_tokens(settings: Settings) -> int:
    return settings.max_new_tokens or (4 if settings.reward == BUILT_IN else 64)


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
    with runs.naming_lines_of(file):
        spec.loader.exec_module(module)
    if not callable(found := getattr(module, function, None)):
        raise UsageError(f"{file} has no function {function!r}")
    return found


@contextlib.contextmanager
def as_usage_errors(name: str) -> Iterator[None]:
    """A block that calls the reward function. Its errors become one line, with their place."""
    try:
        with runs.naming_lines_of(name.rpartition(":")[0]):
            yield
    except (TypeError, ValueError) as error:  # in the call itself, or in what it returned
        raise UsageError(f"--reward {name}: {error}") from None


def rows_of(
    examples: list[Example], table: Table, layout: Layout, encoder: Encoder, longest: int
) -> tuple[list[Example], list[Row]]:
    """Each row gets a `prompt` and its tokens, and keeps its other columns for the function."""
    as_written = Converter(table, layout, lambda value: value)

    def convert(example: Example) -> tuple[Example, Row]:
        if len(tokens := encoder.prompt(example)) > longest:
            raise UnusableRowError(
                f"with a prompt of more than the {max(longest, 0)} tokens that --max-length leaves"
                " beside --max-new-tokens"
            )
        row = table.rows[example.number - 1]
        is_chat = not layout.template and isinstance(row.get(str(layout.prompt)), list)
        prompt = messages_in(row, str(layout.prompt)) if is_chat else as_written.prompt_in(row)
        return example, {
            **dict.fromkeys(table.columns),
            **row,
            "prompt": prompt,
            "prompt_ids": tokens,
        }

    kept, rows = zip(*usable(examples, convert, table.name))
    return list(kept), list(rows)
