"""The models and data of the runs in `fixtures/c74bdb5`. Changing them invalidates the fixtures."""

import keras
import numpy as np
import tensorflow as tf

from tests import reference

BATCH = reference.pad_examples(reference.create_sentences(30), 7)


def get_rows(start, end):
    return {name: value[start:end] for name, value in BATCH.items()}


def build_normalized_tagger():
    """Uses every kind of buffer. The normalized output is unused, so the split is exact."""
    keras.utils.set_random_seed(1)
    words = keras.Input([7], dtype="int64")
    hidden = keras.layers.Embedding(reference.VOCABULARY_SIZE, 4, activity_regularizer="l2")(words)
    normalized = keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False)(hidden)
    return keras.Model(words, [keras.layers.Dense(4)(hidden), normalized])


def compute_loss_and_metric(model, batch, training):
    def compute_logits(words, training):
        return model(words, training=training)[0]

    loss_sum, token_count = reference.compute_tagging_loss(compute_logits, batch, training)
    return loss_sum, token_count, {"label": tf.reduce_sum(batch["labels"])}


def accumulate_rows(accumulator, model, start, end):
    with tf.GradientTape() as tape:
        loss_sum, token_count = reference.compute_tagging_loss(model, get_rows(start, end), True)
    accumulator(tape.gradient(loss_sum, model.trainable_variables), weight=token_count)


def create_checkpoint(model, optimizer, accumulator):
    state = [variable.value for variable in (*model.variables, *optimizer.variables)]
    return tf.train.Checkpoint(state=state, accumulator=accumulator)


def compile_three_heads(optimizer):
    """A masked mean, a mean over examples and a sum, each of which is a term of its own."""
    keras.utils.set_random_seed(1)
    words = keras.Input([7], dtype="int64")
    hidden = keras.layers.Embedding(reference.VOCABULARY_SIZE, 4, mask_zero=True)(words)
    pooled = keras.layers.GlobalAveragePooling1D()(hidden)
    dense = keras.layers.Dense
    model = keras.Model(words, [dense(4, "softmax")(hidden), dense(1)(pooled), dense(1)(pooled)])
    losses = ["sparse_categorical_crossentropy", "mse", keras.losses.MeanSquaredError("sum")]
    model.compile(optimizer, losses, loss_weights=[1.0, 0.5, 0.01])
    return model


def get_three_head_rows(start, end):
    rows = get_rows(start, end)
    return rows["words"], [rows["labels"], *np.float32(rows["labels"][:, :2].T[..., None])]
