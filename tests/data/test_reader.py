"""`DatasetReader`, compared with a Python list."""

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import create_failing_dataset, create_reader, create_sequences, get_values
from tfga.data.reader import Seekable
from tfga.errors import InputError, InvalidDataError

OPERATIONS = st.tuples(st.sampled_from(["read_until", "seek", "rewind"]), st.integers(0, 100))


@pytest.mark.parametrize("is_seekable", [False, True])
@settings(max_examples=8)
@given(st.integers(0, 250), st.integers(0, 30), st.lists(OPERATIONS, min_size=4, max_size=8))
def test_seek_rewind_and_read_until_agree_with_a_list(is_seekable, count, position, operations):
    expected, position = list(range(count)), min(position, count)
    seekable = Seekable(lambda start: tf.data.Dataset.range(start, count))
    reader = create_reader(seekable if is_seekable else seekable.open(0), position)
    for operation, distance in operations:
        if operation == "read_until":
            end = position + distance
            assert get_values(reader.read_until(end)) == expected[position:end]
            position = min(end, count)
        elif operation == "seek":
            position = min(position + distance, count)
            reader.seek(position)
        else:
            position = max(0, position - distance)
            assert reader.rewind(position)
    assert get_values(reader.read_until(count + 1)) == expected[position:]
    assert reader.is_exhausted


@settings(max_examples=4)
@given(st.integers(64, 299))
def test_a_read_error_is_raised_only_once_its_chunk_is_needed(error_position):
    reader = create_reader(create_failing_dataset(error_position))
    chunk_start = error_position - error_position % reader.chunk_size
    assert reader.compute_fingerprint(chunk_start)  # It reads ahead into the failing chunk.
    assert get_values(reader.read_until(chunk_start)) == list(range(chunk_start))
    for _ in range(2):  # A retry must not skip the failing chunk.
        with pytest.raises(InvalidDataError, match=r"Cannot read the dataset.*invalid"):
            reader.read_until(error_position + 1)


def test_seek_opens_a_seekable_dataset_at_the_target_position():
    starts = []
    reader = create_reader(
        Seekable(lambda start: starts.append(start) or tf.data.Dataset.range(start, 10**9))
    )
    reader.seek(10**8)
    assert get_values(reader.read_until(10**8 + 2)) == [10**8, 10**8 + 1]
    assert starts == [0, 10**8]


@pytest.mark.parametrize("offset", [0, 1000])
def test_rewind_reports_whether_the_marked_examples_changed(offset):
    offsets = iter([0, offset])
    reader = create_reader(
        Seekable(lambda start: tf.data.Dataset.range(start + next(offsets), 2000))
    )
    reader.mark_position(0)
    reader.read_until(100)
    reader.read_until(200)
    assert reader.rewind(0) == (offset == 0)


def test_positions_are_relative_to_the_origin():
    reader = create_reader(tf.data.Dataset.range(10), position=103, origin=100)
    assert reader.end == 110
    assert get_values(reader.read_until(106)) == [3, 4, 5]
    reader.move_origin(200)
    assert reader.end == 210
    assert get_values(reader.read_until(208)) == [6, 7]


def test_chunks_of_different_lengths_are_padded_and_keep_their_shapes():
    lengths = [1] * 64 + [3, 2]
    reader = create_reader(create_sequences(lengths))
    examples = reader.read_until(len(lengths))
    assert get_values(examples)[-3:] == [[63, 0, 0], [64, 64, 64], [65, 65, 0]]
    assert reader.spec.measure_shapes(examples).lengths.tolist() == lengths


def test_a_source_that_is_not_a_dataset_is_rejected():
    with pytest.raises(InputError, match=r"Expected a `tf\.data\.Dataset`.*list"):
        create_reader([1, 2])
