"""Turns a table's rows into examples: prompts, answers and chats.

The options and the columns' names give a `Layout`, which says what is read and what is learnt. A
`Converter` applies it to each row. Chats are brought from the forms in which people store them to
the one that transformers' templates take. The last functions choose the rows to hold out.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from zogx.cli.runs import UsageError
from zogx.language.settings import Settings
from zogx.language.tables import Row, Table, UnusableRowError, json_or_text_in, text_in, usable

T = TypeVar("T")
Messages = list[dict[str, Any]]

_FIELD = r"\{([\w .-]+)\}"
_PROMPTS = "prompt", "instruction", "question", "text", "input"
_TEXTS = "text", "sentence", "question", "review", "content"
_LABELS = "label", "labels", "category", "class", "intent", "sentiment", "target"
_COMPLETIONS = "completion", "output", "response", "answer"
CHATS = "messages", "conversations"
_NEEDS = {
    "labels": "this needs a text and a label; see --text-column and --label-column",
    "completions": "this needs a prompt and an answer; see --text-column and --completion-column",
    "chats": "this needs `messages` or `conversations`",
    "text": "this needs `text`; name another with --text-column",
    "rewards": "--reward needs `prompt`; name another with --text-column",
}

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_MESSAGE_KEYS = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
_MEDIA = "image", "images", "image_url", "audio", "audios", "video", "videos"

MASK = "\0mask"  # {mask} in a prompt, in a form that no text of the data has
MAX_HELD_OUT, _FEWEST_TO_TEST = 400, 20
# A column with these values may mark bad and good answers, or may name two classes.
_UNCLEAR_VERDICTS = ("0", "1"), ("-1", "1"), ("no", "yes"), ("bad", "good"), ("rejected", "chosen")
_NO_LABELS = {"nan", "n/a", "#n/a", "null"}  # "NA" and "None" can be real classes


class Layout(NamedTuple):
    """Says which of a table's columns the model reads, and which it learns to write."""

    task: str  # "labels", "completions", "chats", "text" or "rewards"
    prompt: str | None  # a column, which is also the template's {text}
    answer: str | None = None  # the column of the label or the completion
    template: str | None = None
    space: str = " "  # between a template and its completion, where neither has white space

    @property
    def is_of_release_0_3(self) -> bool:
        """Whether the run began with release 0.3 or earlier, and so reads its rows as that did."""
        return not self.space

    def fields(self, table: Table) -> dict[str, str]:
        """Returns the column for each name in the template."""
        names = set(re.findall(_FIELD, self.template or "")) - {"mask"}
        named = {n: self.prompt if n == "text" and self.prompt else table.find(n) for n in names}
        if self.template and not (names and all(named.values())):
            raise table.lacks(
                f"--template {self.template!r} has to name some of them, as in '{{text}} It was'"
            )
        return {name: str(column) for name, column in named.items()}

    def pinned_in(self, settings: Settings) -> Settings:
        """Returns settings that name the columns, so that another file is read as this one was."""
        answer = {"labels": "label_column", "completions": "completion_column"}.get(self.task)
        named: dict[str, Any] = {answer: self.answer} if answer else {}
        uses_text = not settings.template or "{text}" in settings.template
        named["text_column"] = self.prompt if uses_text else None
        return dataclasses.replace(settings, template=self.template, **named)

    def described(self) -> str:
        asked = (
            f"the template {self.template!r}" if self.template else f"the column {self.prompt!r}"
        )
        return {
            "labels": f"to choose the label in {self.answer!r}, given {asked}",
            "completions": f"to write the completion in {self.answer!r}, given {asked}",
            "chats": f"to write the assistant's turns in {self.prompt!r}",
            "text": f"to write all of {asked}, with no prompt",
            "rewards": f"to raise the reward of its completions of {asked}",
        }[self.task]


def _find_column(
    table: Table, given: str | None, usual: tuple[str, ...], but: str | None = None
) -> str | None:
    """Returns the column that an option gives, or else the first usual one other than `but`."""
    if given and not table.find(given):
        raise table.lacks(f"none is {given!r}")
    others = (name for name in usual if not but or table.find(name) != but)
    return table.find(given) if given else table.find(*others)


