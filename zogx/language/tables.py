"""Reads rows from a file or from the Hugging Face hub, with their values as they were written."""

from __future__ import annotations

import collections
import csv
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zogx.cli import runs
from zogx.cli.runs import UsageError

T = TypeVar("T")
Row = dict[str, Any]
MAX_ROWS, MAX_BYTES = 1_000_000, 1 << 30

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the first is that of a table of one column
_ENDINGS = *_SEPARATORS, ".json", ".jsonl", ".parquet"
_WRAPPERS = "data", "rows", "records", "examples", "train"  # as in {"data": [...]}
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte order mark at each one's start


class Table(NamedTuple):
    name: str
    columns: list[str]
    rows: list[Row]
    classes: dict[str, list[str]]  # the names of a column's numbers, where the data has them

    def find(self, *names: str | None) -> str | None:
        """Returns the first of these columns that the table has, in any letter case."""
        plain = {column.strip().lower(): column for column in self.columns}
        matches = (n if n in self.columns else plain.get(n.strip().lower()) for n in names if n)
        return next(filter(None, matches), None)

    def lacks(self, what: str) -> UsageError:
        is_table = Path(self.name).suffix.lower() in _SEPARATORS
        hint = " Line 1 has to be the header: delete any title or comment above it." * is_table
        shown = [column[:40] for column in self.columns[:30]]
        return UsageError(f"{self.name} has the columns {shown}, but {what}.{hint}")


class Decimal(float):
    """A JSON number that keeps its spelling, so that a label or an answer of 1.50 stays so."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read(
    name: str,
    splits: tuple[str, ...] = ("train",),
    quoting: bool = True,
    floats: Callable[[str], float] = Decimal,
    trims: bool = True,
) -> Table:
    """Reads a file, or the first of `splits` that NAME or NAME:CONFIG on the hub has.

    With `trims`, a table whose header is written as "text, label" loses such spaces in all rows.
    """
    path = Path(name)
    ending = path.suffix.lower()
    if not path.is_file():
        if ending in _ENDINGS:
            raise UsageError(f"there is no file {name}")
        return _from_datasets(name, splits)
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UsageError(f"{name} has {size / 2**30:.1f} GB, and the limit is 1; give it a sample")
    if ending == ".parquet":
        return _from_datasets(name, splits)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            if ending in _SEPARATORS:
                return _table(name, _delimited(name, file, _SEPARATORS[ending], quoting, trims))
            return _table(name, _objects(name, file.read(), floats))
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8 {_formats(name)}") from None
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error}") from None


def _formats(name: str) -> str:
    is_known = Path(name).suffix.lower() in _ENDINGS
    return "" if is_known else f"(the ending gives the format: {', '.join(_ENDINGS)})"


def _too_many(name: str) -> UsageError:
    return UsageError(f"{name} has more than {MAX_ROWS:,} rows, the limit; give it a sample")


def _table(name: str, source: Iterable[Row]) -> Table:
    rows = list(itertools.islice(source, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise _too_many(name)
    if not rows:
        raise UsageError(f"{name} cannot be read: it has no rows")
    return Table(name, list(dict.fromkeys(itertools.chain.from_iterable(rows))), rows, {})


def _delimited(
    name: str, file: Iterable[str], separators: str, quoting: bool, trims: bool
) -> Iterator[Row]:
    """Reads a table whose separator is the one that splits its header into the most cells.

    An empty row and a repeated header are rows too, so that each later row keeps its number.
    """
    lines = itertools.dropwhile(lambda pair: not pair[1].strip("\r\n ,;\t"), enumerate(file, 1))
    number, first = next(lines, (1, ""))
    if declared := re.fullmatch(r'"?sep=(.)"?\r?\n', first):  # Excel's way to say it
        separators = declared[1]
        number, first = next(lines, (2, ""))
    csv.field_size_limit(MAX_BYTES)
    separator = max(separators, key=re.sub('"[^"]*"', "", first).count)
    rest = itertools.chain([first], (line for _, line in lines))
    is_spaced = trims and 0 < first.count(separator) == first.count(f"{separator} ")
    records = _records(name, rest, number, separator, quoting, is_spaced)

    header = [cell.strip() for cell in next(records, (1, []))[1]]
    if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
        raise UsageError(
            f"{name}, line {number}: two columns are named {repeated[0]!r}; rename one"
        )
    gaps = 0
    for line, cells in records:
        if any(map(str.strip, cells[len(header) :])):
            raise UsageError(
                f"{name}, line {line} has {len(cells)} cells, but the header in line {number} has"
                f" {len(header)}. Put a cell that holds {separator!r} in quotes, and delete any"
                " title or comment above the header."
            )
        plain = [cell[:200].strip("\ufeff \t").lower() for cell in cells[: len(header)]]
        is_header = len(header) > 1 and plain == [cell.lower() for cell in header]
        if len(cells) < min(len(header), 2) and not any(plain):
            gaps += len(header) == 1  # a spreadsheet writes the empty cell of a lone column so
            continue
        yield from [{}] * gaps
        gaps = 0
        pairs = itertools.zip_longest(header, cells)
        yield {} if is_header else {column: cell for column, cell in pairs if column}


def _records(
    name: str, lines: Iterable[str], first: int, separator: str, quoting: bool, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's cells, with the line in which it begins."""
    options: dict[str, Any] = {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    options["skipinitialspace"] = is_spaced
    reader = csv.reader(lines, delimiter=separator, strict=True, **options)
    line, spanning = first, 0
    try:
        for cells in reader:
            # Two stray quotes would make one cell of all the rows between them.
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quoted cell holds both tabs and line breaks")
            if first + reader.line_num > line + 1 and not spanning:
                spanning = line
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: its quotes do not pair up ({error}). Double each quote inside a"
            " quoted cell; or, if this file quotes nothing, pass --no-quoting."
        ) from None
    if spanning:
        print(f"{name}: a quoted cell spans lines from line {spanning}; if not, pass --no-quoting")


