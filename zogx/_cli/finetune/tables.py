"""Rows from a file or from the Hugging Face hub, through the `datasets` library."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from zogx._cli.runs import UsageError

Row = dict[str, Any]
MAX_ROWS = 1_000_000

# Cells stay text, so that "007" and "NA" are kept as they are.
_CELLS = {"converters": dict.fromkeys(range(1024), str), "na_filter": False, "index_col": False}
_JSON = {"on_mixed_types": None}  # or the texts of such a column would be decoded a second time
_FORMATS: dict[str, tuple[str, dict[str, Any], str]] = {
    ".json": ("from_json", _JSON, "a list of JSON objects, with one type for each key"),
    ".jsonl": ("from_json", _JSON, "one JSON object on each line, with one type for each key"),
    ".csv": ("from_csv", _CELLS, "a header, and cells that are separated by commas"),
    ".tsv": ("from_csv", {**_CELLS, "sep": "\t", "quoting": 3}, "a header, and tabs between cells"),
    ".parquet": ("from_parquet", {}, "Parquet"),
}


class Table(NamedTuple):
    name: str
    columns: list[str]
    rows: list[Row]
    classes: dict[str, list[str]]  # the names of a column's numbers, where the data has them

    def find(self, *names: str) -> str | None:
        """The first of these columns that there is, in any letter case."""
        plain = {column.strip().lower(): column for column in self.columns}
        found = (name if name in self.columns else plain.get(name.lower()) for name in names)
        return next(filter(None, found), None)

    def lacks(self, what: str) -> UsageError:
        hint = ""
        if len(self.columns) == 1 and set(self.columns[0]) & set(",;\t|"):
            hint = " A .csv file needs commas as its separator, and a .tsv file tabs."
        return UsageError(f"{self.name} has the columns {self.columns}, but {what}.{hint}")


def read(name: str, splits: tuple[str, ...] = ("train",)) -> Table:
    """`name` is a file, or NAME or NAME:CONFIG on the hub, of which it takes one of `splits`."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    if (path := Path(name)).is_file():
        with tempfile.TemporaryDirectory() as cache:
            return _table(name, _from_file(path, cache))
    if path.suffix.lower() in _FORMATS:
        raise UsageError(f"there is no file {name}")
    try:
        found = datasets.load_dataset(*name.split(":", 1))
    except Exception as error:
        raise UsageError(f"{name} is no file, and the hub did not give it: {error}") from None
    if not (split := next((split for split in splits if split in found), None)):
        raise UsageError(f"{name} has the splits {list(found)}, and none of {list(splits)}")
    return _table(name, found[split])


def _from_file(path: Path, cache: str) -> Any:
    import datasets

    reader, options, expected = _FORMATS.get(path.suffix.lower(), _FORMATS[".jsonl"])
    link = Path(cache, "data")  # the library would take brackets in a name for a pattern
    link.symlink_to(path.resolve())
    try:
        if reader != "from_parquet":
            with open(path, encoding="utf-8") as file:
                while file.read(1 << 20):
                    pass
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header")  # pandas would drop the cells
            return getattr(datasets.Dataset, reader)(str(link), cache_dir=cache, **options)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except Exception as error:  # each format has errors of its own
        cause = str(error.__cause__ or error).replace(str(link), str(path)) or "it has no rows"
        raise UsageError(
            f"{path} cannot be read: {cause[:300]}. It should be {expected}. The ending of its name"
            f" gives the format: {', '.join(_FORMATS)}."
        ) from None


def _table(name: str, data: Any) -> Table:
    if len(data) > MAX_ROWS:
        raise UsageError(
            f"{name} has {len(data):,} rows, and this command takes {MAX_ROWS:,}; give it a sample"
        )
    for column, kind in data.features.items():
        if str(getattr(kind, "dtype", "")).startswith("timestamp"):
            print(f"{name}: {column!r} was read as dates; to keep it as text, use CSV or Parquet")
    classes = {key: kind.names for key, kind in data.features.items() if hasattr(kind, "names")}
    return Table(name, data.column_names, data.to_list(), classes)
