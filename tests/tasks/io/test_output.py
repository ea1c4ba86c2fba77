"""Writing rows."""

import csv
import datetime
import decimal
import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from tfga.errors import InputError
from tfga.tasks.io.output import check_output_path, write_rows
from tfga.tasks.io.tables import read_rows

CELLS = strategies.text("ab é😀\"',;|\\\t\n\u2028", max_size=8).filter(
    lambda cell: not cell.startswith("\t")
)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@hypothesis.seed(0)
@hypothesis.settings(max_examples=200)
@hypothesis.given(
    rows=strategies.lists(
        strategies.fixed_dictionaries({"text": CELLS.filter(str.strip), "note": CELLS}),
        min_size=1,
        max_size=4,
    ),
    name=strategies.sampled_from(["a.csv", "a.tsv", "a.jsonl"]),
)
@hypothesis.example(rows=[{"text": "a\tb\nc", "note": "d"}], name="a.tsv")
def test_written_rows_read_back_unchanged(tmp_path_factory, rows, name):
    path = str(tmp_path_factory.getbasetemp() / name)
    assert write_rows(path, rows) == len(rows)
    assert [row.fields for row in read_rows(path, [["text"]])] == rows


def test_csv_has_the_columns_of_all_rows(tmp_path):
    path = tmp_path / "new" / "a.CSV"
    write_rows(str(path), iter([{"b": 1, "a": None}, {"c": [{"d": "é"}], "b": True}]))
    assert read_csv(path) == [["b", "a", "c"], ["1", "", ""], ["true", "", '[{"d": "é"}]']]


def test_formulas_are_escaped_but_numbers_are_not(tmp_path):
    formulas = ["=1+1", "+a", "+15550100", "-1+2", "@SUM(A1)", " =1", "\t1", "\n=1"]
    numbers = [-1.5, "-1.5", "-1e-05"]
    write_rows(str(tmp_path / "a.csv"), [{"=name": value} for value in formulas + numbers])
    expected_cells = ["'=name", *(f"'{formula}" for formula in formulas), *map(str, numbers)]
    assert read_csv(tmp_path / "a.csv") == [[cell] for cell in expected_cells]


def test_values_without_a_json_type_are_converted(tmp_path):
    values_and_expected = [
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (b"\xff", "/w=="),
        (decimal.Decimal("1.10"), "1.10"),
        ({1: [float("nan"), float("-inf")]}, {"1": [None, "-inf"]}),
        (np.float32(0.5), 0.5),
        ("é\ud83d", "é\ud83d"),
    ]
    values, expected_values = zip(*values_and_expected, strict=True)
    write_rows(str(tmp_path / "a.jsonl"), [{"values": values}])
    content = (tmp_path / "a.jsonl").read_text("utf-8")
    assert json.loads(content) == {"values": list(expected_values)}
    assert "é" in content


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_failure_leaves_the_existing_file_and_no_other(tmp_path, name):
    def generate_rows():
        yield {"text": "a"}
        raise InputError("bad row")

    (tmp_path / name).write_text("old")
    with pytest.raises(InputError, match="bad row"):
        write_rows(str(tmp_path / name), generate_rows())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_an_unusable_output_path_is_rejected(tmp_path):
    (tmp_path / "a.csv").mkdir()
    with pytest.raises(InputError, match="is a directory"):
        check_output_path(str(tmp_path / "a.csv"))
    with pytest.raises(InputError, match=r"must end in one of \.jsonl"):
        check_output_path(str(tmp_path / "a.parquet"))
