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
import transformers

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language import run_folder, task
from zogx.language.encoding import UNSCORED
from zogx.language.examples import CHATS, Example, layout_of, task_of
from zogx.language.generation import Generator
from zogx.language.losses import Scorer
from zogx.language.reward_files import load_rewards, reward_errors
from zogx.language.rewards import Rewards
from zogx.language.settings import BUILT_IN, Settings, check_reward, weights_of
from zogx.language.tables import Table, UnusableRowError
from zogx.language.task import Pretrained

_STILL_THINKING = "the completion ended in its thoughts; raise --max-new-tokens, or check --stop"


def predict(options: argparse.Namespace) -> int:
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        tuned = Tuned(options, needs_answer=False)
        answer: Any = (Chooser if tuned.words else Writer)(tuned, tuned.load_model())
        rows, failed = tuned.table.rows, 0
        for start in range(0, len(rows), tuned.batch):
            lines: dict[int, dict[str, Any]] = {}
            ready = {}
            for number, row in enumerate(rows[start : start + tuned.batch], start + 1):
                try:
                    ready[number] = answer.prepared(tuned.converter(number, row))
                except UnusableRowError as error:
                    lines[number] = {"prediction": None, "error": f"a row {error}"}
            for number, prediction in zip(ready, answer(list(ready.values())) if ready else ()):
                lines[number] = {"prediction": prediction}
                if prediction is None:
                    lines[number]["error"] = _STILL_THINKING
            failed += sum("error" in line for line in lines.values())
            for number in sorted(lines):
                print(json.dumps(lines[number]), file=results)
            runs.print_progress("rows", start + len(lines), len(rows))
        if answer.cut:
            print(f"{answer.cut} of {len(rows)} prompts are too long, and lost their beginning")
        if failed:
            print(f"{failed} of {len(rows)} rows have no prediction; their lines say why")
    return 0


def evaluate(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        tuned = Tuned(options, needs_answer=True)
        check_reward(options.reward, tuned.settings.reward)
        weights = weights_of(options, dataclasses.asdict(tuned.settings))
        examples = tuned.converter.all()
        if tuned.layout.task == "rewards":
            metrics = _reward_metrics(tuned, examples, options.reward or [BUILT_IN], weights)
        else:
            metrics = _supervised_metrics(tuned, examples)
    print(json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()}))
    return 0


def _supervised_metrics(tuned: Tuned, examples: list[Example]) -> dict[str, float]:
    encoder, words = tuned.encoder, tuned.words
    if unknown := [e for e in examples if words and e.answer not in words]:
        raise UsageError(
            f"{tuned.table.name}, row {unknown[0].number} has the label {unknown[0].answer[:40]!r},"
            f" but the model was trained on {list(words)[:12]}; mend or delete such rows"
        )
    examples, rows = encoder.all(examples, tuned.table.name)
    tuned.pretrained.check_tokens(int(row[0].max()) for row in rows)
    model = tuned.load_model()
    loss = Scorer(model, encoder.choices, encoder.longest).evaluate(rows, tuned.batch)["loss"]
    metrics = {"rows": len(rows), "loss": loss}
    if words:
        chooser = Chooser(tuned, model)
        values = _in_batches(chooser, list(map(chooser.prepared, examples)), tuned.batch)
        # By their words, since --labels may give two values the same one.
        truths = [words[example.answer] for example in examples]
        chosen = [words[value] for value in values]
        metrics["accuracy"] = statistics.fmean(map(str.__eq__, truths, chosen))
        metrics["macro_f1"] = _macro_f1(truths, chosen)
    elif tuned.layout.task != "text" and (asked := [e for e in examples if _last_answer(e)]):
        writer = Writer(tuned, model)
        texts = _in_batches(writer, list(map(writer.prepared, asked)), tuned.batch)
        truths = [_after_thoughts(encoder.text.restored(_last_answer(e))) for e in asked]
        written = (_after_thoughts(text or "") for text in texts)
        metrics["exact_match"] = statistics.fmean(map(str.__eq__, truths, written))
    return metrics


