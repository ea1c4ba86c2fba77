"""A replica's part of a plan's examples, and its transfer to the replica's device."""

from typing import NamedTuple

import tensorflow as tf

from tfga.compat.devices import place_on_host
from tfga.data.plan import RoundTable


class ReplicaInputs(NamedTuple):
    """A `RoundTable` has offsets into `rows` and `ids`, and `rows` has indices into `leaves`."""

    leaves: list[tf.Tensor]
    rows: tf.Tensor
    ids: tf.Tensor


def prefetch_inputs(inputs: ReplicaInputs, rounds: RoundTable) -> ReplicaInputs:
    """Copies the examples of the calling replica's `rounds` to its device, and no others.

    Leaves of int32 become int64. TensorFlow keeps int32 tensors in host memory between a GPU's
    ops, so each micro-batch would be transferred by itself, after waiting for the one before.
    """
    with place_on_host():
        offsets = tf.ragged.range(rounds.offsets, rounds.offsets + rounds.sizes).values
        leaves = [tf.gather(leaf, tf.gather(inputs.rows, offsets)) for leaf in inputs.leaves]
        leaves = [tf.cast(x, tf.int64) if x.dtype == tf.int32 else x for x in leaves]
        new_rows = tf.range(tf.size(offsets, tf.int64))
        rows = tf.scatter_nd(offsets[:, None], new_rows, tf.shape(inputs.rows))
    return tf.nest.map_structure(tf.identity, ReplicaInputs(leaves, rows, inputs.ids))
