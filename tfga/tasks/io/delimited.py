"""Streaming rows from CSV and TSV files."""

import csv
import dataclasses
import itertools
from collections.abc import Iterator

from tfga.errors import InputError
from tfga.tasks.io import text
from tfga.tasks.io.columns import ColumnSets
from tfga.tasks.io.files import get_extension
from tfga.tasks.io.header import MAX_HEADER_LINE_NUMBER, Header, create_missing_header_error
from tfga.tasks.io.rows import Row


class _QuoteError(InputError):
    """The file is invalid if its quotes delimit cells."""


@dataclasses.dataclass(slots=True)
class _Record:
    """The cells of a row, and the lines that they were parsed from."""

    line_number: int
    lines: list[str]
    separator: str
    cells: list[str]


def read_delimited_rows(path: str, column_sets: ColumnSets, encoding: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE_LENGTH))
    header_record = _find_header(path, column_sets, encoding)
    header = Header(header_record.cells, column_sets, f"{path}, line {header_record.line_number}")
    separator = header_record.separator
    is_quoted = separator != "\t" or _is_tsv_quoted(path, encoding, header_record, header)
    is_padded = f"{separator} " in header_record.lines[0]
    for record in _read_records(path, encoding, header_record, is_quoted):
        location, cells = f"{path}, line {record.line_number}", record.cells
        is_empty_cell = header.column_count == 1 and '"' in record.lines[0]  # As pandas writes it.
        if not "".join(cells).strip() and not is_empty_cell:
            continue
        if header.is_repeated_by(cells):
            header = Header(cells, column_sets, location)
            continue
        if not header.accepts_cells(cells):
            raise InputError(
                f"{location}: {len(cells)} fields, where the header names {header.column_count}. "
                f"Put quotes around text that contains {separator!r} or a line break."
            )
        if not is_padded:
            cells = _restore_leading_spaces(record, is_quoted)
        fields = itertools.zip_longest(header.keys, cells[: header.column_count], fillvalue="")
        yield Row(location, dict(fields))


def _find_header(path: str, column_sets: ColumnSets, encoding: str | None) -> _Record:
    """Finds the first line that satisfies `column_sets`, with any of the separators."""
    for records in _read_header_candidates(path, encoding):
        if matches := [record for record in records if column_sets.is_satisfied_by(record.cells)]:
            return max(matches, key=lambda record: len(record.cells))
    candidates = (
        (f"{path}, line {record.line_number}", record.cells)
        for records in _read_header_candidates(path, encoding)
        for record in sorted(records, key=lambda record: -len(record.cells))
    )
    raise create_missing_header_error(path, candidates, column_sets)


def _read_header_candidates(path: str, encoding: str | None) -> Iterator[list[_Record]]:
    """For each of the first lines, the record that starts there with each separator."""
    # A header of one column has no separator, so the first of these applies.
    separators = "\t,;|" if get_extension(path) == ".tsv" else ",\t;|"
    lines: Iterator[str] = itertools.islice(text.read_lines(path, encoding), MAX_HEADER_LINE_NUMBER)
    for line_number in itertools.count(1):
        records = []
        for separator in separators:
            # A quoted name can continue on the following lines.
            lines, parsed_lines, source_lines = itertools.tee(lines, 3)
            reader = csv.reader(parsed_lines, delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader, [])
            except csv.Error:
                raise text.create_length_error(f"{path}, line {line_number}", "row") from None
            record_lines = list(itertools.islice(source_lines, reader.line_num))
            records.append(_Record(line_number, record_lines, separator, cells))
        yield records
        if next(lines, None) is None:
            return


def _read_records(
    path: str, encoding: str | None, header_record: _Record, is_quoted: bool
) -> Iterator[_Record]:
    """The records after the header."""
    line_number = header_record.line_number + len(header_record.lines)
    body = itertools.islice(text.read_lines(path, encoding), line_number - 1, None)
    record_lines: list[str] = []

    def collect_lines() -> Iterator[str]:
        record_length = 0
        for line in body:
            record_length = len(line) + (record_length if record_lines else 0)
            if record_lines and record_length > text.MAX_LINE_LENGTH:
                raise _QuoteError(
                    f"{path}, line {line_number}: a quote is not closed within the limit of "
                    f"{text.MAX_LINE_LENGTH:,} characters for a row."
                )
            record_lines.append(line)
            yield line

    reader = csv.reader(
        collect_lines(),
        delimiter=header_record.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            yield _Record(line_number, record_lines, header_record.separator, cells)
            line_number += len(record_lines)
            record_lines = []
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line_number}: a quote is out of place ({error})."
        ) from None


def _restore_leading_spaces(record: _Record, is_quoted: bool) -> list[str]:
    """The cells with their leading spaces, which are significant in a completion.

    The parser skips them to recognize the quotes in `a, "b, c"`. Such a record stays as parsed.
    """
    source = "".join(record.lines)
    if source.count(" ") == "".join(record.cells).count(" "):
        return record.cells
    if not is_quoted or '"' not in source:
        return source.removesuffix("\n").split(record.separator)
    cells = next(csv.reader(record.lines, delimiter=record.separator))
    is_equivalent = list(map(str.lstrip, cells)) == list(map(str.lstrip, record.cells))
    return cells if is_equivalent else record.cells


def _is_tsv_quoted(path: str, encoding: str | None, header_record: _Record, header: Header) -> bool:
    """Whether quotes delimit cells, as spreadsheets write TSV, or are text, as most programs do.

    A quoted cell with a tab and a line break can also be two rows with one literal quote each.
    """
    ambiguous_line_number = None
    is_valid_quoted = is_valid_unquoted = True
    has_quoting_evidence, has_literal_quote = '"' in header_record.lines[0], False
    try:
        for record in _read_records(path, encoding, header_record, is_quoted=True):
            for cell in record.cells:
                if '"' in cell:
                    is_escaped = cell.replace('"', '""') + '"' in "".join(record.lines)
                    has_quoting_evidence |= is_escaped
                    has_literal_quote |= not is_escaped
                if "\t" in cell and "\n" in cell:
                    ambiguous_line_number = ambiguous_line_number or record.line_number
            if len(record.lines) > 1:
                is_valid_quoted &= header.accepts_cells(record.cells)
                is_valid_unquoted &= all(
                    header.accepts_cells(line.split("\t")) for line in record.lines if line.strip()
                )
    except _QuoteError:
        return False
    if ambiguous_line_number is None or not is_valid_unquoted:
        return True
    if has_literal_quote or not is_valid_quoted:
        return False
    if has_quoting_evidence:
        return True
    raise InputError(
        f"{path}, line {ambiguous_line_number}: this is either one quoted cell with a tab and a "
        "line break, or several rows whose quotes are text. For one cell, put quotes around the "
        "names in the header too. For several rows, convert the file to CSV or JSON Lines."
    )