def _reward_metrics(
    tuned: Tuned, examples: list[Example], names: list[str], weights: list[float] | None
) -> dict[str, float]:
    encoder = tuned.encoder
    score = Rewards(load_rewards(names), encoder.tokenizer, weights)
    room = encoder.longest - tuned.new_tokens
    _, rows = task.reward_rows(examples, tuned.table, tuned.layout, encoder, room)
    writer = Writer(tuned, tuned.load_model())
    state = transformers.TrainerState(max_steps=tuned.settings.steps)

    def scored(batch: list[Any]) -> list[float]:
        completions = writer.tokens([row["prompt_ids"] for row in batch])
        with reward_errors(names):
            return score(batch, completions, state).tolist()

    rewards = [r for r in _in_batches(scored, rows, tuned.batch) if not math.isnan(r)]
    mean = statistics.fmean(rewards or [math.nan])
    return {"rows": len(rewards), "loss": 0.0 - mean, "reward": mean}


def _in_batches(answer: Callable[[Any], list[Any]], inputs: list[Any], size: int) -> list[Any]:
    answers: list[Any] = []
    for start in range(0, len(inputs), size):
        answers += answer(inputs[start : start + size])
        runs.print_progress("predicting rows", len(answers), len(inputs))
    return answers


def _macro_f1(truths: Sequence[str], predictions: Sequence[str]) -> float:
    """Returns the mean F1 of the classes that occur in either."""
    right = collections.Counter(t for t, p in zip(truths, predictions) if t == p)
    counts = collections.Counter([*truths, *predictions])
    return statistics.fmean(2 * right[label] / count for label, count in counts.items())


def _last_answer(example: Example) -> str:
    last = (example.messages or [{"role": "assistant", "content": example.answer}])[-1]
    return last["content"] if last["role"] == "assistant" and not last.get("tool_calls") else ""


