"""Completes prompts by transformers' `generate`, and spares it the work that is not needed.

A prefix that the prompts share is read once, and so is a prompt that is sampled several times.
`generate` is stopped when enough rows have ended, and goes on with the others and their cache.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from zogx.population.batched import contiguous_input

SEQUENCES_AT_ONCE = {"cpu": 256, "cuda": 1024}  # a larger batch is no quicker
_SHARE_OF_FREE_MEMORY = {"cpu": 0.25, "cuda": 0.5}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 32}
_SHORTEST_PREFIX = 4  # a shorter one is not worth a pass
_RUNNING_SHARE = 0.75  # a batch shrinks when at most this share of its rows is still running
_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_PLAIN_CACHE = {"use_cache": True, "cache_implementation": None, "return_dict_in_generate": True}

Prompts = Sequence[Sequence[int]]  # as tokens
Block = Callable[[int], contextlib.AbstractContextManager[Any]]  # given the rows of each member


class Sampling(NamedTuple):
    """Says how to sample. A token depends only on its own draw, however the batch is split."""

    draws: Tensor  # [prompt, sample, token], uniform between 0 and 1
    warpers: Sequence[Callable[[Tensor, Tensor], Tensor]]  # transformers', as for a temperature


class _Cache(NamedTuple):
    """Describes a model's cache of keys and values."""

    keyword: str | None  # under which `generate` takes it; None if its rows cannot be chosen
    can_shift: bool  # whether each layer holds all earlier tokens and nothing else
    token_bytes: int


def free_bytes(device: torch.device) -> int:
    """Returns the memory that this process may still take."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def left_padded(prompts: Prompts, device: torch.device, padding: int = 0) -> tuple[Tensor, Tensor]:
    """Returns a batch's tokens and its attention mask."""
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
    ids = nn.functional.pad(ids, (-ids.shape[1] % _LENGTH_STEP[device.type], 0), value=-1)
    return ids.where(ids >= 0, padding).to(device), (ids >= 0).long().to(device)


