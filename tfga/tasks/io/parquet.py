"""Streaming rows from Parquet files."""

from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from tfga.errors import InputError
from tfga.tasks.io import files
from tfga.tasks.io.columns import ColumnSets, deduplicate_names
from tfga.tasks.io.rows import Row

_BATCH_ROW_COUNT = 256
_BUFFER_BYTE_COUNT = 1 << 20


def read_parquet_rows(path: str, column_sets: ColumnSets) -> Iterator[Row]:
    with files.open_binary(path, allow_gzip=False) as file:
        head = file.read(files.HEAD_BYTE_COUNT)
        if not head.startswith(b"PAR"):
            files.reject_binary_format(path, head)
        try:
            # With its defaults, pyarrow loads whole row groups.
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTE_COUNT, pre_buffer=False
            )
            column_sets.validate_names(table.schema_arrow.names, path)
            keys = deduplicate_names(table.schema_arrow.names)
            records = (
                values
                for batch in table.iter_batches(_BATCH_ROW_COUNT, use_threads=False)
                for values in zip(*map(_convert_column, batch.columns), strict=True)
            )
            for row_number, values in enumerate(records, 1):
                yield Row(f"{path}, row {row_number}", dict(zip(keys, values, strict=True)))
        except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
            # pyarrow reports corrupt data as an OSError without an errno.
            if isinstance(error, InputError) or getattr(error, "errno", None):
                raise
            raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def _convert_column(column: pyarrow.Array) -> list[Any]:
    # pandas writes nanoseconds, which `datetime` cannot represent.
    if pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns":
        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    return column.to_pylist(maps_as_pydicts="lossy")
