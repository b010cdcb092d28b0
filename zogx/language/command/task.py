"""Brings a model and the data together, and shows the user what will be learnt."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from typing import Any, NamedTuple

from zogx.cli.runs import UsageError
from zogx.language.command import examples, layout, rewards, tables
from zogx.language.command.encoding import Encoder
from zogx.language.command.examples import Converter, Example
from zogx.language.command.labels import Choices, label_words
from zogx.language.command.layout import Layout
from zogx.language.command.pretrained import Pretrained
from zogx.language.command.settings import Settings
from zogx.language.command.tables import Table

_NAME_THE_ANSWER = "; to learn one as the answer, give --completion-column, or --label-column"
EVALUATION_SPLITS = "validation", "test", "train"


class Task(NamedTuple):
    model: Pretrained
    layout: Layout
    words: dict[str, str]  # for each label's value
    training: list[Any]
    held_out: list[Any]
    trained_on: int  # how many of the held-out rows are in the training rows too

    @property
    def choices(self) -> Choices | None:
        return self.model.encoder.choices


def read(name: str, settings: Settings, splits: tuple[str, ...] = ("train",)) -> Table:
    floats = float if settings.reward else tables.Decimal
    return tables.read(name, splits, not settings.no_quoting, floats)


def converter_for(
    table: Table, found: Layout, encoder: Encoder, needs_answer: bool = True
) -> Converter:
    """Only plain text keeps its control tokens, since it may hold chats that are written out."""
    guard = encoder.shortened if found.task == "text" else encoder.guard
    return Converter(table, found, guard, needs_answer)


def choices_for(words: dict[str, str], settings: Settings, encoder: Encoder) -> Choices:
    starts_line = (settings.template or "").split("{mask}")[0].endswith("\n")
    return Choices(encoder.tokenizer, words, "" if starts_line else " ")


def load(settings: Settings, saved: dict[str, Any] | None = None) -> Task:
    """Reads and encodes the rows. `saved` is the record of a run that is resumed."""
    found = [read(settings.data, settings) if settings.data else rewards.comparisons()]
    if settings.eval_data:
        found.append(read(settings.eval_data, settings, EVALUATION_SPLITS))
    task = (saved and saved["task"]) or layout.task_of(found[0], settings)
    space = (saved or {}).get("space", " ")
    layouts = [layout.layout_of(table, settings, task)._replace(space=space) for table in found]
    model = Pretrained(settings, base=(saved or {}).get("base"))
    encoder = model.encoder
    if model.is_masked and task != "labels":
        raise found[0].lacks(
            f"{settings.model} is a masked model, which needs a text and a label; see"
            " --text-column and --label-column"
        )
    if not model.is_masked and (settings.template or "").partition("{mask}")[2].count("{"):
        raise UsageError(f"{settings.model} reads from left to right; end --template at {{mask}}")

    converters = [converter_for(*pair, encoder) for pair in zip(found, layouts)]
    unused, advice = converters[0].unused, _NAME_THE_ANSWER * (task == "text")
    if task == "text" and unused and not saved and re.search(r"[\w:]\s*$", settings.template or ""):
        raise UsageError(
            f"--template ends as a prompt does, and the columns {unused} are not used{advice}. To"
            " learn the template's own text, end it with a full stop or a column."
        )
    print(f"task: {layouts[0].described()}")
    if unused and task != "rewards":
        print(f"not using the columns {unused}{advice}")
    parts, words = [converter.all() for converter in converters], {}
    if task == "labels":
        words = _words(parts, settings, found[0].classes.get(str(layouts[0].answer), []))
        encoder.choices = choices_for(words, settings, encoder)
    encoded: list[tuple[list[Example], list[Any]]]
    if task == "rewards":
        room = encoder.longest - rewards.new_tokens(settings)
        encoded = [rewards.rows_of(*three, encoder, room) for three in zip(parts, found, layouts)]
    else:
        encoded = [encoder.all(part, table.name) for part, table in zip(parts, found)]
    parts, rows = map(list, zip(*encoded))
    _check_tokens(model, [row for part in rows for row in part])
    _show(parts[0][0], rows[0][0], encoder)

    keys = examples.keys_of(parts)
    if len(rows) == 1:
        return Task(model, layouts[0], words, *examples.split(rows[0], keys[0]), 0)
    training, trained_on = examples.without(rows[0], keys[0], keys[1])
    return Task(model, layouts[0], words, training, rows[1], trained_on)


def _words(parts: list[list[Example]], settings: Settings, names: list[str]) -> dict[str, str]:
    words = label_words((e.answer for part in parts for e in part), settings.labels, names)
    shown = ", ".join(w if v == w else f"{v} = {w}" for v, w in list(words.items())[:12])
    print(f"labels: {shown}{', ...' * (len(words) > 12)}")
    return words


def _check_tokens(model: Pretrained, rows: list[Any]) -> None:
    if isinstance(rows[0], dict):
        return model.check_tokens(max(row["prompt_ids"]) for row in rows)
    if choices := model.encoder.choices:  # whose targets are no tokens
        return model.check_tokens([*choices.tokens.tolist(), *(int(r[0].max()) for r in rows)])
    return model.check_tokens(int(row.max()) for row in rows)


def _show(example: Example, row: Any, encoder: Encoder) -> None:
    if isinstance(row, dict):
        text = encoder.tokenizer.decode(row["prompt_ids"])[-600:] + "[[its own completion]]"
    else:
        text = encoder.shown(example, row)
    print(f"row {example.number} as the model reads it, with what it learns in [[ ]]:")
    print(textwrap.indent(text, "  | ", lambda _: True))


def with_columns(settings: Settings, found: Layout) -> Settings:
    """Returns the settings with the columns named, so that another file is read as this one was."""
    answer = {"labels": "label_column", "completions": "completion_column"}.get(found.task)
    uses_text = not settings.template or "{text}" in settings.template
    named: dict[str, Any] = {answer: found.answer} if answer else {}
    return dataclasses.replace(settings, text_column=found.prompt if uses_text else None, **named)
