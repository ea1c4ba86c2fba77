"""`Corpus`: examples by index, split into those to train on and those to validate on."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.errors import InputError
from tfga.tasks.record_cache import load_records
from tfga.tasks.records import RecordEncoder, Records

DEFAULT_CORPUS_NAME = "The Python documentation"
Fetch = Callable[[tf.data.Dataset], tf.data.Dataset]  # From indices to their examples.
log = logging.getLogger("tfga")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """`train` and `held_out` are indices for `fetch`.

    Attributes:
        labels: a classifier's, in the order of its outputs.
        prediction: what `tfga.predict` needs besides the model, as JSON values.
    """

    fetch: Fetch
    train: np.ndarray
    held_out: np.ndarray
    labels: tuple[str, ...] = ()
    prediction: dict[str, Any] | None = None


def get_prediction_settings(corpus: Corpus) -> dict[str, Any] | None:
    return corpus.prediction


def load_corpus(
    encoder: RecordEncoder,
    create_example: Callable[[tf.Tensor], Any],
    path: str | None,
    validation_path: str | None,
    held_out: float,
    split_by: str = "content",
) -> Corpus:
    """Encodes the files. `create_example` takes a record, as int32.

    Args:
        held_out: without `validation_path`, about this fraction of the records is held out.
        split_by: with "content", a record's hash decides, so other rows do not matter and
            duplicates are in the same split. With "index", its row number decides.
    """
    if not 0 < held_out < 1:
        raise InputError(f"held_out must lie between 0 and 1, not {held_out}.")
    if split_by not in ("content", "index"):
        raise InputError(f"split_by must be 'content' or 'index', not {split_by!r}.")
    name, record_files = path or DEFAULT_CORPUS_NAME, [_load_and_report(encoder, path)]
    if validation_path is None:
        train, validation = _split_records(record_files[0], name, held_out, split_by)
        source = "held out"
    else:
        record_files.append(_load_and_report(encoder, validation_path))
        train, validation = np.split(np.arange(sum(map(len, record_files))), [len(record_files[0])])
        source = f"to validate on from {validation_path}"
    log.info("%s: %d examples to train on, %d %s.", name, len(train), len(validation), source)
    return Corpus(_create_fetch(record_files, encoder.dtype, create_example), train, validation)


def _load_and_report(encoder: RecordEncoder, path: str | None) -> Records:
    records = load_records(encoder, path)
    for line in records.log_lines:
        log.info("%s", line)
    if not records:
        raise InputError(" ".join([f"{path} has 0 examples.", *records.log_lines]))
    return records


def _split_records(
    records: Records, name: str, fraction: float, split_by: str
) -> tuple[np.ndarray, np.ndarray]:
    example_count = len(records)
    if example_count < 2:
        raise InputError(f"{name} has 1 example. It needs one to train on and one to hold out.")
    if split_by == "content":
        order = np.argsort(records.hashes, kind="stable")
        held_out_count = int(np.sum(records.hashes < fraction * 2**32))
    else:
        order = np.random.RandomState(0).permutation(example_count)
        held_out_count = round(example_count * fraction)
    held_out_count = min(max(1, held_out_count), example_count - 1)
    return order[held_out_count:], np.sort(order[:held_out_count])


def _create_fetch(
    record_files: list[Records], dtype: type, create_example: Callable[[tf.Tensor], Any]
) -> Fetch:
    """The indices of the second file, if any, follow those of the first."""
    first, last = record_files[0], record_files[-1]

    def read_records(indices: np.ndarray) -> np.ndarray:
        records = [
            first.read_record(index) if index < len(first) else last.read_record(index - len(first))
            for index in indices
        ]
        return np.array(records, object)

    def read_batch(indices: tf.Tensor) -> tf.Tensor:
        # Without a state, it is not taken for random augmentation when a run compares its data.
        records = tf.numpy_function(read_records, [indices], tf.string, stateful=False)
        return tf.ensure_shape(records, [None])

    def decode_record(raw: tf.Tensor) -> Any:
        return create_example(tf.cast(tf.io.decode_raw(raw, tf.as_dtype(dtype)), tf.int32))

    return lambda indices: indices.batch(256).map(read_batch).unbatch().map(decode_record)
