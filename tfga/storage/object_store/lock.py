"""The lock of a directory in an object store."""

import contextlib

from fsspec import AbstractFileSystem

from tfga.storage.lock import LEASE_DIRECTORY, RELEASED, Lock
from tfga.storage.object_store.client import ObjectClient


class ObjectLock(Lock):
    def __init__(self, location: str, client: ObjectClient) -> None:
        super().__init__(location)
        self._client = client

    def _list_files(self) -> list[str]:
        return self._client.list_files(LEASE_DIRECTORY)

    def _read_file(self, name: str) -> bytes:
        def read_object(filesystem: AbstractFileSystem, path: str) -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return filesystem.cat_file(path)
            return b""

        return self._client.run_read(f"{LEASE_DIRECTORY}/{name}", read_object)

    def _write_file(self, name: str, content: bytes, mode: str) -> None:
        self._client.run_write(
            f"{LEASE_DIRECTORY}/{name}",
            lambda filesystem, path: filesystem.pipe_file(path, content, mode=mode),
        )

    def _create_file(self, name: str, content: bytes) -> None:
        self._write_file(name, content, "create")

    def _overwrite_file(self, name: str, content: bytes) -> None:
        self._write_file(name, content, "overwrite")

    def _release_file(self, name: str) -> None:
        """The generation must not be reused: a renewal that timed out may still be applied."""
        self._overwrite_file(name, RELEASED.encode())

    def _remove_file(self, name: str) -> None:
        self._client.remove_file(f"{LEASE_DIRECTORY}/{name}")
