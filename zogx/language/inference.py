"""`zogx evaluate` and `zogx predict`, which run a fine-tuned model on a file."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language import examples, run_folder, settings, task
from zogx.language.encoding import UNSCORED, label_words
from zogx.language.examples import Example
from zogx.language.settings import Settings
from zogx.language.tables import Table, UnusableRowError
from zogx.language.task import Pretrained, Scorer


def _card(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the model's folder and its card. For release 0.2, the run's record serves."""
    model = folder if (folder / run_folder.CARD).exists() else run_folder.best_model(folder)
    if not ((model / run_folder.CARD).exists() or (folder / run_folder.RECORD).exists()):
        raise UsageError(f"there is no run of `zogx finetune` in {folder}; give that run's --out")
    run_folder.check_model(model)
    if (model / run_folder.CARD).exists():
        return model, run_folder.card(model)
    return model, {**run_folder.record(folder), "labels": None}


class Tuned:
    """The model of `options.folder`, and the table of `options.data`."""

    def __init__(self, options: argparse.Namespace, needs_answer: bool) -> None:
        self._folder, card = _card(options.folder)
        self.device, self.batch = runs.device_named(options.device), options.batch
        own = self.settings = Settings(**card["settings"])
        # A file of the same kind as the training data is quoted as that was.
        is_alike = Path(options.data).suffix.lower() == Path(own.data or "").suffix.lower()
        no_quoting = bool(options.no_quoting or (own.no_quoting and is_alike))
        reading = dataclasses.replace(own, no_quoting=no_quoting)
        self.table = task.read(options.data, reading, ("test", "validation", "train"))
        kind = card["task"] or examples.task_of(self.table, own, needs_answer)
        # A model that learnt chats takes a plain prompt as the user's turn.
        if as_turns := kind == "chats" and not self.table.find(own.text_column or "messages"):
            own = dataclasses.replace(own, text_column=None)
            kind = "chats" if examples.has_chats(self.table) else "completions"
        self.layout = examples.layout_of(self.table, own, kind, needs_answer)._replace(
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
        usual = task.new_tokens(own) if own.reward else min(256, limit // 2)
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
        layouts = [examples.layout_of(table, self.settings, "labels") for table in tables]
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


class Chooser:
    """Follows the likeliest branch at each fork in the tree of label words."""

    cut = 0  # the prompts that were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        self._encoder, choices = tuned.encoder, tuned.encoder.choices
        assert choices
        self._scorer = Scorer(model, choices, tuned.encoder.longest)
        self._paths = {
            v: [t for t in word.targets if t != UNSCORED] for v, word in choices.words.items()
        }
        self._first = next(iter(self._paths))
        # For each branch, the first label that lies along it.
        self._along = {edge: v for v, path in reversed(self._paths.items()) for edge in path}

    def prepared(self, example: Example) -> Example:
        """Returns what `__call__` takes, or raises an UnusableRowError."""
        _, is_cut = self._encoder.fitted(guess := example._replace(answer=self._first))
        self.cut += is_cut
        return guess

    @torch.no_grad()
    def __call__(self, guesses: Sequence[Example]) -> list[str]:
        """A pass shows the choice at each fork of a guessed label. It guesses until all agree."""
        guesses, unsure = list(guesses), list(range(len(guesses)))
        forks = dict.fromkeys(unsure, 0)  # how many are settled
        while unsure:
            rows = [self._encoder.row(guesses[i]) for i in unsure]
            chosen = self._scorer.tokens(self._scorer.collate(rows))[1]
            counts = [int((row[1] != UNSCORED).sum()) for row in rows]
            for i, own in zip(list(unsure), chosen.split(counts)):
                path, picked = self._paths[guesses[i].answer], own.tolist()
                fork = next(
                    (at for at in range(forks[i], len(picked)) if picked[at] != path[at]), None
                )
                if fork is not None:
                    guesses[i], forks[i] = (
                        guesses[i]._replace(answer=self._along[picked[fork]]),
                        fork + 1,
                    )
                if fork is None or forks[i] == len(self._paths[guesses[i].answer]):
                    unsure.remove(i)
        return [guess.answer for guess in guesses]


class Writer:
    """Completes prompts greedily, until the token that ended the answers in training."""

    cut = 0  # the prompts that were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        from zogx.language.rewards import Generator

        self._tuned, self._model, encoder, ends = tuned, model, tuned.encoder, []
        if encoder.tokenizer.chat_template:
            chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            with contextlib.suppress(UnusableRowError):
                ends = sorted(
                    {int(encoder.row(Example(messages=chat))[1, -1])} & encoder.text.control
                )
        self._generator = Generator(model, encoder.tokenizer, tuned.new_tokens, ends)
        self._room = min(encoder.longest, tuned.pretrained.limit - tuned.new_tokens)

    def prepared(self, example: Example) -> list[int]:
        """Returns a prompt's tokens. As in training, one that is too long loses its beginning."""
        encoder = self._tuned.encoder
        if not (ids := encoder.prompt(example)):
            raise UnusableRowError("with no token in its prompt")
        self._tuned.pretrained.check_tokens(ids)
        self.cut += len(ids) > self._room
        kept = int(ids[0] in encoder.text.control)
        return ids[:kept] + ids[kept + max(len(ids) - self._room, 0) :]

    def tokens(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        return self._generator.all(self._model, prompts, self._tuned.device)

    def __call__(self, prompts: Sequence[list[int]]) -> list[str]:
        tokenizer = self._tuned.encoder.tokenizer
        texts = tokenizer.batch_decode(self.tokens(prompts), skip_special_tokens=True)
        return [text.strip() for text in texts]


def evaluate(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        job = Tuned(options, needs_answer=True)
        settings.check_reward(options.reward, job.settings.reward)
        examples = job.converter.all()
        if job.layout.task == "rewards":
            metrics = _rewarded(job, examples, options.reward or settings.BUILT_IN)
        else:
            metrics = _supervised(job, examples)
    print(json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()}))
    return 0


def _in_batches(answer: Callable[[Any], list[Any]], inputs: list[Any], size: int) -> list[Any]:
    found: list[Any] = []
    for start in range(0, len(inputs), size):
        found += answer(inputs[start : start + size])
        runs.tick("predicting rows", len(found), len(inputs))
    return found


def macro_f1(truths: Sequence[str], predictions: Sequence[str]) -> float:
    """The mean F1 of the classes that occur in either."""
    right = collections.Counter(t for t, p in zip(truths, predictions) if t == p)
    counts = collections.Counter([*truths, *predictions])
    return statistics.fmean(2 * right[label] / count for label, count in counts.items())


def _supervised(job: Tuned, examples: list[Example]) -> dict[str, float]:
    if unknown := [e for e in examples if job.words and e.answer not in job.words]:
        raise UsageError(
            f"{job.table.name}, row {unknown[0].number} has the label {unknown[0].answer[:40]!r},"
            f" but the model was trained on {list(job.words)[:12]}; mend or delete such rows"
        )
    examples, rows = job.encoder.all(examples, job.table.name)
    job.pretrained.check_tokens(int(row[0].max()) for row in rows)
    model = job.model()
    loss = Scorer(model, job.encoder.choices, job.encoder.longest).evaluate(rows, job.batch)["loss"]
    metrics = {"rows": len(rows), "loss": loss}
    if job.words:
        chooser = Chooser(job, model)
        values = _in_batches(chooser, list(map(chooser.prepared, examples)), job.batch)
        # By their words, since --labels may give two values the same one.
        truths, found = (
            [job.words[v] for v in own] for own in ([e.answer for e in examples], values)
        )
        accuracy = statistics.fmean(map(str.__eq__, truths, found))
        return {**metrics, "accuracy": accuracy, "macro_f1": macro_f1(truths, found)}
    if job.layout.task != "text" and (asked := [e for e in examples if _last_answer(e)]):
        writer = Writer(job, model)
        texts = _in_batches(writer, list(map(writer.prepared, asked)), job.batch)
        truths = [_after_thoughts(job.encoder.text.restored(_last_answer(e))) for e in asked]
        metrics["exact_match"] = statistics.fmean(
            map(str.__eq__, truths, map(_after_thoughts, texts))
        )
    return metrics


def _last_answer(example: Example) -> str:
    last = (example.messages or [{"role": "assistant", "content": example.answer}])[-1]
    return last["content"] if last["role"] == "assistant" and not last.get("tool_calls") else ""


def _after_thoughts(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _rewarded(job: Tuned, examples: list[Example], name: str) -> dict[str, float]:
    import transformers

    from zogx.language.rewards import Rewards

    encoder = job.encoder
    score = Rewards(task.function_named(name), encoder.tokenizer)
    _, rows = task.rows_of(
        examples, job.table, job.layout, encoder, encoder.longest - job.new_tokens
    )
    writer, state = Writer(job, job.model()), transformers.TrainerState()

    def scored(own: list[Any]) -> list[float]:
        completions = writer.tokens([row["prompt_ids"] for row in own])
        with task.as_usage_errors(name):
            return score(own, completions, state).tolist()

    found = [reward for reward in _in_batches(scored, rows, job.batch) if not math.isnan(reward)]
    reward = statistics.fmean(found or [math.nan])
    return {"rows": len(found), "loss": 0.0 - reward, "reward": reward}


def predict(options: argparse.Namespace) -> int:
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        job = Tuned(options, needs_answer=False)
        kind = Chooser if job.words else Writer
        answer: Any = kind(job, job.model())
        rows, failed = job.table.rows, 0
        for start in range(0, len(rows), job.batch):
            lines: dict[int, dict[str, Any]] = {}
            ready = {}
            for number, row in enumerate(rows[start : start + job.batch], start + 1):
                try:
                    ready[number] = answer.prepared(job.converter(number, row))
                except UnusableRowError as error:
                    lines[number] = {"prediction": None, "error": f"a row {error}"}
            failed += len(lines)
            for number, found in zip(ready, answer(list(ready.values())) if ready else ()):
                lines[number] = {"prediction": found}
            for number in sorted(lines):
                print(json.dumps(lines[number]), file=results)
            runs.tick("rows", start + len(lines), len(rows))
        if answer.cut:
            print(f"{answer.cut} of {len(rows)} prompts are too long, and lost their beginning")
        if failed:
            print(f"{failed} of {len(rows)} rows have no prediction; their lines say why")
    return 0
