"""Streaming lines and paragraphs from text files."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from tfga.errors import InputError
from tfga.tasks.io import files

# In characters. It also limits a row that spans lines. The text8 corpus is one line of 10**8.
MAX_LINE_LENGTH = 1 << 27
_MAX_FRAGMENT_LENGTH = 1 << 16
_MAX_PARAGRAPH_LENGTH = 1 << 16
_UNDECODABLE_PATTERN = re.compile("[\udc80-\udcff\x00]")


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    """The lines of a plain or gzipped file, with every line ending converted to `\\n`."""
    fragments = read_line_fragments(path, encoding)
    for line_number, line in enumerate(fragments, 1):
        if line.endswith("\n"):
            yield line
            continue
        line_fragments, length = [line], len(line)
        for fragment in fragments:
            line_fragments.append(fragment)
            length += len(fragment.removesuffix("\n"))
            if length > MAX_LINE_LENGTH:
                raise create_length_error(f"{path}, line {line_number}", "line")
            if fragment.endswith("\n"):
                break
        yield "".join(line_fragments)


def read_line_fragments(path: str, encoding: str | None = None) -> Iterator[str]:
    """Like `read_lines`, but yields a long line in fragments, and so has no length limit."""
    with files.open_binary(path) as binary_file:
        head = binary_file.read(files.HEAD_BYTE_COUNT)
        files.reject_known_signature(path, head)
        binary_file.seek(0)
        encoding = encoding or json.detect_encoding(head)
        line_number, is_line_start = 1, True
        try:
            with io.TextIOWrapper(binary_file, encoding, errors="surrogateescape") as text_file:
                while fragment := text_file.readline(_MAX_FRAGMENT_LENGTH):
                    if _UNDECODABLE_PATTERN.search(fragment):
                        _raise_decoding_error(path, line_number, fragment, encoding, head)
                    # Each of several concatenated files can start with a byte order mark.
                    yield fragment.removeprefix("\ufeff") if is_line_start else fragment
                    is_line_start = fragment.endswith("\n")
                    line_number += is_line_start
        except (LookupError, UnicodeError) as error:
            files.reject_binary_format(path, head)
            raise InputError(f"Cannot read {path}: {error}.") from error


def create_length_error(location: str, subject: str) -> InputError:
    return InputError(
        f"{location}: the {subject} is longer than the limit of {MAX_LINE_LENGTH:,} characters."
    )


def _raise_decoding_error(
    path: str, line_number: int, fragment: str, encoding: str, head: bytes
) -> NoReturn:
    files.reject_binary_format(path, head)
    if "\x00" in fragment or files.has_control_bytes(head):
        cause = "It has NUL or other control bytes, as binary and corrupt files do."
    else:
        cause = "Save the file as UTF-8, or name its encoding, as in ENCODING='cp1252'."
    raise InputError(f"{path}, line {line_number}: not {encoding} text. {cause}")


def split_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Splits at blank lines, and after a paragraph exceeds `_MAX_PARAGRAPH_LENGTH` characters."""
    paragraph_lines, character_count = [], 0
    for line in itertools.chain(lines, [""]):
        if line.strip():
            paragraph_lines.append(line.rstrip())
            character_count += len(line)
        if paragraph_lines and (not line.strip() or character_count > _MAX_PARAGRAPH_LENGTH):
            yield "\n".join(paragraph_lines)
            paragraph_lines, character_count = [], 0
