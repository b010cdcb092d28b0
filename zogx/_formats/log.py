"""What a log's records say, and the history that they add up to. See docs/replay.md."""

from __future__ import annotations

import dataclasses
import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zogx._base import checks
from zogx._formats import framing
from zogx._kernels.noise import DISTRIBUTIONS
from zogx._update.rules import RULES, Rule

_NOTE = 1  # a tag of 1 is followed by JSON, and an even one by a step


class Layout(NamedTuple):
    """How the parameters are grouped and perturbed, from here on."""

    groups: list[int]
    frozen: list[int]
    distribution: str
    low_rank: int | None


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
        entries = [self]
        while entries[-1].parent is not None:
            entries.append(entries[-1].parent)
        return entries[::-1]


class Log(NamedTuple):
    rule: Rule
    seed: int
    entries: list[Entry]  # in the file's order
    sound: bytes
    torn: bool


def note(kind: str, **fields: Any) -> bytes:
    return (
        framing.varint(_NOTE) + json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode()
    )


def step(before: Sequence[float], settings: Sequence[float], slopes: Sequence[float]) -> bytes:
    changed = [
        i for i, value in enumerate(settings) if not before or before[i].hex() != value.hex()
    ]
    numbers = [*(settings[i] for i in changed), *slopes]
    return framing.varint(sum(2 << i for i in changed)) + struct.pack(f"<{len(numbers)}d", *numbers)


def read(path: Path) -> Log:
    payloads, sound, torn = framing.read_frames(path)
    if not payloads:
        raise ValueError(f"{path} ends before its first record, so it holds no run")
    entries: list[Entry] = []
    try:
        first = json.loads(payloads[0][1:])
        rule, seed = RULES[first["optimizer"]], checks.integer("seed", first["seed"], 0, 64)
        start = Entry(
            0, None, checks.integer("step", first["step"], 0, 55), Layout([], [], "", 0), []
        )
        entries.append(_layout(first, start, None))
        for payload in payloads[1:]:
            entries.append(_entry(payload, entries, rule))
    except (ValueError, TypeError, LookupError, RecursionError, struct.error) as error:
        raise ValueError(
            f"{path} is damaged: record {len(entries)} makes no sense ({error!r:.200})"
        ) from None
    return Log(rule, seed, entries, sound, torn)


def _entry(payload: bytes, entries: list[Entry], rule: Rule) -> Entry:
    last = entries[-1]
    entry = Entry(len(entries), last, last.step, last.layout, last.settings)
    count = len(last.layout.groups) * len(rule.names)
    tag, at = framing.read_varint(payload, 0, count // 7 + 1)
    if tag != _NOTE:
        return _step(entry, tag, payload[at:], rule)
    fields = json.loads(payload[at:])
    if fields["kind"] == "layout":
        return _layout(fields, entry, last)
    if fields["kind"] == "mark":
        return dataclasses.replace(entry, fingerprint=str(fields["fingerprint"]))
    if fields["kind"] == "rewind":
        to = entries[checks.integer("to", fields["to"])]
        return Entry(len(entries), to, to.step, to.layout, to.settings)
    raise ValueError(f"unknown kind {fields['kind']}")


def _layout(fields: dict[str, Any], entry: Entry, parent: Entry | None) -> Entry:
    layout = Layout(
        [checks.integer("a group's size", size) for size in fields["groups"]],
        [checks.integer("a frozen leaf", leaf) for leaf in fields["frozen"]],
        checks.choice("distribution", fields["distribution"], DISTRIBUTIONS),
        checks.optional_count("low_rank", fields["low_rank"]),
    )
    added = [str(text) for text in fields["added"]]
    if sum(layout.groups) != sum(entry.layout.groups) + len(added):
        raise ValueError("the groups do not hold the parameters")
    return Entry(entry.number, parent, entry.step, layout, [], None, added, fields["fingerprint"])


def _step(entry: Entry, tag: int, body: bytes, rule: Rule) -> Entry:
    width = len(rule.names)
    count = len(entry.layout.groups) * width
    changed = [i for i in range(count) if tag & 2 << i]
    numbers = struct.unpack(f"<{len(body) // 8}d", body)
    if tag != sum(2 << i for i in changed) or len(numbers) < len(changed):
        raise ValueError("a step changes settings that it does not have")
    if changed or not entry.settings:
        entry.settings = entry.settings.copy() or [math.nan] * count
        for i, value in zip(changed, numbers):
            entry.settings[i] = value
        for at in range(0, count, width):
            rule.checked(entry.settings[at : at + width])
    entry.step, entry.slopes = entry.step + 1, numbers[len(changed) :]
    if not all(map(math.isfinite, entry.slopes)):
        raise ValueError("a weight is not finite")
    return entry
