"""Numbering classes, and rejecting labels that are not classes."""

import decimal

import pytest

from tfga.errors import InputError
from tfga.tasks.io.labels import Labels
from tfga.tasks.io.rows import Row


def create_rows(labels, last_text="text"):
    texts = ["text"] * (len(labels) - 1) + [last_text]
    return [
        Row(f"line {line_number}", {"text": text, "label": label})
        for line_number, (text, label) in enumerate(zip(texts, labels, strict=True), 1)
    ]


def test_spellings_of_a_label_are_one_class():
    labels = Labels(create_rows(["Pos", "1", "1,0", "1e+00", "\uff11", "pos.", "None"]), "label")
    assert labels.names == ("1", "None", "Pos")
    assert str(labels) == "3 labels ('1': 4, 'None': 1, 'Pos': 2)"


def test_values_keep_their_json_type():
    labels = Labels(create_rows([" a ", 2, "2", True, decimal.Decimal("0.5")]), "label")
    assert repr(labels.values) == repr((2, "0.5", "a", True))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        *[
            (create_rows(["a", "b", marker]), "missing value")
            for marker in ("NA", "N/A", "NULL", "nan", "\\N")
        ],
        (create_rows(["5", "6", "11"], last_text="Total"), "totals row"),
        (create_rows(["0", "1", "1"], last_text="Grand total:"), "totals row"),
        (create_rows(["0.5", "1", "0.50"]), r"same number as '0.5' \(line 1\)"),
        (create_rows(["1", "2", "01"]), "same number as '1'"),
    ],
)
def test_a_false_class_is_rejected_unless_labels_are_literal(rows, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}.*LITERAL_LABELS=True"):
        Labels(rows, "label")
    labels = Labels(rows, "label", is_literal=True)
    assert set(labels.names) == {row.fields["label"] for row in rows}
    assert labels.names[labels.get_index(rows[-1])] == rows[-1].fields["label"]


def test_total_can_be_a_real_text_or_label():
    assert Labels(create_rows(["a", "b", "a"], last_text="Total"), "label").names == ("a", "b")
    rows = [Row("line 1", {"label": label}) for label in ("total", "date", "total")]
    assert Labels(rows, "label").names == ("date", "total")


def test_validation_rows_get_the_indices_of_the_training_data():
    labels = Labels(create_rows(["c", "a", "b"]), "label")
    known_row, unknown_row = create_rows(["C", "d"])
    assert labels.get_index(known_row) == 2
    with pytest.raises(InputError, match=r"line 2: 'label' is 'd'.*'a', 'b', 'c'"):
        labels.get_index(unknown_row)
