"""A row's values as text, and the count of the rows that cannot be used."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from zogx.cli import runs
from zogx.cli.runs import UsageError
from zogx.language.command.tables import Decimal, Row

T = TypeVar("T")


class UnusableRowError(Exception):
    """Its text is the reason."""


class RefusedRowError(UnusableRowError):
    """A fault that the user has to mend, since skipping such rows would leave out real data."""


def usable(rows: Sequence[Any], convert: Callable[[Any], T], name: str) -> list[T]:
    """Converts what it can, and says how many rows it left out, and why."""
    kept, reasons = [], collections.defaultdict[str, list[int]](list)
    for number, row in enumerate(rows, 1):
        runs.tick(f"{name}: preparing rows", number, len(rows))
        place = getattr(row, "number", number)
        try:
            kept.append(convert(row))
        except RefusedRowError as error:
            raise UsageError(f"{name}, row {place} is a row {error}") from None
        except UnusableRowError as error:
            reasons[str(error)].append(place)
    commonest = sorted(reasons.items(), key=lambda pair: -len(pair[1]))[:5]
    why = "; ".join(f"{len(own)} {reason} (first: row {own[0]})" for reason, own in commonest)
    if not kept:
        raise UsageError(f"{name} has no row that can be used: {why or 'it is empty'}")
    if reasons:
        print(f"{name}: skipped {len(rows) - len(kept)} of {len(rows)} rows: {why}")
    return kept


def text_in(row: Row, column: str, required: bool = True) -> str:
    value = row.get(column)
    if value is not None and not isinstance(value, (str, int, float)):
        raise UnusableRowError(f"with a {type(value).__name__} in {column!r}, which is no text")
    text = "" if value is None or value != value else str(value)
    if isinstance(value, bool):
        text = text.lower()  # as JSON spells it
    elif isinstance(value, float) and not isinstance(value, Decimal) and value.is_integer():
        text = str(int(value))  # Parquet's 42, in a column that also has 1.5
    if required and (not text or text.isspace()):
        raise UnusableRowError(f"with nothing in {column!r}")
    return text


def json_or_text_in(row: Row, column: str) -> str:
    if not isinstance(value := row.get(column), (list, dict)):
        return text_in(row, column, required=False)
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise UnusableRowError(f"with a value in {column!r} that is no text ({error})") from None
