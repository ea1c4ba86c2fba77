"""`CoupledLoss`: losses that depend on all the examples of a batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.paired_views import DATASET, VIEWS, build_encoder, create_contrastive_loss, encode_views
from tests.reference import assert_all_close


@pytest.mark.parametrize("jit_compile", [pytest.param(False, marks=on(1, 2, "workers")), True])
def test_a_coupled_loss_matches_the_full_batch_update(strategy, jit_compile):
    with strategy.scope():
        model, temperature, optimizer = build_encoder(), tf.Variable(2.0), keras.optimizers.SGD(0.3)
    coupled = tfga.CoupledLoss(encode_views, create_contrastive_loss(temperature))
    trainer = tfga.Trainer(
        model, optimizer, coupled, 9, 2, tuning=tfga.Tuning(jit_compile=jit_compile)
    )
    record = trainer.train(DATASET)
    expected, expected_temperature, optimizer = (
        build_encoder(),
        tf.Variable(2.0),
        keras.optimizers.SGD(0.3),
    )
    variables, loss = (
        [*expected.trainable_variables, expected_temperature],
        create_contrastive_loss(expected_temperature),
    )
    batches = reference.split_into_batches(VIEWS, 9)
    for batch in batches:
        full_batch_loss = lambda *args: (loss(encode_views(*args)), 1)  # noqa: E731
        last_loss = reference.apply_full_batch_update(
            expected, optimizer, full_batch_loss, batch, variables
        )
    assert_all_close([*model.weights, temperature], variables)
    assert record["loss"] == pytest.approx(last_loss, abs=1e-5)
    assert trainer.choices.jit_compile == jit_compile
    losses = [float(loss(encode_views(expected, batch, False))) for batch in batches]
    assert trainer.evaluate(DATASET)["loss"] == pytest.approx(
        np.average(losses, weights=[9, 9, 5]), abs=1e-5
    )


@requires_keras_3
def test_both_passes_see_the_same_dropout_masks_and_state_advances_once():
    class Counter(keras.layers.Layer):
        def build(self, _):
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x, training=False):
            self.count.assign_add(1.0 if training else 0.0)
            return x

    recorded_outputs, counter = [], Counter()

    def encode_and_record(model, batch, training):
        outputs = encode_views(model, batch, training)
        tf.numpy_function(lambda a: recorded_outputs.append(a.copy()), [outputs["a"]], [])
        return outputs

    model = build_encoder(keras.layers.Dropout(0.5), counter)
    dataset = tf.data.Dataset.from_tensors(VIEWS[0]).repeat(12)
    tfga.Trainer(
        model,
        keras.optimizers.SGD(),
        tfga.CoupledLoss(encode_and_record, create_contrastive_loss(1.0)),
        12,
        4,
    ).train(dataset)
    first, second = np.split(np.array(recorded_outputs), 2)
    np.testing.assert_array_equal(first, second)
    assert len({outputs.tobytes() for outputs in first}) == 3
    assert counter.count.numpy() == 2  # Once per view, as in the full batch.


def test_the_variables_of_a_coupled_loss_resume_in_their_own_order(tmp_path):
    def train(updates):
        variables = [tf.Variable(0.0) for _ in range(6)]

        def compute_loss(outputs):
            return tf.reduce_mean(outputs) + sum(
                i * variable for i, variable in enumerate(variables)
            )

        coupled = tfga.CoupledLoss(lambda model, batch, _: model(batch), compute_loss)
        model, optimizer = reference.build_scalar_model(), keras.optimizers.SGD(1.0)
        trainer = tfga.Trainer(model, optimizer, coupled, 2, 2, None, tmp_path, tuning=NO_XLA)
        trainer.train(reference.create_scalars(1, 2, 3, 4), updates)
        return variables

    train(1)
    assert_all_close(train(2), [0, -2, -4, -6, -8, -10])
