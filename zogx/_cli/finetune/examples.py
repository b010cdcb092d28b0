"""What each row asks and answers, and which rows are held out."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from zogx._cli.finetune.layout import FIELD, Layout
from zogx._cli.finetune.messages import Messages, functions, messages_in, refuse_media
from zogx._cli.finetune.rows import UnusableRowError, text_in, usable
from zogx._cli.finetune.tables import Row, Table
from zogx.cli.runs import UsageError

T = TypeVar("T")

MASK = "\0mask"  # {mask} in a prompt, where the data's own text could not pass for it
MAX_HELD_OUT = 200
_NO_LABELS = {"nan", "n/a", "#n/a", "null"}  # "NA" and "None" can be real classes


class Example(NamedTuple):
    """Plain text is an answer with no prompt, and a chat has its answers among its messages.

    A prompt with messages is read as a chat only by a model that has a chat template.
    """

    prompt: str = ""
    answer: str = ""
    messages: Messages | None = None
    tools: Sequence[dict[str, Any]] = ()
    number: int = 0  # of its row, from 1

    def key(self, questions: int | None = 1) -> str:
        """What makes two examples ask the same. A chat is judged by its first so many questions."""
        asked = [m["content"] for m in self.messages or () if m["role"] == "user"][:questions]
        return " ".join((self.prompt or " ".join(asked) or self.answer).lower().split())


class Converter:
    """Turns a table's rows into examples. `guard` prepares each value for the tokenizer."""

    def __init__(self, table: Table, layout: Layout, guard: Callable[[Any], Any]) -> None:
        self._table, self._layout, self._guard = table, layout, guard
        self._fields = layout.fields(table)
        is_chat = layout.task in ("chats", "completions", "rewards") and not layout.template
        self._system = is_chat and table.find("system", "system_prompt")
        self._tools = is_chat and table.find("tools", "functions")
        more = is_chat and layout.task != "chats" and table.find("input", "context")
        self._more = more not in (layout.prompt, layout.answer) and more
        used = *(self._fields.values() or [layout.prompt]), layout.answer
        used += self._system, self._tools, self._more
        self.unused = [column for column in table.columns if column not in used]

    def all(self) -> list[Example]:
        return usable(list(enumerate(self._table.rows, 1)), lambda x: self(*x), self._table.name)

    def __call__(self, number: int, row: Row, with_answer: bool = True) -> Example:
        task, prompt, answer, template = self._layout
        answer = answer if with_answer else None
        if task == "text":
            return Example(answer=self.prompt_in(row), number=number)
        if template:
            read = self._label if task == "labels" else self._text
            return Example(self.prompt_in(row), read(row, answer) if answer else "", number=number)
        refuse_media(row)
        system = self._text(row, self._system, required=False).strip() if self._system else ""
        chat = [{"role": "system", "content": system}] if system else []
        tools = self._guard(functions(row.get(self._tools), "tools")) if self._tools else []
        assert prompt
        if task == "chats":
            return Example("", "", chat + self._guard(messages_in(row, prompt)), tools, number)
        if isinstance(row.get(prompt), list) or isinstance(row.get(answer or ""), list):
            turns = [{**message, "weight": 0} for message in messages_in(row, prompt, "user")]
            turns += messages_in(row, answer, "assistant") if answer else []
            return Example("", "", chat + self._guard(turns), tools, number)
        asked, reply = self.prompt_in(row), self._text(row, answer) if answer else ""
        chat.append({"role": "user", "content": asked})
        chat += [{"role": "assistant", "content": reply.strip()}] if answer else []
        needs_roles = (
            system or tools or (prompt != self._table.find("prompt") and task != "rewards")
        )
        return Example("" if needs_roles else asked, reply, chat, tools, number)

    def _text(self, row: Row, column: str, required: bool = True) -> str:
        return self._guard(text_in(row, column, required))

    def prompt_in(self, row: Row) -> str:
        """Fills in the template. Without one, an instruction is followed by its input."""
        if not self._layout.template:
            asked = self._text(row, str(self._layout.prompt))
            extra = self._text(row, self._more, required=False) if self._more else ""
            return f"{asked}\n\n{extra}" if extra.strip() else asked
        alone = len(self._fields) == 1
        values = {name: self._text(row, column, alone) for name, column in self._fields.items()}
        return re.sub(FIELD, lambda match: values.get(match[1], MASK), self._layout.template)

    def _label(self, row: Row, column: str) -> str:
        value = re.sub(r"^(-?\d+)\.0$", r"\1", text_in(row, column).strip())
        if value.lower() in _NO_LABELS or (column in self._table.classes and value == "-1"):
            raise UnusableRowError(f"with {value!r} for a label")
        return value


def keys_of(parts: Sequence[Sequence[Example]]) -> list[list[str]]:
    """Returns each example's key. If all chats open alike, their later questions count too."""
    first = [[example.key() for example in part] for part in parts]
    if len({key for part in first for key in part}) > 1:
        return first
    return [[example.key(None) for example in part] for part in parts]


def split(rows: list[T], keys: list[str]) -> tuple[list[T], list[T]]:
    """Holds out a tenth of the prompts, with all of their rows. The seed has no say in it."""
    counts = collections.Counter(keys)
    if len(counts) < 2:
        raise UsageError("the data has only one distinct prompt; it needs another to hold out")
    held_out: set[str] = set()
    room = max(min(len(rows) // 10, MAX_HELD_OUT), min(counts.values()))
    for key in sorted(counts, key=lambda k: hashlib.sha256(k.encode()).digest()):
        if counts[key] <= room:
            held_out.add(key)
            room -= counts[key]
    pairs = list(zip(rows, keys))
    return [r for r, k in pairs if k not in held_out], [r for r, k in pairs if k in held_out]


def without(rows: list[T], keys: list[str], held_out: list[str]) -> tuple[list[T], int]:
    """Returns the training rows whose prompts are not held out.

    If that leaves none it keeps all, and also returns how many held-out rows are trained on.
    """
    taken = set(held_out)
    if not (kept := [row for row, key in zip(rows, keys) if key not in taken]):
        print("warning: all training prompts are in --eval-data, so its figures flatter the model")
        return rows, sum(map(set(keys).__contains__, held_out))
    if len(kept) < len(rows):
        print(f"skipped {len(rows) - len(kept)} training rows whose prompts are in --eval-data")
    return kept, 0
