"""Runs stages of commands, each within a time limit and into a log. A failure stops no other."""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import signal
import subprocess
import threading
import time

GRACE = 4  # a limit's last seconds, in which an interrupted command can report what it has


@dataclasses.dataclass(frozen=True)
class Command:
    name: str
    arguments: list
    environment: dict = dataclasses.field(default_factory=dict)
    expected: str = ""  # a pattern that its output must hold
    limit: float = math.inf  # keeps it from using up its stage's time
    noted: str = ""  # a pattern for the lines of its output that the summary repeats


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    limit: float
    commands: list
    side_by_side: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    problem: str  # empty if it passed
    seconds: float
    last_line: str = ""
    notes: tuple = ()

    def __str__(self):
        verdict = f"FAILED: {self.problem}" if self.problem else "ok"
        line = f"{self.name:<24}{self.seconds:4.0f} s  {verdict:<18}  {self.last_line[:110]}"
        return "\n    ".join([line.rstrip(), *self.notes])


class Running:
    """A command in a process group of its own, with its output on the way to the log."""

    def __init__(self, command, log, seconds, prefix):
        self.command, self.lines, self.timed_out = command, [], False
        self.started = time.monotonic()
        self.deadline = self.started + min(seconds, command.limit)
        self.process = subprocess.Popen(
            list(map(str, command.arguments)),
            env={**os.environ, "PYTHONUNBUFFERED": "1", **command.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self._copy, args=(log, prefix), daemon=True)
        self.reader.start()

    def _copy(self, log, prefix):
        with self.process.stdout as output, log.open("a", buffering=1) as file:
            for line in output:
                self.lines.append(line.rstrip())
                file.write(f"{prefix}{self.lines[-1]}\n")

    def send(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def is_over(self):
        """Also interrupts it, once its time is nearly up."""
        if self.process.poll() is not None:
            return True
        now, grace = time.monotonic(), min(GRACE, (self.deadline - self.started) / 4)
        if not self.timed_out and now >= self.deadline - grace:
            self.timed_out = True
            self.send(signal.SIGINT)
        return now >= self.deadline

    def end(self):
        """Kills all that is left of its group, and returns what went wrong."""
        self.send(signal.SIGKILL)
        self.reader.join(2)
        if self.timed_out:
            return "out of time"
        if status := self.process.wait():
            return f"status {status}"
        if not re.search(self.command.expected, "\n".join(self.lines)):
            return f"no {self.command.expected!r} in its output"
        return ""

    def notes(self):
        pattern = self.command.noted
        found = (line for line in self.lines if pattern and re.search(pattern, line))
        return tuple(dict.fromkeys(" ".join(line.split()) for line in found))


def _run_together(stage, commands, log, seconds):
    running = {}
    try:
        for command in commands:
            name = f"{stage.name}: {command.name}"
            settings = [f"{key}={value}" for key, value in command.environment.items()]
            with log.open("a") as file:
                print("$", shlex.join([*settings, *map(str, command.arguments)]), file=file)
            prefix = f"[{command.name}] " if len(commands) > 1 else ""
            try:
                running[name] = Running(command, log, seconds, prefix)
            except OSError as error:
                yield Outcome(name, "did not start", 0, str(error))
        while running:
            time.sleep(0.05)
            for name in [name for name, job in running.items() if job.is_over()]:
                job = running.pop(name)
                problem, last_line = job.end(), next(filter(None, reversed(job.lines)), "")
                taken = time.monotonic() - job.started
                yield Outcome(name, problem, taken, last_line.strip("= "), job.notes())
    finally:
        for job in running.values():
            job.send(signal.SIGKILL)


def run(stages, folder):
    """Writes a log for each stage, and summary.txt, as it goes. Returns whether all passed.

    The time that a stage does not use goes to the next one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, deadline = [], time.monotonic()
    for stage in stages:
        log, deadline = folder / f"{stage.name}.log", max(deadline, time.monotonic()) + stage.limit
        log.write_text("")
        print(f"{stage.name}: at most {deadline - time.monotonic():.0f} s, into {log}", flush=True)
        batches = [stage.commands] if stage.side_by_side else [[one] for one in stage.commands]
        for batch in batches:
            for outcome in _run_together(stage, batch, log, deadline - time.monotonic()):
                outcomes.append(outcome)
                print(f"  {outcome}", flush=True)
                (folder / "summary.txt").write_text("".join(f"{one}\n" for one in outcomes))
    print("", *outcomes, sep="\n")
    return not any(outcome.problem for outcome in outcomes)
