"""Random samples from any op and at any depth follow from the seed and the position in the run."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.reference import IS_KERAS_3, assert_all_close


def create_sampler():
    """Returns a function that gives each of `count` examples one sample of each kind."""
    generator = tf.random.Generator.from_seed(1)
    dropout = keras.layers.Dropout(0.5)  # Outside the model.
    draw_nested = tf.function(lambda count: tf.random.uniform([count]))
    draw_nested(tf.constant(1))  # Already traced.

    def draw_samples(count):
        ramp = tf.range(100.0)

        def draw_for_each(function):
            return tf.map_fn(lambda _: function(), tf.zeros([count]))

        samples = [
            tf.cast(tf.random.uniform([count], 0, 100, tf.int32), tf.float32),
            tf.random.shuffle(ramp)[:count],
            tf.cast(tf.random.categorical(tf.zeros([1, 100]), count)[0], tf.float32),
            tf.random.gamma([count], 2.0),
            tf.random.poisson([count], 50.0),
            draw_for_each(lambda: tf.image.random_crop(ramp, [1])[0]),
            draw_nested(count) - draw_nested(count),
            tf.cond(count > 0, lambda: tf.random.normal([count]), lambda: tf.zeros([count])),
            generator.normal([count]),
            tf.reduce_sum(dropout(tf.ones([count, 100]), training=True) * ramp, 1) / 100,
        ]
        if IS_KERAS_3:
            samples.append(draw_for_each(lambda: keras.random.normal([])))
        return tf.stack(samples, 1)

    return draw_samples


def test_both_passes_and_a_resumed_run_draw_the_same_samples(tmp_path):
    def train(updates, model_dir):
        keras.utils.set_random_seed(0)
        draw_samples, samples = create_sampler(), []

        def encode(model, batch, training):
            batch_samples = draw_samples(tf.shape(batch)[0])
            tf.numpy_function(lambda values: samples.append(values.copy()), [batch_samples], [])
            return model(batch) + tf.reduce_mean(batch_samples, 1, keepdims=True)

        coupled = tfga.CoupledLoss(encode, lambda outputs: tf.reduce_mean(outputs**2))
        model, optimizer = reference.build_scalar_model(), keras.optimizers.SGD()
        trainer = tfga.Trainer(model, optimizer, coupled, 8, 4, None, model_dir, tuning=NO_XLA)
        trainer.train(reference.create_scalars(*[1] * 16), updates)
        return np.reshape(samples, (-1, 2, 8, samples[0].shape[1]))  # By update, pass and example.

    first, resumed = train(1, tmp_path)[0], train(2, tmp_path)[0]
    np.testing.assert_array_equal(first[0], first[1])
    np.testing.assert_array_equal(train(2, None), [first, resumed])
    assert (first[0, :4] != first[0, 4:]).any(0).all()  # Micro-batches differ in each kind,
    assert (np.ptp(first[0, :4], axis=0) > 0).all()  # as do the examples of one,
    assert (first[0] != resumed[0]).any(0).all()  # and updates.


def test_ops_with_one_seed_return_equal_samples():
    def compute_difference(model, batch, training):
        left, right = (tf.random.normal(tf.shape(batch), seed=3) for _ in range(2))
        return reference.compute_scalar_loss(model, left - right + batch, training)

    model = reference.build_scalar_model()
    trainer = tfga.Trainer(
        model, keras.optimizers.SGD(1.0), compute_difference, 4, 2, tuning=NO_XLA
    )
    trainer.train(reference.create_scalars(1, 1, 1, 1))
    assert_all_close(model, [-1])


@requires_keras_3
def test_unseeded_keras_samples_follow_the_global_seed():
    def compute_noise(model, batch, training):
        return reference.compute_scalar_loss(model, keras.random.normal(tf.shape(batch)), training)

    def train(seed):
        keras.utils.set_random_seed(seed)
        model = reference.build_scalar_model()
        trainer = tfga.Trainer(model, keras.optimizers.SGD(), compute_noise, 2, 2, tuning=NO_XLA)
        trainer.train(reference.create_scalars(1, 1))
        return model.get_weights()[0].item()

    assert train(1) == train(1) != train(2)


class AddNoise(keras.layers.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


@requires_keras_3
@on(2)
@pytest.mark.parametrize("interface", ["trainer", "fit"])
def test_a_stateful_random_op_in_a_layer_trains_on_replicas(strategy, interface):
    with strategy.scope():
        norm = keras.layers.BatchNormalization
        model = reference.build_regressor(AddNoise, lambda: norm(synchronized=True))
        model.compile(tfga.AccumulationOptimizer("sgd", 2), "mse")
        optimizer = keras.optimizers.SGD()
    before = model.get_weights()[0]
    if interface == "fit":
        tfga.prepare(model).fit(reference.FEATURES, reference.TARGETS, 12, verbose=0)
    else:
        trainer = tfga.Trainer(model, optimizer, reference.compute_squared_error, 24, 6)
        trainer.train(reference.create_pairs())
    assert_all_close(model, model, 0)
    assert 0 < np.abs(model.get_weights()[0] - before).max() < 1
