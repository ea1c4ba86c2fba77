"""Streaming rows from JSON Lines and from JSON arrays of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tfga.errors import InputError
from tfga.tasks.io import text
from tfga.tasks.io.columns import ColumnSets
from tfga.tasks.io.rows import Row

_TOKEN_START_PATTERN = re.compile(r"\S")
_MAX_LITERAL_LENGTH = len(r"\ud83d\ude00")  # An escaped surrogate pair is the longest.
_DECODER = json.JSONDecoder()


def read_json_rows(path: str, column_sets: ColumnSets, encoding: str | None) -> Iterator[Row]:
    validated_names = None
    for row in _read_objects(path, encoding):
        if not row.fields:
            continue
        if (names := list(row.fields)) != validated_names:
            column_sets.validate_names(names, row.location)
            validated_names = names
        yield row


def _read_objects(path: str, encoding: str | None) -> Iterator[Row]:
    """The objects at the top level, or in an array at the top level."""
    stream = _JsonStream(path, encoding)
    is_in_array, row_number = False, 0
    while character := stream.peek_character():
        if character == "{":
            row_number += 1
            # A whole array is often on one line.
            location = f"{stream.location}, row {row_number}" if is_in_array else stream.location
            yield Row(location, stream.decode_object(location))
        elif character in (",]" if is_in_array else "["):
            is_in_array = character != "]"
            stream.skip_character()
        else:
            raise InputError(
                f"{stream.location}: not JSON Lines or a JSON array of objects "
                f"(expected '{{', found {character!r})."
            )
    if is_in_array:
        raise InputError(f"{stream.location}: the JSON array has no ']'. The file is truncated.")


class _JsonStream:
    """Feeds `json` one object at a time, since it has no incremental interface."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self._path = path
        self._fragments = text.read_line_fragments(path, encoding)
        self._buffer = ""
        self._offset = 0
        self._line_number = 1

    @property
    def location(self) -> str:
        return f"{self._path}, line {self._line_number}"

    def peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while not (match := _TOKEN_START_PATTERN.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def skip_character(self) -> None:
        self._advance_to(self._offset + 1)

    def decode_object(self, location: str) -> dict[str, Any]:
        while True:
            try:
                fields, end_offset = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                # More input can repair only an error in the last token of the buffer.
                may_be_incomplete = (
                    error.msg.startswith("Unterminated string")
                    or len(self._buffer) - error.pos <= _MAX_LITERAL_LENGTH
                )
                if may_be_incomplete and len(self._buffer) - self._offset > text.MAX_LINE_LENGTH:
                    raise text.create_length_error(location, "row") from None
                line_number = self._line_number + self._buffer.count("\n", self._offset, error.pos)
                if not (may_be_incomplete and self._extend_buffer()):
                    raise InputError(
                        f"{location}: not JSON Lines or a JSON array of objects "
                        f"({error.msg.removesuffix(' at')} at line {line_number})."
                    ) from None
            except (RecursionError, ValueError) as error:
                raise InputError(f"{location}: cannot decode the JSON object ({error}).") from None
            else:
                self._advance_to(end_offset)
                return fields

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _extend_buffer(self) -> bool:
        """Doubles the unread text, which keeps retries linear. False at the end of the file."""
        unread_text = self._buffer[self._offset :]
        fragments, length = [unread_text], len(unread_text)
        for fragment in self._fragments:
            fragments.append(fragment)
            length += len(fragment)
            if length > min(2 * len(unread_text), text.MAX_LINE_LENGTH):
                break
        self._buffer, self._offset = "".join(fragments), 0
        return length > len(unread_text)
