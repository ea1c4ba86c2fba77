"""Checking indices under XLA, which clamps or ignores one that a CPU's kernels would reject."""

from collections.abc import Iterator

import tensorflow as tf

from tfga.compat.graph_properties import GATHER_ND_OPS
from tfga.compat.graphs import is_in_backward_pass

_TENSOR_SCATTER = tuple(f"TensorScatter{name}" for name in ("Add", "Max", "Min", "Sub", "Update"))
_SEGMENT = tuple(f"UnsortedSegment{name}" for name in ("Max", "Min", "Prod", "Sum"))


def collect_index_checks() -> dict[str, tf.Tensor]:
    failures = {}
    for op in tf.compat.v1.get_default_graph().get_operations():
        # The backward pass uses no index that the forward pass has not.
        for indices, minimum, size in () if is_in_backward_pass(op) else _get_index_ranges(op):
            indices = tf.cast(indices, tf.int64)
            message = (
                f"An index is out of range in op `{op.name}`. Check the token IDs against "
                "`Embedding.input_dim`, and the labels against the number of logits."
            )
            failures[message] = tf.reduce_any((indices < minimum) | (indices >= size))
    return failures


def _get_index_ranges(op: tf.Operation) -> Iterator[tuple[tf.Tensor, int, tf.Tensor]]:
    """The op's indices, with the minimum and the exclusive maximum that its CPU kernel accepts."""

    def get_shape() -> tf.Tensor:
        if op.inputs[0].dtype == tf.resource:
            return tf.raw_ops.VariableShape(input=op.inputs[0], out_type=tf.int64)
        return tf.shape(op.inputs[0], tf.int64)

    if op.type == "GatherV2":
        yield op.inputs[1], 0, get_shape()[op.inputs[2]]
    elif op.type == "ResourceGather":
        yield op.inputs[1], 0, get_shape()[op.get_attr("batch_dims")]
    elif op.type == "SparseSoftmaxCrossEntropyWithLogits":
        yield op.inputs[1], 0, get_shape()[-1]
    elif op.type in (*GATHER_ND_OPS, *_TENSOR_SCATTER):
        yield op.inputs[1], 0, get_shape()[: tf.shape(op.inputs[1])[-1]]
    elif op.type == "ScatterNd":
        yield op.inputs[0], 0, tf.cast(op.inputs[2], tf.int64)[: tf.shape(op.inputs[0])[-1]]
    elif op.type in _SEGMENT:  # A negative segment ID drops its row, by definition.
        yield op.inputs[1], tf.int64.min, tf.cast(op.inputs[2], tf.int64)
