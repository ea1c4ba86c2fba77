"""Streaming a worker's examples from any position."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfga.arguments import normalize_integer_fields
from tfga.compat import datasets
from tfga.data.examples import ExampleBatch, ExampleSpec, concatenate_batches
from tfga.data.fingerprint import FINGERPRINT_LENGTH, Fingerprint, compute_checksums, is_same_data
from tfga.data.partitioning import ceil_divide
from tfga.distribute.cluster import Cluster
from tfga.errors import DataError, DataUnavailableError, InputError, InvalidDataError

# What is read at a time: enough to pay for a call into TensorFlow, whatever the batch size.
_CHUNK_BYTES, _CHUNK_EXAMPLES, _CHUNK_PADDED_EXAMPLES, _CHUNK_BATCHES = 8 << 20, 4096, 512, 64
_INVALID_DATA_ERRORS = (
    tf.errors.DataLossError,
    tf.errors.FailedPreconditionError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnimplementedError,
)
_OP_ANNOTATIONS = re.compile(r"\[\[.*?\]\]|\{\{.*?\}\}|\[Op:\w+\]( name:)?")


@dataclasses.dataclass(frozen=True)
class Seekable:
    """A dataset that can start anywhere, so that resuming does not read what came before.

    >>> squares = Seekable(lambda start: tf.data.Dataset.range(start, 1000).map(tf.square))

    Attributes:
        open: takes a number of examples, and returns the dataset without its first that many.
        epoch_size: for a dataset that goes on from epoch to epoch, the examples in each.
    """

    open: Callable[[int], tf.data.Dataset]
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        normalize_integer_fields(self, "epoch_size")


Data: TypeAlias = tf.data.Dataset | Seekable
Source: TypeAlias = Data | Callable[[tf.distribute.InputContext], Data]


def select_epoch(source: Source, index: int) -> Source:
    """The examples of one epoch."""
    if not isinstance(source, Seekable) or not (size := source.epoch_size):
        return source
    return Seekable(lambda start: source.open(index * size + start).take(max(0, size - start)))


class DatasetReader:
    """Gives a source's examples by their position in the run.

    Every worker reads the whole of a dataset. Given a function of `InputContext`, worker `w` of `W`
    reads its own, which fills the positions `w`, `w + W`, and so on. A *local index* counts the
    examples that this worker reads.

    Attributes:
        origin: the position of the dataset's first example.
        end: the position after its last, if that is known.
        chunk_size: the positions that are read at a time.
        sample: some examples, for building, measuring and checking the model.
    """

    def __init__(
        self, source: Source, cluster: Cluster, position: int, batch_size: int, origin: int = 0
    ) -> None:
        self.source, self.origin = source, origin
        self.end: int | None = None
        self.is_sharded = callable(source) and cluster.worker_count > 1
        self._shard_index = cluster.worker_index if self.is_sharded else 0
        self._shard_count = cluster.worker_count if self.is_sharded else 1
        context = tf.distribute.InputContext(
            cluster.worker_count, cluster.worker_index, cluster.replica_count
        )
        self._data = source(context) if callable(source) else source
        # Equal on all workers, since the number of segments that each plans follows from it.
        self._local_batch_size = ceil_divide(batch_size, self._shard_count)
        self._marked: Fingerprint = []
        self._open_at(position)

    def _get_local_index(self, position: int) -> int:
        return ceil_divide(position - self.origin - self._shard_index, self._shard_count)

    def _get_position(self, local_index: int) -> int:
        return self.origin + self._shard_index + local_index * self._shard_count

    def get_local_positions(self, start: int, end: int) -> range:
        """The positions from `start` to `end` that this worker reads."""
        return range(self._get_position(self._get_local_index(start)), end, self._shard_count)

    def move_origin(self, origin: int) -> None:
        self.end = None if self.end is None else self.end + origin - self.origin
        self.origin = origin

    def _open_at(self, position: int) -> None:
        index = self._get_local_index(position)
        dataset = self._data.open(index) if isinstance(self._data, Seekable) else self._data
        if not isinstance(dataset, tf.data.Dataset):
            raise InputError(
                f"Expected a `tf.data.Dataset` of single examples, not {type(dataset).__name__}."
            )
        if index and not isinstance(self._data, Seekable):
            dataset = dataset.skip(index)
        self.dataset, self.spec = dataset, ExampleSpec(dataset.element_spec)
        cardinality = int(dataset.cardinality())
        self.is_infinite = cardinality == tf.data.INFINITE_CARDINALITY
        self.end = position + cardinality * self._shard_count if cardinality >= 0 else None
        max_size = min(
            _CHUNK_PADDED_EXAMPLES if self.spec.is_padded else _CHUNK_EXAMPLES,
            max(1, _CHUNK_BYTES // max(1, self.spec.min_byte_count)),
            _CHUNK_BATCHES * self._local_batch_size,
        )
        self.chunk_size = max_size * self._shard_count
        # Chunks of whole batches reach the model without a copy.
        whole_batches = max_size // self._local_batch_size * self._local_batch_size
        self._iterator = iter(
            self.spec.batch_dataset(dataset, whole_batches or max_size).prefetch(1)
        )
        self._chunks: list[ExampleBatch] = []
        self._next_index = index
        # The examples of the last read, which a rewind or a fingerprint may need again.
        self._last_index, self._last_examples = index, self.spec.create_zero_batch(0)
        self._error: DataError | None = None
        self._fill_buffer(1)
        self.is_exhausted = not self._chunks
        self.sample = self._chunks[0] if self._chunks else self.spec.create_zero_batch(1)

    def _get_buffered_count(self) -> int:
        return sum(map(len, self._chunks))

    def _fill_buffer(self, count: int) -> None:
        try:
            while self._get_buffered_count() < count:
                if self._error:  # The iterator would continue after the failed chunk.
                    raise self._error
                if not (fields := next(self._iterator, None)):
                    break
                self._chunks.append(ExampleBatch(*map(list, fields)))
        except tf.errors.OpError as error:
            is_invalid = isinstance(error, _INVALID_DATA_ERRORS)
            cls = InvalidDataError if is_invalid else DataUnavailableError
            self._error = cls(
                f"Cannot read the dataset: {_OP_ANNOTATIONS.sub('', error.message).strip()}"
            )
            raise self._error from error

    def get_contiguous_count(self) -> int:
        """How many positions `read_until` can cover without joining chunks, which copies them."""
        return len(self._chunks[0]) if self._chunks and not self.is_sharded else self.chunk_size

    def read_until(self, end: int) -> ExampleBatch:
        """This worker's examples up to position `end`, or fewer if the data ends."""
        missing_count = self._get_local_index(end) - self._next_index
        self._fill_buffer(missing_count)
        parts = []
        while missing_count > 0 and self._chunks:
            chunk = self._chunks.pop(0)
            parts.append(chunk[:missing_count])
            if len(chunk) > missing_count:
                self._chunks.insert(0, chunk[missing_count:])
            missing_count -= len(parts[-1])
        self.is_exhausted |= missing_count > 0
        if not parts:
            return self.spec.create_zero_batch(0)
        self._last_index, self._last_examples = self._next_index, concatenate_batches(parts)
        self._next_index += len(self._last_examples)
        return self._last_examples

    def read_chunk(self, end: float = math.inf) -> ExampleBatch:
        """The next examples, none of them from position `end` on."""
        return self.read_until(
            int(min(end, self._get_position(self._next_index) + self.chunk_size))
        )

    def seek(self, position: int) -> None:
        """Goes forward to `position`, without iterating a plain dataset a second time."""
        index = self._get_local_index(position)
        if (
            isinstance(self._data, Seekable)
            and index > self._next_index + self._get_buffered_count()
        ):
            self._open_at(position)
        while self._next_index < index and not self.is_exhausted:
            self.read_chunk(position)
        self._next_index = index

    def compute_fingerprint(self, position: int) -> Fingerprint:
        """Of the examples from `position` on or, near the end of the data, of the last ones."""
        start, first = self._get_local_index(position), self._last_index
        length = min(FINGERPRINT_LENGTH, self.chunk_size // self._shard_count)
        with contextlib.suppress(DataError):  # It is raised once those examples are needed.
            self._fill_buffer(start + length - self._next_index)
        parts = [self._last_examples, *self._chunks]
        end = min(start + length, first + sum(map(len, parts)))
        start = max(first, min(start, end - length))
        checksums = []
        for part in parts:
            checksums += compute_checksums(
                self.spec, part[max(0, start - first) : max(0, end - first)]
            )
            first += len(part)
        return [
            [self._get_position(i) - self.origin, *row] for i, row in enumerate(checksums, start)
        ]

    def mark_position(self, position: int) -> None:
        """Records the examples at `position`, in case `rewind` has to read them again."""
        self._marked = self.compute_fingerprint(position)

    def rewind(self, position: int) -> bool:
        """Goes back. Returns False if the data then gives other examples than before."""
        index = self._get_local_index(position)
        if index < self._last_index:
            self._open_at(position)
            expected = [row for row in self._marked if row[0] >= position - self.origin]
            if not expected:  # The window began in an earlier process.
                return isinstance(self._data, Seekable) or not datasets.has_shuffle(self.dataset)
            return is_same_data(expected, self.compute_fingerprint(position), self.dataset)
        if index < self._next_index:
            kept_count = index - self._last_index
            self._chunks.insert(0, self._last_examples[kept_count:])
            self._last_examples = self._last_examples[:kept_count]
            self._next_index, self.is_exhausted = index, False
        return True


def open_reader(
    cluster: Cluster, source: Source, position: int, batch_size: int, origin: int = 0
) -> DatasetReader:
    """Opens `source` on all workers. Those that share a dataset must read it in one order."""
    reader = cluster.run_with_error_broadcast(
        lambda: DatasetReader(source, cluster, position, batch_size, origin)
    )
    if cluster.worker_count > 1 and not reader.is_sharded:
        chief, *others = cluster.all_gather_object(reader.compute_fingerprint(position))
        if not all(is_same_data(chief, other, reader.dataset) for other in others):
            raise InputError(
                "The workers read different examples from the dataset. Seed its shuffle and any "
                "other randomness, or give each worker its own with a function of `InputContext`."
            )
    return reader


def compute_digest(cluster: Cluster, reader: DatasetReader) -> tuple[float, ...]:
    """Reads to the end. Returns the example count and each leaf's checksum, in any order."""

    def sum_checksums() -> list[float]:
        digest = np.zeros(1 + len(reader.spec.leaf_specs))
        is_random = datasets.may_augment_randomly(reader.dataset, count_python=False)
        while len(examples := reader.read_chunk()):
            digest[0] += len(examples)
            if not is_random:
                digest[1:] += np.sum(compute_checksums(reader.spec, examples), 0)
        return digest.tolist()

    parts = cluster.all_gather_object(cluster.run_with_error_broadcast(sum_checksums))
    return tuple(np.sum(parts if reader.is_sharded else parts[:1], 0).tolist())
