"""Evolution strategies on generated text: greedy completions, their rewards, and RewardTrainer."""

from __future__ import annotations

import asyncio
import collections
import copy
import functools
import inspect
import math
import statistics
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from zogx.guards import in_eval_mode
from zogx.language import sharding
from zogx.language.encoding import Text
from zogx.language.trainer import Groups, Trainer
from zogx.population import Population

# The cache of keys and values grows with the tokens, and the logits with the sequences.
TOKENS_AT_ONCE = {"cpu": 1 << 15, "cuda": 1 << 17}
SEQUENCES_AT_ONCE = {"cpu": 256, "cuda": 1024}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 32}
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_TIED_STEPS = 3  # it warns if the members tie in this many first steps
# In calibrate's sigmas. Greedy completions differ only under more noise than a loss needs.
_SIGMA, _WALK = 2.0, 4.0

Reward = Callable[..., Any]
Prompts = Sequence[Sequence[int]]  # as tokens


class Generator:
    """Completes prompts greedily with up to `new_tokens` tokens, in batches of a bounded size.

    The tokens in `ends` stop a completion, as the model's and the tokenizer's end tokens do.
    """

    def __init__(
        self, model: Any, tokenizer: Any, new_tokens: int, ends: Sequence[int] = ()
    ) -> None:
        self.new_tokens = new_tokens
        eos = model.generation_config.eos_token_id
        every = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id, *ends}
        self._ends = sorted(every - {None})
        paddings = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        self._padding = next(token for token in paddings if token is not None)

    def padded(self, prompts: Prompts, device: torch.device) -> dict[str, Tensor]:
        """Returns a batch that is padded on the left."""
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
        ids = nn.functional.pad(ids, (-ids.shape[1] % _LENGTH_STEP[device.type], 0), value=-1)
        is_real = ids >= 0
        batch = {"input_ids": ids.where(is_real, self._padding), "attention_mask": is_real.long()}
        return {name: value.to(device) for name, value in batch.items()}

    def at_once(self, prompts: Prompts, device: torch.device) -> int:
        """Returns how many sequences as long as these fit in one batch."""
        length = max(map(len, prompts)) + self.new_tokens
        return max(min(TOKENS_AT_ONCE[device.type] // length, SEQUENCES_AT_ONCE[device.type]), 1)

    def tokens(self, model: Any, batch: dict[str, Tensor], copies: int = 1) -> Tensor:
        """Returns the new tokens for several copies of a batch, with padding after their ends."""
        inputs = {name: value.repeat(copies, 1) for name, value in batch.items()}
        options = {**_GREEDY, "use_cache": True, "max_length": None}
        ends = {"eos_token_id": self._ends or None, "pad_token_id": self._padding}
        tokens = model.generate(**inputs, max_new_tokens=self.new_tokens, **options, **ends)
        return tokens[:, batch["input_ids"].shape[1] :]

    def complete(self, model: Any, batch: dict[str, Tensor], copies: int = 1) -> list[list[int]]:
        """Returns each completion's tokens, up to and with the one that ends it."""
        rows = self.tokens(model, batch, copies).tolist()
        ends = (next((at for at, t in enumerate(row) if t in self._ends), len(row)) for row in rows)
        return [row[: end + 1] for row, end in zip(rows, ends)]

    def all(self, model: Any, prompts: Prompts, device: torch.device) -> list[list[int]]:
        """Completes any number of prompts, a batch at a time."""
        size, completions = self.at_once(prompts, device), []
        for at in range(0, len(prompts), size):
            completions += self.complete(model, self.padded(prompts[at : at + size], device))
        return completions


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
    return getattr(function, "__name__", repr(function))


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
    """Calls reward functions as TRL does, and adds their scores."""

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
        offered |= {"trainer_state": state, "log_metric": self._log}
        # There is no table of completions for `log_extra` to add a column to.
        offered["log_extra"] = lambda *_, **__: None
        results = [_call(function, offered) for function in self._functions]
        if pending := {i: r for i, r in enumerate(results) if inspect.isawaitable(r)}:
            waiting = asyncio.run_coroutine_threadsafe(_gathered(pending.values()), _event_loop())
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


class RewardTrainer(Trainer):
    """Raises a reward for generated text, by evolution strategies.

    In a step, all members complete the batch's prompts, greedily and side by side. A member's score
    is its mean reward. ``evaluate()`` gives the model's own as ``eval_reward``.

    Args:
        reward_funcs: A function ``(prompts, completions, **columns) -> list[float]`` as in TRL, or
            several, whose rewards are added. It may be ``async``, and may also take
            ``completion_ids``, ``trainer_state`` and ``log_metric``. A completion for which all
            give None is left out of the mean.
        train_dataset: Each row has a ``"prompt"``, as text or as chat messages. For the latter, a
            completion is a list of one message. If a row has ``"prompt_ids"``, the model reads
            those tokens. The other columns go to the reward functions.
        max_new_tokens: The longest completion.
        zogx_args: As for :class:`Trainer`, with the defaults ``num_samples=16``, ``low_rank=1`` and
            ``shaping="std"``. Without a ``sigma``, it calibrates on how likely the model finds its
            own first completions.
        processing_class: The tokenizer. By default it is loaded from the model's name.

    Example:
        >>> from zogx.integrations.transformers import RewardTrainer
        >>> def brevity(prompts, completions, **columns):
        ...     return [-len(text) for text in completions]
        >>> def train(model, args):
        ...     rows = [{"prompt": "The sea is"}, {"prompt": "My cat likes"}]
        ...     return RewardTrainer(model, args, reward_funcs=brevity, train_dataset=rows).train()
    """

    _DEFAULTS: Mapping[str, Any] = {
        "memory": "inference",
        "num_samples": 16,
        "low_rank": 1,
        "shaping": "std",
    }

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        reward_funcs: Reward | Sequence[Reward],
        max_new_tokens: int = 64,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
            raise ValueError(f"max_new_tokens is {max_new_tokens!r}; it must be at least 1")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is {model!r}; pass what from_pretrained returns")
        if getattr(args, "fsdp", None) or sharding.is_sharded(model):
            raise ValueError(
                "members generate side by side, which fsdp does not allow; leave it out"
            )
        if "maximize" in (keywords.get("zogx_args") or {}):
            raise TypeError("rewards are always raised; take maximize out of zogx_args")
        tokenizer = processing_class or transformers.AutoTokenizer.from_pretrained(
            model.name_or_path
        )
        self._rewards = Rewards(reward_funcs, tokenizer)
        # Made now, since train() adds to the model's end tokens, which would change evaluations.
        self._generator = Generator(model, tokenizer, max_new_tokens)
        args = copy.copy(args or transformers.TrainingArguments("tmp_trainer"))
        args.remove_unused_columns = False
        keywords |= {"processing_class": tokenizer, "data_collator": _Collator(tokenizer)}
        super().__init__(model, args, method="noise", **keywords)
        self._side_by_side: bool | None = None
        self._tied_steps: int | None = 0  # None once members have differed
        self._evaluated: list[Tensor] = []

    def _rewards_of(self, rows: list[dict[str, Any]], completions: list[list[int]]) -> Tensor:
        """Returns [copy, row] for the completions of some copies of the rows."""
        copies = len(completions) // len(rows)
        return self._rewards(rows * copies, completions, self.state).view(copies, -1)

    def _suits_members(self, population: Population, model: Any, prompts: Prompts) -> bool:
        """Returns whether the members can generate side by side."""
        few = self._generator.padded([ids[-8:] for ids in prompts[:2]], torch.device("cpu"))
        try:
            population.verify(model, (), self._prepare_inputs(few))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # as for experts, which take rows in any order
            self._say(f"zogx generates for one member at a time, since {str(error).split('. ')[0]}")
            return False
        return True

    def _member_rewards(
        self, population: Population, model: Any, prompts: Prompts, rows: Any
    ) -> Tensor:
        """Returns [member, row] for rows that fit in one batch."""
        device, local, rewards = self.args.device, population.local, []
        batch = self._generator.padded(prompts, device)
        count = self._generator.at_once(prompts, device) // len(rows) if self._side_by_side else 1
        for start in local[::count]:
            stop = min(start + count, local.stop)
            with (
                population.members(start, stop, rows=len(rows))
                if self._side_by_side
                else population.member(start),
                self.accelerator.autocast(),
            ):
                completions = self._generator.complete(model, batch, stop - start)
            rewards.append(self._rewards_of(rows, completions))
        return torch.cat(rewards)

    def _member_losses(self, population: Population, model: Any, inputs: Any, items: Any) -> Tensor:
        prompts, rows = inputs["batch"].prompts, inputs["batch"].rows
        self.on_passes(len(population))
        if self._side_by_side is None:
            self._side_by_side = self._suits_members(population, model, prompts)
        size = self._generator.at_once(prompts, self.args.device)
        parts = (slice(at, at + size) for at in range(0, len(rows), size))
        table = torch.cat(
            [self._member_rewards(population, model, prompts[p], rows[p]) for p in parts], 1
        )
        means = table.nanmean(1)
        # A member with no scored completion is neither better nor worse than the others.
        means = means.where(~means.isnan(), means.nanmean().nan_to_num())
        self._warn_of_ties(means)
        return means / -self.current_gradient_accumulation_steps

    def _warn_of_ties(self, means: Tensor) -> None:
        if self._tied_steps is not None:
            self._tied_steps = self._tied_steps + 1 if means.min() == means.max() else None
        if self._tied_steps == min(_TIED_STEPS, self.state.max_steps):
            warnings.warn(
                f"all members got the same reward in each of the first {self._tied_steps} batches,"
                " so there is nothing to learn from. Check that the function scores these"
                " completions, and give partial credit where the model hardly ever succeeds.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _calibrate(self, batches: list[Any], items: Any) -> Groups:
        """Calibrates on the cross-entropy of the first tokens that the model writes."""
        prompts, device = batches[0]["batch"].prompts, self.args.device
        inputs = self._generator.padded(prompts[: self._generator.at_once(prompts, device)], device)
        answers = self._generator.tokens(self.model, inputs)[:, :4]
        ids = torch.cat([inputs["input_ids"], answers[:, :-1]], 1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(answers[:, :-1])], 1)
        batch = self.model.prepare_inputs_for_generation(ids, attention_mask=mask, use_cache=False)
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        plain = getattr(self.model, "get_base_model", lambda: self.model)()
        if "logits_to_keep" in inspect.signature(plain.forward).parameters:
            batch["logits_to_keep"] = answers.shape[1]

        def cross_entropy() -> Tensor:
            self.on_passes(1)
            logits = self.model(**batch).logits[:, -answers.shape[1] :]
            # Flat, since CUDA adds up a loss over two axes in an order that varies between runs.
            return nn.functional.cross_entropy(logits.float().flatten(0, 1), answers.flatten())

        # Shaping makes each slope about 1, so the rate alone decides how far the weights wander.
        groups = self._calibrate_on(cross_entropy)
        pace = math.sqrt(self._noise_keywords["num_samples"] / self.state.max_steps)
        for group in groups:
            walk, sigma = _WALK * group["sigma"], _SIGMA * group["sigma"]
            group |= {"lr": walk * sigma * pace, "sigma": sigma}
        return groups

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        prompts, rows, device = inputs["batch"].prompts, inputs["batch"].rows, self.args.device
        with in_eval_mode(model), self.accelerator.autocast():
            (rewards,) = self._rewards_of(rows, self._generator.all(model, prompts, device))
        self._evaluated.append(self.accelerator.gather_for_metrics(rewards.to(device)))
        return -rewards.nanmean().to(device, torch.float32), None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Takes the mean over the scored completions, where transformers' is over all."""
        self._evaluated = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics[f"{metric_key_prefix}_loss"] = -torch.cat(self._evaluated).nanmean().item()
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for name in [name for name in logs if name.split("_")[-1] == "loss"]:
            prefix = name.removesuffix("loss")
            logs[prefix + "reward"] = -logs[name]
            logs |= {prefix + key: value for key, value in self._rewards.take_metrics().items()}
        super().log(logs, *args, **kwargs)


class _Batch:
    """Holds rows and their prompts' tokens. It is no container, so it stays on the host."""

    def __init__(self, rows: list[dict[str, Any]], prompts: list[list[int]]) -> None:
        self.rows, self.prompts = rows, prompts


class _Collator:
    """Tokenizes a batch's prompts. A message's text never becomes a control token."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._text = tokenizer, Text(tokenizer)

    def _tokens(self, row: Mapping[str, Any]) -> list[int]:
        if not (prompt := row.get("prompt")):
            raise ValueError(f"a row with the columns {list(row)} has no 'prompt'; each needs one")
        if "prompt_ids" in row:
            return list(row["prompt_ids"])
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        options = {"tokenize": False, "add_generation_prompt": True}
        text = self._tokenizer.apply_chat_template(self._text.guard(list(prompt)), **options)
        return self._text.encode(text, ends=False)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        # The tensor tells accelerate how many rows there are.
        return {"rows": torch.arange(len(rows)), "batch": _Batch(rows, [*map(self._tokens, rows)])}
