"""`MicroBatchPartitioner`: micro-batch sizes, example order and XLA lengths."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tfga.data.partitioning import MicroBatchPartitioner

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=30).map(np.array)


def test_lengths_round_up_but_never_past_the_longest_or_the_token_limit():
    lengths, sizes = np.array([100, 90, 70, 65, 33, 20, 3, 0, 0]), np.array([[2]] * 4 + [[1]])

    def get_xla_lengths(lengths, max_length, **options):
        partitioner = MicroBatchPartitioner(2, **options)
        return partitioner.get_xla_lengths(sizes, lengths, max_length).ravel().tolist()

    assert get_xla_lengths(lengths, 100) == [0, 80, 48, 16, 0]
    assert get_xla_lengths(4 * lengths, 500) == [448, 320, 160, 16, 0]
    assert get_xla_lengths(lengths, 100, max_tokens=150) == [0, 0, 48, 16, 0]


@settings(max_examples=50)
@given(st.integers(0, 100), st.integers(1, 9), st.integers(1, 4))
def test_fixed_shapes_fill_every_round_and_balance_the_last(count, size, replica_count):
    sizes = MicroBatchPartitioner(size).get_sizes(count, None, replica_count)
    assert sizes.sum() == count
    assert (sizes[:-1] == size).all()
    assert (sizes <= size).all()
    assert (np.ptp(sizes, axis=1) <= 1).all()


@settings(max_examples=50)
@given(LENGTHS, st.integers(1, 9), st.integers(1, 100), st.integers(1, 3))
def test_only_a_single_example_may_exceed_max_tokens(lengths, size, max_tokens, replica_count):
    sizes = MicroBatchPartitioner(size, max_tokens).get_sizes(len(lengths), lengths, replica_count)
    assert sizes.sum() == len(lengths)
    assert sizes.max() <= size
    for micro_batch in np.split(lengths, sizes.cumsum()):
        assert len(micro_batch) <= 1 or len(micro_batch) * micro_batch.max() <= max_tokens


@settings(max_examples=50)
@given(LENGTHS, st.integers(1, 9), st.integers(1, 100), st.integers(1, 3))
def test_the_remaining_rounds_depend_only_on_the_remaining_examples(
    lengths, size, max_tokens, replica_count
):
    partitioner = MicroBatchPartitioner(size, max_tokens)
    sizes = partitioner.get_sizes(len(lengths), lengths, replica_count)
    remaining = lengths[sizes[0].sum() :]
    remaining_sizes = partitioner.get_sizes(len(remaining), remaining, replica_count)
    assert remaining_sizes.tolist() == sizes[1:].tolist()


def test_sizes_shrink_quadratically_past_max_safe_length():
    partitioner = MicroBatchPartitioner(8, max_safe_length=10)
    sizes = partitioner.get_sizes(10, np.array([20] * 2 + [10] * 8), 1)
    assert sizes.ravel().tolist() == [2, 8]


def test_sorting_is_stable_and_descending_by_length():
    partitioner = MicroBatchPartitioner(2, sorts_by_length=True)
    assert partitioner.get_order(np.array([1, 3, 2, 3]), None).tolist() == [1, 3, 2, 0]


def test_only_unpadded_axes_determine_the_groups():
    partitioner = MicroBatchPartitioner(2, unpadded_axes=(1,))
    assert partitioner.find_groups(np.array([[1, 5], [2, 5]])) is None
    first, second, third = partitioner.find_groups(np.array([[1, 5], [2, 5], [1, 6]]))
    assert first == second != third
