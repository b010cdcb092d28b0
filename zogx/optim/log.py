"""Encodes a log's records, and parses them into the history of a run. See docs/replay.md."""

from __future__ import annotations

import dataclasses
import json
import math
import struct
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from zogx._utils import checks
from zogx.optim import framing, schema

_NOTE = 1  # a tag of 1 is followed by JSON, and an even one by a step


class Layout(NamedTuple):
    """How the parameters are grouped and perturbed, until the log's next layout record."""

    groups: list[int]
    frozen: list[int]
    distribution: str
    low_rank: int | None
    bounds: list[Any] | None = None  # for each group, None or the two sides as numbers or lists

    def fields(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if k != "bounds" or v is not None}


@dataclasses.dataclass(slots=True)
class Entry:
    """A record, and the state of the run just after it."""

    number: int
    parent: Entry | None
    step: int
    layout: Layout
    settings: list[float]  # of all groups in turn; empty from a layout until the next step
    slopes: Sequence[float] | None = None  # for a step; empty if no direction was left
    added: list[str] | None = None  # for a layout: the parameters that join
    fingerprint: str | None = None  # of those that join, or for a mark, of all

    def history(self) -> list[Entry]:
        """Returns the entries that lead to this one, without those that a resume has undone."""
        entries = [self]
        while entries[-1].parent is not None:
            entries.append(entries[-1].parent)
        return entries[::-1]


class Log(NamedTuple):
    """A parsed log file."""

    optimizer: str
    seed: int
    entries: list[Entry]  # in the file's order
    valid: bytes  # the file up to the end of its last valid record
    ending: framing.Ending


def note(kind: str, **fields: Any) -> bytes:
    """Encodes a JSON record: a layout, a mark (a checkpoint) or a rewind (a resume from one)."""
    return (
        framing.varint(_NOTE) + json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode()
    )


def flat_settings(optimizer: str, groups: Sequence[Mapping[str, Any]]) -> list[float]:
    numbers: list[float] = []
    for group in groups:
        for name, count in schema.SETTINGS[optimizer].items():
            numbers += group[name] if count > 1 else [group[name]]
    return numbers


def named_settings(optimizer: str, numbers: Sequence[float]) -> list[dict[str, Any]]:
    fields, rest = schema.SETTINGS[optimizer], iter(numbers)
    return [
        {name: next(rest) if n == 1 else (*islice(rest, n),) for name, n in fields.items()}
        for _ in range(len(numbers) // sum(fields.values()))
    ]


def step(before: Sequence[float], settings: Sequence[float], slopes: Sequence[float]) -> bytes:
    """Encodes a step: the hyperparameters that differ from `before`, and the slopes."""
    changed = [
        i for i, value in enumerate(settings) if not before or before[i].hex() != value.hex()
    ]
    numbers = [*(settings[i] for i in changed), *slopes]
    return framing.varint(sum(2 << i for i in changed)) + struct.pack(f"<{len(numbers)}d", *numbers)


def read(path: Path) -> Log:
    """Parses a log, and raises ValueError if it is damaged anywhere but at its end."""
    payloads, valid, ending = framing.read_frames(path)
    if not payloads:
        raise ValueError(f"{path} ends before its first record, so it holds no run")
    entries: list[Entry] = []
    try:
        first = json.loads(payloads[0][1:])
        schema.check_fields(path, first, schema.NOTES["layout"] + schema.START)
        optimizer, seed = first["optimizer"], checks.integer("seed", first["seed"], 0, 64)
        width = sum(schema.SETTINGS[optimizer].values())
        step = checks.integer("step", first["step"], 0, 55)
        entries.append(_layout(first, Entry(0, None, step, Layout([], [], "", 0), []), None))
        for payload in payloads[1:]:
            entries.append(_entry(path, payload, entries, width))
    except schema.UnknownError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, struct.error) as error:
        raise damaged(path, len(entries), error) from None
    return Log(optimizer, seed, entries, valid, ending)


def damaged(path: Path, number: int, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged: record {number} makes no sense ({error!r:.200})")


def _entry(path: Path, payload: bytes, entries: list[Entry], width: int) -> Entry:
    """Parses the record that follows `entries`. A group's settings are `width` numbers."""
    last = entries[-1]
    entry = Entry(len(entries), last, last.step, last.layout, last.settings)
    count = len(last.layout.groups) * width
    tag, at = framing.read_varint(payload, 0, count // 7 + 1)
    if tag != _NOTE:
        return _step(entry, tag, payload[at:], count)
    fields = json.loads(payload[at:])
    schema.check_fields(path, fields, schema.NOTES[fields["kind"]])
    if fields["kind"] == "layout":
        return _layout(fields, entry, last)
    if fields["kind"] == "mark":
        return dataclasses.replace(entry, fingerprint=str(fields["fingerprint"]))
    to = entries[checks.integer("to", fields["to"])]
    return Entry(len(entries), to, to.step, to.layout, to.settings)


def _layout(fields: dict[str, Any], entry: Entry, parent: Entry | None) -> Entry:
    layout = Layout(
        [checks.integer("a group's size", size) for size in fields["groups"]],
        [checks.integer("a frozen leaf", leaf) for leaf in fields["frozen"]],
        checks.choice("distribution", fields["distribution"], schema.DISTRIBUTIONS),
        checks.optional_count("low_rank", fields["low_rank"]),
        fields.get("bounds"),
    )
    if layout.bounds is not None and len(layout.bounds) != len(layout.groups):
        raise ValueError("the bounds are not those of the groups")
    added = [str(text) for text in fields["added"]]
    if sum(layout.groups) != sum(entry.layout.groups) + len(added):
        raise ValueError("the groups do not hold the parameters")
    return Entry(entry.number, parent, entry.step, layout, [], None, added, fields["fingerprint"])


def _step(entry: Entry, tag: int, body: bytes, count: int) -> Entry:
    changed = [i for i in range(count) if tag & 2 << i]
    numbers = struct.unpack(f"<{len(body) // 8}d", body)
    if tag != sum(2 << i for i in changed) or len(numbers) < len(changed):
        raise ValueError("a step changes settings that it does not have")
    if changed or not entry.settings:
        entry.settings = entry.settings.copy() or [math.nan] * count
        for i, value in zip(changed, numbers):
            entry.settings[i] = value
    entry.step, entry.slopes = entry.step + 1, numbers[len(changed) :]
    if not all(map(math.isfinite, entry.slopes)):
        raise ValueError("a slope is not finite")
    return entry
