"""A run's best model, with all that is needed to read a file as its training data was read."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.command import layout, rewards, settings, stored, task
from zogx.language.command.labels import label_words
from zogx.language.command.pretrained import Pretrained
from zogx.language.command.settings import Settings
from zogx.language.command.tables import Table


def add_to(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, settings.above_zero(int)
    add("folder", type=Path, metavar="RUN_FOLDER", help="the run's --out, or its model/ alone")
    add("--data", required=True, help="a file or a name, as for `zogx finetune`")
    settings.add_no_quoting(parser)
    add("--model", help="the base of a --lora run, if it has moved")
    add("--batch", type=count, default=16, help="rows in a forward pass; 16 by default")
    add("--max-new-tokens", type=count, help="the longest completion; 256, or that of --reward")
    runs.add_device(parser)


def _card(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the model's folder and its card. For release 0.2, the run's record serves."""
    model = folder if (folder / stored.CARD).exists() else stored.best_model(folder)
    if not ((model / stored.CARD).exists() or (folder / stored.RECORD).exists()):
        raise UsageError(f"there is no run of `zogx finetune` in {folder}; give that run's --out")
    stored.check_model(model)
    if (model / stored.CARD).exists():
        return model, stored.card(model)
    return model, {**stored.record(folder), "labels": None}


class Tuned:
    """The model of `options.folder`, and the table of `options.data`."""

    def __init__(self, options: argparse.Namespace, needs_answer: bool) -> None:
        runs.require("finetune", "transformers", "peft")
        self._folder, card = _card(options.folder)
        self.device, self.batch = runs.device_named(options.device), options.batch
        own = self.settings = Settings(**card["settings"])
        # A file of the same kind as the training data is quoted as that was.
        is_alike = Path(options.data).suffix.lower() == Path(own.data or "").suffix.lower()
        no_quoting = bool(options.no_quoting or (own.no_quoting and is_alike))
        reading = dataclasses.replace(own, no_quoting=no_quoting)
        self.table = task.read(options.data, reading, ("test", "validation", "train"))
        kind = card["task"] or layout.task_of(self.table, own, needs_answer)
        # A model that learnt chats takes a plain prompt as the user's turn.
        if as_turns := kind == "chats" and not self.table.find(own.text_column or "messages"):
            own = dataclasses.replace(own, text_column=None)
            kind = "chats" if layout.has_chats(self.table) else "completions"
        self.layout = layout.layout_of(self.table, own, kind, needs_answer)._replace(
            space=card["space"]
        )

        source = dataclasses.replace(own, model=self._source(options.model), fsdp=False)
        self.pretrained = Pretrained(source, self._folder, card["base"])
        self.encoder = self.pretrained.encoder
        # The plain template is saved only if the run has used it, as for chats in `chosen`.
        has_used_chats = self.encoder.tokenizer.chat_template and own.completion_column == "chosen"
        self.encoder.has_chats |= as_turns or bool(has_used_chats)
        if own.reward and card["format"] == 1:  # that release gave a plain prompt as it was
            self.encoder.has_chats = False
        self.converter = task.converter_for(self.table, self.layout, self.encoder, needs_answer)
        self.words: dict[str, str] = card["labels"] or {}
        if kind == "labels":
            self.words = self.words or self._words_of_release_0_2()
            self.encoder.choices = task.choices_for(self.words, own, self.encoder)
        limit = self.pretrained.limit
        usual = rewards.new_tokens(own) if own.reward else min(256, limit // 2)
        self.new_tokens = options.max_new_tokens or usual
        if self.new_tokens > limit - 2:
            raise UsageError(
                f"--max-new-tokens is {self.new_tokens}; the model takes {limit} in all"
            )

    def _source(self, given: str | None) -> str:
        """Returns the name of the model that has the weights, apart from any adapters."""
        if not self.settings.lora:
            if given:
                raise UsageError(
                    f"--model is {given}, but only a --lora run has a base; leave it out"
                )
            return str(self._folder)
        if (base := Path(given or self.settings.model)).is_absolute() and not base.exists():
            raise UsageError(f"the adapters' base is not in {base}; give its place as --model")
        return given or self.settings.model

    def _words_of_release_0_2(self) -> dict[str, str]:
        """That release recorded the words of --labels, but not the values that they stand for."""
        own = self.settings
        names = [name for name in (own.data, own.eval_data) if name and Path(name).exists()]
        if own.data in names:
            return self._words_in([task.read(name, own) for name in names])
        if own.labels and self.layout.answer:
            return self._words_in([self.table])
        if own.labels:
            print(f"{own.data} is not here, so the predictions are the words of --labels")
            return {word.strip(): word.strip() for word in own.labels.split(",")}
        raise UsageError(
            "release 0.2 did not record this run's labels; run this from where its training data"
            f" is {own.data}"
        )

    def _words_in(self, tables: list[Table]) -> dict[str, str]:
        layouts = [layout.layout_of(table, self.settings, "labels") for table in tables]
        parts = (task.converter_for(*pair, self.encoder).all() for pair in zip(tables, layouts))
        names = tables[0].classes.get(str(layouts[0].answer), [])
        words = label_words((e.answer for part in parts for e in part), self.settings.labels, names)
        is_boolean = isinstance(tables[0].rows[0].get(str(layouts[0].answer)), bool)
        is_capitalised = is_boolean and not self.settings.labels  # as Python spells it
        return {
            value: word.capitalize() if is_capitalised else word for value, word in words.items()
        }

    def model(self) -> Any:
        """Loads transformers' model, with any adapters inside of it."""
        return self.pretrained.loaded(self.device, self._folder)[1]
