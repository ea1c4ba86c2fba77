"""Encoded examples in a file, so that only their offsets and hashes take memory."""

import array
import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np


class RecordEncoder(NamedTuple):
    """How a user's file becomes records, each a sequence of integers.

    Attributes:
        encode_file: takes the path, and a list to append lines for the log to.
        settings: JSON values for all that the result depends on besides the file.
        hashed_part: what identifies a record. A class index does not: it depends on other rows.
    """

    encode_file: Callable[[Any, list[str]], Iterable[Sequence[int] | np.ndarray]]
    settings: Any
    dtype: type = np.int32
    hashed_part: tuple[int, int | None] = (0, None)


class Records:
    """A file of the records, one after another, and then a zip archive of their index."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        with zipfile.ZipFile(file) as index:
            self._offsets = np.frombuffer(index.read("offsets"), np.int64)
            self.hashes = np.frombuffer(index.read("hashes"), np.uint32)
            self.log_lines: list[str] = json.loads(index.read("log_lines"))

    def __len__(self) -> int:
        return len(self.hashes)

    def read_record(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        return os.pread(self.file.fileno(), end - start, start)


def encode_records(encoder: RecordEncoder, path: str | None) -> Records:
    """Into a temporary file without a name, which no kill can leave behind."""
    offsets, hashes, log_lines = array.array("q", [0]), bytearray(), list[str]()
    file = tempfile.TemporaryFile()  # noqa: SIM115
    for sequence in encoder.encode_file(path, log_lines):
        values: np.ndarray = np.asarray(sequence, encoder.dtype)
        offsets.append(offsets[-1] + file.write(values.tobytes()))
        identity = values[slice(*encoder.hashed_part)]
        hashes += hashlib.blake2b(identity.tobytes(), digest_size=4).digest()
    with zipfile.ZipFile(file, "w") as index:
        index.writestr("offsets", offsets.tobytes())
        index.writestr("hashes", bytes(hashes))
        index.writestr("log_lines", json.dumps(log_lines))
    file.flush()
    return Records(file)
