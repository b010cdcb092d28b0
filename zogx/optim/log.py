"""The file of `log=`, from which `zogx.replay` rebuilds the trained weights. See docs/replay.md.

The file is a header and a row of records, each with a checksum. A record is a step's slopes, or a
note in JSON. This module has, in order: the records' frames, their encoding and parsing, the
fingerprints and hashes that tie a log to its weights, and the writer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from zogx._utils import checks, shards
from zogx._utils.shards import is_wrapper, values_of
from zogx.kernels import DISTRIBUTIONS
from zogx.optim.inputs import ParamGroups, Settings, State, Weighed
from zogx.optim.state_dict import Header, UnknownError, check_fields, check_format
from zogx.population.evaluator import Draw

if TYPE_CHECKING:
    from zogx.optim.distributed import Ranks

_MAGIC = b"zogx log"
_FORMAT = 2  # format 2 adds a group's bounds
_HEADER_BYTES = len(_MAGIC) + 4
_NOTE = 1  # a tag of 1 is followed by JSON, and an even one by a step

# By optimizer: a group's settings in the order of a step's record, each with its count of numbers.
_SETTINGS = {
    "SGD": {"lr": 1, "sigma": 1, "weight_decay": 1, "momentum": 1},
    "Adam": {"lr": 1, "sigma": 1, "weight_decay": 1, "betas": 2, "eps": 1},
}

# The fields of each kind of note. The first record is a layout, which also has those of _START.
_NOTES = {
    "layout": ("groups", "frozen", "distribution", "low_rank", "bounds", "added", "fingerprint"),
    "mark": ("fingerprint",),
    "rewind": ("to",),
}
_START = "optimizer", "seed", "step"

_CHUNK_BYTES = 1 << 20  # the bytes copied to the host at once

# How a log ends. "torn": inside a record, as a killed write leaves it, so one step at most is lost.
# "damaged": in a bad record or in zeros, as a power cut can leave it, so any number may be lost.
Ending = Literal["whole", "torn", "damaged"]


def file_header(number: int) -> bytes:
    return _MAGIC + struct.pack("<I", number)


def _varint(number: int) -> bytes:
    """Encodes a number in base 128, low digits first. All but the last have the top bit set."""
    digits = [number >> shift & 0x7F | 0x80 for shift in range(0, max(number.bit_length(), 1), 7)]
    digits[-1] &= 0x7F
    return bytes(digits)


def _read_varint(data: bytes, at: int, stop: int) -> tuple[int, int]:
    """Returns the varint at `at`, and where it ends. The end is past `stop` if it is cut off."""
    number = 0
    for i in range(at, min(stop, len(data))):
        number |= (data[i] & 0x7F) << 7 * (i - at)
        if data[i] < 0x80:
            return number, i + 1
    return number, stop + 1


def frame(before: bytes, payload: bytes) -> bytes:
    """Returns a record: the payload with its length and checksum.

    The checksum also covers the last four bytes of `before`, so a dropped or moved record shows.
    """
    body = _varint(len(payload)) + payload
    return body + struct.pack("<I", zlib.crc32(before[-4:] + body))


def _extent(data: bytes, at: int) -> tuple[int, int]:
    """Returns where the payload of the record at `at` starts, and where the record ends."""
    length, start = _read_varint(data, at, at + 5)
    return start, start + length + 4


def _is_valid(data: bytes, at: int) -> bool:
    start, end = _extent(data, at)
    if not start + 4 < end <= len(data):
        return False
    checksum = int.from_bytes(data[end - 4 : end], "little")
    return zlib.crc32(memoryview(data)[at - 4 : end - 4]) == checksum


def read_frames(path: Path) -> tuple[list[bytes], bytes, Ending]:
    """Returns the valid records' payloads, the file's bytes up to their end, and its `Ending`."""
    with path.open("rb") as file:
        data = file.read(_HEADER_BYTES)
        if len(data) < _HEADER_BYTES or not data.startswith(_MAGIC):
            raise ValueError(f"{path} is not a zogx log; give the file that log= wrote")
        check_format(path, int.from_bytes(data[len(_MAGIC) :], "little"), _FORMAT)
        data += file.read()
    payloads, at = [], _HEADER_BYTES
    while _is_valid(data, at):
        start, at = _extent(data, at)
        payloads.append(data[start : at - 4])
    if at == len(data):
        return payloads, data, "whole"
    if not _is_last_record(data, at):
        raise ValueError(
            f"{path} is damaged at byte {at} of {len(data)}. Restore it from a copy, or replay a"
            f" copy that is cut to {at} bytes."
        )
    return payloads, data[:at], "torn" if _extent(data, at)[1] > len(data) else "damaged"


def _is_last_record(data: bytes, at: int) -> bool:
    """Returns whether nothing but zeros follows the bad record at `at`."""
    written = len(data.rstrip(b"\0"))
    if _extent(data, at)[1] < written:
        return False
    # A damaged length may reach past the end too, but then valid records follow.
    return not any(_is_valid(data, later) for later in range(at + 1, written))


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
    settings: list[float]  # all groups' settings in order; empty from a layout until the next step
    slopes: Sequence[float] | None = None  # for a step; empty if no direction was left
    added: list[str] | None = None  # for a layout: the parameters that join
    fingerprint: str | None = None  # covers the parameters that join, or for a mark, all of them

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
    ending: Ending


def _note(kind: str, **fields: Any) -> bytes:
    """Encodes a JSON record: a layout, a mark (a checkpoint) or a rewind (a resume from one)."""
    return _varint(_NOTE) + json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode()


def _flat_settings(optimizer: str, groups: Sequence[Settings]) -> list[float]:
    numbers: list[float] = []
    for group in groups:
        for name, count in _SETTINGS[optimizer].items():
            numbers += group[name] if count > 1 else [group[name]]
    return numbers


def named_settings(optimizer: str, numbers: Sequence[float]) -> list[dict[str, Any]]:
    """Turns the numbers of a step's record back into each group's settings."""
    fields, rest = _SETTINGS[optimizer], iter(numbers)
    return [
        {name: next(rest) if n == 1 else (*islice(rest, n),) for name, n in fields.items()}
        for _ in range(len(numbers) // sum(fields.values()))
    ]


def _step_record(
    before: Sequence[float], settings: Sequence[float], slopes: Sequence[float]
) -> bytes:
    """Encodes a step: the hyperparameters that differ from `before`, and the slopes."""
    changed = [
        i for i, value in enumerate(settings) if not before or before[i].hex() != value.hex()
    ]
    numbers = [*(settings[i] for i in changed), *slopes]
    return _varint(sum(2 << i for i in changed)) + struct.pack(f"<{len(numbers)}d", *numbers)


def read(path: Path) -> Log:
    """Parses a log, and raises ValueError if it is damaged anywhere but at its end."""
    payloads, valid, ending = read_frames(path)
    if not payloads:
        raise ValueError(f"{path} ends before its first record, so it holds no run")
    entries: list[Entry] = []
    try:
        first = json.loads(payloads[0][1:])
        check_fields(path, first, ["kind", *_NOTES["layout"], *_START])
        optimizer, seed = first["optimizer"], checks.integer("seed", first["seed"], 0, 64)
        width = sum(_SETTINGS[optimizer].values())
        step = checks.integer("step", first["step"], 0, 55)
        entries.append(_parse_layout(first, Entry(0, None, step, Layout([], [], "", 0), []), None))
        for payload in payloads[1:]:
            entries.append(_parse(path, payload, entries, width))
    except UnknownError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, struct.error) as error:
        raise damaged(path, len(entries), error) from None
    return Log(optimizer, seed, entries, valid, ending)


def damaged(path: Path, number: int, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged: record {number} makes no sense ({error!r:.200})")


def _parse(path: Path, payload: bytes, entries: list[Entry], width: int) -> Entry:
    """Parses the record that follows `entries`. A group's settings are `width` numbers."""
    last = entries[-1]
    entry = Entry(len(entries), last, last.step, last.layout, last.settings)
    count = len(last.layout.groups) * width
    tag, at = _read_varint(payload, 0, count // 7 + 1)
    if tag != _NOTE:
        return _parse_step(entry, tag, payload[at:], count)
    fields = json.loads(payload[at:])
    check_fields(path, fields, ["kind", *_NOTES[fields["kind"]]])
    if fields["kind"] == "layout":
        return _parse_layout(fields, entry, last)
    if fields["kind"] == "mark":
        return dataclasses.replace(entry, fingerprint=str(fields["fingerprint"]))
    to = entries[checks.integer("to", fields["to"])]
    return Entry(len(entries), to, to.step, to.layout, to.settings)


def _parse_layout(fields: dict[str, Any], entry: Entry, parent: Entry | None) -> Entry:
    layout = Layout(
        [checks.integer("a group's size", size) for size in fields["groups"]],
        [checks.integer("a frozen leaf", leaf) for leaf in fields["frozen"]],
        checks.choice("distribution", fields["distribution"], DISTRIBUTIONS),
        checks.optional_count("low_rank", fields["low_rank"]),
        fields.get("bounds"),
    )
    if layout.bounds is not None and len(layout.bounds) != len(layout.groups):
        raise ValueError("the bounds are not those of the groups")
    added = [str(text) for text in fields["added"]]
    if sum(layout.groups) != sum(entry.layout.groups) + len(added):
        raise ValueError("the groups do not hold the parameters")
    return Entry(entry.number, parent, entry.step, layout, [], None, added, fields["fingerprint"])


def _parse_step(entry: Entry, tag: int, body: bytes, count: int) -> Entry:
    changed = [i for i in range(count) if tag & 2 << i]
    numbers = struct.unpack(f"<{len(body) // 8}d", body)
    if tag != sum(2 << i for i in changed) or len(numbers) < len(changed):
        raise ValueError("a step changes settings that it does not have")
    if changed or not entry.settings:
        entry.settings = entry.settings.copy() or [math.nan] * count
        for i, value in zip(changed, numbers):
            entry.settings[i] = value
    entry.step += 1
    entry.slopes = numbers[len(changed) :]
    if not all(map(math.isfinite, entry.slopes)):
        raise ValueError("a slope is not finite")
    return entry


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Returns the SHA-256 of each tensor's description and row-major bytes, cut to 128 bits.

    DTensors are gathered, one at a time.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(describe(tensor).encode())
        if not tensor.is_meta and tensor.numel():
            for chunk in chunks_of_bytes(values_of(shards.whole(tensor)).to_dense()):
                digest.update(chunk)
    return digest.hexdigest()[:32]


def chunks_of_bytes(tensor: Tensor) -> Iterator[bytearray]:
    """Yields a tensor's row-major bytes on the host, a little at a time."""
    for part in tensor.reshape(-1).split(_CHUNK_BYTES // tensor.element_size()):
        if chunk := bytearray(part.nbytes):
            torch.frombuffer(chunk, dtype=part.dtype).copy_(part)
            yield chunk


# The hashes that detect edits between two steps.
_BLOCK = 1 << 16  # 32-bit words for each 64 bits of a digest
_BLOCKS_AT_ONCE = 2  # a temporary of 1 MB, which stays in a CPU's cache
_BLOCKS_AT_ONCE_ON_GPU = 64  # few launches, for a temporary of 32 MB


@functools.cache
def _keys(device: torch.device) -> Tensor:
    keys = torch.empty(_BLOCK, dtype=torch.int64, device="cpu")
    return keys.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(device)


def _words(tensor: Tensor) -> Tensor:
    """Returns a tensor's row-major bytes as int32, without a copy if they are whole words."""
    flat, size = tensor.contiguous().as_strided([tensor.numel()], [1]), tensor.element_size()
    if flat.nbytes % 4 or flat.storage_offset() * size % 4:
        flat = torch.cat([flat, flat.new_zeros(-flat.nbytes % 4 // size)])
    return flat.view(torch.int32)


def _hash(param: Tensor) -> Tensor:
    """Hashes each block of a parameter's words to the sum of word times random key, modulo 2**64.

    That is a universal hash. Whatever the edit, the chance that the keys miss it is at most 2**-32.
    The result does not depend on the device or the strides.
    """
    words = _words(shards.local(param).detach())
    keys, count = _keys(words.device), words.numel()
    if count <= _BLOCK:
        return (words * keys[:count]).sum(0, keepdim=True)
    digest = keys.new_empty(-(-count // _BLOCK))
    rows = min(len(digest), _BLOCKS_AT_ONCE if words.is_cpu else _BLOCKS_AT_ONCE_ON_GPU)
    scratch = keys.new_empty(rows * _BLOCK)
    for part, sums in zip(words.split(rows * _BLOCK), digest.split(rows)):
        blocks = scratch[: len(sums) * _BLOCK]
        blocks[: len(part)] = part
        if len(part) < len(blocks):
            blocks[len(part) :] = 0
        torch.sum(blocks.view(-1, _BLOCK).mul_(keys), 1, out=sums)
    return digest


def _has_plain_memory(param: Tensor) -> bool:
    """Returns whether a parameter can be hashed, as a quantised, sparse or meta one cannot."""
    is_special = param.is_meta or param.is_quantized or is_wrapper(param)
    return param.layout == torch.strided and not is_special


def _differs(then: Tensor, now: Tensor) -> Tensor:
    if then.shape != now.shape:
        return now.new_ones((), dtype=torch.bool)
    return (then.to(now.device) != now).any()


class Edits:
    """Detects edits to the parameters between two steps, until one is logged.

    Torch's version counter misses writes through `.data`. So each parameter is hashed after a step
    and again before the next, on its device, since a fingerprint would copy it to the host.
    """

    def __init__(self) -> None:
        self._after_last_step: dict[Tensor, Tensor] = {}
        self._before_this_step: dict[Tensor, Tensor] = {}
        self._trained: list[Tensor] = []
        self._edited = self._recorded = False

    def any_in(self, params: list[Tensor], anyone: Callable[[bool], bool] = bool) -> bool:
        """Returns whether any parameter was edited. `anyone` combines the answers of all ranks."""
        watched = [] if self._recorded else list(filter(_has_plain_memory, params))
        self._trained = [param for param in watched if param.requires_grad]
        then = self._after_last_step
        now = self._before_this_step = {param: _hash(param) for param in watched}
        changed = [_differs(then[param], now[param]) for param in watched if param in then]
        changed = [flag.to(changed[0].device) for flag in changed]  # so that the host waits once
        self._edited = anyone(bool(changed) and bool(torch.stack(changed).any()))
        return self._edited

    def note_update(self) -> None:
        """Hashes the parameters that a step has just updated. Frozen ones keep their digest."""
        self._recorded |= self._edited
        digests = self._after_last_step = dict(self._before_this_step)
        for param in self._trained:
            digests.pop(param, None)
            with contextlib.suppress(RuntimeError):  # out of memory: the step itself is done
                digests[param] = _hash(param)


class _ForeignWriteError(RuntimeError):
    """Something else has written to the log."""


class LogWriter:
    """Appends steps and checkpoints to a log. It continues an existing one only after `resume`.

    Every rank has one. Only rank 0 writes, and the others gather their shards for it.
    """

    def __init__(self, path: Any, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._sharded_ranks = ranks if ranks and ranks.has_shards else None
        self._writes = ranks is None or ranks.rank == 0
        if self._writes:
            if not isinstance(path, (str, os.PathLike)):
                raise TypeError(f"log must be a path, but is {checks.describe(path)}")
            self._path = Path(path).absolute()
        self.edits = Edits()
        self._resumed = False
        self._attached = False  # whether the log's last record matches the run's present state
        self._size, self._tail = 0, b""  # the size and the last bytes of the file's valid part
        self._torn = False  # invalid bytes may follow that part, and are dropped at the next write
        self._layout: Layout | None = None
        self._settings: list[float] = []
        self._waiting: list[bytes] = []  # to be written with the next step

    def resume(self) -> None:
        """Makes the next step continue from the checkpoint whose state dict was just loaded."""
        self._resumed, self._attached = True, False
        self.edits = Edits()

    def prepare(
        self, header: Header, draw: Draw, param_groups: ParamGroups, state: State, bounds: list[Any]
    ) -> None:
        """Checks the file and queues the records that precede a step. It writes nothing.

        Call it while the parameters hold their unperturbed values. If something else has changed
        them since the last step, it warns that replay will stop there.
        """
        params = draw.params
        if self._sharded_ranks:
            was_edited = self.edits.any_in(params, self._sharded_ranks.any)
        else:
            was_edited = self._writes and self.edits.any_in(params)
        with self._gathering(params):
            if not self._writes:
                return
            self._optimizer = header.optimizer
            self._next_layout = _layout_of(draw, param_groups, bounds)
            self._waiting, start = [], {}
            if not self._attached and self._path.exists() and self._path.stat().st_size:
                self._rewind(header, params)
            elif not self._attached:
                self._begin(state)
                start = {name: getattr(header, name) for name in _START}
            if was_edited:
                warnings.warn(
                    f"something other than the optimizer edited the parameters before step"
                    f" {header.step + 1}, so {self._path} cannot be replayed past that point. Keep"
                    " checkpoints of this run, or leave out the edit.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                self._waiting.append(self._mark_of(params))  # replay will stop at this mark
            if self._next_layout != self._layout:
                added = params[sum(self._layout.groups) if self._layout else 0 :]
                fields = start | self._next_layout.fields() | {"added": list(map(describe, added))}
                self._waiting.append(_note("layout", **fields, fingerprint=self._digest(added)))

    def record(self, groups: Sequence[Settings], weighed: Weighed) -> None:
        """Writes the queued records, and then the step. If that fails, it fails on all ranks."""
        with self._ranks.all_or_none() if self._ranks else contextlib.nullcontext():
            if self._writes:
                settings = _flat_settings(self._optimizer, groups)
                before = self._settings if self._layout == self._next_layout else []
                slopes = weighed.slopes.tolist() if weighed.kept else []
                self._append([*self._waiting, _step_record(before, settings, slopes)])
                self._attached, self._layout, self._settings = True, self._next_layout, settings

    def mark(self, params: list[Tensor]) -> None:
        """Records a checkpoint as a fingerprint of the weights, and flushes the log to disk."""
        with self._gathering(params):
            try:
                if self._attached:
                    self._append([self._mark_of(params)], durable=True)
            except (OSError, _ForeignWriteError) as error:
                warnings.warn(
                    f"this state dict is whole, but the log did not take its checkpoint: {error}."
                    " To resume from it, leave out log=.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _gathering(self, params: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Lets rank 0 call `_digest` in the block."""
        ranks = self._sharded_ranks
        return ranks.gather_full_tensors(params) if ranks else contextlib.nullcontext()

    def _mark_of(self, params: list[Tensor]) -> bytes:
        known = params[: sum(self._layout.groups) if self._layout else 0]
        return _note("mark", fingerprint=self._digest(known))

    def _digest(self, params: list[Tensor]) -> str:
        ranks = self._sharded_ranks
        return fingerprint(map(ranks.full_tensor, params) if ranks else params)

    def _begin(self, state: State) -> None:
        """Prepares for a new log. It raises if the optimizer has state that replay would lack."""
        if any(name != "step" for entry in state.values() for name in entry):
            raise FileNotFoundError(
                f"there is no log at {self._path}, and a new one could not replay this resumed"
                " optimizer's moments; give the log that the run began with, or none"
            )
        self._size, self._tail, self._torn, self._layout = 0, b"", False, None

    def _rewind(self, header: Header, params: list[Tensor]) -> None:
        """Finds the loaded checkpoint in the log, and queues a rewind if records follow it."""
        optimizer, seed, step, _ = header
        if not self._resumed:
            raise FileExistsError(
                f"the log {self._path} exists, and is never overwritten; load the state dict of its"
                " run to resume it, or choose another path"
            )
        log = read(self._path)
        digests: dict[int, str] = {}
        is_this_run = (log.optimizer, log.seed) == (optimizer, seed)
        for entry in reversed(log.entries if is_this_run else []):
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
        self._size, self._tail = len(log.valid), log.valid[-4:]
        self._torn = log.ending != "whole"
        self._layout, self._settings = entry.layout, entry.settings
        if entry is not log.entries[-1]:
            self._waiting.append(_note("rewind", to=entry.number))

    def _append(self, payloads: list[bytes], durable: bool = False) -> None:
        """Appends all of the records, or none if a write fails. `durable` flushes them to disk."""
        data = b"" if self._size else file_header(_FORMAT)
        for payload in payloads:
            data += frame(data or self._tail, payload)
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
        self._size += len(data)
        self._tail, self._torn = data[-4:], False


def _layout_of(draw: Draw, param_groups: ParamGroups, bounds: list[Any]) -> Layout:
    trained = {leaf for group in draw.groups for leaf in group.leaves}
    frozen = [leaf for leaf in range(len(draw.params)) if leaf not in trained]
    sizes = [len(group["params"]) for group in param_groups]
    source = draw.directions.distribution, draw.directions.low_rank or None
    plain = [pair and [x.tolist() if isinstance(x, Tensor) else x for x in pair] for pair in bounds]
    return Layout(sizes, frozen, *source, plain if any(plain) else None)
