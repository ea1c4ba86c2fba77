"""`model.losses`: regularizers, and what layers pass to `add_loss`."""

from typing import Any

import tensorflow as tf

from tfga.compat import graphs, layers


def split_added_losses(
    model: layers.Model, batch: Any, loss: tf.Tensor | None = None
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The penalties on weights, and the losses that depend on the batch.

    Those that `loss` already contains are left out, so that each counts once.
    """
    penalties: list[tf.Tensor] = []
    activities: list[tf.Tensor] = []
    added_losses = getattr(model, "losses", ())
    loss_ops = graphs.find_ancestors(loss) if added_losses and loss is not None else set()
    for added in added_losses:
        # Keras computes a regularizer anew on each read of `losses`, so tensors cannot be compared.
        if not any(graphs.is_same_expression(added, op) for op in loss_ops):
            is_activity = graphs.depends_on(added, tf.nest.flatten(batch))
            (activities if is_activity else penalties).append(tf.reduce_sum(added))
    return penalties, activities
