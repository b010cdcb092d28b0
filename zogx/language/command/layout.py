"""Which task a table's columns give, with the user's options."""

from __future__ import annotations

import re
from typing import NamedTuple

from zogx.cli.runs import UsageError
from zogx.language.command.settings import Settings
from zogx.language.command.tables import Table

FIELD = r"\{([\w .-]+)\}"
_PROMPTS = "prompt", "instruction", "question", "text", "input"
_TEXTS = "text", "sentence", "question", "review", "content"
_LABELS = "label", "labels", "category", "class", "intent", "sentiment", "target"
_COMPLETIONS = "completion", "output", "response", "answer"
CHATS = "messages", "conversations"


class Layout(NamedTuple):
    """Where a table has what the model reads, and what it learns."""

    task: str  # "labels", "completions", "chats", "text" or "rewards"
    prompt: str | None  # a column, which is also the template's {text}
    answer: str | None = None  # the column of the label or the completion
    template: str | None = None
    space: str = " "  # between a template and its completion, where neither has white space

    def fields(self, table: Table) -> dict[str, str]:
        """Returns the column for each name in the template."""
        names = set(re.findall(FIELD, self.template or "")) - {"mask"}
        found = {n: self.prompt if n == "text" and self.prompt else table.find(n) for n in names}
        if self.template and not (names and all(found.values())):
            raise table.lacks(
                f"--template {self.template!r} has to name some of them, as in '{{text}} It was'"
            )
        return {name: str(column) for name, column in found.items()}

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


def _named(
    table: Table, given: str | None, usual: tuple[str, ...], but: str | None = None
) -> str | None:
    if given and not table.find(given):
        raise table.lacks(f"none is {given!r}")
    others = (name for name in usual if not but or table.find(name) != but)
    return table.find(given) if given else table.find(*others)


def task_of(table: Table, settings: Settings, needs_answer: bool = True) -> str:
    """The options decide, and then the columns' names. Naming the prompt changes nothing."""
    text = _named(table, settings.text_column, _TEXTS)
    if settings.reward:
        return "rewards"
    if settings.completion_column:
        return "completions"
    if settings.label_column or settings.labels or "{mask}" in (settings.template or ""):
        return "labels"
    prompt, chats = _named(table, settings.text_column, _PROMPTS), table.find(*CHATS)
    if _has_preferences(table) and prompt != table.find("chosen"):
        return "completions" if settings.text_column or settings.template else "chats"
    if chats and not settings.template and (not settings.text_column or text == chats):
        return "chats"
    if (prompt or settings.template) and _named(table, None, _COMPLETIONS, but=prompt):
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


def has_chats(table: Table) -> bool:
    return bool(table.find(*CHATS))


def _has_preferences(table: Table) -> bool:
    return bool(table.find("chosen") and table.find("rejected", *CHATS))


def verdicts_of(table: Table, layout: Layout) -> str | None:
    """Returns the column that marks each answer as good or bad, as in data for KTO."""
    column = table.find("kto_tag", "label")
    is_answered = layout.task == "chats" or str(layout.answer).strip().lower() in _COMPLETIONS
    if not (column and is_answered) or layout.task == "labels":
        return None
    if column in (layout.prompt, *layout.fields(table).values()):
        return None
    cells = (str(row.get(column)).strip().lower().removesuffix(".0") for row in table.rows)
    values = set(cells) - {"", "none", "nan"}
    if not ("false" in values or {"0"} <= values <= {"0", "1"}):
        return None
    if not values <= {"true", "false"}:
        raise UsageError(
            f"{table.name} has {sorted(values)[:6]} in {column!r}, beside the answers. If these"
            " mark good and bad answers, write only true and false; otherwise rename that column"
        )
    return column


def layout_of(table: Table, settings: Settings, task: str, needs_answer: bool = True) -> Layout:
    """Finds the columns for a task. To predict, the answer's is not needed."""
    answer = None
    is_asked = task == "chats" and table.find(settings.text_column) != table.find("chosen")
    if is_asked and _has_preferences(table) and table.find(*CHATS, *_PROMPTS):
        task = "completions"  # of `chosen`, and not of the earlier turns
    usual: tuple[str, ...]
    if task in ("labels", "completions"):
        given = settings.label_column if task == "labels" else settings.completion_column
        usual = _LABELS if task == "labels" else _COMPLETIONS
        usual = ("chosen", *usual) if task != "labels" and _has_preferences(table) else usual
        own = table.find(settings.text_column)
        answer = _named(table, given, usual, own) if needs_answer or table.find(given) else None
    asked = (*CHATS, *_PROMPTS) if _has_preferences(table) else (*_PROMPTS, *CHATS)
    prompts = {"completions": asked, "chats": (*CHATS, "chosen"), "rewards": _PROMPTS}
    usual = prompts.get(task, _TEXTS)
    usual = ("text", *usual) if "{text}" in (settings.template or "") else usual
    prompt = _named(table, settings.text_column, usual, but=answer)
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


_NEEDS = {
    "labels": "this needs a text and a label; see --text-column and --label-column",
    "completions": "this needs a prompt and an answer; see --text-column and --completion-column",
    "chats": "this needs `messages` or `conversations`",
    "text": "this needs `text`; name another with --text-column",
    "rewards": "--reward needs `prompt`; name another with --text-column",
}
