"""`Directory`: the file operations that a `model_dir` needs, wherever it is stored."""

import abc
import contextlib
import pathlib
from collections.abc import Iterable
from typing import Protocol

from tfga.storage.lock import Lock


class WorkingCopy(Protocol):
    """A local path at which files of a `Directory` are modified in place."""

    path: pathlib.Path

    def edit_files(self) -> contextlib.AbstractContextManager[None]:
        """Encloses each modification. It may reach the directory only in `upload_changes`."""

    def upload_changes(self) -> None:
        """Returns once the directory has every modification."""


class Directory(abc.ABC):
    """Each `name` is a relative path with `/`. Failures are `InputError` or `RunError`.

    Attributes:
        location: the path or URL, which has no credentials.
        lock: while it is held, each modification first checks that no other run has taken it over.
    """

    location: str
    lock: Lock

    def __str__(self) -> str:
        return self.location

    def get_location(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}" if name else self.location

    @abc.abstractmethod
    def list_files(self, subdirectory: str = "") -> list[str]:
        """The sorted base names of its files, or none if it does not exist."""

    @abc.abstractmethod
    def fetch_file(self, name: str) -> contextlib.AbstractContextManager[pathlib.Path]:
        """Gives a local path to read. A file that is opened there stays readable afterwards."""

    @abc.abstractmethod
    def write_atomically(self, name: str) -> contextlib.AbstractContextManager[pathlib.Path]:
        """Gives a local path to write, whose contents become `name` if there is no exception."""

    @abc.abstractmethod
    def create_staging_directory(self) -> contextlib.AbstractContextManager[pathlib.Path]:
        """Gives an empty local directory, from which files move cheaply to `write_atomically`."""

    @abc.abstractmethod
    def rename_file(self, name: str, new_name: str) -> None:
        """Replaces any file `new_name`."""

    @abc.abstractmethod
    def remove_file(self, name: str) -> None:
        """Does nothing if the file does not exist."""

    @abc.abstractmethod
    def remove_partial_files(self, subdirectory: str = "") -> None:
        """Removes the incomplete writes of killed processes, without recursion."""

    @abc.abstractmethod
    def create_working_copy(self, names: Iterable[str]) -> WorkingCopy:
        """The copy has at least the existing files `names`."""
