"""`ObjectClient`: requests to an object store, with retries and tfga's errors."""

import contextlib
import errno
import functools
import posixpath
import re
from collections.abc import Callable
from typing import Protocol, TypeVar

import tenacity
from fsspec import AbstractFileSystem

from tfga.errors import InputError, RunError
from tfga.storage.urls import Url

T = TypeVar("T")

CHUNK_BYTES = 8 << 20
RETRY_SECONDS = 60.0
_MIN_ATTEMPT_COUNT = 3  # A single attempt at a large transfer can outlast `RETRY_SECONDS`.


class Backend(Protocol):
    """What fsspec does not abstract. A module beside this one implements it for each service."""

    CLIENT_ERRORS: tuple[type[Exception], ...]

    def create_filesystem(self, **options: bool) -> AbstractFileSystem: ...

    def is_transient(self, error: BaseException) -> bool: ...

    def abort_uploads(
        self, filesystem: AbstractFileSystem, prefix: str, is_selected: Callable[[str], bool]
    ) -> None:
        """Aborts the incomplete uploads below `prefix` whose relative name is selected."""


class ObjectClient:
    """Each `name` is relative to `url`."""

    def __init__(self, url: Url, backend: Backend) -> None:
        self._url, self._backend = url, backend
        self._has_written = self._is_unavailable = False

    @functools.cached_property
    def _filesystem(self) -> AbstractFileSystem:
        # Other processes modify the directory, and a cached instance may have stale credentials.
        return self._backend.create_filesystem(use_listings_cache=False, skip_instance_cache=True)

    def get_path(self, name: str) -> str:
        """The bucket and the key, as fsspec takes them."""
        return posixpath.join(self._url.path, name).rstrip("/")

    def run_read(self, name: str, request: Callable[[AbstractFileSystem, str], T]) -> T:
        """Calls `request` with the file system and the path of `name`."""
        return self._run_request("read", name, request)

    def run_write(self, name: str, request: Callable[[AbstractFileSystem, str], object]) -> None:
        """As `run_read`. `request` must be idempotent."""
        self._run_request("write", name, request)
        self._has_written = True

    def _run_request(
        self, verb: str, name: str, request: Callable[[AbstractFileSystem, str], T]
    ) -> T:
        stop = tenacity.stop_after_delay(RETRY_SECONDS) & tenacity.stop_after_attempt(
            _MIN_ATTEMPT_COUNT
        )
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._backend.is_transient),
            wait=tenacity.wait_random_exponential(0.25, max=4),
            # The cleanup after an outage must not wait for it again.
            stop=tenacity.stop_after_attempt(1) if self._is_unavailable else stop,
            reraise=True,
        )
        path = self.get_path(name)
        try:
            result = retrying(lambda: request(self._filesystem, path))
        except InputError:  # It is a ValueError, from a nested request.
            raise
        except Exception as error:
            self._is_unavailable = is_transient = self._backend.is_transient(error)
            if not is_transient and not isinstance(error, self._backend.CLIENT_ERRORS):
                raise
            # A traceback of the cause would show the endpoint's URL with any password.
            raise self._translate_error(error, verb, self._url._replace(path=path)) from None
        self._is_unavailable = False
        return result

    def _translate_error(self, error: Exception, verb: str, url: Url) -> InputError | RunError:
        cause = re.sub(r"//\S*@", "//", f"{type(error).__name__}: {error}".rstrip(". "))
        message = f"Cannot {verb} {url}: {cause}."
        # After a successful write the settings are valid, and a restart may renew the credentials.
        is_disk_full = getattr(error, "errno", None) == errno.ENOSPC
        if self._has_written or is_disk_full or self._backend.is_transient(error):
            return RunError(f"{message} Earlier checkpoints are intact.")
        return InputError(f"{message} Check the URL, the credentials and the endpoint.")

    def list_files(self, subdirectory: str) -> list[str]:
        def list_objects(filesystem: AbstractFileSystem, path: str) -> list[str]:
            try:
                entries = filesystem.ls(path, detail=True)
            except FileNotFoundError as error:
                if error.__cause__:  # The server reported a missing bucket, not an empty prefix.
                    raise
                return []
            paths = (entry["name"] for entry in entries if entry["type"] == "file")
            return sorted(posixpath.basename(x) for x in paths if x.rstrip("/") != path)

        return self.run_read(subdirectory, list_objects)

    def remove_file(self, name: str) -> None:
        def remove_object(filesystem: AbstractFileSystem, path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.rm_file(path)

        self.run_write(name, remove_object)
