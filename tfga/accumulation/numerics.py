"""Adding into buffers: in one pass, sparsely, and in bfloat16 without bias."""

from typing import Any

import tensorflow as tf


def widen_dtype(dtype: tf.DType) -> tf.DType:
    """The dtype to compute in, for a value that is stored as `dtype`."""
    return tf.float32 if dtype == tf.bfloat16 else dtype


def widen_bfloat16(value: Any) -> tf.Tensor:
    return tf.cast(value, widen_dtype(value.dtype))


def add_scaled_in_place(total: tf.Variable, value: tf.Tensor, factor: tf.Tensor) -> None:
    """`total += factor * value`, in one pass. Gradient descent is the only such kernel."""
    tf.raw_ops.ResourceApplyGradientDescent(var=total.handle, alpha=-factor, delta=value)


def deduplicate_indexed_slices(gradient: Any) -> Any:
    """The same gradient, with each row once. Keras would square and clip repeated rows apart."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, segment_ids = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, segment_ids, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _hash_bits(bits: tf.Tensor) -> tf.Tensor:
    for multiplier in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 15)) * multiplier
    return bits


def _add_and_round(total: tf.Tensor, value: tf.Tensor, salt: tf.Tensor) -> tf.Tensor:
    """`total + value`, rounded up or down with the probabilities that make it unbiased."""
    exact = widen_bfloat16(total) + value
    # A hash needs no state to checkpoint, and fuses into the addition.
    indices = tf.reshape(tf.cast(tf.range(tf.size(value)), tf.uint32), tf.shape(value))
    noise = _hash_bits(_hash_bits(indices + _hash_bits(salt + 1)) + tf.bitcast(value, tf.uint32))
    bits = tf.bitcast(exact, tf.uint32) + tf.bitwise.right_shift(noise, 16)
    rounded = tf.bitcast(tf.bitwise.bitwise_and(bits, 0xFFFF0000), tf.float32)
    return tf.cast(tf.where(tf.math.is_finite(exact), rounded, exact), tf.bfloat16)


@tf.function(
    input_signature=[tf.TensorSpec(None, dtype) for dtype in (tf.resource, tf.float32, tf.uint32)],
    jit_compile=True,
    autograph=False,
)
def _add_and_round_in_place(handle: tf.Tensor, value: tf.Tensor, salt: tf.Tensor) -> None:
    total = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bfloat16)
    tf.raw_ops.AssignVariableOp(resource=handle, value=_add_and_round(total, value, salt))


def add_with_stochastic_rounding(
    total: tf.Variable, value: tf.Tensor | tf.IndexedSlices, salt: tf.Tensor
) -> None:
    """Adds float32 `value` to bfloat16 `total`. Each addition of a window needs its own `salt`."""
    salt = tf.cast(salt, tf.uint32)
    if isinstance(value, tf.IndexedSlices):
        value = deduplicate_indexed_slices(value)
        rounded = _add_and_round(total.sparse_read(value.indices), value.values, salt)
        total.scatter_update(tf.IndexedSlices(rounded, value.indices))
    else:
        _add_and_round_in_place.get_concrete_function()(total.handle, value, salt)
