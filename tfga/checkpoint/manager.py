"""Checkpoint files: each a zip of `state.json` and `.npy` arrays. See docs/checkpoints.md."""

import contextlib
import errno
import fnmatch
import json
import logging
import lzma
import posixpath
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from tfga.checkpoint.schema import FORMAT_VERSION
from tfga.distribute.cluster import Cluster
from tfga.errors import InputError
from tfga.storage.directory import Directory
from tfga.storage.os_errors import translate_read_errors

CHECKPOINT_DIRECTORY = "checkpoints"
FROZEN_DIRECTORY = "frozen"  # Inside a file of frozen variables.
_ZIP_ERRORS = (
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
    lzma.LZMAError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
log = logging.getLogger("tfga")


class StoredArrays(Mapping[str, np.ndarray]):
    """One directory of a checkpoint. Each array is read when it is asked for."""

    def __init__(self, archive: zipfile.ZipFile, directory: str) -> None:
        self._archive, self._prefix = archive, f"{directory}/"
        self._names = [
            name.removeprefix(self._prefix).removesuffix(".npy")
            for name in archive.namelist()
            if name.startswith(self._prefix)
        ]

    def __getitem__(self, name: str) -> np.ndarray:
        with self._archive.open(f"{self._prefix}{name}.npy") as member:
            return np.lib.format.read_array(member)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Checkpoint:
    """A checkpoint file whose checksums hold. It closes `file` once nothing reads from it.

    Attributes:
        path: the file's path or URL.
        frozen_references: the model's variables that are in other files. See `checkpoint.frozen`.
    """

    def __init__(self, model_dir: Directory, name: str, file: BinaryIO) -> None:
        self._model_dir = model_dir
        self.path, self.name = model_dir.get_location(name), posixpath.basename(name)
        self._archive = archive = zipfile.ZipFile(file)
        if corrupt := archive.testzip():
            raise zipfile.BadZipFile(f"wrong checksum for {corrupt}")
        self.state: dict[str, Any] = json.loads(archive.read("state.json"))
        self.identity = self.name, [member.CRC for member in archive.infolist()]
        if self.state["format"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {self.state['format']}, and this tfga reads up to "
                f"{FORMAT_VERSION}. Upgrade tfga."
            )
        self.frozen_references: dict[str, list[str]] = self.state.get("frozen", {})
        weakref.finalize(archive, file.close)

    def get_arrays(self, directory: str) -> StoredArrays:
        return StoredArrays(self._archive, directory)

    def open_frozen_file(self, name: str) -> "Checkpoint | None":
        return _open_frozen_file(self._model_dir, name)


class _CorruptError(Exception):
    """The file's bytes can be read, and are not a checkpoint."""


def _open_checkpoint(directory: Directory, name: str) -> Checkpoint:
    path = directory.get_location(name)
    with directory.fetch_file(name) as local_path, translate_read_errors(path):
        file = local_path.open("rb")
        try:
            return _verify_checkpoint(directory, name, file)
        except BaseException:
            file.close()
            raise


def _verify_checkpoint(directory: Directory, name: str, file: BinaryIO) -> Checkpoint:
    """`zipfile` reports some I/O errors as a bad file, and some bad files as an I/O error.

    So a file is corrupt only if it fails again after a plain read has succeeded.
    """
    with contextlib.suppress(*_ZIP_ERRORS):
        return Checkpoint(directory, name, file)
    file.seek(0)
    while file.read(1 << 20):
        pass
    try:
        return Checkpoint(directory, name, file)
    except _ZIP_ERRORS as error:
        is_io_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_io_error or isinstance(error, InputError):
            raise
        raise _CorruptError(error) from error


def _open_frozen_file(model_dir: Directory, name: str) -> Checkpoint | None:
    """None if it is missing or corrupt."""
    if name in model_dir.list_files(CHECKPOINT_DIRECTORY):
        with contextlib.suppress(_CorruptError):
            return _open_checkpoint(model_dir, f"{CHECKPOINT_DIRECTORY}/{name}")
    return None


def list_checkpoints(model_dir: Directory) -> list[str]:
    """Their names relative to `model_dir`, oldest first."""
    names = fnmatch.filter(model_dir.list_files(CHECKPOINT_DIRECTORY), "update-*.npz")
    return [f"{CHECKPOINT_DIRECTORY}/{name}" for name in names]


class CheckpointManager:
    """The checkpoints of one `model_dir`. The chief writes, and every worker reads."""

    def __init__(self, model_dir: Directory, cluster: Cluster, keep_count: int) -> None:
        self._model_dir, self._cluster, self._keep_count = model_dir, cluster, keep_count
        self._corrupt_names: list[str] = []
        # Of the checkpoints that this object has opened or written.
        self._frozen_names_by_checkpoint: dict[str, set[str]] = {}

    def list_names(self) -> list[str]:
        return list_checkpoints(self._model_dir)

    def list_frozen_names(self) -> list[str]:
        """The base names of the files of frozen variables."""
        return fnmatch.filter(self._model_dir.list_files(CHECKPOINT_DIRECTORY), "frozen-*.npz")

    def is_frozen_file_intact(self, name: str) -> bool:
        return _open_frozen_file(self._model_dir, name) is not None

    def find_latest_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that is intact. All workers must find the same one."""
        latest = self._cluster.run_with_error_broadcast(self.find_latest_locally)
        local = [latest.name, zlib.crc32(str(latest.identity).encode())] if latest else ["none", 0]
        summaries = self._cluster.all_gather_object(local)
        for index, other in enumerate(summaries):
            if other != summaries[0]:
                raise InputError(
                    f"The workers see different checkpoints: the chief {summaries[0][0]}, "
                    f"worker {index} {other[0]}. They must share model_dir."
                )
        return latest

    def find_latest_locally(self) -> Checkpoint | None:
        """The newest checkpoint that is intact, without asking the other workers."""
        self._corrupt_names = []
        for name in reversed(self.list_names()):
            try:
                checkpoint = _open_checkpoint(self._model_dir, name)
                self._record_frozen_names(name, checkpoint.state)
                return checkpoint
            except _CorruptError as error:
                self._corrupt_names.append(name)
                if self._cluster.is_chief:
                    path = self._model_dir.get_location(name)
                    log.warning("%s is corrupt (%s). Trying the one before.", path, error)
        if self._corrupt_names:
            path = self._model_dir.get_location(CHECKPOINT_DIRECTORY)
            raise InputError(f"Every checkpoint in {path} is corrupt. Remove it to start again.")
        return None

    def write_checkpoint(
        self,
        update: int,
        example_count: int,
        state: dict[str, Any],
        arrays: Iterable[tuple[str, np.ndarray]],
    ) -> None:
        """Writes the state `example_count` examples after `update`, and removes old ones."""
        model_dir = self._model_dir
        name = f"{CHECKPOINT_DIRECTORY}/update-{update:09d}-{example_count:09d}.npz"
        self._write_archive(name, state, arrays)
        self._record_frozen_names(name, state)
        for corrupt in self._corrupt_names:  # Renamed, or they would count among those kept.
            if corrupt != name:
                model_dir.rename_file(corrupt, f"{corrupt.removesuffix('.npz')}.corrupt")
        self._corrupt_names = []
        for stale in self.list_names()[: -self._keep_count]:
            if stale != name:
                model_dir.remove_file(stale)
        self._remove_unused_frozen_files()

    def write_frozen_file(self, suffix: str, arrays: Iterable[tuple[str, np.ndarray]]) -> str:
        """Returns its base name."""
        name = f"frozen-{suffix}.npz"
        members = ((f"{FROZEN_DIRECTORY}/{digest}", array) for digest, array in arrays)
        self._write_archive(f"{CHECKPOINT_DIRECTORY}/{name}", {}, members)
        return name

    def _write_archive(
        self, name: str, state: dict[str, Any], arrays: Iterable[tuple[str, np.ndarray]]
    ) -> None:
        with self._model_dir.write_atomically(name) as path, zipfile.ZipFile(path, "w") as archive:
            archive.writestr("state.json", json.dumps({"format": FORMAT_VERSION, **state}))
            for array_name, array in arrays:
                with archive.open(f"{array_name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)

    def _record_frozen_names(self, name: str, state: dict[str, Any]) -> None:
        references = state.get("frozen", {}).values()
        self._frozen_names_by_checkpoint[name] = {file_name for file_name, _ in references}

    def _remove_unused_frozen_files(self) -> None:
        """Waits until every kept checkpoint is known, since opening one may mean a download."""
        unused_names = set(self.list_frozen_names())
        for name in self.list_names() if unused_names else ():
            unused_names -= self._frozen_names_by_checkpoint.get(name, unused_names)
        for name in unused_names:
            self._model_dir.remove_file(f"{CHECKPOINT_DIRECTORY}/{name}")
