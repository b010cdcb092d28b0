"""Greedy completions of prompts, in batches of a bounded number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# The cache of keys and values grows with the tokens, and the logits with the sequences.
TOKENS_AT_ONCE = {"cpu": 1 << 15, "cuda": 1 << 17}
SEQUENCES_AT_ONCE = {"cpu": 256, "cuda": 1024}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 32}


class Generator:
    """Completes prompts with up to `new_tokens` tokens. `ends` stop it, beside the model's own."""

    def __init__(
        self, model: Any, tokenizer: Any, new_tokens: int, ends: Sequence[int] = ()
    ) -> None:
        self.new_tokens = new_tokens
        own = model.generation_config.eos_token_id
        every = {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *ends}
        self._ends = sorted(every - {None})
        paddings = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        self._padding = next(token for token in paddings if token is not None)

    def padded(self, prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
        """Returns a batch that is padded on the left."""
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
        ids = nn.functional.pad(ids, (-ids.shape[1] % _LENGTH_STEP[device.type], 0), value=-1)
        batch = {
            "input_ids": ids.where(ids >= 0, self._padding),
            "attention_mask": (ids >= 0).long(),
        }
        return {name: value.to(device) for name, value in batch.items()}

    def at_once(self, prompts: Sequence[Sequence[int]], device: torch.device) -> int:
        """Returns how many sequences as long as these fit in one batch."""
        length = max(map(len, prompts)) + self.new_tokens
        return max(min(TOKENS_AT_ONCE[device.type] // length, SEQUENCES_AT_ONCE[device.type]), 1)

    def tokens(self, model: Any, batch: dict[str, Tensor], copies: int = 1) -> Tensor:
        """Returns the new tokens for so many copies of a batch, with padding after their ends."""
        inputs = {name: value.repeat(copies, 1) for name, value in batch.items()}
        options: dict[str, Any] = {
            "do_sample": False,
            "num_beams": 1,
            "use_cache": True,
            "max_length": None,
        }
        options |= {"eos_token_id": self._ends or None, "pad_token_id": self._padding}
        options |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        tokens = model.generate(**inputs, max_new_tokens=self.new_tokens, **options)
        return tokens[:, batch["input_ids"].shape[1] :]

    def complete(self, model: Any, batch: dict[str, Tensor], copies: int = 1) -> list[list[int]]:
        """Returns each completion's tokens, up to and with the one that ends it."""
        found = self.tokens(model, batch, copies).tolist()
        ends = (
            next((at for at, t in enumerate(own) if t in self._ends), len(own)) for own in found
        )
        return [own[: end + 1] for own, end in zip(found, ends)]

    def all(
        self, model: Any, prompts: Sequence[Sequence[int]], device: torch.device
    ) -> list[list[int]]:
        size = self.at_once(prompts, device)
        batches = (
            self.padded(prompts[at : at + size], device) for at in range(0, len(prompts), size)
        )
        return [own for batch in batches for own in self.complete(model, batch)]
