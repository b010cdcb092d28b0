"""From examples to tokens, and to the positions at which the model is scored."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zogx.language.command import chats
from zogx.language.command.examples import MASK, Example
from zogx.language.command.labels import UNSCORED, Choices, Tokens
from zogx.language.command.rows import UnusableRowError, usable
from zogx.language.text import Text

_CHARACTERS_IN_A_TOKEN = 16  # far above any language's mean
_SHOWN = 600  # characters of an example


class Encoder:
    """`choices` is set for labels, before anything is encoded."""

    choices: Choices | None = None

    def __init__(self, tokenizer: Any, longest: int, is_masked: bool = False) -> None:
        self.tokenizer, self.longest, self._is_masked = tokenizer, longest, is_masked
        self.text = Text(tokenizer)
        self.has_chats = tokenizer.chat_template not in (None, "", chats.PLAIN_CHAT)
        self._end = [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else []

    def shortened(self, value: Any) -> Any:
        """Drops the middle of a huge text, which would be cut anyway, before it is tokenized."""
        most = _CHARACTERS_IN_A_TOKEN * self.longest
        if isinstance(value, dict):
            return {key: self.shortened(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.shortened, value))
        if not isinstance(value, str):
            return value
        value = value[:most] + value[-most:] if len(value) > 2 * most else value
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UnusableRowError("with half of a surrogate pair, which is no character") from None
        return value

    def guard(self, value: Any) -> Any:
        """Prepares a row's value, so that no part of it becomes a control token."""
        return self.text.guard(self.shortened(value))

    def all(self, examples: Sequence[Example], name: str) -> tuple[list[Example], list[Tensor]]:
        """Returns the usable examples, and their rows. It reports those that it skips or cuts."""
        kept, rows, cut = zip(*usable(examples, lambda one: (one, *self.fitted(one)), name))
        if any(cut):
            print(f"{name}: cut {sum(cut)} of {len(rows)} rows to --max-length {self.longest}")
        return list(kept), list(rows)

    def fitted(self, example: Example) -> tuple[Tensor, bool]:
        """Returns the row, and whether it had to be cut."""
        whole = self._whole(example)
        return torch.tensor(self._cut(whole), dtype=torch.int32), len(whole.ids) > self.longest

    def row(self, example: Example) -> Tensor:
        return self.fitted(example)[0]

    def _is_chat(self, example: Example) -> bool:
        return example.messages is not None and (self.has_chats or not example.prompt)

    def prompt(self, example: Example) -> list[int]:
        """Returns the tokens after which the model writes. A chat's last answer is left out."""
        if not self._is_chat(example):
            return self.text.encode((example.prompt or example.answer).rstrip(" "))
        messages = list(example.messages or ())
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        text = chats.render(self.tokenizer, messages, example.tools, add_generation_prompt=True)
        return self.text.encode(text, ends=False)

    def _whole(self, example: Example) -> Tokens:
        if self.choices:
            return self._labelled(example.prompt, self.choices.words[example.answer])
        if self._is_chat(example):
            chat = example.messages or [], example.tools
            return chats.encoded(self.tokenizer, self.text, *chat, self.longest)
        # A token begins with its space, so a space at the prompt's end belongs to the answer.
        asked = example.prompt.rstrip(" ")
        prompt, both = self.text.encode(asked), self.text.encode(example.prompt + example.answer)
        if both[: len(prompt)] == prompt:
            answer = both[len(prompt) :] + self._end
        else:  # a token would hold parts of both
            rest = example.prompt[len(asked) :] + example.answer
            answer = self.text.encode(rest, ends=False) + self._end
        return Tokens((prompt + answer)[:-1], ([UNSCORED] * len(prompt) + answer)[1:])

    def _labelled(self, prompt: str, word: Tokens) -> Tokens:
        assert self.choices
        if not self._is_masked:
            ids = self.text.encode(prompt.split(MASK)[0].rstrip(" "))
            return Tokens(ids + word.ids[:-1], [UNSCORED] * (len(ids) - 1) + word.targets)
        mask = self.tokenizer.mask_token
        head, _, tail = (prompt if MASK in prompt else f"{prompt} {MASK}.").rpartition(MASK)
        masks = mask * self.choices.depth
        ids = self.text.encode(head.replace(mask, "") + masks + tail.replace(mask, ""))
        targets, at = [UNSCORED] * len(ids), ids.index(self.tokenizer.mask_token_id)
        targets[at : at + len(word.targets)] = word.targets
        return Tokens(ids, targets)

    def _cut(self, row: Tokens) -> Tokens:
        """A prompt loses its beginning, down to half of the room. Then the row loses its end."""
        first = next((at for at, target in enumerate(row.targets) if target != UNSCORED), None)
        if first is None or len(row.ids) != len(row.targets):
            raise UnusableRowError("with no token to learn, or none before it")
        if (excess := len(row.ids) - self.longest) <= 0:
            return row
        kept = int(row.ids[0] in self.text.control)
        dropped = min(excess, max(first - self.longest // 2, 0))
        return Tokens(*((part[:kept] + part[kept + dropped :])[: self.longest] for part in row))

    def shown(self, example: Example, row: Tensor) -> str:
        """Writes a row as the model reads it, with what it learns in double brackets."""
        ids, targets = row.tolist()
        if self.choices:
            word = f"[[{self.choices.spelt[example.answer]}]]"
            own = len(self.choices.words[example.answer].ids) - 1
            if self._is_masked:
                masks = rf"(\s*{re.escape(self.tokenizer.mask_token)})+"
                text = re.sub(masks, lambda _: word, self.tokenizer.decode(ids))
            else:
                text = self.tokenizer.decode(ids[: len(ids) - own]) + word
        else:
            pairs = zip([*ids, targets[-1]], [UNSCORED, *targets])
            parts = itertools.groupby(pairs, lambda pair: pair[1] != UNSCORED)
            text = "".join(
                ("[[{}]]" if is_learnt else "{}").format(
                    self.tokenizer.decode([t for t, _ in own if t != UNSCORED])
                )
                for is_learnt, own in parts
            )
        half = _SHOWN // 2
        return text if len(text) <= _SHOWN else f"{text[:half]} ... {text[-half:]}"
