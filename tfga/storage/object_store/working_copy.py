"""Local copies of objects, which cannot be appended to or modified in place."""

import contextlib
import pathlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

from tfga.storage.staging import create_staging_directory

_MIN_UPLOAD_INTERVAL_SECONDS = 30
_MAX_UPLOAD_TIME_FRACTION = 0.02  # Each upload sends whole files, and logs grow.

Transfer = Callable[[str, pathlib.Path], None]


class StagedWorkingCopy:
    """A `WorkingCopy` in a staging directory, which lasts as long as this object."""

    def __init__(
        self, names: Iterable[str], download_file: Transfer, upload_file: Transfer
    ) -> None:
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        self.path = stack.enter_context(create_staging_directory())
        for name in names:
            download_file(name, self.path / name)
        self._upload_file, self._uploaded_versions = upload_file, self._get_versions()
        self._next_upload_time = time.monotonic()

    def _get_versions(self) -> dict[pathlib.Path, tuple[int, int]]:
        statuses = {path: path.stat() for path in self.path.rglob("*") if path.is_file()}
        return {path: (status.st_mtime_ns, status.st_size) for path, status in statuses.items()}

    @contextlib.contextmanager
    def edit_files(self) -> Iterator[None]:
        yield
        if time.monotonic() >= self._next_upload_time:
            self.upload_changes()

    def upload_changes(self) -> None:
        start_time = time.monotonic()
        for path, version in self._get_versions().items():
            if version != self._uploaded_versions.get(path):
                self._upload_file(path.relative_to(self.path).as_posix(), path)
                self._uploaded_versions[path] = version
        interval = (time.monotonic() - start_time) / _MAX_UPLOAD_TIME_FRACTION
        self._next_upload_time = time.monotonic() + max(_MIN_UPLOAD_INTERVAL_SECONDS, interval)
