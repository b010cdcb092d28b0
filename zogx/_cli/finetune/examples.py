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

MASK = "\0mask"  # {mask} in a prompt, where the data's own text could not pass for it
_FIELD = r"\{([\w .-]+)\}"
MAX_HELD_OUT = 200
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
PROMPT_COLUMNS = "prompt", "instruction", "question", "text"
_TEXT_COLUMNS = "text", "sentence", "question", "review", "content"
LABEL_COLUMNS = "label", "labels", "category", "class", "intent", "sentiment", "target"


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
        asked = " ".join(m["content"] for m in self.messages or () if m["role"] == "user")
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
    value = row[column]
    if value is not None and not isinstance(value, (str, int, float)):
        raise UnusableRowError(f"with a {type(value).__name__} in {column!r}, which is no text")
    text = "" if value is None or value != value else str(value)
    if isinstance(value, float) and value.is_integer():  # 42, in a column that also has 1.5
        text = str(int(value))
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
        if not isinstance(content, str):
            is_list = isinstance(content, list)
            if not is_list or not all(isinstance(p, dict) and p.get("text") for p in content):
                raise UnusableRowError("with content other than text")
            content = "".join(part["text"] for part in content)
        found.append({**turn, "role": _ROLES.get(speaker, speaker), "content": content})
    return found


def filler(table: Table, template: str, text: str | None) -> Callable[[Row], str]:
    """Fills in each {column}. {text} is the column `text`, and {mask} becomes MASK."""
    names = set(re.findall(_FIELD, template)) - {"mask"}
    columns = {name: text if name == "text" and text else table.find(name) for name in names}
    if not names or not all(columns.values()):
        raise table.lacks(
            f"--template {template!r} has to name some of them, as in '{{text}} It was'"
        )

    def fill(row: Row) -> str:
        values = {f"{{{k}}}": text_in(row, str(v), len(names) == 1) for k, v in columns.items()}
        return re.sub(_FIELD, lambda match: values.get(match[0], MASK), template)

    return fill


def column_named(table: Table, given: str | None, usual: Sequence[str]) -> str | None:
    if given and not table.find(given):
        raise table.lacks(f"none is {given!r}")
    return table.find(given) if given else table.find(*usual)


class _Watched(dict[str, Any]):
    """A row that notes which of its columns are read."""

    def __init__(self, row: Row, used: set[str]) -> None:
        super().__init__(row)
        self._used = used

    def __getitem__(self, column: str) -> Any:
        self._used.add(column)
        return super().__getitem__(column)


def from_table(
    table: Table, text_column: str | None, label_column: str | None, template: str | None
) -> list[Example]:
    used: set[str] = set()
    convert = _meaning(table, text_column, label_column, template)
    found = usable((_Watched(row, used) for row in table.rows), convert, table.name)
    if unused := [column for column in table.columns if column not in used]:
        print(f"{table.name}: using the columns {sorted(used)}, and not {unused}")
    return found


def _meaning(
    table: Table, text_column: str | None, label_column: str | None, template: str | None
) -> Callable[[Row], Example]:
    text = column_named(table, text_column, _TEXT_COLUMNS)
    label = column_named(table, label_column, LABEL_COLUMNS)
    chat = table.find("messages", "conversations")
    prompt = column_named(table, text_column, (*PROMPT_COLUMNS, "input"))
    answer = table.find("completion", "output", "response", "answer")
    if not (label_column or (text_column and label)):
        if chat and not (template or text_column):
            return lambda row: Example(messages=_system(table, row) + messages_in(row, chat))
        if answer and template and answer != prompt:
            fill = filler(table, template, prompt)
            return lambda row: Example(fill(row), text_in(row, answer))
        if answer and prompt and answer != prompt:
            return lambda row: _pair(table, row, prompt, answer)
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


def _system(table: Table, row: Row) -> Messages:
    column = table.find("system", "system_prompt")
    text = text_in(row, column, required=False).strip() if column else ""
    return [{"role": "system", "content": text}] if text else []


def prompt_in(table: Table, row: Row, column: str) -> str:
    """An instruction is followed by its input."""
    asked, more = text_in(row, column), table.find("input", "context")
    extra = text_in(row, more, required=False) if more and more != column else ""
    return f"{asked}\n\n{extra}" if extra.strip() else asked


def _pair(table: Table, row: Row, prompt: str, answer: str) -> Example:
    system = _system(table, row)
    if isinstance(row[prompt], list) or isinstance(row[answer], list):
        context = [{**message, "weight": 0} for message in messages_in(row, prompt)]
        return Example(messages=system + context + messages_in(row, answer, "assistant"))
    asked, reply = prompt_in(table, row, prompt), text_in(row, answer)
    chat = [*system, {"role": "user", "content": asked}]
    chat.append({"role": "assistant", "content": reply.strip()})
    is_continuation = prompt == table.find("prompt") and not system  # it needs no roles
    return Example(asked, reply, chat) if is_continuation else Example(messages=chat)


def _label_in(row: Row, column: str, table: Table) -> str:
    if column in table.classes and row[column] == -1:
        raise UnusableRowError("with no label")
    return re.sub(r"^(-?\d+)\.0$", r"\1", text_in(row, column).strip())


def label_words(examples: Iterable[Example], given: str | None, names: list[str]) -> dict[str, str]:
    """The word for each value of the label column. `names` are the data's own, if it has any."""
    values = sorted({example.answer for example in examples})
    if all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in values):
        values.sort(key=float)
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
