"""`metrics.jsonl` and TensorBoard's events, each with every logged update once."""

import contextlib
import fnmatch
import json
import math
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfga.checkpoint.state import LogRecord
from tfga.errors import RunError
from tfga.storage.atomic_write import write_atomically
from tfga.storage.directory import Directory
from tfga.storage.os_errors import translate_write_errors

_METRICS_NAME = "metrics.jsonl"


def _parse_line(line: bytes) -> LogRecord | None:
    """None for what a crash or an editor leaves: an empty line, NUL bytes, half a record."""
    try:
        record = json.loads(line.replace(b"\0", b""))
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("update"), int) else None


class MetricsWriter:
    """Continues a run's logs after `update`, dropping later lines, whose work was lost."""

    def __init__(self, directory: Directory, update: int) -> None:
        self._working_copy = directory.create_working_copy([_METRICS_NAME])
        self._path = self._working_copy.path / _METRICS_NAME
        self._last: LogRecord = {}
        self._last_offset = self._size = 0
        # Events cannot be taken back, so they are written anew from the lines that stay.
        for name in fnmatch.filter(directory.list_files(), "events.out.tfevents.*.tfga"):
            directory.remove_file(name)
        with self._edit_logs():
            self._rewrite_logs(update)

    @contextlib.contextmanager
    def _edit_logs(self) -> Iterator[None]:
        with self._working_copy.edit_files(), _translate_event_errors():
            yield
            self._events.flush()

    def upload_logs(self) -> None:
        """Returns once `model_dir` has every record."""
        self._working_copy.upload_changes()

    def _rewrite_logs(self, update: int) -> None:
        with translate_write_errors(self._path):
            events = self._path.with_name(f"events.out.tfevents.{time.time_ns()}.tfga")
            self._events = tf.io.TFRecordWriter(str(events))
            self._write_event(file_version="brain.Event:2")
            # A running TensorBoard drops the steps that it has at each start but the first.
            for _ in range(2):
                self._write_event(step=0, session_log={"status": "START"})
            self._path.touch()
        with (
            write_atomically(self._path) as partial,
            partial.open("wb") as kept,
            self._path.open("rb") as lines,
        ):
            for record in filter(None, map(_parse_line, lines)):
                if self._last.get("update", -1) < record["update"] <= update:
                    self._add_summary(record, kept.write(_encode_line(record)))

    def write_record(self, record: LogRecord) -> None:
        """Adds a line, or extends the last one if it is for the same update."""
        record = tf.nest.map_structure(lambda x: x if math.isfinite(x) else None, record)
        if record["update"] == self._last.get("update"):
            record, self._size = self._last | record, self._last_offset
        with self._edit_logs():
            with translate_write_errors(self._path), self._path.open("rb+") as lines:
                lines.seek(self._size)
                size = lines.write(_encode_line(record))
                lines.truncate()
            self._add_summary(record, size)

    def _add_summary(self, record: LogRecord, size: int) -> None:
        known = self._last if record["update"] == self._last.get("update") else {"update", "time"}
        values = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if name not in known and isinstance(value, float | int)
        ]
        self._write_event(record.get("time"), step=record["update"], summary={"value": values})
        self._last, self._last_offset, self._size = record, self._size, self._size + size

    def write_text(self, name: str, text: str, update: int) -> None:
        # Indented, it is a code block, in which TensorBoard reads no Markdown or HTML.
        tensor = tf.make_tensor_proto(textwrap.indent(text, "    "))
        value = {
            "tag": name,
            "tensor": tensor,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
        with self._edit_logs():
            self._write_event(step=update, summary={"value": [value]})

    def _write_event(self, wall_time: float | None = None, **fields: Any) -> None:
        event = tf.compat.v1.Event(wall_time=wall_time or time.time(), **fields)
        self._events.write(event.SerializeToString())


def _encode_line(record: LogRecord) -> bytes:
    return json.dumps(record).encode() + b"\n"


@contextlib.contextmanager
def _translate_event_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {error.message}. Earlier checkpoints are intact.") from error
