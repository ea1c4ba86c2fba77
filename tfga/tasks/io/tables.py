"""Streaming rows from CSV, TSV, JSON, Parquet and Excel files."""

from collections.abc import Iterator, Sequence

from tfga.errors import InputError
from tfga.tasks.io.columns import ColumnSets
from tfga.tasks.io.delimited import read_delimited_rows
from tfga.tasks.io.files import get_extension
from tfga.tasks.io.json_rows import read_json_rows
from tfga.tasks.io.rows import Row, is_blank

_JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
_PARQUET_EXTENSIONS = (".parquet", ".pq")
_EXCEL_EXTENSIONS = (".xlsx", ".xlsm")
_TABLE_EXTENSIONS = (".csv", ".tsv", *_JSON_EXTENSIONS, *_PARQUET_EXTENSIONS, *_EXCEL_EXTENSIONS)


def is_table(path: str) -> bool:
    """Whether `path` has the extension of a table format, ignoring case and `.gz`."""
    return get_extension(path) in _TABLE_EXTENSIONS


def read_rows(
    path: str,
    column_sets: Sequence[Sequence[str]],
    encoding: str | None = None,
    skips_blank: bool = True,
) -> Iterator[Row]:
    """The rows of a table, without empty lines. A table without rows is an InputError.

    Args:
        path: Its extension selects the format. Any unknown one is read as delimited text.
        column_sets: Alternatives. Each row has all the columns of at least one of them.
        encoding: Of a text format. By default UTF-8, UTF-16 or UTF-32.
        skips_blank: Whether to skip a record that is present, but has only blank values.
    """
    rows = _open_rows(path, ColumnSets(column_sets), encoding)
    if skips_blank:
        rows = (row for row in rows if not all(map(is_blank, row.fields.values())))
    first_row = next(rows, None)
    if first_row is None:
        raise InputError(f"{path} is empty: it has no rows.")
    yield first_row
    yield from rows


def _open_rows(path: str, column_sets: ColumnSets, encoding: str | None) -> Iterator[Row]:
    extension = get_extension(path)
    # pyarrow and openpyxl are slow to import, so only their formats import them.
    if extension in _PARQUET_EXTENSIONS:
        from tfga.tasks.io.parquet import read_parquet_rows

        return read_parquet_rows(path, column_sets)
    if extension in _EXCEL_EXTENSIONS:
        from tfga.tasks.io.xlsx import read_xlsx_rows

        return read_xlsx_rows(path, column_sets)
    if extension in _JSON_EXTENSIONS:
        return read_json_rows(path, column_sets, encoding)
    return read_delimited_rows(path, column_sets, encoding)
