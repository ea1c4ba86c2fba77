"""The `Backend` for Google Cloud Storage."""

from collections.abc import Callable

from gcsfs import core, retry
from google.auth import exceptions

CLIENT_ERRORS = (
    OSError,
    ValueError,
    exceptions.GoogleAuthError,
    retry.HttpError,
    *retry.RETRIABLE_EXCEPTIONS,
)


def create_filesystem(**options: bool) -> core.GCSFileSystem:
    """Not `gcsfs.GCSFileSystem`, which is an experimental subclass."""
    return core.GCSFileSystem(**options)


def is_transient(error: BaseException) -> bool:
    # gcsfs has already retried these, in case a token had only expired.
    is_unauthorized = isinstance(error, exceptions.RefreshError) or getattr(error, "code", 0) == 401
    return not is_unauthorized and (isinstance(error, TimeoutError) or retry.is_retriable(error))


def abort_uploads(
    filesystem: core.GCSFileSystem, prefix: str, is_selected: Callable[[str], bool]
) -> None:
    """Resumable uploads cannot be listed. The service discards incomplete ones by itself."""
