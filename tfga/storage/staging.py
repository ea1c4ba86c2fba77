"""Temporary directories for transfers. Those of a killed process are removed by the next one."""

import contextlib
import pathlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator

import filelock

from tfga.storage.os_errors import translate_write_errors

_PREFIX = "tfga-staging-"


@contextlib.contextmanager
def _own_directory(path: pathlib.Path) -> Iterator[None]:
    """Removes `path` on exit. Raises `filelock.Timeout` if a live process owns it."""
    lock_path = path.with_suffix(".lock")
    with filelock.FileLock(lock_path, blocking=False, thread_local=False):
        try:
            yield
        finally:
            shutil.rmtree(path, ignore_errors=True)
            lock_path.unlink(missing_ok=True)


@contextlib.contextmanager
def create_staging_directory() -> Iterator[pathlib.Path]:
    parent = pathlib.Path(tempfile.gettempdir())
    for existing in filter(pathlib.Path.is_dir, parent.glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError), _own_directory(existing):
            pass
    path = parent / f"{_PREFIX}{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        with translate_write_errors(path):
            stack.enter_context(_own_directory(path))  # First, or another process could remove it.
            path.mkdir(mode=0o700)
        yield path
