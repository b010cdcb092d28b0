"""Writes an optimizer's log, and keeps it in step with the weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from zogx._base import checks
from zogx._formats import framing
from zogx._formats import log as records
from zogx._formats.fingerprint import describe, fingerprint
from zogx._update.rules import Rule


class Journal:
    """Nothing is written before the first step, so that a refused log is never touched."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"log must be a path, but is {checks.describe(path)}")
        self._path = Path(path).absolute()
        self._resumed = False
        self._attached = False  # the log's last record is the run's present state
        self._size, self._tail = 0, b""  # of the file's sound part
        self._torn = False
        self._layout: records.Layout | None = None
        self._settings: list[float] = []
        self._waiting: list[bytes] = []  # to be written with the next step
        self._next_layout: records.Layout | None = None

    def resume(self) -> None:
        self._resumed, self._attached = True, False

    def prepare(
        self,
        rule: Rule,
        seed: int,
        step: int,
        params: list[Tensor],
        layout: records.Layout,
        state: Mapping[Tensor, Mapping[str, Any]],
    ) -> None:
        """Before a step, while the parameters hold their own weights. It writes nothing."""
        self._waiting, self._next_layout, start = [], layout, {}
        if not self._attached and self._path.exists() and self._path.stat().st_size:
            self._rewind(rule, seed, step, params)
        elif not self._attached:
            self._begin(rule, state)
            start = {"optimizer": rule.name, "seed": seed, "step": step}
        if layout != self._layout:
            added = params[sum(self._layout.groups) if self._layout else 0 :]
            joining = {"added": list(map(describe, added)), "fingerprint": fingerprint(added)}
            self._waiting.append(records.note("layout", **start, **layout._asdict(), **joining))

    def step(self, settings: Sequence[Sequence[float]], slopes: Sequence[float]) -> None:
        flat = [value for group in settings for value in group]
        before = self._settings if self._layout == self._next_layout else []
        self._append([*self._waiting, records.step(before, flat, slopes)])
        self._attached, self._layout, self._settings = True, self._next_layout, flat

    def mark(self, params: list[Tensor]) -> None:
        if self._attached and self._layout:
            known = params[: sum(self._layout.groups)]
            self._append([records.note("mark", fingerprint=fingerprint(known))], durable=True)

    def _begin(self, rule: Rule, state: Mapping[Tensor, Mapping[str, Any]]) -> None:
        if any(name in entry for entry in state.values() for name in rule.moments):
            raise FileNotFoundError(
                f"there is no log at {self._path}, and a new one could not replay this resumed"
                " optimizer's moments; give the log that the run began with, or none"
            )
        self._size, self._tail, self._torn, self._layout = 0, b"", False, None

    def _rewind(self, rule: Rule, seed: int, step: int, params: list[Tensor]) -> None:
        if not self._resumed:
            raise FileExistsError(
                f"the log {self._path} exists, and is never overwritten; load the state dict of its"
                " run to resume it, or choose another path"
            )
        log = records.read(self._path)
        digests: dict[int, str] = {}
        for entry in reversed(log.entries if (log.rule, log.seed) == (rule, seed) else []):
            is_mark = entry.fingerprint and (entry.added is None or entry.parent is None)
            if is_mark and entry.step == step:
                count = sum(entry.layout.groups)
                if count not in digests:
                    digests[count] = fingerprint(params[:count])
                if entry.fingerprint == digests[count]:
                    break
        else:
            raise ValueError(
                f"{self._path} has no checkpoint of this run at step {step} with these weights;"
                " load the weights that were saved with the state dict, and give that run's log"
            )
        self._size, self._tail, self._torn = len(log.sound), log.sound[-4:], log.torn
        self._layout, self._settings = entry.layout, entry.settings
        if entry is not log.entries[-1]:
            self._waiting.append(records.note("rewind", to=entry.number))

    def _append(self, payloads: list[bytes], durable: bool = False) -> None:
        """All of them, or none."""
        data = b"" if self._size else framing.HEADER
        for payload in payloads:
            data += framing.frame(data or self._tail, payload)
        with open(self._path, "r+b" if self._size else "ab", buffering=0) as file:
            if self._torn:
                file.truncate(self._size)
            if file.seek(0, os.SEEK_END) != self._size:
                raise RuntimeError(
                    f"something else has written to {self._path}; give each run its own log"
                )
            try:
                self._torn, done = True, 0
                while done < len(data):
                    done += file.write(data[done:])
                if durable:
                    os.fsync(file.fileno())
            except OSError as error:
                with contextlib.suppress(OSError):
                    file.truncate(self._size)
                raise OSError(
                    error.errno,
                    f"{error.strerror} while writing the log {self._path}. It and the weights are"
                    " as they were: make room, and try again.",
                ) from None
        self._size, self._tail, self._torn = self._size + len(data), data[-4:], False
