"""Evaluating and predicting under XLA, on request or once that has run long enough."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.markers import distributed, on, requires_keras_3
from tfga.autotune import xla_selection
from tfga.devices.cpu.policy import CpuPolicy

TOKENS = np.random.default_rng(0).integers(12, size=(1103, 5))  # Over one window of evaluation.
LABELS = TOKENS[:, 0] % 3
XLA = tfga.Tuning(jit_compile=True)


@pytest.fixture
def xla_batch_sizes(monkeypatch):
    """A list that gets the rows of each product that is traced for XLA."""
    sizes, rewrite_op = [], CpuPolicy.rewrite_op

    def record_product(policy, op, parallel_count):
        sizes.extend([op.outputs[0].shape[0]] if op.type == "MatMul" else [])
        return rewrite_op(policy, op, parallel_count)

    monkeypatch.setattr(CpuPolicy, "rewrite_op", record_product)
    return sizes


@pytest.fixture
def remove_compilation_cost(monkeypatch):
    """Makes any elapsed time amortize compiling, and XLA win an evaluation's timing."""
    monkeypatch.setattr(xla_selection, "_SECONDS_PER_OP", 0)
    monkeypatch.setattr(xla_selection, "_SECONDS_PER_SHAPE", 1e-9)
    monkeypatch.setattr(xla_selection, "is_faster_with_xla", lambda *_: True)


def build_classifier(*last_layers):
    layers = keras.layers
    hidden = layers.Embedding(12, 4), layers.Flatten(), layers.BatchNormalization(), layers.Dense(3)
    return keras.Sequential([keras.Input([5], dtype="int64"), *hidden, *last_layers])


def compute_loss(model, batch, training):
    logits = model(batch[0], training=training)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)
    return tf.reduce_sum(losses), tf.size(losses)


def create_trainer(model, tuning=None):
    return tfga.Trainer(model, keras.optimizers.SGD(), compute_loss, 64, 8, tuning=tuning)


def create_dataset(tokens=TOKENS):
    return tf.data.Dataset.from_tensor_slices((tokens, LABELS))


@distributed
@on(1, 2, "workers")
def test_a_long_evaluation_moves_to_xla_with_the_full_batch_result(
    strategy, remove_compilation_cost, xla_batch_sizes
):
    with strategy.scope():
        trainer = create_trainer(model := build_classifier())
    loss_sum, count = compute_loss(model, (TOKENS, LABELS), False)
    for _ in range(2):
        loss = trainer.evaluate(create_dataset())["loss"]
        assert loss == pytest.approx(float(loss_sum) / int(count), abs=1e-6)
    assert xla_batch_sizes


def test_a_long_prediction_moves_to_xla_with_the_same_outputs(
    remove_compilation_cost, xla_batch_sizes
):
    trainer = create_trainer(model := build_classifier())
    for _ in range(3):
        reference.assert_all_close([trainer.predict(create_dataset())], [model(TOKENS)])
    assert xla_batch_sizes


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_short_call_does_not_compile(method, xla_batch_sizes):
    getattr(create_trainer(build_classifier()), method)(create_dataset().take(32))
    assert not xla_batch_sizes


@requires_keras_3
def test_a_prepared_model_uses_xla_on_request_within_the_micro_batch(xla_batch_sizes):
    model, loss = build_classifier(), keras.losses.SparseCategoricalCrossentropy(True)
    model.compile(loss=loss, metrics=["accuracy"])
    tfga.prepare(model, 8, tuning=tfga.Tuning(jit_compile=True, lanes=2))
    logits = model(TOKENS).numpy()
    expected = [loss(LABELS, logits), np.mean(logits.argmax(1) == LABELS)]
    np.testing.assert_allclose(model.evaluate(TOKENS, LABELS, 36, verbose=0), expected, atol=1e-6)
    reference.assert_all_close([model.predict(TOKENS, 36, verbose=0)], [logits])
    assert xla_batch_sizes == [4, 4]


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_an_index_out_of_range_is_an_error_under_xla(method):
    tokens = TOKENS.copy()
    tokens[1000, 2] = 12
    with pytest.raises(tf.errors.InvalidArgumentError, match="An index is out of range"):
        getattr(create_trainer(build_classifier(), XLA), method)(create_dataset(tokens))


class CountExamples(keras.layers.Layer):
    def build(self, _):
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, inputs):
        self.count.assign_add(tf.cast(tf.shape(inputs)[0], tf.float32))
        return inputs


def test_no_trial_advances_the_state_of_a_prediction(xla_batch_sizes):
    model = build_classifier(counter := CountExamples())
    create_trainer(model, XLA).predict(create_dataset())
    assert counter.count.numpy() == len(TOKENS)
    assert not xla_batch_sizes


@pytest.mark.parametrize(
    ("method", "function"),
    [
        ("evaluate", lambda x: x + tf.random.normal(tf.shape(x))),
        ("predict", lambda x: x + tf.random.normal(tf.shape(x))),
        ("evaluate", lambda x: tf.cast(tf.exp(tf.cast(x, tf.bfloat16)), tf.float32)),
    ],
    ids=["random evaluation", "random prediction", "bfloat16"],
)
def test_elapsed_time_never_changes_a_result(
    method, function, remove_compilation_cost, xla_batch_sizes
):
    trainer = create_trainer(build_classifier(keras.layers.Lambda(function, output_shape=(3,))))
    for _ in range(3):
        getattr(trainer, method)(create_dataset())
    assert not xla_batch_sizes


@pytest.mark.parametrize(
    "function", [lambda x: x - tf.reduce_mean(x, 0), lambda x: tf.reshape(x, [8, 3])]
)
def test_lanes_do_not_split_a_micro_batch_whose_outputs_depend_on_it(function):
    model = build_classifier(keras.layers.Lambda(function, output_shape=(3,)))
    trainer = create_trainer(model, tfga.Tuning(jit_compile=True, lanes=2))
    expected = np.concatenate([model(tokens) for tokens in np.split(TOKENS[:16], 2)])
    reference.assert_all_close([trainer.predict(create_dataset().take(16))], [expected])


def test_a_shape_that_depends_on_the_values_of_the_examples_excludes_xla():
    def compute_masked_loss(model, batch, training):
        loss_sum, _ = compute_loss(model, batch, training)
        return loss_sum, tf.math.count_nonzero(tf.sequence_mask(batch[1] + 1))

    # One round in a window, since XLA has no constants inside a loop over several.
    components = build_classifier(), keras.optimizers.SGD(), compute_masked_loss
    trainer = tfga.Trainer(*components, 8, 8, tuning=XLA)
    trainer.train(create_dataset(), 1)
    assert trainer.choices.jit_compile is False
