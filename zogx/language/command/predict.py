"""Prints a fine-tuned model's answer to each row, as a line of JSON with the key "prediction"."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import Any

from zogx.cli import runs
from zogx.language.command import answers, tuned
from zogx.language.command.rows import UnusableRowError


def add_to(parser: argparse.ArgumentParser) -> None:
    tuned.add_to(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        job = tuned.Tuned(options, needs_answer=False)
        kind = answers.Chooser if job.words else answers.Writer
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
