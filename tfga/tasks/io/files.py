"""Opening files, and naming the format of one that cannot be read."""

import contextlib
import gzip
import pathlib
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from tfga.errors import InputError, classify_read_error

HEAD_BYTE_COUNT = 8192
_GZIP_SIGNATURE = b"\x1f\x8b"
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08]")
# Formats that `filetype` does not know, or that can decode as text without an error.
_DESCRIPTIONS_BY_SIGNATURE = {
    b"PAR1\x15": "a Parquet file. To read it as a table, give it the extension .parquet",
    b"ARROW1\x00": "an Arrow file. Convert it to Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream or other binary data. Convert it to Parquet",
    b"\xd0\xcf\x11\xe0": "a legacy (.xls, .doc) or encrypted Office file. Save it as CSV or text",
    b"%PDF-": "a PDF document. Extract its text",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Download the contents with `git lfs pull`",
}
_ARCHIVE_EXTENSIONS = ("7z", "bz2", "gz", "lz4", "rar", "tar", "xz", "zip", "zst")


def get_extension(path: str) -> str:
    """The extension in lower case, ignoring `.gz`."""
    return pathlib.PurePath(path.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_binary(path: str, allow_gzip: bool = True) -> Iterator[IO[bytes]]:
    """Opens `path`, decompressing gzip, and translates the errors of reading it."""
    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            # By signature, since browsers decompress a download and keep its name.
            if not file.peek().startswith(_GZIP_SIGNATURE):
                yield file
            elif allow_gzip:
                with gzip.open(file) as decompressed_file:
                    yield cast(IO[bytes], decompressed_file)
            else:
                raise InputError(f"{path} is compressed with gzip. Decompress it first.")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is truncated or corrupt ({error}).") from error
    except OSError as error:
        cause = error.strerror or str(error).removesuffix(".")
        raise classify_read_error(error)(f"Cannot read {path}: {cause}.") from error


def reject_known_signature(path: str, head: bytes) -> None:
    for signature, description in _DESCRIPTIONS_BY_SIGNATURE.items():
        if head.startswith(signature):
            raise InputError(f"{path} is {description}.")


def reject_binary_format(path: str, head: bytes) -> None:
    """Raises an InputError if `head`, the start of a file, is that of a known binary format."""
    import filetype

    reject_known_signature(path, head)
    # Some signatures are as short as "BM", with which text can start too.
    file_type = filetype.guess(head) if has_control_bytes(head) else None
    if file_type is None:
        return
    if file_type.extension in _ARCHIVE_EXTENSIONS:
        remedy = "Extract it first"
    elif file_type.extension == "xlsx":
        remedy = "To read it as a table, give it the extension .xlsx"
    else:
        remedy = "Convert it to text, CSV, JSON Lines or Parquet"
    raise InputError(f"{path} is a binary file in {file_type.extension} format. {remedy}.")


def has_control_bytes(head: bytes) -> bool:
    return bool(_CONTROL_BYTE_PATTERN.search(head))