def task_of(table: Table, settings: Settings, needs_answer: bool = True) -> str:
    """Picks the task by the options, and then by the names of the columns."""
    text = _find_column(table, settings.text_column, _TEXTS)
    if settings.reward:
        return "rewards"
    if settings.completion_column:
        return "completions"
    if settings.label_column or settings.labels or "{mask}" in (settings.template or ""):
        return "labels"
    prompt = _find_column(table, settings.text_column, _PROMPTS)
    chats = table.find(*CHATS)
    if _has_preferences(table) and prompt != table.find("chosen"):
        return "completions" if settings.text_column or settings.template else "chats"
    if chats and not settings.template and (not settings.text_column or text == chats):
        return "chats"
    if (prompt or settings.template) and _find_column(table, None, _COMPLETIONS, but=prompt):
        return "completions"
    if not needs_answer and (settings.template or (prompt and prompt != table.find("text"))):
        return "completions"
    if (text or settings.template) and table.find(*_LABELS):
        return "labels"
    is_named = settings.text_column or settings.template
    if is_named or (text and (text != table.find("question") or len(table.columns) == 1)):
        return "text"
    raise table.lacks(
        "needs `prompt` and `completion`, `messages`, `text` and `label`, or `text`. Name the"
        " prompt with --text-column, and the answer with --completion-column, or with"
        " --label-column if it is one of a few classes"
    )


def _has_preferences(table: Table) -> bool:
    chosen = table.find("chosen")
    if not (chosen and table.find("rejected", *CHATS)):
        return False
    first = _plain_values(table.rows[:1000], chosen)
    return not (first <= {"true", "false"} or first == {"0", "1"})  # these are flags, not answers


def _plain_values(rows: list[Row], column: str) -> set[str]:
    """Returns a column's distinct values, in lower case and without the empty ones."""
    cells = (str(row.get(column)).strip().lower().removesuffix(".0") for row in rows)
    return set(cells) - {"", "none", "nan"}


def _verdicts_of(table: Table, layout: Layout) -> str | None:
    """Returns the column that marks each answer as good or bad, as in data for KTO."""
    column = table.find("kto_tag", "label")
    if not column or layout.task not in ("chats", "completions"):
        return None
    if column in (layout.prompt, layout.answer, *layout.fields(table).values()):
        return None
    values = _plain_values(table.rows, column)
    is_unclear = any({bad} <= values <= {bad, good} for bad, good in _UNCLEAR_VERDICTS)
    if not (is_unclear or "false" in values or values == {"true"}):
        return None
    if not values <= {"true", "false"}:
        raise UsageError(
            f"{table.name} has {sorted(values)[:6]} in {column!r}, beside the answers. If these"
            " mark good and bad answers, write only true and false; otherwise rename that column"
        )
    return column


def layout_of(table: Table, settings: Settings, task: str, needs_answer: bool = True) -> Layout:
    """Finds the columns for a task. For prediction, the answer's column may be missing."""
    answer = None
    is_asked = task == "chats" and table.find(settings.text_column) != table.find("chosen")
    if is_asked and _has_preferences(table) and table.find(*CHATS, *_PROMPTS):
        task = "completions"  # learn `chosen`, and not the chat's earlier answers
    usual: tuple[str, ...]
    if task in ("labels", "completions"):
        given = settings.label_column if task == "labels" else settings.completion_column
        usual = _LABELS if task == "labels" else _COMPLETIONS
        usual = ("chosen", *usual) if task != "labels" and _has_preferences(table) else usual
        text = table.find(settings.text_column)
        answer = (
            _find_column(table, given, usual, text) if needs_answer or table.find(given) else None
        )
    prompt_names = (*CHATS, *_PROMPTS) if _has_preferences(table) else (*_PROMPTS, *CHATS)
    prompts = {"completions": prompt_names, "chats": (*CHATS, "chosen"), "rewards": _PROMPTS}
    usual = prompts.get(task, _TEXTS)
    usual = ("text", *usual) if "{text}" in (settings.template or "") else usual
    prompt = _find_column(table, settings.text_column, usual, but=answer)
    default = {"labels": "{text}\nLabel:"}.get(task)
    layout = Layout(task, prompt, answer, settings.template or default)
    lacks_answer = needs_answer and task in ("labels", "completions") and not answer
    if lacks_answer or not (prompt or settings.template):
        raise table.lacks(_NEEDS[task])
    if answer and answer in (layout.fields(table).values() if layout.template else [prompt]):
        raise UsageError(
            f"the column {answer!r} is what the model learns, so it cannot be in the prompt too;"
            " take it out of --template or --text-column"
        )
    return layout


def _refuse_media(fields: Row) -> None:
    if media := [key for key in fields if key.lower() in _MEDIA and fields[key]]:
        raise UnusableRowError(
            f"with content other than text, in {media[0]!r} (drop it to train on the text)"
        )


def _decoded(value: Any, what: str) -> Any:
    """Decodes a string as JSON, and returns any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRowError(f"with {what} that are not JSON") from None


def functions_in(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns tools or calls, each as {"type": "function", "function": {"name": ...}}."""
    entries, wrapped = _decoded(value or [], what), []
    for entry in entries if isinstance(entries, list) else [entries]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UnusableRowError(f"with {what} that have no name")
        outer = entry if function is not entry else {}
        wrapped.append({"type": "function", **outer, "function": dict(function)})
    return wrapped


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = functions_in(value, "tool calls")
    for function in (call["function"] for call in calls):
        function["arguments"] = _decoded(function.get("arguments") or {}, "a call's arguments")
    return calls


