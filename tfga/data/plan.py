"""Where a run stands in its data, and what one call of the compiled loop does."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tfga.data.examples import ExampleBatch


@dataclasses.dataclass(frozen=True)
class DataPosition:
    """It counts examples, so it means the same on any cluster.

    Attributes:
        update: the number of completed windows.
        window_start: the position of the current window's first example.
        next_example: all examples before this one are accumulated.
        completed_examples: later ones that are too, because sorting by length took them early.
    """

    update: int = 0
    window_start: int = 0
    next_example: int = 0
    completed_examples: tuple[int, ...] = ()

    @property
    def is_inside_window(self) -> bool:
        return self.next_example > self.window_start or bool(self.completed_examples)

    def restart_window(self) -> "DataPosition":
        return DataPosition(self.update, self.window_start, self.window_start)


class RoundTable(NamedTuple):
    """Micro-batches by round and local replica. A round is one micro-batch on each replica.

    Attributes:
        offsets: where each starts in its segment's rows.
        xla_lengths: the length that XLA takes each at, 1 for a fixed shape, or 0 if it may not.
    """

    offsets: np.ndarray
    sizes: np.ndarray
    xla_lengths: np.ndarray

    @property
    def round_count(self) -> int:
        return len(self.sizes)

    def select_rounds(self, rounds: slice | np.ndarray) -> "RoundTable":
        return RoundTable(*(column[rounds] for column in self))

    def pad_rounds(self, round_count: int) -> "RoundTable":
        padding = [(0, round_count - self.round_count), (0, 0)]
        return RoundTable(*(np.pad(column, padding) for column in self))


@dataclasses.dataclass
class BatchSegment:
    """Examples that are sorted together: a window, or as much of one as is read at a time.

    Attributes:
        rows: each local example's row in the plan's `ExampleBatch`, in running order.
        ids: its position in the run.
        example_count: the examples on all workers.
    """

    start: int
    end: int
    applies_update: bool
    rows: np.ndarray
    ids: np.ndarray
    rounds: RoundTable
    example_count: int

    @property
    def step_count(self) -> int:
        """A step is a round or an update."""
        return self.rounds.round_count + self.applies_update


class SegmentSlice(NamedTuple):
    """Some rounds of a segment, and perhaps its update."""

    segment: BatchSegment
    first_round: int
    end_round: int
    applies_update: bool

    @property
    def round_count(self) -> int:
        return self.end_round - self.first_round


class ExecutionPlan(NamedTuple):
    examples: "ExampleBatch"
    slices: list[SegmentSlice]

    @property
    def step_count(self) -> int:
        return sum(part.round_count + part.applies_update for part in self.slices)

    def estimate_example_count(self) -> float:
        """On all workers."""
        return sum(
            part.segment.example_count * part.round_count / (part.segment.rounds.round_count or 1)
            for part in self.slices
        )


def split_plan(plan: ExecutionPlan, max_round_count: int) -> list[ExecutionPlan]:
    """The same steps, in plans of at most `max_round_count` rounds."""
    plans, free_count = [ExecutionPlan(plan.examples, [])], max_round_count
    for part in plan.slices:
        while part.round_count > free_count:
            end = part.first_round + free_count
            if free_count:
                plans[-1].slices.append(part._replace(end_round=end, applies_update=False))
            plans.append(ExecutionPlan(plan.examples, []))
            part, free_count = part._replace(first_round=end), max_round_count
        plans[-1].slices.append(part)
        free_count -= part.round_count
    return plans


def create_complete_plan(
    examples: "ExampleBatch", segments: Sequence[BatchSegment]
) -> ExecutionPlan:
    """Runs all rounds of each segment, and its update if it has one."""
    slices = [SegmentSlice(x, 0, x.rounds.round_count, x.applies_update) for x in segments]
    return ExecutionPlan(examples, slices)


def create_trial_plan(
    examples: "ExampleBatch",
    micro_batches: Sequence[Sequence[int]],
    ids: np.ndarray,
    replica_count: int,
    xla_length: int = 0,
) -> ExecutionPlan:
    """Runs each list of rows as a micro-batch on every local replica, with no update."""
    sizes = np.array([len(rows) for rows in micro_batches])
    columns = sizes.cumsum() - sizes, sizes, np.full_like(sizes, xla_length)
    rounds = RoundTable(*(np.repeat(column[:, None], replica_count, 1) for column in columns))
    segment = BatchSegment(0, len(ids), False, np.concatenate(micro_batches), ids, rounds, len(ids))
    return ExecutionPlan(examples, [SegmentSlice(segment, 0, len(sizes), False)])
