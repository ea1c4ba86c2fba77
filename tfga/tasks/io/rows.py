"""One row of a table, with its location for error messages."""

import dataclasses
import functools
import math
import re
from typing import Any

from tfga.errors import InputError
from tfga.tasks.io.columns import format_names, normalize_name

_ERROR_VALUE_PATTERN = re.compile(
    r"NaN|nan|#(CALC!|DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|SPILL!|VALUE!)"
)
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(slots=True)
class Row:
    """Every column of a row. The methods match names ignoring case, spaces, `_` and `-`.

    >>> row = Row("a.jsonl, line 3", {"Star Count": 5, "note": " "})
    >>> row.get_text("star_count"), row.has_column("note"), row.has_value("note")
    ('5', True, False)
    """

    location: str
    fields: dict[str, Any]

    def has_column(self, column: str) -> bool:
        return bool(_find_names(tuple(self.fields), column))

    def has_value(self, column: str) -> bool:
        names = _find_names(tuple(self.fields), column)
        return any(not is_blank(self.fields[name]) for name in names)

    def get_value(self, column: str) -> Any:
        """The value as it was read. Raises an InputError if it is missing, null or blank."""
        names = _find_names(tuple(self.fields), column)
        if not names:
            raise InputError(
                f"{self.location}: there is no column {column!r}. "
                f"Found: {format_names(self.fields)}."
            )
        if len(names) > 1:
            raise InputError(f"{self.location}: two columns are called {column!r}.")
        value = self.fields[names[0]]
        if is_blank(value):
            raise InputError(f"{self.location}: {column!r} is empty.")
        # Checked here, so that a column that is never used cannot stop a run.
        if surrogate := _find_surrogate(value):
            raise InputError(
                f"{self.location}: {column!r} has the lone surrogate {surrogate!a}, as when text "
                "is truncated inside an emoji. Remove it."
            )
        return value

    def get_text(self, column: str, strip: bool = True) -> str:
        """The value as a string. A list, an object or a spreadsheet error is an InputError."""
        value = self.get_value(column)
        if isinstance(value, (list, dict)):
            raise InputError(
                f"{self.location}: expected text or a number in {column!r}, "
                "not a list or an object."
            )
        try:
            # Some Parquet writers store strings without marking them as UTF-8.
            text = value.decode() if isinstance(value, bytes) else str(value)
        except UnicodeDecodeError:
            raise InputError(f"{self.location}: {column!r} is binary data, not text.") from None
        stripped_text = text.strip()
        if _ERROR_VALUE_PATTERN.fullmatch(stripped_text):
            raise InputError(f"{self.location}: {column!r} is {stripped_text}, not a value.")
        return stripped_text if strip else text


def is_blank(value: Any) -> bool:
    """Whether `value` is null, whitespace, or NaN, which is the null of pandas."""
    if isinstance(value, (str, bytes)):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


@functools.lru_cache(maxsize=256)
def _find_names(names: tuple[str, ...], column: str) -> tuple[str, ...]:
    return tuple(name for name in names if normalize_name(name) == normalize_name(column))


def _find_surrogate(value: Any) -> str | None:
    if isinstance(value, str) and value.isascii():
        return None
    pending_values = [value]
    while pending_values:
        item = pending_values.pop()
        if isinstance(item, str):
            if not item.isascii() and (match := _SURROGATE_PATTERN.search(item)):
                return match[0]
        elif isinstance(item, dict):
            pending_values += [*item, *item.values()]
        elif isinstance(item, list):
            pending_values += item
    return None
