"""Dividing the examples of one segment among micro-batches and this worker's replicas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfga.data.examples import Shapes
from tfga.data.partitioning import MicroBatchPartitioner
from tfga.data.plan import BatchSegment, RoundTable
from tfga.distribute.cluster import Cluster


class SegmentBounds(NamedTuple):
    start: int
    end: int
    applies_update: bool


class SegmentBuilder:
    """With `is_sharded`, each worker has its own examples. Otherwise all have every example."""

    def __init__(
        self, cluster: Cluster, partitioner: MicroBatchPartitioner, is_sharded: bool
    ) -> None:
        self._cluster, self._partitioner, self._is_sharded = cluster, partitioner, is_sharded

    def create_segment(
        self,
        bounds: SegmentBounds,
        positions: range,
        first_row: int,
        shapes: Shapes | None,
        completed_examples: Sequence[int] = (),
    ) -> BatchSegment:
        """For the examples from `first_row` on, whose `positions` in the run this worker has."""
        partitioner, cluster = self._partitioner, self._cluster
        ids = np.arange(positions.start, positions.stop, positions.step)
        rows = np.arange(first_row, first_row + len(positions))
        max_length = shapes.lengths[rows].max(initial=0) if shapes and shapes.has_one_length else 0
        if completed_examples:
            is_pending = ~np.isin(ids, completed_examples)
            ids, rows = ids[is_pending], rows[is_pending]
        lengths = groups = None
        if shapes:
            groups = partitioner.find_groups(shapes.axis_sizes[rows])
            order = partitioner.get_order(shapes.lengths[rows], groups)
            ids, rows = ids[order], rows[order]
            lengths, groups = shapes.lengths[rows], None if groups is None else groups[order]
        # A shard's examples are divided among this worker's replicas, and others among all.
        replica_count, first_replica = cluster.local_replica_count, 0
        if not self._is_sharded:
            first_replica = cluster.worker_index * cluster.local_replica_count
            replica_count = cluster.replica_count
        sizes = partitioner.get_sizes(len(rows), lengths, replica_count, groups)
        offsets = sizes.cumsum().reshape(sizes.shape) - sizes
        columns = offsets, sizes, partitioner.get_xla_lengths(sizes, lengths, max_length)
        local = slice(first_replica, first_replica + cluster.local_replica_count)
        rounds = RoundTable(*(column[:, local] for column in columns))
        return BatchSegment(*bounds, rows, ids, rounds, len(positions))

    def equalize_rounds(self, segments: list[BatchSegment], is_exhausted: bool = False) -> bool:
        """Gives workers with less data empty rounds. Returns whether all shards are exhausted."""
        local = (
            is_exhausted,
            [segment.rounds.round_count for segment in segments],
            [segment.example_count for segment in segments],
        )
        are_exhausted, round_counts, example_counts = zip(
            *self._cluster.all_gather_object(local), strict=True
        )
        for index, segment in enumerate(segments):
            segment.rounds = segment.rounds.pad_rounds(
                max(counts[index] for counts in round_counts)
            )
            segment.example_count = sum(counts[index] for counts in example_counts)
        return all(are_exhausted)
