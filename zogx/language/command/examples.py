"""What each row asks and answers, and which rows are held out."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from zogx.cli.runs import UsageError
from zogx.language.command import messages
from zogx.language.command.layout import CHATS, FIELD, Layout, verdicts_of
from zogx.language.command.messages import Messages
from zogx.language.command.rows import UnusableRowError, json_or_text_in, text_in, usable
from zogx.language.command.tables import Row, Table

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

    def __init__(
        self, table: Table, layout: Layout, guard: Callable[[Any], Any], needs_answer: bool = True
    ) -> None:
        self._table, self._guard = table, guard
        self._layout = layout if needs_answer else layout._replace(answer=None)
        self._fields, self._chosen = layout.fields(table), table.find("chosen")
        is_chat = layout.task in ("chats", "completions", "rewards") and not layout.template
        self._system = is_chat and table.find("system", "system_prompt")
        self._tools = is_chat and table.find("tools", "functions")
        more = is_chat and layout.task != "chats" and table.find("input", "context")
        self._more = more not in (layout.prompt, layout.answer) and more
        used = *(self._fields.values() or [layout.prompt]), layout.answer
        self._verdicts = verdicts_of(table, layout) if needs_answer else None
        used += self._system, self._tools, self._more, self._verdicts
        self.unused = [column for column in table.columns if column not in used]

    def all(self) -> list[Example]:
        return usable(list(enumerate(self._table.rows, 1)), lambda x: self(*x), self._table.name)

    def __call__(self, number: int, row: Row) -> Example:
        task, prompt, answer, template, space = self._layout
        if not row:
            raise UnusableRowError("with no values, or with those of the header")
        if self._verdicts and text_in(row, self._verdicts).strip().lower() != "true":
            raise UnusableRowError(f"with an answer that {self._verdicts!r} marks as false")
        if task == "text":
            return Example(answer=self.prompt_in(row), number=number)
        if task == "labels":
            label = self._label(row, answer) if answer else ""
            return Example(self.prompt_in(row), label, number=number)
        if template:
            asked, reply = self.prompt_in(row), self._text(row, answer) if answer else ""
            is_apart = not reply or asked[-1].isspace() or reply[0].isspace()
            return Example(asked if is_apart else asked + space, reply, number=number)
        messages.refuse_media(row)
        system = self._text(row, self._system, required=False).strip() if self._system else ""
        chat = [{"role": "system", "content": system}] if system else []
        tools = self._guard(messages.functions(self._tools and row.get(self._tools), "tools"))
        assert prompt
        if task != "rewards":
            row = {**row, prompt: messages.as_turns(row.get(prompt))}
        # After a plain prompt, the JSON of a message may be the very text to learn.
        if answer and (isinstance(row.get(prompt), list) or answer == self._chosen):
            row = {**row, answer: messages.as_turns(row.get(answer))}
        if task == "chats" or list in (type(row.get(prompt)), type(row.get(answer or ""))):
            turns = self._guard(self._chat(row, prompt, answer))
            return Example("", "", chat + turns, tools, number)
        asked, reply = self.prompt_in(row), self._text(row, answer) if answer else ""
        chat.append({"role": "user", "content": asked})
        chat += [{"role": "assistant", "content": reply.strip()}] if answer else []
        needs_roles = (
            system or tools or (prompt != self._table.find("prompt") and task != "rewards")
        )
        return Example("" if needs_roles else asked, reply, chat, tools, number)

    def _chat(self, row: Row, prompt: str, answer: str | None) -> Messages:
        if self._layout.task == "chats":
            turns = messages.messages_in(row, prompt)
            return messages.as_prompt(turns) if prompt == self._chosen else turns
        reply = messages.messages_in(row, answer, "assistant") if answer else []
        if reply and answer == self._chosen and reply[0]["role"] in ("system", "user"):
            return messages.as_prompt(reply)  # it is the whole chat, with its prompt
        asked = messages.messages_in(row, prompt, "user")
        is_answered = asked and asked[-1]["role"] == "assistant"
        if reply and is_answered and prompt == self._table.find(*CHATS):
            raise UnusableRowError(
                f"with an answer both in {answer!r} and at the end of {prompt!r}"
            )
        return messages.as_prompt(asked + reply, len(asked))

    def _text(self, row: Row, column: str, required: bool = True) -> str:
        return self._guard(text_in(row, column, required))

    def prompt_in(self, row: Row) -> str:
        """Fills in the template. Without one, an instruction is followed by its input."""
        if not self._layout.template:
            asked = self._text(row, str(self._layout.prompt))
            extra = self._text(row, self._more, required=False) if self._more else ""
            return f"{asked}\n\n{extra}" if extra.strip() else asked
        values = {name: self._guard(json_or_text_in(row, c)) for name, c in self._fields.items()}
        if not any(map(str.strip, values.values())):
            raise UnusableRowError(f"with nothing in {min(self._fields.values())!r}")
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