def _after_thoughts(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


class Tuned:
    """Opens the best model of a run, and reads --data as that run read its training data."""

    def __init__(self, options: argparse.Namespace, needs_answer: bool) -> None:
        self._folder, card = run_folder.best_model(options.folder)
        self.device, self.batch = runs.device_named(options.device), options.batch
        trained = self.settings = Settings(**card["settings"])
        # A file of the same format as the training data is quoted as that was.
        is_alike = Path(options.data).suffix.lower() == Path(trained.data or "").suffix.lower()
        no_quoting = bool(options.no_quoting or (trained.no_quoting and is_alike))
        reading = dataclasses.replace(trained, no_quoting=no_quoting)
        splits = "test", "validation", "train"
        self.table = task.read_table(options.data, reading, card["space"], splits)
        task_name = card["task"] or task_of(self.table, trained, needs_answer)
        # A model that learnt chats takes a plain prompt as the user's turn.
        had_chats = task_name == "chats" or str(trained.text_column).lower() in CHATS
        if as_turns := had_chats and not self.table.find(trained.text_column or "messages"):
            trained = dataclasses.replace(trained, text_column=None)
            task_name = "chats" if self.table.find(*CHATS) else "completions"
        layout = layout_of(self.table, trained, task_name, needs_answer)
        self.layout = layout._replace(space=card["space"])

        source = dataclasses.replace(trained, model=self._source(options.model), fsdp=False)
        self.pretrained = Pretrained(source, self._folder, card["base"])
        self.encoder = self.pretrained.encoder
        # The plain template is saved only if the run has used it, as for chats in `chosen`.
        has_used_chats = (
            self.encoder.tokenizer.chat_template and trained.completion_column == "chosen"
        )
        self.encoder.has_chats |= as_turns or bool(has_used_chats)
        if trained.reward and card["format"] == 1:  # that release gave a plain prompt as it was
            self.encoder.has_chats = False
        self.converter = task.converter_for(self.table, self.layout, self.encoder, needs_answer)
        self.words: dict[str, str] = card["labels"] or {}
        if task_name == "labels":
            self.words = self.words or self._words_of_release_0_2()
            self.encoder.choices = task.choices_for(self.words, trained, self.encoder)
        limit = self.pretrained.limit
        usual = trained.new_tokens if trained.reward else min(256, limit // 2)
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
        """Finds the labels' words again. That release recorded --labels, but not their values."""
        trained = self.settings
        names = [name for name in (trained.data, trained.eval_data) if name and Path(name).exists()]
        if trained.data in names:
            return self._words_in([task.read_table(name, trained, "") for name in names])
        if trained.labels and self.layout.answer:
            return self._words_in([self.table])
        if trained.labels:
            print(f"{trained.data} is not here, so the predictions are the words of --labels")
            return {word.strip(): word.strip() for word in trained.labels.split(",")}
        raise UsageError(
            "release 0.2 did not record this run's labels; run this from where its training data"
            f" is {trained.data}"
        )

    def _words_in(self, tables: list[Table]) -> dict[str, str]:
        layouts = [layout_of(table, self.settings, "labels") for table in tables]
        parts = [task.converter_for(*pair, self.encoder).all() for pair in zip(tables, layouts)]
        words = task.words_of(parts, tables[0], layouts[0], self.settings)
        is_boolean = isinstance(tables[0].rows[0].get(str(layouts[0].answer)), bool)
        if is_boolean and not self.settings.labels:  # release 0.2 spelt them as Python does
            return {value: word.capitalize() for value, word in words.items()}
        return words

    def load_model(self) -> Any:
        """Loads transformers' model, with any adapters inside of it."""
        return self.pretrained.loaded(self.device, self._folder)[1]


class Chooser:
    """Chooses labels. It follows the likeliest branch at each fork in the tree of their words."""

    cut = 0  # how many prompts were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        self._encoder = tuned.encoder
        choices = tuned.encoder.choices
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
        """Returns the labels. A pass scores each fork of a guess, and the first miss mends it."""
        guesses, unsure = list(guesses), list(range(len(guesses)))
        settled = dict.fromkeys(unsure, 0)  # how many forks of each guess
        while unsure:
            rows = [self._encoder.row(guesses[i]) for i in unsure]
            chosen = self._scorer.tokens(self._scorer.collate(rows))[1]
            counts = [int((row[1] != UNSCORED).sum()) for row in rows]
            for i, branches in zip(list(unsure), chosen.split(counts)):
                path, picked = self._paths[guesses[i].answer], branches.tolist()
                misses = [at for at in range(settled[i], len(picked)) if picked[at] != path[at]]
                if misses:
                    guesses[i] = guesses[i]._replace(answer=self._along[picked[misses[0]]])
                    settled[i] = misses[0] + 1
                if not misses or settled[i] == len(self._paths[guesses[i].answer]):
                    unsure.remove(i)
        return [guess.answer for guess in guesses]


class Writer:
    """Completes prompts greedily, until the token that ended the answers in training."""

    cut = 0  # how many prompts were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        self._tuned = tuned
        encoder, ends = tuned.encoder, []
        if encoder.tokenizer.chat_template:
            chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            with contextlib.suppress(UnusableRowError):
                last_target = int(encoder.row(Example(messages=chat))[1, -1])
                ends = [last_target] if last_target in encoder.text.control else []
        self._generator = Generator(
            model, encoder.tokenizer, tuned.new_tokens, ends, tuned.settings.stop
        )
        self._continues = tuned.layout.task == "rewards" and not tuned.layout.is_of_release_0_3
        self._thinks = "</think>" in str(encoder.tokenizer.chat_template)
        self._room = min(encoder.longest, tuned.pretrained.limit - tuned.new_tokens)

    def prepared(self, example: Example) -> list[int]:
        """Returns a prompt's tokens. As in training, one that is too long loses its beginning."""
        encoder = self._tuned.encoder
        if not (ids := encoder.prompt(example, self._continues)):
            raise UnusableRowError("with no token in its prompt")
        self._tuned.pretrained.check_tokens(ids)
        self.cut += len(ids) > self._room
        kept = int(ids[0] in encoder.text.control)
        return ids[:kept] + ids[kept + max(len(ids) - self._room, 0) :]

    def tokens(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        return self._generator.all(prompts, self._tuned.device)

    def __call__(self, prompts: Sequence[list[int]]) -> list[str | None]:
        return list(map(self._answer, prompts, self.tokens(prompts)))

    def _answer(self, prompt: list[int], tokens: list[int]) -> str | None:
        """Returns the text after any thoughts, or None if the model was cut off in them."""
        tokenizer = self._tuned.encoder.tokenizer
        if not self._thinks:
            return tokenizer.decode(tokens, skip_special_tokens=True).strip()
        written = tokenizer.decode(tokens)  # in which the marks may be control tokens
        opened = tokenizer.decode(prompt).rstrip().endswith("<think>") or "<think>" in written
        if opened and "</think>" not in written:
            return None
        if (end := tokenizer.get_added_vocab().get("</think>")) in tokens:
            tokens = tokens[len(tokens) - tokens[::-1].index(end) :]
        return _after_thoughts(tokenizer.decode(tokens, skip_special_tokens=True))
