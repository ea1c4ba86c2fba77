"""Mapping a column of labels to class indices."""

import dataclasses
import decimal
import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from tfga.errors import InputError
from tfga.tasks.io.columns import format_names
from tfga.tasks.io.rows import Row, is_blank

# Not `01` or `1.10`, which as codes differ from `1` and `1.1`.
_SPREADSHEET_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,]0{1,2})?|-?\d([.,]\d+)?e[+-]\d\d")
_ANY_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,3})?")
# Not `none`, which is a common class.
_MISSING_VALUE_MARKERS = ("na", "n/a", "n.a", "<na>", "nan", "null", "(null)", "\\n")
_TOTAL_CAPTION = re.compile(r"((grand |sub[ -]?)?totals?|sum) ?(\(.*\))?:?", re.IGNORECASE)


@dataclasses.dataclass
class _LabelClass:
    """A class, as in its first row."""

    name: str
    value: Any
    location: str
    has_total_caption: bool
    row_count: int = 0


class Labels:
    """The classes, in an order that does not depend on that of the rows.

    A label that is probably not a class is an InputError, unless `is_literal`: a marker of a
    missing value, the sum in a totals row, or a second spelling of a number (`0.5` and `0.50`).

    >>> rows = [Row("a.jsonl", {"label": label}) for label in ["Good", 10, "good.", 2, "2.0"]]
    >>> labels = Labels(rows, "label")
    >>> labels.names, labels.values, labels.get_index(rows[2])
    (('2', '10', 'Good'), (2, 10, 'Good'), 2)
    >>> print(labels)
    3 labels ('2': 2, '10': 1, 'Good': 2)
    """

    def __init__(self, rows: Iterable[Row], column: str, is_literal: bool = False) -> None:
        self._column = column
        classes: dict[tuple[decimal.Decimal, str], _LabelClass] = {}
        row = None
        for row in rows:
            label = self._get_label(row)
            key = _normalize_label(label)
            if key not in classes:
                value = _choose_json_value(row.get_value(column), label)
                classes[key] = _LabelClass(label, value, row.location, _has_total_caption(row))
            classes[key].row_count += 1
        if row is not None and not is_literal:
            self._reject_missing_values(classes.values())
            self._reject_totals(classes.values(), last_row=row)
            self._reject_equal_numbers(classes.values())
        self._indices = {key: index for index, key in enumerate(sorted(classes))}
        self._classes = [classes[key] for key in self._indices]
        self.names = tuple(label_class.name for label_class in self._classes)
        self.values = tuple(label_class.value for label_class in self._classes)

    def get_index(self, row: Row) -> int:
        label = self._get_label(row)
        index = self._indices.get(_normalize_label(label))
        if index is None:
            raise InputError(
                f"{row.location}: {self._column!r} is {label[:40]!r}, which is not among the "
                f"labels of the training data: {format_names(self.names)}."
            )
        return index

    def __str__(self) -> str:
        """Includes the count of each label, which exposes a misspelt one."""
        entries = [f"{entry.name[:40]!r}: {entry.row_count}" for entry in self._classes[:20]]
        if len(self.names) > 20:
            entries.append("...")
        return f"{len(self.names)} labels ({', '.join(entries)})"

    def _get_label(self, row: Row) -> str:
        value = row.get_value(self._column)
        # `get_text` rejects these, but as a literal label `nan` is a language code.
        if isinstance(value, str) and value.strip() in ("nan", "NaN"):
            return value.strip()
        return row.get_text(self._column)

    def _reject_missing_values(self, classes: Iterable[_LabelClass]) -> None:
        for label_class in classes:
            if _fold_label(label_class.name) in _MISSING_VALUE_MARKERS:
                raise _create_false_class_error(
                    label_class.location,
                    f"{self._column!r} is {label_class.name!r}, which marks a missing value. "
                    "Label or remove the row",
                )

    def _reject_totals(self, classes: Iterable[_LabelClass], last_row: Row) -> None:
        # "Total" can be a real text or label, but then its class has other rows.
        locations = [
            label_class.location
            for label_class in classes
            if label_class.has_total_caption and label_class.row_count == 1
        ]
        # A sum can equal a real label.
        if _has_total_caption(last_row) and _parse_number(self._get_label(last_row)) is not None:
            locations.append(last_row.location)
        if locations:
            raise _create_false_class_error(
                locations[0], "this looks like a totals row, not an example. Remove it"
            )

    def _reject_equal_numbers(self, classes: Iterable[_LabelClass]) -> None:
        classes_by_number: dict[decimal.Decimal, _LabelClass] = {}
        for label_class in classes:
            number = _parse_number(label_class.name)
            if number is None:
                continue
            first_class = classes_by_number.setdefault(number, label_class)
            if first_class is not label_class:
                raise _create_false_class_error(
                    label_class.location,
                    f"{self._column!r} is {label_class.name!r}, the same number as "
                    f"{first_class.name!r} ({first_class.location}). Use one spelling",
                )


def _create_false_class_error(location: str, cause_and_remedy: str) -> InputError:
    return InputError(
        f"{location}: {cause_and_remedy}, or set LITERAL_LABELS=True if it is a class of its own."
    )


def _fold_label(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


@functools.lru_cache(maxsize=1024)
def _normalize_label(label: str) -> tuple[decimal.Decimal, str]:
    """`Good.` is `good`, and `1.0` is `1`. Numbers sort first, by value."""
    folded_label = _fold_label(label)
    if _SPREADSHEET_NUMBER.fullmatch(folded_label):
        return decimal.Decimal(folded_label.replace(",", ".")), ""
    return decimal.Decimal("Infinity"), folded_label


def _parse_number(label: str) -> decimal.Decimal | None:
    folded_label = _fold_label(label)
    if _ANY_NUMBER.fullmatch(folded_label):
        return decimal.Decimal(folded_label.replace(",", "."))
    return None


def _has_total_caption(row: Row) -> bool:
    first_value = next(value for value in row.fields.values() if not is_blank(value))
    return isinstance(first_value, str) and bool(_TOTAL_CAPTION.fullmatch(first_value.strip()))


def _choose_json_value(value: Any, label: str) -> Any:
    """`value` if it is a JSON number or Boolean, and otherwise its text `label`."""
    is_json_scalar = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json_scalar else label