def _plain_block(rows: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class Generator:
    """Completes prompts with up to `new_tokens` tokens, in batches that fit in the free memory.

    A completion ends with one of `ends` or of the model's and the tokenizer's end tokens, or with
    the token that completes one of `stop_strings` or of the model's own.
    """

    reuses_cache = True  # if not, it makes one call of `generate`, and rounds as that does

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        new_tokens: int,
        ends: Sequence[int] = (),
        stop_strings: str | Sequence[str] | None = None,
    ) -> None:
        self.new_tokens, self._model, self._tokenizer = new_tokens, model, tokenizer
        config = model.generation_config
        every = {*_listed(config.eos_token_id), tokenizer.eos_token_id, *ends}
        self._ends = sorted(every - {None})
        self._stops = [*_listed(stop_strings), *_listed(config.stop_strings)]
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise ValueError(f"the stop strings are {self._stops!r}; each must be some text")
        paddings = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        self._padding = next(token for token in paddings if token is not None)
        self._cache: _Cache | None = None

    def at_once(self, prompts: Prompts, device: torch.device) -> int:
        """Returns how many sequences as long as these fit in one batch."""
        config = self._model.config.get_text_config()
        # Reading a prompt holds about 24 hidden states for a token, and sampling 4 rows of logits.
        activations = 24 * config.hidden_size * self._model.dtype.itemsize
        longest, cache = max(map(len, prompts)), self._described_cache(device).token_bytes
        size = longest * activations + (longest + self.new_tokens) * cache + 16 * config.vocab_size
        room = int(_SHARE_OF_FREE_MEMORY[device.type] * free_bytes(device))
        return max(min(room // size, SEQUENCES_AT_ONCE[device.type]), 1)

    def all(
        self, prompts: Prompts, device: torch.device, sampling: Sampling | None = None
    ) -> list[list[int]]:
        """Returns each prompt's greedy completion, or each prompt's samples one after another."""
        size, samples = self.at_once(prompts, device), sampling.draws.shape[1] if sampling else 1
        count, completions = max(size // samples, 1), []
        for at, first in itertools.product(range(0, len(prompts), count), range(0, samples, size)):
            part = slice(at, at + count)
            some = sampling and sampling._replace(draws=sampling.draws[part, first : first + size])
            completions += self.batch(prompts[part], device, sampling=some)
        return completions

    def batch(
        self,
        prompts: Prompts,
        device: torch.device,
        members: int = 1,
        block: Block = _plain_block,
        sampling: Sampling | None = None,
    ) -> list[list[int]]:
        """Returns the completions of one batch, by member, then by prompt, then by sample.

        The model runs inside `block(rows)`, where each member has that many rows.
        """
        described = self._described_cache(device)
        ids, mask = left_padded(prompts, device, self._padding)
        cache = self._shared_prefix(prompts, mask, members, block) if described.can_shift else None
        ids, mask = ids.repeat(members, 1), mask.repeat(members, 1)
        samples = sampling.draws.shape[1] if sampling else 1
        unread = ids.shape[1] - (cache.get_seq_length() if cache else 0)
        if samples > 1 and described.keyword and min(unread, *map(len, prompts)) > 1:
            with block(len(prompts)):
                cache = self._generate(ids[:, :-1], mask[:, :-1], cache, 1)[1]

        kept = torch.arange(len(ids), device=device).repeat_interleave(samples)
        rows = _Rows(self, len(kept), ids.shape[1], members, sampling, bool(described.keyword))
        while len(kept):
            ids, mask = ids[kept], mask[kept]
            if cache is not None:
                cache.reorder_cache(kept)
            left = rows.start + self.new_tokens - ids.shape[1]
            hooks = {"stopping_criteria": [rows.stop], "logits_processor": rows.processors}
            with block(len(ids) // members):
                ids, cache = self._generate(ids, mask, cache, left, **hooks)
            mask = nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            kept = rows.shrink().to(device)
        return rows.completions

    def have_ended(self, completions: Sequence[Sequence[int]]) -> list[bool]:
        """Returns whether each completion's last token ends it. If not, it was cut off."""
        ended = [tokens[-1] in self._ends for tokens in completions]
        if not self._stops:
            return ended
        window = max(len(stop.encode()) for stop in self._stops) + 1  # a token has a byte at least
        tails = self._tokenizer.batch_decode([tokens[-window:] for tokens in completions])
        return [end or any(stop in tail for stop in self._stops) for end, tail in zip(ended, tails)]

    def _generate(
        self, ids: Tensor, mask: Tensor, cache: Any, new_tokens: int, **options: Any
    ) -> tuple[Tensor, Any]:
        """Returns the sequences, and the cache of all their tokens but the last, or None."""
        keyword = self._described_cache(ids.device).keyword
        options |= {} if cache is None else {str(keyword): cache}
        output = self._call(ids, mask, new_tokens, **options)
        return output.sequences, output[keyword] if keyword else None

    def _call(self, ids: Tensor, mask: Tensor, new_tokens: int, **options: Any) -> Any:
        options |= {"eos_token_id": self._ends or None, "pad_token_id": self._padding}
        options |= {"max_new_tokens": new_tokens, "max_length": None, "stop_strings": None}
        if least := self._model.generation_config.min_new_tokens:
            options["min_new_tokens"] = max(least - self.new_tokens + new_tokens, 0)
        inputs = {"input_ids": ids, "attention_mask": mask}
        with self._model.get_output_embeddings().register_forward_pre_hook(contiguous_input):
            return self._model.generate(**inputs, **_PLAIN, **_PLAIN_CACHE, **options)

    def _described_cache(self, device: torch.device) -> _Cache:
        """Generates one token at the first call, to see what the model keeps."""
        if self._cache is None:
            ids = torch.full((1, 1), self._padding, device=device)
            output = self._call(ids, torch.ones_like(ids), 1)
            keyword = next((k for k, v in output.items() if type(v) is DynamicCache), None)
            layers = output[keyword].layers if keyword else []
            held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
            tensors = [tensor for tensor in held if tensor is not None and tensor.numel()]
            size = sum(tensor.nbytes for tensor in tensors)
            # Virtual tokens lengthen the cache, and Qwen's vision models keep a state by rows.
            has_state = any(hasattr(module, "rope_deltas") for module in self._model.modules())
            is_longer = any(tensor.shape[-2] != 1 for tensor in tensors)
            if has_state or is_longer or not (tensors and self.reuses_cache):
                keyword, layers = None, []
            are_whole = [type(x) is DynamicLayer and x.get_seq_length() == 1 for x in layers]
            self._cache = _Cache(keyword, bool(layers) and all(are_whole), size)
        return self._cache

    def _shared_prefix(self, prompts: Prompts, mask: Tensor, members: int, block: Block) -> Any:
        """Returns the cache of the batch's first columns, or None if the prompts share too little.

        Each member reads the prefix once. A row gets a copy that is shifted by its padding.
        """
        prefix = os.path.commonprefix([list(ids[:-1]) for ids in prompts])  # noqa: RUF071
        if len(prompts) < 2 or len(prefix) < _SHORTEST_PREFIX:
            return None
        ids = torch.tensor(prefix, device=mask.device).repeat(members, 1)
        with block(1):
            cache = self._generate(ids, torch.ones_like(ids), None, 1)[1]
        width = len(prefix) + mask.shape[1] - max(map(len, prompts))
        places = (mask[:, :width].cumsum(1) - 1).clamp(min=0)
        for layer, name in itertools.product(cache.layers, ("keys", "values")):
            states = getattr(layer, name)  # [member, head, token, element]
            shifted = states[:, :, places.to(states.device)].transpose(1, 2)
            setattr(layer, name, shifted.flatten(0, 1))
        return cache


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


class _Rows:
    """Collects the completions of a batch, and chooses the rows with which `generate` goes on."""

    def __init__(
        self,
        generator: Generator,
        count: int,
        start: int,
        members: int,
        sampling: Sampling | None,
        may_shrink: bool,
    ) -> None:
        self.start = start  # the column of the first new token
        self.completions: list[list[int]] = [[] for _ in range(count)]
        self.processors = [*sampling.warpers, self._sample] if sampling else []
        self._generator, self._members = generator, members
        self._draws = sampling.draws.flatten(0, 1) if sampling else torch.empty(count, 0)
        self._share = _RUNNING_SHARE if may_shrink else 0.0
        self._numbers = torch.arange(count)  # of the rows that are in the batch
        self._running = torch.ones(count, dtype=torch.bool)

    def _sample(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Gives the sampled token the highest score."""
        totals = scores.softmax(1).cumsum(1)
        draws = self._draws[self._numbers, ids.shape[1] - self.start, None].to(totals)
        # A draw of 0 would choose the first token, even if that has no chance.
        tokens = torch.searchsorted(totals, (1 - draws) * totals[:, -1:])
        return scores.scatter(1, tokens.clamp(max=scores.shape[1] - 1), torch.inf)

    def _most_running(self) -> int:
        return int(self._running.view(self._members, -1).sum(1).max())

    def stop(self, ids: Tensor, scores: Any, **_: Any) -> Tensor:
        """Notes the new tokens, and returns the rows that `generate` may stop."""
        running = self._running.nonzero()[:, 0]
        completions = [self.completions[number] for number in self._numbers[running].tolist()]
        for completion, token in zip(completions, ids[:, -1].cpu()[running].tolist()):
            completion.append(token)
        self._running[running] = ~torch.tensor(self._generator.have_ended(completions))
        if ids.shape[1] - self.start == self._generator.new_tokens:
            self._running[:] = False
        is_sparse = self._most_running() * self._members <= self._share * len(ids)
        return (~self._running | is_sparse).to(ids.device)

    def shrink(self) -> Tensor:
        """Returns the rows to keep. All members keep equally many, so some have ended."""
        running = self._running.view(self._members, -1)
        order = running.int().argsort(dim=1, descending=True, stable=True)
        kept = (
            order[:, : self._most_running()] + torch.arange(self._members)[:, None] * order.shape[1]
        )
        kept = kept.flatten()
        self._numbers, self._running = self._numbers[kept], self._running[kept]
        return kept
