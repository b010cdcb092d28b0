"""From examples to tokens, and to the positions at which the model is scored."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zogx._cli.finetune.examples import MASK, Example, Messages, UnusableRowError, usable
from zogx._cli.runs import UsageError

UNSCORED = -1
# For a tokenizer with none of its own. It is saved with the model.
PLAIN_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Tokens(NamedTuple):
    """One row. The output at a position is scored on its target, where it has one."""

    ids: list[int]
    targets: list[int]


class Choices:
    """Label words as a tree of tokens. Only the tokens at which words part ways are scored.

    A target is then an edge of the tree, and it competes with the other edges of its fork.
    """

    def __init__(self, tokenizer: Any, words: dict[str, str], space: str) -> None:
        spelt = {
            value: tuple(tokenizer.encode(space + word, add_special_tokens=False))
            for value, word in words.items()
        }
        distinct = set(spelt.values())
        if len(distinct) < len(set(words.values())) or len(distinct) < 2 or () in distinct:
            raise UsageError(
                f"the tokenizer cannot tell {list(words.values())} apart; see --labels"
            )
        if any(word[:end] in distinct for word in distinct for end in range(len(word))):
            stop = tokenizer.encode("a.", add_special_tokens=False)[-1]  # as for "card, card lost"
            spelt = {value: (*word, stop) for value, word in spelt.items()}
        forks: dict[tuple[int, ...], set[int]] = {}
        for word in spelt.values():
            for at, token in enumerate(word):
                forks.setdefault(word[:at], set()).add(token)
        edges = [(*stem, t) for stem, ends in forks.items() if len(ends) > 1 for t in sorted(ends)]
        numbers = {edge: number for number, edge in enumerate(edges)}
        self.tokens = torch.tensor([edge[-1] for edge in edges])
        self.rivals = torch.tensor([[a[:-1] == b[:-1] for b in edges] for a in edges])
        self.words: dict[str, Tokens] = {}
        for value, word in spelt.items():
            path = [numbers.get(word[: at + 1], UNSCORED) for at in range(len(word))]
            depth = max(at for at, edge in enumerate(path) if edge != UNSCORED) + 1
            self.words[value] = Tokens(list(word[:depth]), path[:depth])
        self.depth = max(len(word.ids) for word in self.words.values())

    def among_rivals(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.tokens, self.rivals = self.tokens.to(logits.device), self.rivals.to(logits.device)
        return logits[:, self.tokens].masked_fill(~self.rivals[targets], -torch.inf)


class Encoder:
    def __init__(
        self, tokenizer: Any, max_length: int, choices: Choices | None, is_masked: bool = False
    ) -> None:
        self._tokenizer, self._longest = tokenizer, max_length
        self._choices, self._is_masked = choices, is_masked
        self._chats = bool(tokenizer.chat_template)
        self._end = [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else []
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}

    def all(self, examples: Sequence[Example], name: str) -> list[tuple[str, Tensor]]:
        """Each row's key, and its `Tokens` as a tensor. It reports those that it skips or cuts."""
        lengths = []

        def encode(example: Example) -> tuple[str, Tensor]:
            row = self._whole(example)
            kept = self._cut(row)
            lengths.append(len(row.ids))
            return example.key, torch.tensor(kept, dtype=torch.int32)

        rows = usable(examples, encode, name)
        if cut := sum(length > self._longest for length in lengths):
            print(
                f"{name}: cut {cut} of {len(rows)} rows to --max-length {self._longest}; the"
                f" longest has {max(lengths)} tokens"
            )
        return rows

    def _encode(self, text: str, special: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _whole(self, example: Example) -> Tokens:
        if self._choices:
            return self._labelled(example.prompt, self._choices, example.answer)
        if example.messages is not None and (self._chats or not example.prompt):
            return self._chat(example.messages)
        prompt = self._encode(example.prompt)
        answer = self._encode(example.answer, special=False) + self._end
        return Tokens((prompt + answer)[:-1], ([UNSCORED] * len(prompt) + answer)[1:])

    def _labelled(self, prompt: str, choices: Choices, value: str) -> Tokens:
        word = choices.words[value]
        if not self._is_masked:
            ids = self._encode(prompt.split(MASK)[0].rstrip(" "))
            return Tokens(ids + word.ids[:-1], [UNSCORED] * (len(ids) - 1) + word.targets)
        mask = self._tokenizer.mask_token
        head, _, tail = (prompt if MASK in prompt else f"{prompt} {MASK}.").rpartition(MASK)
        ids = self._encode(head.replace(mask, "") + mask * choices.depth + tail.replace(mask, ""))
        targets, at = [UNSCORED] * len(ids), ids.index(self._tokenizer.mask_token_id)
        targets[at : at + len(word.targets)] = word.targets
        return Tokens(ids, targets)

    def _chat(self, messages: Messages) -> Tokens:
        """Only the answers count, each with the token that ends it."""
        text = render(self._tokenizer, messages)
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, spans, end = found["input_ids"], found["offset_mapping"], 0
        targets = [UNSCORED] * len(ids)
        for turn, message in enumerate(messages):
            answer = message["content"].strip()
            if not (
                turn and message["role"] == "assistant" and answer and message.get("weight", 1)
            ):
                continue
            asked = render(self._tokenizer, messages[:turn], add_generation_prompt=True)
            shared = os.path.commonprefix([asked, text])  # noqa: RUF071
            start = text.find(answer, max(len(shared), end))
            if start < 0:
                raise UnusableRowError("with an answer that the chat template rewrites")
            end = start + len(answer)
            places = [at for at, (a, b) in enumerate(spans) if a < end and b > start]
            after = range(places[-1] + 1, min(places[-1] + 3, len(ids)))
            last = next((at for at in after if ids[at] in self._special), places[-1])
            targets[places[0] : last + 1] = ids[places[0] : last + 1]
        if not end:
            raise UnusableRowError("with no answer in text from the assistant")
        return Tokens(ids[:last], targets[1 : last + 1])

    def _cut(self, row: Tokens) -> Tokens:
        """A prompt loses its beginning, down to half of the room. Then the row loses its end."""
        scored = [at for at, target in enumerate(row.targets) if target != UNSCORED]
        if not scored:
            raise UnusableRowError("with no token to learn")
        if (excess := len(row.ids) - self._longest) <= 0:
            return row
        kept = int(row.ids[0] in self._special)
        dropped = min(excess, max(scored[0] - self._longest // 2, 0))
        return Tokens(*((part[:kept] + part[kept + dropped :])[: self._longest] for part in row))


def render(tokenizer: Any, messages: Messages, **options: Any) -> str:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template may raise anything
        raise UnusableRowError(f"that the chat template refuses ({error})") from None


def collate(rows: Sequence[Tensor], length: int = 0) -> dict[str, Tensor]:
    """Pads on the right, so that no position moves, to at least this length."""
    padded = torch.nn.utils.rnn.pad_sequence([row.T for row in rows], True, UNSCORED)
    padded = F.pad(padded, (0, 0, 0, max(length - padded.shape[1], 0)), value=UNSCORED)
    ids, targets = padded.long().unbind(2)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "targets": targets}
    # Found here, since a mask would make each forward pass wait for a GPU.
    return {**batch, "places": (targets != UNSCORED).flatten().nonzero()[:, 0]}


def with_fewer_targets(batch: Mapping[str, Tensor], most: int, seed: int) -> dict[str, Tensor]:
    """Returns the batch with a random sample of its scored positions."""
    places, targets = batch["places"], batch["targets"]
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(seed))
    order = order.to(places.device)
    fewer = targets.flatten().index_fill(0, places[order[most:]], UNSCORED).view_as(targets)
    return {**batch, "targets": fewer, "places": places[order[:most].sort().values]}
