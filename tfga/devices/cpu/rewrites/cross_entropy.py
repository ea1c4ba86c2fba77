"""Sparse softmax cross-entropy without XLA. TensorFlow's CPU kernel is not vectorized."""

import tensorflow as tf

from tfga.devices.softmax import compute_cross_entropy

_MIN_CLASS_COUNT = 256  # With fewer, dispatching the additional ops costs more than they save.


def rewrite_cross_entropy(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The replacement for a `SparseSoftmaxCrossEntropyWithLogits` op, or None to keep it."""
    logits, labels = op.inputs
    # It is unknown if the logits had more than two axes, as those of a language model do.
    has_few_classes = (logits.shape[-1] or _MIN_CLASS_COUNT) < _MIN_CLASS_COUNT
    if logits.dtype != tf.float32 or has_few_classes:
        return None
    row_count, class_count = tf.unstack(tf.shape(logits), 2)
    labels = tf.reshape(labels, [row_count])  # Unlike the kernel, the new ops would broadcast one.
    return compute_cross_entropy(logits, _check_labels(labels, class_count), tf.ones([row_count]))


def _check_labels(labels: tf.Tensor, class_count: tf.Tensor) -> tf.Tensor:
    """The same labels, once the kernel has accepted their minimum and maximum.

    An assertion would run even if nothing used the loss, and have the logits computed for it.
    """
    nonempty = tf.pad(labels, [[0, 1]])
    losses, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
        features=tf.zeros([2, class_count]),
        labels=tf.stack([tf.reduce_min(nonempty), tf.reduce_max(nonempty)]),
    )
    return tf.where(losses[0] >= 0, labels, 0)  # Grappler would remove a control dependency.
