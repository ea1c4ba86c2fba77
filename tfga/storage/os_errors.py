"""Translating an `OSError` into an error that names the file."""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from tfga.errors import RunError, classify_read_error


@contextlib.contextmanager
def translate_read_errors(path: pathlib.Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise classify_read_error(error)(f"Cannot read {path}: {error.strerror}.") from error


@contextlib.contextmanager
def translate_write_errors(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise RunError(f"Cannot write {path}: {cause}. Earlier files are intact.") from error
