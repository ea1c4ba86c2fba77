"""`BatchPlanner`, with its plans recorded instead of executed."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.data.helpers import CLUSTER, create_failing_dataset, create_reader, create_sequences
from tfga.data.partitioning import MicroBatchPartitioner
from tfga.data.plan import DataPosition
from tfga.data.planner import BatchPlanner
from tfga.errors import InvalidDataError

UPDATE = "update"
START = DataPosition()


def create_planner(dataset, batch_size, partitioner, position=START, **options):
    get_batch_size = batch_size if callable(batch_size) else lambda _: batch_size
    reader = create_reader(dataset, position.next_example)
    return BatchPlanner(reader, CLUSTER, get_batch_size, partitioner, position, **options)


def list_steps(plan):
    """Each step is `UPDATE` or the positions of a micro-batch's examples."""
    steps, values = [], plan.examples.leaves[0].numpy()
    for segment, first_round, end_round, applies_update in plan.slices:
        rounds = segment.rounds.select_rounds(slice(first_round, end_round))
        for offset, size in zip(rounds.offsets.flat, rounds.sizes.flat, strict=True):
            positions = segment.ids[offset : offset + size].tolist()
            rows = segment.rows[offset : offset + size]
            assert values[rows].reshape(size, -1)[:, 0].tolist() == positions
            steps.append(positions)
        steps += [UPDATE] * applies_update
    return steps


def run_planner(planner, max_steps=1000, max_updates=1000, separates_update=False):
    """Returns all remaining steps, and checks each plan against the limits."""
    steps = []
    while plan := planner.create_plan(max_steps, max_updates, separates_update):
        plan_steps = list_steps(plan)
        assert len(plan_steps) == plan.step_count <= max_steps
        assert plan_steps.count(UPDATE) <= max_updates
        if separates_update and UPDATE in plan_steps:
            assert plan_steps == [UPDATE]
        steps += plan_steps
        planner.commit(plan)
    return steps


def group_by_window(steps):
    """The sorted positions that each update applies."""
    windows = [[]]
    for step in steps:
        if step == UPDATE:
            windows.append([])
        else:
            windows[-1] += step
    assert not windows.pop(), "Some examples follow the last update."
    return [sorted(window) for window in windows]


@pytest.mark.parametrize("max_updates", [1, 5])
@pytest.mark.parametrize("separates_update", [False, True])
@settings(max_examples=7)
@given(
    count=st.integers(0, 200),
    batch_size=st.integers(1, 150),
    micro_batch_size=st.integers(1, 80),
    max_steps=st.integers(1, 20),
)
# The data ends inside a window, at the end of a chunk.
@example(count=128, batch_size=150, micro_batch_size=8, max_steps=3)
def test_every_example_is_planned_once_in_its_window(
    count, batch_size, micro_batch_size, max_steps, max_updates, separates_update
):
    partitioner = MicroBatchPartitioner(micro_batch_size)
    planner = create_planner(tf.data.Dataset.range(count), batch_size, partitioner)
    steps = run_planner(planner, max_steps, max_updates, separates_update)
    expected = [list(range(count))[start:][:batch_size] for start in range(0, count, batch_size)]
    assert group_by_window(steps) == expected
    assert all(len(step) <= micro_batch_size for step in steps if step != UPDATE)
    assert planner.position == DataPosition(len(expected), count, count)


@settings(max_examples=6)
@given(st.integers(10, 100), st.integers(1, 7), st.booleans(), st.data())
def test_a_planner_resumed_inside_a_window_plans_exactly_the_remaining_examples(
    batch_size, micro_batch_size, sorts_by_length, data
):
    dataset = create_sequences(np.random.default_rng(batch_size).integers(1, 9, 110))
    partitioner = MicroBatchPartitioner(micro_batch_size, sorts_by_length=sorts_by_length)
    planner, steps, positions = create_planner(dataset, batch_size, partitioner), [], {}
    while plan := planner.create_plan(1, 1):
        steps += list_steps(plan)
        planner.commit(plan)
        if planner.is_inside_window:
            positions[len(steps)] = planner.gather_exact_position()
    step_count = data.draw(st.sampled_from(list(positions)))
    resumed = run_planner(create_planner(dataset, batch_size, partitioner, positions[step_count]))
    assert group_by_window(steps[:step_count] + resumed) == group_by_window(steps)
    assert resumed == steps[step_count:]


def test_a_window_resumes_with_another_micro_batch_size():
    dataset = create_sequences([1, 5, 2, 4, 3, 1])
    planner = create_planner(dataset, 5, MicroBatchPartitioner(2, sorts_by_length=True))
    planner.commit(planner.create_plan(1, 1))
    position = planner.gather_exact_position()
    assert position == DataPosition(completed_examples=(1, 3))
    resumed = create_planner(dataset, 5, MicroBatchPartitioner(3), position)
    assert run_planner(resumed) == [[0, 2, 4], UPDATE, [5], UPDATE]


@settings(max_examples=8)
@given(st.lists(st.integers(1, 4), min_size=12, max_size=80), st.integers(2, 6), st.booleans())
def test_examples_that_differ_along_unpadded_axes_never_share_a_micro_batch(
    lengths, micro_batch_size, sorts_by_length
):
    partitioner = MicroBatchPartitioner(
        micro_batch_size, sorts_by_length=sorts_by_length, unpadded_axes=(0,)
    )
    steps = run_planner(create_planner(create_sequences(lengths), 20, partitioner))
    micro_batches = [step for step in steps if step != UPDATE]
    assert all(len({lengths[index] for index in step}) == 1 for step in micro_batches)
    use_counts = collections.Counter(index for step in micro_batches for index in step)
    assert use_counts == dict.fromkeys(range(len(lengths)), 1)


def test_the_batch_size_follows_the_update_count():
    planner = create_planner(
        tf.data.Dataset.range(8), lambda update: update + 1, MicroBatchPartitioner(2)
    )
    assert group_by_window(run_planner(planner)) == [[0], [1, 2], [3, 4, 5], [6, 7]]


def test_a_plan_repeats_until_it_is_committed():
    planner = create_planner(tf.data.Dataset.range(8), 4, MicroBatchPartitioner(2))
    for _ in range(2):
        assert list_steps(planner.create_plan(4, 2)) == [[0, 1], [2, 3], UPDATE, [4, 5]]
    assert planner.gather_exact_position() == START


@pytest.mark.parametrize(("keeps_windows_whole", "expected_end"), [(False, 64), (True, 150)])
def test_a_window_larger_than_a_chunk_is_split_unless_kept_whole(keeps_windows_whole, expected_end):
    dataset, partitioner = tf.data.Dataset.range(200), MicroBatchPartitioner(8)
    planner = create_planner(dataset, 150, partitioner, keeps_windows_whole=keeps_windows_whole)
    (segment_slice,) = planner.create_plan(1000, 1000).slices
    assert segment_slice.segment.end == expected_end
    assert segment_slice.applies_update == keeps_windows_whole


def test_the_windows_before_a_failing_chunk_are_planned_before_the_read_error():
    planner = create_planner(create_failing_dataset(150), 8, MicroBatchPartitioner(4))
    with pytest.raises(InvalidDataError):
        run_planner(planner)
    assert planner.position == DataPosition(16, 128, 128)
