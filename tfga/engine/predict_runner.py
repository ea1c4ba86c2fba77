"""A function's outputs for every example, in their order and on every worker."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.data.examples import ExampleBatch, ExampleSpec
from tfga.data.partitioning import ceil_divide
from tfga.distribute.cluster import Cluster
from tfga.engine.predict_loop import concatenate_outputs
from tfga.errors import InputError, RunError


class PredictRunner:
    """Every worker must have the same examples, and each gets all outputs.

    Args:
        run_rounds: a `PredictLoop`, or a function that selects one.
    """

    def __init__(
        self,
        cluster: Cluster,
        spec: ExampleSpec,
        run_rounds: Callable[[ExampleBatch, np.ndarray, int], Any],
    ) -> None:
        self._cluster, self.spec, self._run_rounds = cluster, spec, run_rounds

    def predict_rows(
        self, examples: ExampleBatch, rows: np.ndarray, size: int, may_retry: bool
    ) -> tuple[Any, int]:
        """The outputs for rows of equal shapes, and the micro-batch size that gave them.

        Args:
            may_retry: whether to halve `size` when the device runs out of memory.
        """
        cluster = self._cluster
        # Some rows run twice, since many layers fail on a replica that has none.
        share = ceil_divide(len(rows), cluster.replica_count)
        table = np.resize(rows, (cluster.replica_count, share)).astype(np.int32)
        while True:
            by_replica: Any = None
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                by_replica = self._run_rounds(examples, table, size)
            if not cluster.is_true_on_any(by_replica is None):
                break
            if not may_retry or min(size, share) == 1:
                raise RunError("Out of memory. Lower micro_batch_size.")
            size = min(size, share) // 2
        outputs = self._gather_outputs(by_replica)
        return tf.nest.map_structure(lambda x: _take_rows(x, len(rows), table.size), outputs), size

    def _gather_outputs(self, by_replica: Sequence[Any]) -> Any:
        strategy = self._cluster.strategy
        if self._cluster.worker_count == 1:
            return concatenate_outputs(by_replica)
        distributed = strategy.experimental_distribute_values_from_function(
            lambda context: by_replica[context.replica_id_in_sync_group % len(by_replica)]
        )
        return strategy.gather(distributed, axis=0)


def _take_rows(value: Any, example_count: int, run_count: int) -> Any:
    """Drops the outputs of the rows that ran twice. An example may have several."""
    if value is None:
        return None
    if not value.shape.rank or value.shape[0] % run_count:
        raise InputError(f"An output of shape {value.shape} has no rows for {run_count} examples.")
    count = value.shape[0] // run_count * example_count
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.slice(value, [0] * value.shape.rank, [count, *value.shape[1:]])
    return value if value.shape[0] == count else value[:count]
