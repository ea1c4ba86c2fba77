"""Looking up the values of a row."""

import pytest

from tfga.errors import InputError
from tfga.tasks.io.rows import Row


def test_values_are_found_under_any_spelling_of_the_name():
    row = Row("a", {"Review-Text": " NA ", "stars": 0, "raw": b"b", "note": None, "cut": "\ud83d"})
    assert row.get_text("review_text") == "NA"
    assert row.get_text("REVIEW TEXT", strip=False) == " NA "
    assert (row.get_value("stars"), row.get_text("stars"), row.get_text("raw")) == (0, "0", "b")
    assert [row.has_column(column) for column in ("stars", "note", "id")] == [True, True, False]
    assert [row.has_value(column) for column in ("stars", "note", "id")] == [True, False, False]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"body": "a"}, "there is no column 'text'. Found: 'body'"),
        ({"text": "a", "Text": "b"}, "two columns"),
        ({"text": " \n"}, "'text' is empty"),
        ({"text": float("nan")}, "'text' is empty"),
        ({"text": b"\xff"}, "'text' is binary"),
        ({"text": [{"content": "\ud83d"}]}, "'text' has the lone surrogate"),
    ],
)
def test_an_unusable_value_is_rejected_with_its_location(fields, message):
    with pytest.raises(InputError, match=f"a.csv, line 3: {message}"):
        Row("a.csv, line 3", fields).get_text("text")
