"""Writing files so that a crash leaves the old one or the new one, complete."""

import contextlib
import errno
import glob
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from tfga.storage.os_errors import translate_write_errors


@contextlib.contextmanager
def write_atomically(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a path to write, which becomes `path` once it is on disk."""
    with translate_write_errors(path):
        remove_partial_files(path.parent, path.name)
        with create_partial_directory(path.parent, path.name) as partial_directory:
            partial = partial_directory / path.name
            yield partial
            _sync_path(partial)
            partial.replace(path)
        _sync_path(path.parent)


@contextlib.contextmanager
def create_partial_directory(parent: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """Its name is unique, so a process that lost its lock cannot touch the new owner's files."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".partial-{name}-", dir=parent, ignore_cleanup_errors=True
    ) as path:
        yield pathlib.Path(path)


def remove_partial_files(directory: pathlib.Path, name: str = "") -> None:
    """Removes what a killed process left of the file `name`, or of any file."""
    for path in directory.glob(f".partial-{glob.escape(name)}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _sync_path(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory. Their server commits a rename itself.
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
