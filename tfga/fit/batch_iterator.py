"""Reading ahead in Keras's input, without passing the end of an epoch."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfga.compat.variables import get_byte_count
from tfga.data.batches import Batch, create_batch
from tfga.distribute.cluster import Cluster

# What is read at a time: enough to pay for a call into TensorFlow.
MAX_READ_EXAMPLES, _MAX_READ_BYTES = 4096, 8 << 20

Step = list[Batch]  # A batch, whole or as the parts of this worker's replicas.


class BatchIterator:
    """Stands in for the iterator of a call of `fit`, `evaluate` or `predict`.

    Attributes:
        is_distributed: whether the user has divided the batches among the replicas.
        element_spec: that of the dataset, if it is known.
        ahead_count: the batches that have run, but that Keras has not asked for yet.
    """

    def __init__(
        self,
        cluster: Cluster,
        iterator: Iterator[Any],
        steps_per_epoch: int | None = None,
        batch_count: int | None = None,
    ) -> None:
        self._cluster, self._iterator = cluster, iterator
        self._steps_per_epoch, self._batch_count = steps_per_epoch, batch_count
        self.is_distributed = isinstance(iterator, tf.distribute.DistributedIterator)
        self.element_spec = None if self.is_distributed else getattr(iterator, "element_spec", None)
        self._read_count = self.ahead_count = 0
        self._has_ended = False

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        self._read_count += 1
        return next(self._iterator)

    def read_steps(self, min_count: int, max_count: int) -> list[Step]:
        """Fewer than `min_count` only at the end of the data."""
        limit = (self._batch_count or math.inf) - self._read_count
        if self._steps_per_epoch:
            limit = min(limit, self._steps_per_epoch - self._read_count % self._steps_per_epoch)
        # The parts differ in size between workers, which must all read the same number.
        limit = min(limit, min_count if self.is_distributed else max(min_count, max_count))
        steps: list[Step] = []
        example_count = byte_count = 0
        while len(steps) < limit and not self._has_ended:
            is_full = example_count >= MAX_READ_EXAMPLES or byte_count >= _MAX_READ_BYTES
            if is_full and len(steps) >= min_count:
                break
            data = next(self, None)
            self._has_ended = data is None
            if not self._has_ended:
                steps.append([create_batch(part) for part in self._list_parts(data)])
                example_count += steps[-1][0].size or 0
                byte_count += sum(map(get_byte_count, steps[-1][0].leaves))
        return steps

    def _list_parts(self, data: Any) -> Any:
        if self.is_distributed:
            return self._cluster.strategy.experimental_local_results(data)
        return [data]
