"""Tokenizes a template's output so that the data in it never becomes a control token."""

from __future__ import annotations

import re
from typing import Any

_PRIVATE_USE = 0x100000  # where Unicode's last plane begins
_THOUGHTS = "<think>", "</think>"  # which chat templates look for in an answer


class Text:
    """`guard` the data, fill a template with it, and `encode` the result.

    Guarding swaps the first character of each control token for one that no text has. Encoding
    swaps it back, and spells such a token out as ordinary text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {token.content: number for number, token in added if token.special}
        self.control = set(self._ids.values())
        names = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(f"({names})")
        self._swaps = {_PRIVATE_USE + ord(name[0]) % 0xFFFE: name[0] for name in self._ids}

    def guard(self, value: Any, keeps: tuple[str, ...] = ()) -> Any:
        """Guards a string, or all strings in lists and dicts, such as a chat's messages."""

        def swapped(found: re.Match[str]) -> str:
            name = found[0]
            return name if name in keeps else chr(_PRIVATE_USE + ord(name[0]) % 0xFFFE) + name[1:]

        if isinstance(value, dict):
            keeps = _THOUGHTS if value.get("role") == "assistant" else keeps
            return {self.guard(key): self.guard(inner, keeps) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.guard(inner, keeps) for inner in value]
        return self._pattern.sub(swapped, value) if isinstance(value, str) else value

    def restored(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._swaps)

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the tokens, with none added at the ends, and where each lies in the text."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        if self.restored(text) == text:
            found = self._tokenizer(text, **options)
            return found["input_ids"], found["offset_mapping"]
        ids, spans, at = [], [], 0
        for part in self._pattern.split(text):
            if part in self._ids:
                ids.append(self._ids[part])
                spans.append((at, at + len(part)))
            else:
                found = self._tokenizer(self.restored(part), split_special_tokens=True, **options)
                ids += found["input_ids"]
                spans += [(at + start, at + stop) for start, stop in found["offset_mapping"]]
            at += len(part)
        return ids, spans

    def encode(self, text: str, ends: bool = True) -> list[int]:
        """With `ends`, it adds the tokens that the tokenizer puts around any text."""
        if self.restored(text) == text:
            return self._tokenizer.encode(text, add_special_tokens=ends, verbose=False)
        around = self._tokenizer.encode("a", add_special_tokens=ends)
        own = [at for at, token in enumerate(around) if token not in self.control]
        return around[: own[0]] + self.spans(text)[0] + around[own[-1] + 1 :]
