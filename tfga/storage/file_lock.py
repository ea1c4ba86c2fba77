"""The lock of a directory on a local or network file system."""

import contextlib
import errno
import os
import pathlib
from collections.abc import Iterator

import filelock

from tfga.errors import InputError, RunError
from tfga.storage.lock import LEASE_DIRECTORY, Lock
from tfga.storage.os_errors import translate_read_errors, translate_write_errors

_FLOCK_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP


class FileLock(Lock):
    """Adds `flock`, which refuses a second run immediately and does not expire in a suspended one.

    The lease is needed even where `flock` succeeds: on mounts such as NFS with `nolock` and Lustre
    with `localflock`, it excludes only processes of the same node.
    """

    def __init__(self, directory: pathlib.Path) -> None:
        super().__init__(str(directory))
        self._directory, self._lease_directory = directory, directory / LEASE_DIRECTORY
        self._flock = filelock.FileLock(directory / ".lock", blocking=False, fallback_to_soft=False)

    @contextlib.contextmanager
    def _acquire_lease(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with translate_write_errors(self._directory):
                if self._directory.exists() and not self._directory.is_dir():
                    raise InputError(f"model_dir {self._directory} is a file, not a directory.")
                self._lease_directory.mkdir(parents=True, exist_ok=True)
                self._acquire_flock(stack)
            stack.enter_context(super()._acquire_lease())
            yield

    def _acquire_flock(self, stack: contextlib.ExitStack) -> None:
        try:
            stack.enter_context(self._flock)
        except filelock.Timeout:
            self._raise_in_use()
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise

    def _list_files(self) -> list[str]:
        with translate_read_errors(self._lease_directory), contextlib.suppress(FileNotFoundError):
            return os.listdir(self._lease_directory)
        return []

    def _read_file(self, name: str) -> bytes:
        path = self._lease_directory / name
        with translate_read_errors(path), contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return b""

    def _create_file(self, name: str, content: bytes) -> None:
        path = self._lease_directory / name
        with translate_write_errors(path), contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            try:
                self._overwrite_file(name, content)
            except (InputError, RunError):
                path.unlink()  # An empty lease, as on a full disk, would have to expire.
                raise

    def _overwrite_file(self, name: str, content: bytes) -> None:
        path = self._lease_directory / name
        with translate_write_errors(path), path.open("rb+") as file:
            file.write(content)

    def _release_file(self, name: str) -> None:
        """No renewal is pending once `close` has returned, so generations may start again."""
        self._remove_file(name)

    def _remove_file(self, name: str) -> None:
        path = self._lease_directory / name
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
