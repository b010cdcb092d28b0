"""Writes the file of `log=`, from which `zogx.replay` rebuilds the trained weights."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from zogx._utils import checks
from zogx.optim import framing, schema
from zogx.optim import log as records
from zogx.optim.fingerprint import describe, fingerprint
from zogx.optim.shaping import Weighed


class Position(NamedTuple):
    """Identifies a run and its step. The names are those of the log's first record."""

    optimizer: str
    seed: int
    step: int


class _ForeignWriteError(RuntimeError):
    pass


class LogWriter:
    """Appends steps and checkpoints to a log. It continues an existing one only after `resume`."""

    def __init__(self, path: Any, whole: Callable[[Tensor], Tensor]) -> None:
        """Opens nothing yet. `whole` gathers a sharded parameter from all ranks."""
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"log must be a path, but is {checks.describe(path)}")
        self._path = Path(path).absolute()
        self._whole, self._resumed = whole, False
        self._attached = False  # whether the log's last record matches the run's present state
        self._size, self._tail = 0, b""  # of the file's valid part
        self._torn = False  # invalid bytes may follow that part, and are dropped at the next write
        self._layout: records.Layout | None = None
        self._settings: list[float] = []
        self._waiting: list[bytes] = []  # to be written with the next step

    def resume(self) -> None:
        """Makes the next step continue from the checkpoint whose state dict was just loaded."""
        self._resumed, self._attached = True, False

    def prepare(
        self,
        position: Position,
        params: list[Tensor],
        layout: records.Layout,
        state: Mapping[Tensor, Mapping[str, Any]],
        edited: bool,
    ) -> None:
        """Checks the file and queues the records that precede a step. It writes nothing.

        Call it while the parameters hold their unperturbed values. If `edited`, something else has
        changed them since the last step, and it warns that replay will stop there.
        """
        self._waiting, self._next_layout, start = [], layout, {}
        self._optimizer = position.optimizer
        if not self._attached and self._path.exists() and self._path.stat().st_size:
            self._rewind(position, params)
        elif not self._attached:
            self._begin(state)
            start = position._asdict()
        if edited:
            warnings.warn(
                f"something other than the optimizer edited the parameters before step"
                f" {position.step + 1}, so {self._path} cannot be replayed past that point. Keep"
                " checkpoints of this run, or leave out the edit.",
                RuntimeWarning,
                stacklevel=2,
            )
            self._waiting.append(self._mark_of(params))  # at which replay will stop
        if self._next_layout != self._layout:
            added = params[sum(self._layout.groups) if self._layout else 0 :]
            fields = {**start, **self._next_layout.fields(), "added": list(map(describe, added))}
            self._waiting.append(records.note("layout", **fields, fingerprint=self._digest(added)))

    def record(self, groups: Sequence[Mapping[str, Any]], weighed: Weighed) -> None:
        """Writes the queued records, and then the step: its hyperparameters and its slopes."""
        settings = records.flat_settings(self._optimizer, groups)
        before = self._settings if self._layout == self._next_layout else []
        slopes = weighed.slopes.tolist() if weighed.kept else []
        self._append([*self._waiting, records.step(before, settings, slopes)])
        self._attached, self._layout, self._settings = True, self._next_layout, settings

    def mark(self, params: list[Tensor]) -> None:
        """Records a checkpoint as a fingerprint of the weights, and flushes the log to disk."""
        try:
            if self._attached:
                self._append([self._mark_of(params)], durable=True)
        except (OSError, _ForeignWriteError) as error:
            warnings.warn(
                f"this state dict is whole, but the log did not take its checkpoint: {error}. To"
                " resume from it, leave out log=.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _mark_of(self, params: list[Tensor]) -> bytes:
        known = params[: sum(self._layout.groups) if self._layout else 0]
        return records.note("mark", fingerprint=self._digest(known))

    def _digest(self, params: list[Tensor]) -> str:
        return fingerprint(map(self._whole, params))

    def _begin(self, state: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Prepares for a new log. It raises if the optimizer has state that replay would lack."""
        if any(name != "step" for entry in state.values() for name in entry):
            raise FileNotFoundError(
                f"there is no log at {self._path}, and a new one could not replay this resumed"
                " optimizer's moments; give the log that the run began with, or none"
            )
        self._size, self._tail, self._torn, self._layout = 0, b"", False, None

    def _rewind(self, position: Position, params: list[Tensor]) -> None:
        """Finds the loaded checkpoint in the log, and queues a rewind if records follow it."""
        optimizer, seed, step = position
        if not self._resumed:
            raise FileExistsError(
                f"the log {self._path} exists, and is never overwritten; load the state dict of its"
                " run to resume it, or choose another path"
            )
        log = records.read(self._path)
        digests: dict[int, str] = {}
        for entry in reversed(
            log.entries if (log.optimizer, log.seed) == (optimizer, seed) else []
        ):
            is_mark = entry.fingerprint and (entry.added is None or entry.parent is None)
            if is_mark and entry.step == step:
                count = sum(entry.layout.groups)
                if count not in digests:
                    digests[count] = self._digest(params[:count])
                if entry.fingerprint == digests[count]:
                    break
        else:
            raise ValueError(
                f"{self._path} has no checkpoint of this run at step {step} with these weights;"
                " load the weights that were saved with the state dict, and give that run's log"
            )
        self._size, self._tail, self._torn = len(log.valid), log.valid[-4:], log.ending != "whole"
        self._layout, self._settings = entry.layout, entry.settings
        if entry is not log.entries[-1]:
            self._waiting.append(records.note("rewind", to=entry.number))

    def _append(self, payloads: list[bytes], durable: bool = False) -> None:
        """Appends all of the records, or none if a write fails. `durable` flushes them to disk."""
        data = b"" if self._size else framing.header(schema.LOG_FORMAT)
        for payload in payloads:
            data += framing.frame(data or self._tail, payload)
        if self._size and not self._path.exists():
            raise FileNotFoundError(
                f"the log {self._path} is gone; put it back, or load this optimizer's state dict"
                " into one without a log"
            )
        with open(self._path, "r+b" if self._size else "ab", buffering=0) as file:
            if self._torn:
                file.truncate(self._size)
            if file.seek(0, os.SEEK_END) != self._size:
                raise _ForeignWriteError(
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
