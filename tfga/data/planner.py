"""Assigning examples to windows, micro-batches and replicas."""

import collections
import dataclasses
from collections.abc import Callable

from tfga.data.partitioning import MicroBatchPartitioner
from tfga.data.plan import BatchSegment, DataPosition, ExecutionPlan, SegmentSlice
from tfga.data.reader import DatasetReader
from tfga.data.segments import SegmentBounds, SegmentBuilder
from tfga.distribute.cluster import Cluster

_MAX_SEGMENT_COUNT = 64


class BatchPlanner:
    """Every worker gets the same number of rounds and updates, so that their collectives match.

    Args:
        get_batch_size: takes the update count.
        keeps_windows_whole: whether a window is one segment, however large it is.

    Attributes:
        position: as of the start of the first pending segment.
    """

    def __init__(
        self,
        reader: DatasetReader,
        cluster: Cluster,
        get_batch_size: Callable[[int], int],
        partitioner: MicroBatchPartitioner,
        position: DataPosition,
        keeps_windows_whole: bool = False,
    ) -> None:
        self._reader, self._cluster, self._partitioner = reader, cluster, partitioner
        self._get_batch_size, self._keeps_windows_whole = get_batch_size, keeps_windows_whole
        self._builder = SegmentBuilder(cluster, partitioner, reader.is_sharded)
        self.position = position
        self._segments: collections.deque[BatchSegment] = collections.deque()
        self._completed_steps = 0  # Of the first segment.
        self._examples = reader.spec.create_zero_batch(0)
        self._has_data_ended = False

    def create_plan(
        self, max_steps: int, max_updates: int, separates_update: bool = False
    ) -> ExecutionPlan | None:
        """The next steps, or None at the end of the data. Call `commit` once they have run.

        With `separates_update`, a plan has either rounds or an update.
        """
        while not self._segments and not self._has_data_ended:
            self._read_segments(max_updates)
        slices, first = [], self._completed_steps
        for segment in self._segments:
            end = min(segment.rounds.round_count, first + max_steps)
            max_steps -= end - first
            is_complete = segment.applies_update and end == segment.rounds.round_count
            applies = is_complete and max_steps > 0 and not (separates_update and end > first)
            slices.append(SegmentSlice(segment, first, end, applies))
            max_steps, max_updates, first = max_steps - 1, max_updates - 1, 0
            if separates_update or not (applies and max_steps and max_updates):
                break
        return ExecutionPlan(self._examples, slices) if slices else None

    def commit(self, plan: ExecutionPlan) -> None:
        for segment, _, end_round, applies_update in plan.slices:
            self._completed_steps = end_round + 1 if applies_update else end_round
            if self._completed_steps == segment.step_count:
                self._segments.popleft()
                self._completed_steps = 0
                self.position = _advance_position(self.position, segment)

    @property
    def is_inside_window(self) -> bool:
        return self._completed_steps > 0 or self.position.is_inside_window

    def gather_exact_position(self) -> DataPosition:
        """The position, with the examples of the current segment that any worker has completed."""
        if not self._completed_steps:
            return self.position
        segment = self._segments[0]
        rounds = segment.rounds.select_rounds(slice(self._completed_steps))
        spans = zip(rounds.offsets.flat, rounds.sizes.flat, strict=True)
        local_ids = [int(i) for offset, size in spans for i in segment.ids[offset : offset + size]]
        completed = {i for ids in self._cluster.all_gather_object(local_ids) for i in ids}
        completed.update(self.position.completed_examples)
        return dataclasses.replace(self.position, completed_examples=tuple(sorted(completed)))

    def _get_next_bounds(self, max_updates: int) -> list[SegmentBounds]:
        """As many whole windows as are read at a time, or a part of one."""
        update, start = self.position.update, self.position.next_example
        end = self.position.window_start + self._get_batch_size(update)
        round_size = self._partitioner.size * self._cluster.replica_count
        max_size = max(1, self._reader.chunk_size // round_size) * round_size
        if end - start > max_size and not self._keeps_windows_whole:
            if not self.position.is_inside_window:
                self._reader.mark_position(start)
            return [SegmentBounds(start, start + max_size, False)]
        bounds = [SegmentBounds(start, end, True)]
        while len(bounds) < min(
            max_updates, 1 if self._keeps_windows_whole else _MAX_SEGMENT_COUNT
        ):
            next_end = end + self._get_batch_size(update + len(bounds))
            if next_end - start > self._reader.get_contiguous_count():
                break
            bounds.append(SegmentBounds(end, next_end, True))
            end = next_end
        return bounds

    def _read_segments(self, max_updates: int) -> None:
        reader, all_bounds = self._reader, self._get_next_bounds(max_updates)
        self._examples = reader.read_until(all_bounds[-1].end)
        shapes = reader.spec.measure_shapes(self._examples)
        segments, first_row = [], 0
        for bounds in all_bounds:
            positions = reader.get_local_positions(bounds.start, bounds.end)
            positions = positions[: len(self._examples) - first_row]
            if not reader.is_sharded:
                bounds = bounds._replace(end=bounds.start + len(positions))
            segments.append(
                self._builder.create_segment(
                    bounds, positions, first_row, shapes, self.position.completed_examples
                )
            )
            first_row += len(positions)
        self._has_data_ended = reader.is_exhausted
        if reader.is_sharded:
            self._has_data_ended = self._builder.equalize_rounds(segments, reader.is_exhausted)
        segments[-1].applies_update |= self._has_data_ended
        has_examples = self.position.is_inside_window
        for segment in segments:
            has_examples = has_examples or segment.example_count > 0
            # A window with no examples makes no update. Other shards may still have later ones.
            if has_examples or not self._has_data_ended:
                segment.applies_update &= has_examples
                self._segments.append(segment)
            has_examples &= not segment.applies_update


def _advance_position(position: DataPosition, segment: BatchSegment) -> DataPosition:
    completed = tuple(index for index in position.completed_examples if index >= segment.end)
    if segment.applies_update:
        return DataPosition(position.update + 1, segment.end, segment.end, completed)
    is_empty = not segment.example_count and not position.is_inside_window
    window_start = segment.end if is_empty else position.window_start
    return DataPosition(position.update, window_start, segment.end, completed)
