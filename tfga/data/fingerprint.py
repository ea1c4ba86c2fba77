"""Telling whether two reads of a dataset gave the same examples."""

import zlib

import numpy as np
import tensorflow as tf

from tfga.compat import datasets
from tfga.data.examples import ExampleBatch, ExampleSpec

# A row per example: its index in the dataset, then a checksum of each leaf.
Fingerprint = list[list[float]]

FINGERPRINT_LENGTH = 32
_CHECKSUM_TOLERANCE = 1e-6  # Another processor may round a float differently.


def compute_checksums(spec: ExampleSpec, examples: ExampleBatch) -> list[list[float]]:
    """For each example, a checksum of each leaf without its padding."""
    shapes = dict(
        zip(spec.padded_leaves, (shape.numpy() for shape in examples.shapes), strict=True)
    )
    columns = []
    for index, leaf in enumerate(examples.leaves):
        rows = list(leaf.numpy())
        if index in shapes:
            rows = [row[tuple(map(slice, x))] for row, x in zip(rows, shapes[index], strict=True)]
        columns.append(
            [
                _compute_checksum(
                    np.asarray(row, object if leaf.dtype == tf.string else None), leaf.dtype
                )
                for row in rows
            ]
        )
    return [list(row) for row in zip(*columns, strict=True)]


def _compute_checksum(value: np.ndarray, dtype: tf.DType) -> float:
    if dtype.is_floating:
        flat = np.nan_to_num(value.astype(np.float64).ravel(), posinf=0, neginf=0)
        # Unequal weights, so that a permutation of the entries changes the sum.
        return float(flat @ (1 + np.arange(1, flat.size + 1) * 4861 % 7919 / 7919))
    return float(zlib.crc32(b"\0".join(value.flat) if dtype == tf.string else value.tobytes()))


def is_same_data(expected: Fingerprint, actual: Fingerprint, dataset: tf.data.Dataset) -> bool:
    """Whether `actual`, read from `dataset`, has the examples of `expected` in their order.

    A few may differ, as after a bad row was corrected. Where the dataset augments at random, it is
    enough that a leaf which tells examples apart, such as the label, is the same.
    """
    actual_rows = {row[0]: row for row in actual}
    pairs = [(row[1:], actual_rows[row[0]][1:]) for row in expected if row[0] in actual_rows]
    if not pairs or len(expected[0]) != len(actual[0]):
        return not expected
    left, right = np.array(pairs).transpose(1, 0, 2)
    differs = ~np.isclose(left[:, None], right[None], rtol=_CHECKSUM_TOLERANCE, atol=0)
    shuffled_mismatch_rate = differs.mean((0, 1))
    is_same = differs.diagonal().mean(-1) <= shuffled_mismatch_rate / 4
    if is_same.all() or not datasets.may_augment_randomly(dataset):
        return bool(is_same.all())
    if (is_same & (shuffled_mismatch_rate > 0.1)).any():
        return True
    # Constant leaves, such as the labels of sorted data, show nothing about the order.
    return is_same.any() and (~is_same).sum() == 1 and not datasets.may_reorder_randomly(dataset)
