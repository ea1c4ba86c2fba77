"""Softmax cross-entropy and its gradient, from vectorized ops that overwrite the logits."""

import tensorflow as tf

from tfga.compat import graphs


def compute_cross_entropy(
    logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's weighted loss, and the gradient of their sum with respect to `logits`.

    Args:
        logits: `[rows, classes]`.
        labels: `[rows]`, each the index of a class.
        weights: `[rows]`, in the dtype of `logits`.
    """
    label_indices = tf.stack([tf.range(tf.size(labels, labels.dtype)), labels], 1)
    logits -= tf.reduce_max(logits, 1, keepdims=True)
    label_logits = tf.gather_nd(logits, label_indices)
    # An op overwrites its input only if the other ops that use it have finished.
    with tf.control_dependencies([label_logits]):
        exponentials = tf.exp(logits)
    totals = tf.reduce_sum(exponentials, 1)
    losses = tf.math.multiply_no_nan(tf.math.log(totals) - label_logits, weights)
    probabilities = exponentials * (weights / totals)[:, None]
    return losses, graphs.scatter_add(probabilities, label_indices, -weights)
