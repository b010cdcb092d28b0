"""A log's bytes: a header, and records that each carry a checksum. See docs/replay.md."""

from __future__ import annotations

import struct
import zlib
from pathlib import Path
from typing import Literal

from zogx.optim import schema

MAGIC = b"zogx log"
_HEADER_BYTES = len(MAGIC) + 4

# How a log ends. "torn": inside a record, as a killed write leaves it, so one step at most is lost.
# "damaged": in a bad record or in zeros, as a power cut can leave it, so any number may be lost.
Ending = Literal["whole", "torn", "damaged"]


def header(number: int) -> bytes:
    return MAGIC + struct.pack("<I", number)


def varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F | 0x80 for shift in range(0, max(number.bit_length(), 1), 7)]
    digits[-1] &= 0x7F
    return bytes(digits)


def read_varint(data: bytes, at: int, stop: int) -> tuple[int, int]:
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
    body = varint(len(payload)) + payload
    return body + struct.pack("<I", zlib.crc32(before[-4:] + body))


def _extent(data: bytes, at: int) -> tuple[int, int]:
    """Returns where the payload of the record at `at` starts, and where the record ends."""
    length, start = read_varint(data, at, at + 5)
    return start, start + length + 4


def _is_valid(data: bytes, at: int) -> bool:
    start, end = _extent(data, at)
    if not start + 4 < end <= len(data):
        return False
    return zlib.crc32(memoryview(data)[at - 4 : end - 4]) == int.from_bytes(
        data[end - 4 : end], "little"
    )


def read_frames(path: Path) -> tuple[list[bytes], bytes, Ending]:
    """Returns the valid records' payloads, the file's bytes up to their end, and its `Ending`."""
    with path.open("rb") as file:
        data = file.read(_HEADER_BYTES)
        if len(data) < _HEADER_BYTES or not data.startswith(MAGIC):
            raise ValueError(f"{path} is not a zogx log; give the file that log= wrote")
        schema.check_format(path, int.from_bytes(data[len(MAGIC) :], "little"), schema.LOG_FORMAT)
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
    """Whether nothing but zeros follows the bad record at `at`."""
    written = len(data.rstrip(b"\0"))
    if _extent(data, at)[1] < written:
        return False
    # A damaged length may reach past the end too, but then valid records follow.
    return not any(_is_valid(data, later) for later in range(at + 1, written))
