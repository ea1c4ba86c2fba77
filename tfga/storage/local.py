"""`LocalDirectory`: a directory on a local or network file system."""

import contextlib
import pathlib
from collections.abc import Iterable, Iterator

from tfga.storage import atomic_write
from tfga.storage.directory import Directory, WorkingCopy
from tfga.storage.file_lock import FileLock
from tfga.storage.lock import Lock
from tfga.storage.os_errors import translate_read_errors, translate_write_errors


class _InPlaceWorkingCopy:
    """The directory itself."""

    def __init__(self, path: pathlib.Path, lock: Lock) -> None:
        self.path, self._lock = path, lock

    @contextlib.contextmanager
    def edit_files(self) -> Iterator[None]:
        self._lock.check_ownership()
        yield

    def upload_changes(self) -> None:
        """Each modification is in the directory already."""


class LocalDirectory(Directory):
    def __init__(self, path: pathlib.Path) -> None:
        self._path, self.location, self.lock = path, str(path), FileLock(path)

    def list_files(self, subdirectory: str = "") -> list[str]:
        """Unlike `glob`, this does not take a directory that cannot be read for an empty one."""
        directory = self._path / subdirectory
        with translate_read_errors(directory):
            try:
                return sorted(path.name for path in directory.iterdir() if not path.is_dir())
            except (FileNotFoundError, NotADirectoryError):
                return []

    def fetch_file(self, name: str) -> contextlib.AbstractContextManager[pathlib.Path]:
        return contextlib.nullcontext(self._path / name)

    @contextlib.contextmanager
    def write_atomically(self, name: str) -> Iterator[pathlib.Path]:
        self.lock.check_ownership()
        with atomic_write.write_atomically(self._path / name) as partial:
            yield partial
            # After a later takeover the rename fails, because the new owner removes partial files.
            self.lock.check_ownership()

    @contextlib.contextmanager
    def create_staging_directory(self) -> Iterator[pathlib.Path]:
        with contextlib.ExitStack() as stack:
            with self._modify_path("") as path:
                staging = stack.enter_context(atomic_write.create_partial_directory(path, "files"))
            yield staging

    @contextlib.contextmanager
    def _modify_path(self, name: str) -> Iterator[pathlib.Path]:
        self.lock.check_ownership()
        with translate_write_errors(self._path / name):
            yield self._path / name

    def rename_file(self, name: str, new_name: str) -> None:
        with self._modify_path(name) as path:
            path.replace(self._path / new_name)

    def remove_file(self, name: str) -> None:
        with self._modify_path(name) as path:
            path.unlink(missing_ok=True)

    def remove_partial_files(self, subdirectory: str = "") -> None:
        with self._modify_path(subdirectory) as path:
            atomic_write.remove_partial_files(path)

    def create_working_copy(self, names: Iterable[str]) -> WorkingCopy:
        return _InPlaceWorkingCopy(self._path, self.lock)
