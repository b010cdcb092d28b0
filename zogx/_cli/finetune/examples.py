"""What the rows of a table mean, and which of them are held out."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from zogx._cli.finetune.tables import Row, Table
from zogx._cli.runs import UsageError

Messages = list[dict[str, Any]]
T = TypeVar("T")

MASK = "{mask}"
MAX_HELD_OUT = 200
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TEXT_COLUMNS = "text", "sentence", "question", "review", "content"
LABEL_COLUMNS = "label", "labels", "category", "class", "intent", "sentiment"


class UnusableRowError(Exception):
    """Its text is the reason."""


class Example(NamedTuple):
    """Plain text is an answer with no prompt, and a chat has its answers among its messages."""

    prompt: str = ""
    answer: str = ""
    messages: Messages | None = None
    is_label: bool = False

    @property
    def key(self) -> str:
        """What makes two examples ask the same."""
        asked = next((m["content"] for m in self.messages or () if m["role"] == "user"), "")
        return " ".join((self.prompt or asked or self.answer).lower().split())


def usable(rows: Iterable[Any], convert: Callable[[Any], T], name: str) -> list[T]:
    """Converts what it can, and says how many rows it left out, and why."""
    kept, reasons = [], collections.Counter[str]()
    for row in rows:
        try:
            kept.append(convert(row))
        except UnusableRowError as error:
            reasons[str(error)] += 1
    why = "; ".join(f"{count} {reason}" for reason, count in reasons.most_common(5))
    if not kept:
        raise UsageError(f"{name} has no row that can be used: {why or 'it is empty'}")
    if reasons:
        print(f"{name}: skipped {reasons.total()} of {reasons.total() + len(kept)} rows: {why}")
    return kept


def text_in(row: Row, column: str, required: bool = True) -> str:
    value = row.get(column)
    if value is not None and not isinstance(value, (str, int, float)):
        raise UnusableRowError(f"with a {type(value).__name__} in {column!r}, which is no text")
    text = "" if value is None or value != value else str(value)
    if required and not text.strip():
        raise UnusableRowError(f"with nothing in {column!r}")
    return text


def messages_in(row: Row, column: str, role: str = "user") -> Messages:
    """Takes OpenAI's `role` and `content`, ShareGPT's `from` and `value`, or one text by `role`."""
    if not isinstance(turns := row[column], list):
        return [{"role": role, "content": text_in(row, column)}]
    found = []
    for turn in turns:
        turn = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
        if not (speaker := str(turn.pop("from", turn.get("role", ""))).lower()):
            raise UnusableRowError(f"with an entry in {column!r} that has no role")
        content = turn.pop("value", turn.get("content", ""))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("text") for part in content):
                raise UnusableRowError("with content other than text")
            content = "".join(part["text"] for part in content)
        found.append({**turn, "role": _ROLES.get(speaker, speaker), "content": str(content)})
    return found


def filler(table: Table, template: str, text: str | None) -> Callable[[Row], str]:
    """Fills in each {column}. {text} is the column `text`, and {mask} stays."""
    names = set(re.findall(r"\{([\w -]+)\}", template)) - {"mask"}
    columns = {name: text if name == "text" and text else table.find(name) for name in names}
    if not names or not all(columns.values()):
        raise table.lacks(
            f"--template {template!r} has to name some of them, as in '{{text}} It was'"
        )

    def fill(row: Row) -> str:
        values = {f"{{{k}}}": text_in(row, str(v), len(names) == 1) for k, v in columns.items()}
        return re.sub(r"\{[\w -]+\}", lambda match: values.get(match[0], match[0]), template)

    return fill


def column_named(table: Table, given: str | None, usual: Sequence[str]) -> str | None:
    if given and not table.find(given):
        raise table.lacks(f"none is {given!r}")
    return table.find(given) if given else table.find(*usual)


def from_table(
    table: Table, text_column: str | None, label_column: str | None, template: str | None
) -> list[Example]:
    return usable(table.rows, _meaning(table, text_column, label_column, template), table.name)


def _meaning(
    table: Table, text_column: str | None, label_column: str | None, template: str | None
) -> Callable[[Row], Example]:
    text, label = (
        column_named(table, text_column, _TEXT_COLUMNS),
        column_named(table, label_column, LABEL_COLUMNS),
    )
    chat = table.find("messages", "conversations")
    prompt = table.find("prompt", "instruction", "question")
    answer = table.find("completion", "output", "response", "answer")
    if not (text_column or label_column):
        if chat and not template:
            return lambda row: Example(messages=messages_in(row, chat))
        if answer and template:
            fill = filler(table, template, text or prompt)
            return lambda row: Example(fill(row), text_in(row, answer))
        if answer and prompt:
            return _pairs(table, prompt, answer)
    if label and (text or template):
        fill = filler(table, template or "{text}\nLabel:", text)
        return lambda row: Example(fill(row), _label_in(row, label, table), is_label=True)
    if text and not label:
        fill = filler(table, template or "{text}", text)
        return lambda row: Example(answer=fill(row))
    raise table.lacks(
        "needs `prompt` and `completion`, `messages`, `conversations`, `instruction` and `output`,"
        " `text`, or `text` and `label`; name others with --text-column and --label-column"
    )


def _pairs(table: Table, prompt: str, answer: str) -> Callable[[Row], Example]:
    is_continuation = prompt == table.find("prompt")  # it makes sense without roles
    more = None if is_continuation else table.find("input", "context")

    def convert(row: Row) -> Example:
        if isinstance(row[prompt], list) or isinstance(row[answer], list):
            context = [{**message, "weight": 0} for message in messages_in(row, prompt)]
            return Example(messages=context + messages_in(row, answer, "assistant"))
        asked, reply = text_in(row, prompt), text_in(row, answer)
        if more and (extra := text_in(row, more, required=False)).strip():
            asked = f"{asked}\n\n{extra}"
        chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": reply.strip()}]
        return Example(asked, reply, chat) if is_continuation else Example(messages=chat)

    return convert


def _label_in(row: Row, column: str, table: Table) -> str:
    if column in table.classes and row[column] == -1:
        raise UnusableRowError("with no label")
    return re.sub(r"^(-?\d+)\.0$", r"\1", text_in(row, column).strip())


def label_words(examples: Iterable[Example], given: str | None, names: list[str]) -> dict[str, str]:
    """The word for each value of the label column. `names` are the data's own, if it has any."""
    values = sorted({example.answer for example in examples})
    if all(re.fullmatch(r"-?\d+", value) for value in values):
        values.sort(key=int)
    if given:
        words = [word.strip() for word in given.split(",")]
    else:
        words = [(names[int(value)] if names else value).replace("_", " ") for value in values]
    shown = f"{len(values)} values, {values[:12]}{'...' * (len(values) > 12)}"
    if not 2 <= len(values) <= 1000:
        raise UsageError(f"the label column has {shown}; it needs from 2 to 1,000")
    if len(words) != len(values) or not all(words):
        raise UsageError(f"--labels has the words {words}, but the label column has {shown}")
    if not given and len({word.lower() for word in words}) < len(words):
        raise UsageError(f"the label column has {shown}; spell each label in one way")
    return dict(zip(values, words))


def split(rows: list[T], key: Callable[[T], str]) -> tuple[list[T], list[T]]:
    """Holds out a tenth of the prompts, with all of their rows. The seed has no say in it."""
    counts = collections.Counter(map(key, rows))
    if len(counts) < 2:
        raise UsageError("the data has only one distinct prompt; it needs another to hold out")
    held_out: set[str] = set()
    total, wanted = 0, min(len(rows) // 10, MAX_HELD_OUT)
    for one in sorted(counts, key=lambda k: hashlib.sha256(k.encode()).digest())[:-1]:
        if held_out and total + counts[one] > wanted:
            continue
        held_out.add(one)
        total += counts[one]
    return [r for r in rows if key(r) not in held_out], [r for r in rows if key(r) in held_out]


def without(rows: list[T], held_out: list[T], key: Callable[[T], str]) -> list[T]:
    """The training rows whose prompts are not held out."""
    keys = set(map(key, held_out))
    if not (kept := [row for row in rows if key(row) not in keys]):
        print("warning: all training prompts are in --eval-data, so nothing is really held out")
        return rows
    if len(kept) < len(rows):
        print(f"skipped {len(rows) - len(kept)} training rows whose prompts are in --eval-data")
    return kept
