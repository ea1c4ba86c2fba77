"""Listing the files below a user's directory."""

import os
import pathlib
from collections.abc import Iterator

_SYSTEM_NAMES = ("__macosx", "desktop.ini", "thumbs.db")


def list_files(directory: pathlib.Path) -> Iterator[str]:
    """Their relative paths in sorted order, without hidden files and the file managers' own."""
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in list_files(directory / entry.name))
        else:
            yield entry.name
