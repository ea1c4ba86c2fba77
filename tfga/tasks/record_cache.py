"""Keeping records in the user's cache directory, so that a restart does not encode them again."""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
import shutil
import tempfile
import time
import zipfile

import xxhash

from tfga.tasks.io.directories import list_files
from tfga.tasks.records import RecordEncoder, Records, encode_records

_MAX_UNUSED_SECONDS = 30 * 24 * 3600
log = logging.getLogger("tfga")


def load_records(encoder: RecordEncoder, path: str | None) -> Records:
    """From the cache, if the file, the encoder's settings and its code are unchanged."""
    entry = _find_entry(encoder, path) if path else None
    if entry is None:
        return encode_records(encoder, path)
    with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile):
        os.utime(entry)
        records = Records(entry.open("rb"))
        log.info("%s is unchanged, so its examples come from %s.", path, entry.parent)
        return records
    records = encode_records(encoder, path)
    try:
        _store_entry(entry, records)
    except OSError as error:  # Containers often have a read-only home directory.
        log.info("The examples were not cached in %s: %s.", entry.parent, error.strerror)
    return records


def _find_entry(encoder: RecordEncoder, path: str) -> pathlib.Path | None:
    """Its stem identifies the path and the settings, and its suffix the contents and the code."""
    source = pathlib.Path(path).expanduser().absolute()
    try:
        digests = [_compute_digest(source)]
    except OSError:
        return None  # The encoder reports the cause.
    digests += map(_compute_digest, sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    stem, suffix = (
        xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
        for key in ([path, str(source), encoder.settings], digests)
    )
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(root, "tfga", "records", f"{stem}.{suffix}")


def _compute_digest(path: pathlib.Path) -> str:
    """Of a file's contents, or of the name, size and modification time of a directory's files."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    digest = xxhash.xxh3_128()
    for name in list_files(path):
        status = (path / name).stat()
        digest.update(ascii([name, status.st_size, status.st_mtime_ns]).encode())
    return digest.hexdigest()


def _store_entry(entry: pathlib.Path, records: Records) -> None:
    """Workers may store the same entry at once, so each writes a file of its own first."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in entry.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            is_outdated = other.stem == entry.stem and other != entry
            if is_outdated or time.time() - other.stat().st_mtime > _MAX_UNUSED_SECONDS:
                other.unlink()
    descriptor, partial = tempfile.mkstemp(dir=entry.parent)
    try:
        with open(descriptor, "wb") as file:
            records.file.seek(0)
            shutil.copyfileobj(records.file, file)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, entry)
    finally:
        pathlib.Path(partial).unlink(missing_ok=True)
