"""Examples of two views each, with a contrastive encoder and a batch-normalized model."""

import keras
import numpy as np
import tensorflow as tf

VIEWS = np.random.default_rng(0).normal(3, 2, size=(23, 2, 3)).astype("float32")
VIEWS[-1] = [[2, -1, 3], [-2, 1, -3]]  # A batch of one, with nonzero variance.
DATASET = tf.data.Dataset.from_tensor_slices(VIEWS)


def build_encoder(*hidden_layers):
    keras.utils.set_random_seed(1)
    first = keras.layers.Dense(4, "tanh", kernel_regularizer="l2")
    return keras.Sequential([keras.Input([3]), first, *hidden_layers, keras.layers.Dense(3)])


def encode_views(model, batch, training):
    views = {name: model(batch[:, i], training=training) for i, name in enumerate("ab")}
    return views | {"mask": batch[:, 0, 0] > 2}


def create_contrastive_loss(temperature):
    def compute_loss(outputs):
        logits = tf.matmul(outputs["a"], outputs["b"], transpose_b=True) * temperature
        losses = tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)
        # It depends on the examples' order, too.
        ranks = tf.cast(tf.range(tf.size(losses)), tf.float32)
        return tf.reduce_mean(losses * tf.cast(outputs["mask"], tf.float32) * (1 + ranks / 10))

    return compute_loss


def build_normalized_model(**options):
    keras.utils.set_random_seed(1)

    def create_norm(**layer_options):
        return keras.layers.BatchNormalization(momentum=0.6, **options, **layer_options)

    dense = keras.layers.Dense
    return keras.Sequential(
        [
            keras.Input([2, 3]),
            create_norm(),
            dense(4),
            create_norm(),
            create_norm(trainable=False),
            dense(1),
        ]
    )


def compute_squared_outputs(model, batch, training):
    losses = tf.reduce_mean(model(batch, training=training) ** 2, [1, 2])
    return tf.reduce_sum(losses), tf.shape(batch)[0]
