"""The gradient of a tied embedding table without XLA: a sum of dense and sparse terms.

TensorFlow first converts each sparse term to a dense tensor of the table's size.
"""

import tensorflow as tf

from tfga.compat import graphs

_MIN_ELEMENT_COUNT = 1 << 18  # For a smaller sum, the scatter's cost per row may exceed the gain.


def rewrite_sum(op: tf.Operation) -> tf.Tensor | None:
    """The replacement for an `AddN` op, or None to keep it."""
    dense_terms = [term for term in op.inputs if not _is_converted_for(term.op, op)]
    is_large = (op.outputs[0].shape.num_elements() or 0) >= _MIN_ELEMENT_COUNT
    if not is_large or len(dense_terms) in (0, len(op.inputs)):
        return None
    total = tf.add_n(dense_terms)
    for term in op.inputs:
        if _is_converted_for(term.op, op):
            values, indices, _ = term.op.inputs
            total = graphs.scatter_add(total, indices[..., None], values)
    return total


def _is_converted_for(term: tf.Operation, total: tf.Operation) -> bool:
    """Another segment sum may have negative indices, which a scatter would reject."""
    return term.type == "UnsortedSegmentSum" and term.name.startswith(f"{total.name}/inputs")