def _text_of_part(part: Any) -> str:
    fields = part if isinstance(part, dict) else {}
    if fields.get("text") is not None:
        return text_in(fields, "text", required=False)
    if fields.get("type") != "text":
        raise UnusableRowError(f"with content other than text parts ({fields.get('type')!r:.40})")
    if fields.get("value") is None:
        raise UnusableRowError("with a text part that has neither 'text' nor 'value'")
    return text_in(fields, "value", required=False)


def _text_of(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )
    if role == "tool" and isinstance(content, (dict, list)) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return "".join(map(_text_of_part, content))
    return text_in({"content": content}, "content", required=False)


def _message(turn: Any, column: str) -> dict[str, Any]:
    turn = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    if not (speaker := str(turn.pop("from", turn.get("role", ""))).strip().lower()):
        raise UnusableRowError(f"with an entry in {column!r} that has no role")
    _refuse_media(turn)
    role = _ROLES.get(speaker, speaker)
    content = turn.pop("value", turn.get("content", ""))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":  # ShareGPT gives a tool call this role
        role, content, calls = "assistant", "", content
    message = {**turn, "role": role, "content": _text_of(content, role)}
    if role == "user" and not message["content"].strip():
        raise UnusableRowError(f"with an empty question in {column!r}")
    return {**message, "tool_calls": _calls(calls)} if calls else message


def _as_turns(value: Any, takes_one: bool = True) -> Any:
    """Returns messages as a list, from JSON or from one message. Other values stay the same."""
    if isinstance(value, str) and value.startswith(("[{'role':", "[{'content':", "[{'from':")):
        raise UnusableRowError("with messages as Python prints them (write them by json.dumps)")
    with contextlib.suppress(UnusableRowError):
        decoded = _decoded(value, "messages")
        turns = decoded if isinstance(decoded, list) else [decoded] * takes_one
        keys = set(turns[0]) if turns and isinstance(turns[0], dict) else set()
        if any(keys >= pair for pair in _MESSAGE_KEYS):
            return turns
    return value


def messages_in(row: Row, column: str, role: str | None = None) -> Messages:
    """Reads messages with OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    Given a `role`, it also accepts a plain text, as one message with that role.
    """
    if isinstance(turns := row.get(column), list):
        return [_message(turn, column) for turn in turns]
    if role is None:
        raise UnusableRowError(f"with no list of messages in {column!r}")
    return [{"role": role, "content": text_in(row, column)}]


def _as_prompt(messages: Messages, count: int | None = None) -> Messages:
    """Marks the first `count` messages as not to be learnt: by default, up to the last question."""
    if count is None:
        count = max((at for at, one in enumerate(messages) if one["role"] == "user"), default=0)
    return [{**message, "weight": 0} for message in messages[:count]] + messages[count:]


class Example(NamedTuple):
    """Holds what one row teaches the model.

    Plain text is an answer with no prompt, and a chat has its answers among its messages.
    A prompt with messages is read as a chat only by a model that has a chat template.
    """

    prompt: str = ""
    answer: str = ""
    messages: Messages | None = None
    tools: Sequence[dict[str, Any]] = ()
    number: int = 0  # the row's number in the table, from 1

    def key(self, questions: int | None = 1) -> str:
        """Returns a key that equal prompts share. A chat's key has its first `questions`."""
        asked = [m["content"] for m in self.messages or () if m["role"] == "user"][:questions]
        return " ".join((self.prompt or " ".join(asked) or self.answer).lower().split())


