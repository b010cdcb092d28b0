"""Calls reward functions as TRL does: by keyword, with None for no score, and awaited if async."""

from __future__ import annotations

import asyncio
import collections
import functools
import inspect
import math
import statistics
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Reward = Callable[..., Any]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop on a thread of its own: clients stay bound to it, and a notebook has one running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _gathered(pending: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*pending)


def _name(function: Reward) -> str:
    return getattr(function, "__name__", repr(function))


def _call(function: Reward, offered: dict[str, Any]) -> Any:
    """Passes the keywords that the function takes."""
    signature = inspect.signature(function)
    if not any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
        given = {name: value for name, value in offered.items() if name in signature.parameters}
    else:
        given = offered
    try:
        signature.bind(**given)
    except TypeError as error:
        raise TypeError(f"{_name(function)} is {error}; it can take {list(offered)}") from None
    return function(**given)


def _numbers(function: Reward, result: Any, count: int) -> list[float]:
    """Checks a function's result. None becomes NaN, so a NaN of its own is refused."""
    try:
        values = list(result)
        if len(values) == count and all(v is None or math.isfinite(v) for v in values):
            return [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{_name(function)} returned {result!r:.60} for {count} completions; return a list with a"
        " finite number for each, or None for one that it does not score"
    )


class Rewards:
    """Some reward functions, whose scores are added."""

    def __init__(self, functions: Reward | Sequence[Reward], tokenizer: Any) -> None:
        self._functions = list(functions) if isinstance(functions, Sequence) else [functions]
        if not self._functions or any(
            not callable(f) or isinstance(f, nn.Module) for f in self._functions
        ):
            raise TypeError(f"reward_funcs is {functions!r}; pass a function, or a list of them")
        self._tokenizer = tokenizer
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)

    def __call__(
        self, rows: Sequence[Mapping[str, Any]], ids: list[list[int]], state: Any
    ) -> Tensor:
        """Returns the reward of each row's completion, or NaN where no function scores it."""
        names = dict.fromkeys(name for row in rows for name in row if name != "prompt_ids")
        offered: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        prompts = offered.pop("prompt")
        texts = self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts)
        ]
        offered |= {"prompts": prompts, "completions": completions, "completion_ids": ids}
        # There is no table of completions for `log_extra` to add a column to.
        offered |= {
            "trainer_state": state,
            "log_metric": self._log,
            "log_extra": lambda *_, **__: None,
        }
        results = [_call(function, offered) for function in self._functions]
        if pending := {i: r for i, r in enumerate(results) if inspect.isawaitable(r)}:
            waiting = asyncio.run_coroutine_threadsafe(
                _gathered([*pending.values()]), _event_loop()
            )
            for i, result in zip(pending, waiting.result()):
                results[i] = result
        numbers = [_numbers(*pair, len(rows)) for pair in zip(self._functions, results)]
        table = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return table.nansum(0).masked_fill(table.isnan().all(0), math.nan)

    def _log(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def take_metrics(self) -> dict[str, float]:
        """Returns the mean of each figure that the functions have logged since the last call."""
        metrics, self._metrics = self._metrics, collections.defaultdict(list)
        return {name: statistics.fmean(values) for name, values in metrics.items()}
