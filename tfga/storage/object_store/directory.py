"""`ObjectDirectory`: a prefix in a bucket. An object appears only once its upload is complete."""

import contextlib
import pathlib
import posixpath
from collections.abc import Iterable, Iterator

from fsspec import AbstractFileSystem

from tfga.storage.directory import Directory, WorkingCopy
from tfga.storage.object_store.client import CHUNK_BYTES, Backend, ObjectClient
from tfga.storage.object_store.lock import ObjectLock
from tfga.storage.object_store.working_copy import StagedWorkingCopy
from tfga.storage.os_errors import translate_write_errors
from tfga.storage.staging import create_staging_directory
from tfga.storage.urls import Url

_MAX_PART_COUNT = 10_000  # Of an S3 multipart upload.


class ObjectDirectory(Directory):
    """Transfers go through local files, so that they can be retried without a copy in memory."""

    def __init__(self, url: Url, backend: Backend) -> None:
        self._backend, self._client = backend, ObjectClient(url, backend)
        self.location, self.lock = str(url), ObjectLock(str(url), self._client)

    def list_files(self, subdirectory: str = "") -> list[str]:
        return self._client.list_files(subdirectory)

    def _download_file(self, name: str, local_path: pathlib.Path) -> None:
        self._client.run_read(
            name, lambda filesystem, path: filesystem.get_file(path, str(local_path))
        )

    def _upload_file(self, name: str, local_path: pathlib.Path) -> None:
        def upload_object(filesystem: AbstractFileSystem, path: str) -> None:
            self.lock.check_ownership()  # In each attempt, since an outage can outlast the lease.
            size = local_path.stat().st_size
            if size > CHUNK_BYTES:  # An earlier attempt may have left parts.
                self._backend.abort_uploads(filesystem, path, lambda suffix: not suffix)
            chunk_size = CHUNK_BYTES * (1 + size // (CHUNK_BYTES * _MAX_PART_COUNT))
            filesystem.put_file(str(local_path), path, chunksize=chunk_size)

        self._client.run_write(name, upload_object)

    @contextlib.contextmanager
    def fetch_file(self, name: str) -> Iterator[pathlib.Path]:
        with create_staging_directory() as staging_directory:
            local_path = staging_directory / posixpath.basename(name)
            self._download_file(name, local_path)
            yield local_path

    @contextlib.contextmanager
    def write_atomically(self, name: str) -> Iterator[pathlib.Path]:
        with create_staging_directory() as staging_directory:
            local_path = staging_directory / posixpath.basename(name)
            with translate_write_errors(local_path):
                yield local_path
            self._upload_file(name, local_path)

    def create_staging_directory(self) -> contextlib.AbstractContextManager[pathlib.Path]:
        return create_staging_directory()

    def rename_file(self, name: str, new_name: str) -> None:
        source = self._client.get_path(name)
        self.lock.check_ownership()
        self._client.run_write(new_name, lambda filesystem, path: filesystem.cp_file(source, path))
        self.remove_file(name)

    def remove_file(self, name: str) -> None:
        self.lock.check_ownership()
        self._client.remove_file(name)

    def remove_partial_files(self, subdirectory: str = "") -> None:
        def abort_uploads(filesystem: AbstractFileSystem, path: str) -> None:
            self.lock.check_ownership()
            # A deeper prefix may be the `model_dir` of another run.
            self._backend.abort_uploads(filesystem, f"{path}/", lambda name: "/" not in name)

        self._client.run_write(subdirectory, abort_uploads)

    def create_working_copy(self, names: Iterable[str]) -> WorkingCopy:
        existing_names = set(names).intersection(self.list_files())
        return StagedWorkingCopy(existing_names, self._download_file, self._upload_file)
