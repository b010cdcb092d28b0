"""Scores a fine-tuned model on a file, and prints one JSON object of metrics."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.command import answers, rewards, settings, tuned
from zogx.language.command.examples import Example
from zogx.language.command.scoring import Scorer


def add_to(parser: argparse.ArgumentParser) -> None:
    tuned.add_to(parser)
    parser.add_argument("--reward", metavar="FILE.py:FUNCTION", help="for a run that used one")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        job = tuned.Tuned(options, needs_answer=True)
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


def _supervised(job: tuned.Tuned, examples: list[Example]) -> dict[str, float]:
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
        chooser = answers.Chooser(job, model)
        values = _in_batches(chooser, list(map(chooser.prepared, examples)), job.batch)
        # By their words, since --labels may give two values the same one.
        truths, found = (
            [job.words[v] for v in own] for own in ([e.answer for e in examples], values)
        )
        accuracy = statistics.fmean(map(str.__eq__, truths, found))
        return {**metrics, "accuracy": accuracy, "macro_f1": macro_f1(truths, found)}
    if job.layout.task != "text" and (asked := [e for e in examples if _last_answer(e)]):
        writer = answers.Writer(job, model)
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


def _rewarded(job: tuned.Tuned, examples: list[Example], name: str) -> dict[str, float]:
    import transformers

    from zogx.language.rewards import Rewards

    encoder = job.encoder
    score = Rewards(rewards.function_named(name), encoder.tokenizer)
    _, rows = rewards.rows_of(
        examples, job.table, job.layout, encoder, encoder.longest - job.new_tokens
    )
    writer, state = answers.Writer(job, job.model()), transformers.TrainerState()

    def scored(own: list[Any]) -> list[float]:
        completions = writer.tokens([row["prompt_ids"] for row in own])
        with rewards.as_usage_errors(name):
            return score(own, completions, state).tolist()

    found = [reward for reward in _in_batches(scored, rows, job.batch) if not math.isnan(reward)]
    reward = statistics.fmean(found or [math.nan])
    return {"rows": len(found), "loss": 0.0 - reward, "reward": reward}
