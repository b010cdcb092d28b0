"""Calls reward functions as TRL does, and keeps the figures that are logged about them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import math
import numbers
import statistics
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Reward = Callable[..., Any]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop for async functions.

    It lasts, since clients stay bound to it. It has a thread, since a notebook runs a loop already.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _gathered(pending: Iterable[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*pending)


def _name(function: Reward) -> str:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__)


def _copies(name: str, values: list[Any]) -> list[Any]:
    """Copies each value by itself, since all members' completions of a prompt share its row."""
    try:
        return list(map(copy.deepcopy, values))
    except TypeError as error:
        raise TypeError(
            f"the column {name!r} cannot be copied for each completion ({error}); put a key in"
            " the row, and look the object up in a closure"
        ) from None


def _call(function: Reward, offered: dict[str, Any]) -> Any:
    """Calls a function with those of the offered keywords that it takes, which it may edit."""
    signature = inspect.signature(function)
    takes_all = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    given = {k: v for k, v in offered.items() if takes_all or k in signature.parameters}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise TypeError(f"{_name(function)} is {error}; it can take {list(offered)}") from None
    return function(**{k: _copies(k, v) if isinstance(v, list) else v for k, v in given.items()})


def _numbers(function: Reward, result: Any, count: int) -> list[float]:
    """Checks a function's result. None becomes NaN, so a NaN in the result is refused."""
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
    """Calls reward functions as TRL does, and adds their weighted scores."""

    def __init__(
        self,
        functions: Reward | Sequence[Reward],
        tokenizer: Any,
        weights: Sequence[float] | None = None,
    ) -> None:
        self._functions = list(functions) if isinstance(functions, Sequence) else [functions]
        if not self._functions or any(
            not callable(f) or isinstance(f, nn.Module) for f in self._functions
        ):
            raise TypeError(f"reward_funcs is {functions!r}; pass a function, or a list of them")
        count = len(self._functions)
        given = [1.0] * count if weights is None else weights
        self._weights = list(given) if isinstance(given, Iterable) else []
        are_finite = (isinstance(w, numbers.Real) and math.isfinite(w) for w in self._weights)
        if len(self._weights) != count or not all(are_finite):
            raise ValueError(
                f"reward_weights is {weights!r}; give a finite number for each of the {count}"
                " reward functions"
            )
        names = list(map(_name, self._functions))
        self._names = [n if names.count(n) == 1 else f"{n}_{i}" for i, n in enumerate(names, 1)]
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
        offered |= {"trainer_state": state, "log_metric": self.log}
        # There is no table of completions for `log_extra` to add a column to.
        offered["log_extra"] = lambda *_, **__: None
        results = [_call(function, offered) for function in self._functions]
        if pending := {i: r for i, r in enumerate(results) if inspect.isawaitable(r)}:
            waiting = asyncio.run_coroutine_threadsafe(_gathered(pending.values()), _event_loop())
            for i, result in zip(pending, waiting.result()):
                results[i] = result
        scores = [_numbers(*pair, len(rows)) for pair in zip(self._functions, results)]
        for name, values in zip(self._names, scores):
            self._metrics[f"rewards/{name}/mean"] += [x for x in values if not math.isnan(x)]
        table = torch.tensor(scores, dtype=torch.float64, device="cpu")
        weighted = table * table.new_tensor(self._weights)[:, None]
        return weighted.nansum(0).masked_fill(table.isnan().all(0), math.nan)

    def log(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Keeps what is logged in the block apart from what was logged before."""
        earlier, self._metrics = self._metrics, collections.defaultdict(list)
        try:
            yield
        finally:
            self._metrics = earlier

    def take_metrics(self, gather: Callable[[list[Any]], list[Any]] = list) -> dict[str, float]:
        """Returns the mean of each figure since the last call. `gather` joins all ranks' lists."""
        metrics, self._metrics = self._metrics, collections.defaultdict(list)
        joined: dict[str, list[float]] = {}
        for name, values in gather(list(metrics.items())):
            joined.setdefault(name, []).extend(values)
        return {name: statistics.fmean(values) for name, values in joined.items() if values}
