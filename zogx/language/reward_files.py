"""Loads the reward functions that --reward names, and says where they fail."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.settings import BUILT_IN


def first_number_is_right(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    numbers = (re.findall(r"-?\d+", completion)[:1] for completion in completions)
    return [float(first == [str(right)]) for first, right in zip(numbers, answer)]


def load_rewards(names: Sequence[str]) -> list[Callable[..., Any]]:
    """Returns the functions that --reward names. Each file runs once."""
    if list(names) == [BUILT_IN]:
        return [first_number_is_right]
    modules: dict[Path, Any] = {}
    rewards = []
    for name in names:
        file, _, function = name.rpartition(":")
        if not file:
            raise UsageError(
                f"--reward is {name!r}; give a file that exists, as in FILE.py:FUNCTION"
            )
        if (path := Path(file).resolve()) not in modules:
            modules[path] = runs.run_file(file)
        rewards.append(runs.defined_in(modules[path], file, function))
        if not callable(rewards[-1]):
            raise UsageError(f"{file} has no function {function!r}")
    return rewards


@contextlib.contextmanager
def reward_errors(names: Sequence[str]) -> Iterator[None]:
    """Turns the reward functions' errors in the block into a `UsageError` with their place."""
    try:
        with runs.naming_lines_of(*(name.rpartition(":")[0] for name in names)):
            yield
    except (TypeError, ValueError) as error:  # in the call itself, or in what it returned
        raise UsageError(f"--reward {', '.join(names)}: {error}") from None
