"""Matrix products, in the forms that XLA's fast CPU kernels take."""

import tensorflow as tf

from tfga.compat.graphs import add_barrier

_MAX_SWAPPED_ROW_COUNT = 64  # Of a product whose operands are swapped.
_ASSUMED_DIMENSION_SIZE = 256  # For a dimension that is unknown at trace time.


def _estimate_shape(tensor: tf.Tensor) -> list[int]:
    return [_ASSUMED_DIMENSION_SIZE if size is None else size for size in tensor.shape]


def rewrite_matmul(op: tf.Operation) -> tf.Tensor | None:
    left, right = op.inputs
    transposes = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    rows, columns = _estimate_shape(op.outputs[0])
    if transposes == (False, True) and rows <= min(_MAX_SWAPPED_ROW_COUNT, columns // 4):
        # The kernel first copies the right factor, so that should be the small one.
        return tf.transpose(add_barrier(right @ add_barrier(tf.transpose(left))))
    if transposes == (True, False):
        return _multiply_left_transposed(left, right)
    # Fused with a following softmax, a product can take many times as long.
    return None if transposes[0] else add_barrier(tf.matmul(left, right, *transposes))


def _multiply_left_transposed(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Computes `transpose(left) @ right`, in the form that transposes the fewest elements."""

    def transpose_unfused(matrix: tf.Tensor) -> tf.Tensor:
        return add_barrier(tf.transpose(add_barrier(matrix)))

    (rows, left_columns), (_, right_columns) = _estimate_shape(left), _estimate_shape(right)
    if (rows + left_columns) * right_columns < rows * left_columns:
        return transpose_unfused(transpose_unfused(right) @ left)
    return add_barrier(transpose_unfused(left) @ right)