class Converter:
    """Turns a table's rows into examples. `guard` prepares each value for the tokenizer."""

    def __init__(
        self, table: Table, layout: Layout, guard: Callable[[Any], Any], needs_answer: bool = True
    ) -> None:
        self._table, self._guard = table, guard
        self._layout = layout if needs_answer else layout._replace(answer=None)
        self._fields = layout.fields(table)
        self._chosen = table.find("chosen")
        is_chat = layout.task in ("chats", "completions", "rewards") and not layout.template
        self._system = is_chat and table.find("system", "system_prompt")
        self._tools = is_chat and table.find("tools", "functions")
        # With a reward, these columns may hold a grader's text, which the model must not see.
        joins = layout.task == "completions" or (
            layout.task == "rewards" and layout.is_of_release_0_3
        )
        context = is_chat and joins and table.find("input", "context")
        self._more = context not in (layout.prompt, layout.answer) and context
        used = *(self._fields.values() or [layout.prompt]), layout.answer
        self._verdicts = _verdicts_of(table, layout) if needs_answer else None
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
            has_space = not reply or asked[-1].isspace() or reply[0].isspace()
            return Example(asked if has_space else asked + space, reply, number=number)
        _refuse_media(row)
        system = self._text(row, self._system, required=False).strip() if self._system else ""
        chat = [{"role": "system", "content": system}] if system else []
        tools = self._guard(functions_in(self._tools and row.get(self._tools), "tools"))
        assert prompt
        if task != "rewards":
            is_text = isinstance(row.get(prompt), str)  # then one JSON object is plain text
            row = {**row, prompt: _as_turns(row.get(prompt), takes_one=not is_text)}
        # After a plain prompt, the JSON of a message may be the very text to learn.
        if answer and (isinstance(row.get(prompt), list) or answer == self._chosen):
            row = {**row, answer: _as_turns(row.get(answer))}
        if task == "chats" or list in (type(row.get(prompt)), type(row.get(answer or ""))):
            turns = self._guard(self._chat(row, prompt, answer))
            return Example("", "", chat + turns, tools, number)
        asked, reply = self.prompt_in(row), self._text(row, answer) if answer else ""
        chat.append({"role": "user", "content": asked})
        chat += [{"role": "assistant", "content": reply.strip()}] if answer else []
        is_instruction = prompt != self._table.find("prompt") and task != "rewards"
        needs_roles = system or tools or is_instruction
        return Example("" if needs_roles else asked, reply, chat, tools, number)

    def _chat(self, row: Row, prompt: str, answer: str | None) -> Messages:
        if self._layout.task == "chats":
            turns = messages_in(row, prompt)
            return _as_prompt(turns) if prompt == self._chosen else turns
        reply = messages_in(row, answer, "assistant") if answer else []
        if reply and answer == self._chosen and reply[0]["role"] in ("system", "user"):
            return _as_prompt(reply)  # it is the whole chat, with its prompt
        if isinstance(row.get(prompt), list):
            asked = messages_in(row, prompt)
        else:
            asked = [{"role": "user", "content": self._plain_prompt(row)}]
        is_answered = asked and asked[-1]["role"] == "assistant"
        if reply and is_answered and prompt == self._table.find(*CHATS):
            raise UnusableRowError(
                f"with an answer both in {answer!r} and at the end of {prompt!r}"
            )
        return _as_prompt(asked + reply, len(asked))

    def _text(self, row: Row, column: str, required: bool = True) -> str:
        return self._guard(text_in(row, column, required))

    def _plain_prompt(self, row: Row) -> str:
        """Returns the prompt's text. An instruction is followed by its input."""
        asked = text_in(row, str(self._layout.prompt))
        extra = text_in(row, self._more, required=False) if self._more else ""
        return f"{asked}\n\n{extra}" if extra.strip() else asked

    def prompt_in(self, row: Row) -> str:
        """Returns the prompt after `guard`, from the template if there is one."""
        if not self._layout.template:
            return self._guard(self._plain_prompt(row))
        values = {name: self._guard(json_or_text_in(row, c)) for name, c in self._fields.items()}
        if not any(map(str.strip, values.values())):
            raise UnusableRowError(f"with nothing in {min(self._fields.values())!r}")
        return re.sub(_FIELD, lambda match: values.get(match[1], MASK), self._layout.template)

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


def split(keys: list[str], most: int = MAX_HELD_OUT) -> set[str]:
    """Returns the prompts to hold out, which have a tenth of the rows. No seed affects them."""
    counts = collections.Counter(keys)
    if len(counts) < 2:
        raise UsageError("the data has only one distinct prompt; it needs another to hold out")
    return _some_prompts(counts, max(min(len(keys) // 10, most), min(counts.values())))


def for_choosing(keys: list[str]) -> set[str]:
    """Returns the held-out prompts that choose the best model. The other half then tests it.

    If a half would be too small to say anything, it returns all.
    """
    half = _some_prompts(counts := collections.Counter(keys), len(keys) // 2)
    return half if sum(map(counts.__getitem__, half)) >= _FEWEST_TO_TEST else set(keys)


def _some_prompts(counts: collections.Counter[str], room: int) -> set[str]:
    """Returns prompts that have up to `room` rows in all."""
    chosen = set()
    for key in sorted(counts, key=lambda k: hashlib.sha256(k.encode()).digest()):
        if counts[key] <= room:
            chosen.add(key)
            room -= counts[key]
    return chosen


def parted(rows: list[T], keys: list[str], chosen: set[str]) -> tuple[list[T], list[T]]:
    """Returns the rows whose prompts are not chosen, and those whose prompts are."""
    pairs = list(zip(rows, keys))
    return [r for r, k in pairs if k not in chosen], [r for r, k in pairs if k in chosen]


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
