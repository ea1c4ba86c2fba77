"""Writing rows as JSON Lines, CSV or TSV."""

import base64
import csv
import datetime
import json
import math
import pathlib
import re
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

from tfga.errors import InputError
from tfga.storage.atomic_write import write_atomically
from tfga.storage.urls import is_url

_SEPARATORS_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}
_OUTPUT_EXTENSIONS = (".jsonl", ".ndjson", *_SEPARATORS_BY_EXTENSION)
# Spreadsheets in East Asian locales also accept the full-width forms.
_FORMULA_START_PATTERN = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_PATTERN = re.compile(r" *-?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def check_output_path(path: str) -> None:
    """Raises an InputError unless `write_rows` accepts `path`."""
    if is_url(path):
        raise InputError("The output must be a local file, not a URL.")
    output_path = pathlib.Path(path).expanduser()
    if output_path.is_dir() or str(path).endswith("/"):
        raise InputError(f"The output path {path} is a directory. Name a file.")
    if output_path.suffix.lower() not in _OUTPUT_EXTENSIONS:
        raise InputError(
            f"The output path {path} must end in one of {', '.join(_OUTPUT_EXTENSIONS)}."
        )


def write_rows(path: str, rows: Iterable[dict[str, Any]]) -> int:
    """Writes `rows` atomically, in the format of the extension, and returns the row count."""
    check_output_path(path)
    output_path = pathlib.Path(path).expanduser()
    separator = _SEPARATORS_BY_EXTENSION.get(output_path.suffix.lower())
    json_rows = map(_convert_to_json, rows)
    with (
        write_atomically(output_path) as partial_path,
        # UTF-8 cannot encode a lone surrogate. Its backslash escape is also its JSON escape.
        partial_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if separator is None:
            return _write_json_lines(file, json_rows)
        return _write_delimited(file, json_rows, separator, partial_path.parent)


def _write_json_lines(file: TextIO, rows: Iterable[dict[str, Any]]) -> int:
    row_count = 0
    for row in rows:
        file.write(_ENCODER.encode(row) + "\n")
        row_count += 1
    return row_count


def _write_delimited(
    file: TextIO, rows: Iterable[dict[str, Any]], separator: str, spool_directory: pathlib.Path
) -> int:
    names: dict[str, None] = {}
    row_count, is_ambiguous_tsv = 0, False
    # The header depends on every row, so the rows are spooled to disk first.
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=spool_directory) as spool:
        for row in rows:
            cells = {name: _format_cell(value) for name, value in row.items()}
            names.update(dict.fromkeys(cells))
            if separator == "\t" and not is_ambiguous_tsv:
                is_ambiguous_tsv = any(map(_has_tab_and_line_break, cells.values()))
            spool.write(json.dumps(cells) + "\n")
            row_count += 1
        spool.seek(0)
        if names:
            # A quoted header tells `read_rows` that the quotes of a TSV file are not text.
            header_writer = csv.writer(
                file,
                delimiter=separator,
                quoting=csv.QUOTE_ALL if is_ambiguous_tsv else csv.QUOTE_MINIMAL,
            )
            header_writer.writerow(map(_format_cell, names))
        csv.DictWriter(file, names, delimiter=separator).writerows(map(json.loads, spool))
    return row_count


def _has_tab_and_line_break(cell: str) -> bool:
    return "\t" in cell and ("\n" in cell or "\r" in cell)


def _format_cell(value: Any) -> str:
    """The text of a JSON value, with an apostrophe before what a spreadsheet would evaluate."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return _ENCODER.encode(value)
    # Spreadsheets drop NUL, which could expose a formula, and `read_rows` rejects it.
    text = value.replace("\x00", "\\u0000")
    is_formula = _FORMULA_START_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text


def _convert_to_json(value: Any) -> Any:
    """Replaces the values of Parquet, Excel and NumPy that JSON has no type for."""
    match value:
        case None | str() | int():
            return value
        case float() if math.isnan(value):
            return None
        case float():
            return value if math.isfinite(value) else str(value)
        case dict():
            return {str(_convert_to_json(key)): _convert_to_json(value[key]) for key in value}
        case list() | tuple():
            return [_convert_to_json(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case _ if hasattr(value, "tolist"):
            return _convert_to_json(value.tolist())
        case _:
            return str(value)
