"""Files as people, Windows and spreadsheets save them."""

import csv
import io
import json

import pytest

from tests.language.common import examples_of, table
from zogx.cli.runs import UsageError
from zogx.language import tables

TEXTS = "007", 'é, "b"; c', 'He said "no"', "two\nlines"
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, ("NA", "None") * 2)]


def written(**dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([ROWS[0], *(r.values() for r in ROWS)])
    return file.getvalue()


CSV = written()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a [1].CSV", "\ufeff\r\n" + CSV.replace("text,label", "Text,Label ") + ",\r\n  \r\n\r\n"),
        *(("a.csv", written(delimiter=separator)) for separator in ";\t|"),
        ("a.csv", "sep=;\r\n" + written(delimiter=";")),
        ("a.csv", written(lineterminator=",,\n")),
        ("a.csv", written(lineterminator="\r", quoting=csv.QUOTE_ALL)),
        ("a.csv", CSV.replace("007,NA\r\n", "007,NA\r\n\ufefftext,label\r\n")),
        ("a.csv", written(delimiter="|").replace("|", ", ")),
        ("a.tsv", written(delimiter="\t")),
        ("a.tsv", written(delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("a.json", json.dumps(ROWS, indent=1, ensure_ascii=False)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.parquet", None),
    ],
)
def test_each_form_gives_the_clean_rows(tmp_path, name, content):
    if content is None:
        pytest.importorskip("datasets").Dataset.from_list(ROWS).to_parquet(tmp_path / name)
        content = (tmp_path / name).read_bytes()
    found = examples_of(table(tmp_path, content, name), template="{text}")
    assert [{"text": example.prompt, "label": example.answer} for example in found] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8"),
        ("a.jsonl", json.dumps(ROWS[0]).encode("utf-16"), "is not UTF-8"),
        ("a.csv", "text,label\na,b\nc,d,e\n", "line 3 has 3 cells, but the header in line 1 has 2"),
        ("a.csv", "# a comment\n" + CSV, "line 2 has 2 cells.*delete any title or comment"),
        ("a.csv", "Reviews,\n" + CSV, "Line 1 has to be the header"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.jsonl", '{"text": "a"}\n' * 13 + '{"text": "b"\n{"text": "c"}', "from line 14 on"),
        ("a.jsonl", '{"text": "a"}\n3', "line 2 on: it is no object"),
        ("a.json", "[" * 100_000, "from line 1 on"),
        ("a.jsonl", "", "it has no rows"),
        ("a.xlsx", "PK", r"\.parquet"),
        ("a.parquet", "PK", "cannot be read as Parquet"),
        ("a.jsonl", '{"title": "a"}', r"has the columns \['title'\], but needs"),
        ("a.jsonl", '{"text": " "}', "no row that can be used: 1 with nothing in 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a surrogate pair"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        examples_of(table(tmp_path, content, name))


@pytest.mark.parametrize("texts", [['" a', "b", "c"], ['"a" b', "c"], ['" a', "b", 'c "']])
def test_bare_quotes_name_the_line_and_the_option_that_loses_no_row(tmp_path, texts):
    content = "text\tlabel\nfine\t0\n" + "".join(f"{text}\t1\n" for text in texts)
    with pytest.raises(UsageError, match=r"line 3: .*--no-quoting"):
        table(tmp_path, content, "a.tsv")
    found = table(tmp_path, content, "a.tsv", quoting=False)
    assert [row["text"] for row in found.rows] == ["fine", *texts]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text,id\na,1\n,\n\n \nb,2\n\n", ["a", "", "b"]),
        ("text,id\na,1\ntext,id\nb,2\n,\n", ["a", None, "b", ""]),
        ('text\r\na\r\n\r\n""\r\nb\r\n\r\n', ["a", None, "", "b"]),
    ],
)
def test_a_table_keeps_each_row_in_its_place(tmp_path, content, expected):
    assert [row.get("text") for row in table(tmp_path, content, "a.csv").rows] == expected


def test_a_space_after_each_separator_is_dropped_only_if_the_header_has_it_too(tmp_path):
    for header, expected in (("a, b", "x"), ("a,b", ' "x"')):
        assert table(tmp_path, header + '\n1, "x"\n', "a.csv").rows == [{"a": "1", "b": expected}]


def test_a_long_line_with_a_list_of_objects_is_one_row(tmp_path):
    rows = [{"text": "a", "examples": ROWS}, {"text": "b"}]
    assert table(tmp_path, rows).rows == rows


VALUES = """[1, 2.5, 12345678901234567891, 0.1234567890123456, 1e-12, {"a": 1}, {"b": 2},
    "2024-01-05", "four", true, null]"""


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_values_are_what_json_loads_gives(tmp_path, name):
    rows = [{"value": value} for value in json.loads(VALUES)]
    found = table(tmp_path, json.dumps(rows) if name == "a.json" else rows, name, floats=float)
    assert repr(found.rows) == repr(rows)


@pytest.mark.parametrize("column", ["label", "completion"])
def test_numbers_and_dates_are_learnt_as_they_are_written(tmp_path, column):
    values = ["12345678901234567891", "12345678901234567892", "1.50", "1e3", '"2024-01-05"', "true"]
    content = "\n".join(f'{{"text": "a", "{column}": {value}, "id": {value}}}' for value in values)
    found = examples_of(table(tmp_path, content))
    assert [example.answer for example in found] == [value.strip('"') for value in values]


def test_past_a_limit_it_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(UsageError, match="more than 3 rows"):
        table(tmp_path, CSV + '"never reached', "a.csv")
    monkeypatch.setattr(tables, "MAX_BYTES", 9)
    with pytest.raises(UsageError, match="give it a sample"):
        table(tmp_path, CSV, "a.csv")
