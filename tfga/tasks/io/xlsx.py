"""Streaming rows from Excel workbooks."""

import contextlib
import itertools
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from tfga.errors import InputError
from tfga.tasks.io import files
from tfga.tasks.io.columns import ColumnSets, deduplicate_names, format_names
from tfga.tasks.io.header import MAX_HEADER_LINE_NUMBER, Header, create_missing_header_error
from tfga.tasks.io.rows import Row, is_blank


def read_xlsx_rows(path: str, column_sets: ColumnSets) -> Iterator[Row]:
    with files.open_binary(path, allow_gzip=False) as file:
        files.reject_known_signature(path, file.read(files.HEAD_BYTE_COUNT))
        try:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(workbook):
                sheet = _find_sheet(path, workbook.worksheets, column_sets)
                yield from _read_sheet_rows(path, sheet, column_sets)
        except InputError:
            raise
        # openpyxl has no exception type of its own for invalid contents.
        except (
            KeyError,
            TypeError,
            ValueError,
            ParseError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise InputError(
                f"{path} is not an xlsx workbook, or is truncated or corrupt ({error})."
            ) from error


def _find_sheet(path: str, sheets: list[Any], column_sets: ColumnSets) -> Any:
    """Finds the only sheet with a header that satisfies `column_sets`."""

    def read_candidates(sheet: Any) -> Iterator[tuple[str, list[str]]]:
        for location, values in itertools.islice(_read_cells(path, sheet), MAX_HEADER_LINE_NUMBER):
            yield location, _format_cells(values)

    matching_sheets = [
        sheet
        for sheet in sheets
        if any(column_sets.is_satisfied_by(names) for _, names in read_candidates(sheet))
    ]
    if not matching_sheets:
        candidates = itertools.chain.from_iterable(map(read_candidates, sheets))
        raise create_missing_header_error(path, candidates, column_sets)
    if len(matching_sheets) > 1:
        titles = format_names(sheet.title for sheet in matching_sheets)
        raise InputError(
            f"{path}: several sheets have the expected columns ({titles}). "
            "Save one as a file of its own."
        )
    return matching_sheets[0]


def _read_sheet_rows(path: str, sheet: Any, column_sets: ColumnSets) -> Iterator[Row]:
    header = None
    for location, values in _read_cells(path, sheet):
        cells = _format_cells(values)
        if header.is_repeated_by(cells) if header else column_sets.is_satisfied_by(cells):
            header = Header(cells, column_sets, location)
        elif header and not all(map(is_blank, values)):
            keys = header.keys
            if len(values) > len(keys):
                keys = deduplicate_names([*keys, *[""] * (len(values) - len(keys))])
            yield Row(location, dict(itertools.zip_longest(keys, values)))


def _read_cells(path: str, sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    """The location of each row, and its values up to the last that is not empty."""
    # Some writers store too small a size for the sheet, at which openpyxl would stop.
    sheet.reset_dimensions()
    for row_number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        values = [unescape(cell) if isinstance(cell, str) else cell for cell in cells]
        while values and values[-1] is None:
            values.pop()
        yield f"{path}, sheet {sheet.title!r}, row {row_number}", values


def _format_cells(values: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in values]