def _objects(name: str, text: str, floats: Callable[[str], float]) -> Iterator[Row]:
    """Reads JSON Lines, a list of objects, or such a list under one key."""
    decoder = json.JSONDecoder(parse_float=floats)
    at = first = _SPACE.match(text).end()  # type: ignore[union-attr]
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
            if isinstance(value, dict):
                inner = (value.get(key) for key in _WRAPPERS)
                is_alone = at == first and _SPACE.fullmatch(text, end)
                value = next(filter(_is_rows, inner), [value]) if is_alone else [value]
            if value != [] and not _is_rows(value):
                raise ValueError("it is no object, and no list of objects")
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, at) + 1
            raise UsageError(
                f"{name} cannot be read from line {line} on: {error}. Mend that line. The file"
                f" needs one JSON object on each line, or one list of them {_formats(name)}"
            ) from None
        yield from value
        at = _SPACE.match(text, end).end()  # type: ignore[union-attr]


def _is_rows(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _from_datasets(name: str, splits: tuple[str, ...]) -> Table:
    runs.require("finetune", "datasets")
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as cache:
        try:
            if is_file := Path(name).is_file():
                link = Path(cache, "data")  # the library would take brackets for a pattern
                link.symlink_to(Path(name).resolve())
                loaded = {splits[0]: datasets.Dataset.from_parquet(str(link), cache_dir=cache)}
            else:
                loaded = datasets.load_dataset(*name.split(":", 1))
        except Exception as error:  # each source has errors of its own
            what = "cannot be read as Parquet" if is_file else "is no file, nor on the hub"
            raise UsageError(f"{name} {what}: {str(error.__cause__ or error)[:300]}") from None
        if not (split := next((split for split in splits if split in loaded), None)):
            raise UsageError(f"{name} has the splits {list(loaded)}, and none of {list(splits)}")
        if len(data := loaded[split]) > MAX_ROWS:
            raise _too_many(name)
        classes = {key: f.names for key, f in data.features.items() if hasattr(f, "names")}
        return Table(name, data.column_names, data.to_list(), classes)


class UnusableRowError(Exception):
    """A row has to be skipped. The message gives the reason, as words that follow "a row"."""


class RefusedRowError(UnusableRowError):
    """A fault that the user has to mend, since skipping such rows would leave out real data."""


def usable(rows: Sequence[Any], convert: Callable[[Any], T], name: str) -> list[T]:
    """Converts what it can, and says how many rows it left out, and why."""
    kept = []
    reasons = collections.defaultdict[str, list[int]](list)
    for number, row in enumerate(rows, 1):
        runs.print_progress(f"{name}: preparing rows", number, len(rows))
        place = getattr(row, "number", number)
        try:
            kept.append(convert(row))
        except RefusedRowError as error:
            raise UsageError(f"{name}, row {place} is a row {error}") from None
        except UnusableRowError as error:
            reasons[str(error)].append(place)
    commonest = sorted(reasons.items(), key=lambda pair: -len(pair[1]))[:5]
    why = "; ".join(f"{len(at)} {reason} (first: row {at[0]})" for reason, at in commonest)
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
