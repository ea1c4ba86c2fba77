"""The CPU rewrites of convolutions, pooling and random ops under XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfga
from tests.reference import compute_scalar_loss
from tests.xla_helpers import check_xla_update, create_xla_tuning
from tfga.devices.cpu.rewrites import pooling


@pytest.mark.parametrize(
    "pool", [{"pool_size": (2, 3)}, {"pool_size": 3, "strides": 2}, {"pool_size": 5}]
)
def test_convolutions_under_xla_match_the_full_batch_update(pool):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        stack = [
            layers.Conv2D(2, 2, kernel_initializer="ones"),  # Different patches then tie.
            layers.MaxPooling2D(**pool),
            layers.Flatten(),
            layers.Dense(1),
        ]
        return keras.Sequential([keras.Input([8, 9, 1]), *stack]), keras.optimizers.SGD(1.0)

    images = np.random.default_rng(0).integers(2, size=(4, 8, 9, 1)).astype("float32")
    check_xla_update(create_model_and_optimizer, images, 2)


WINDOW_SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=25)
@given(
    WINDOW_SHAPES,
    WINDOW_SHAPES,
    st.tuples(*[st.integers(4, 9)] * 2),
    st.sampled_from(["VALID", "SAME"]),
)
def test_pooling_has_tensorflows_gradient_for_any_window(window, stride, size, padding):
    def compute_gradient(images):
        pooled = tf.nn.max_pool2d(images, window, stride, padding)
        upstream = tf.reshape(tf.range(tf.size(pooled), dtype=tf.float32), pooled.shape)
        return tf.gradients(pooled, images, upstream)[0]

    images = tf.constant(np.random.default_rng(0).integers(-4, 0, (2, *size, 3)), tf.float32)
    compute_rewritten_gradient = tf.function(
        lambda x: pooling.rewrite_gradient(compute_gradient(x).op),
        jit_compile=True,
        autograph=False,
    )
    np.testing.assert_array_equal(
        compute_rewritten_gradient(images), tf.function(compute_gradient, autograph=False)(images)
    )


@pytest.mark.parametrize(
    ("shape", "padding", "micro_batch_size"),
    [((9, 12, 3), "valid", 6), ((7, 5, 1), "same", 2), ((38, 40, 2), "same", 3)],
)
def test_tiled_convolutions_match_the_full_batch_update(shape, padding, micro_batch_size):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Conv2D(n, 3, 1, padding, activation="tanh") for n in (96, 100)]
        head = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input(shape), *stack, *head]), keras.optimizers.SGD(1.0)

    images = np.random.default_rng(0).normal(size=(12, *shape)).astype("float32")
    ops = check_xla_update(create_model_and_optimizer, images, micro_batch_size, lanes=1)
    # The first layer has too few channels for Winograd's method.
    gradients = [op for op in ops if op.type.startswith("Conv2DBackprop")]
    replaced = [op.outputs[0] for op in gradients if op.inputs[2].shape[-1] == 100]
    assert replaced
    assert not any(tensor.consumers() for tensor in replaced)


@pytest.mark.parametrize("layer_class", [keras.layers.Dropout, keras.layers.GaussianNoise])
def test_random_samples_under_xla_have_the_right_distribution(layer_class):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([20_001]), layer_class(0.2), dense])
    trainer = tfga.Trainer(
        model, keras.optimizers.SGD(1.0), compute_scalar_loss, 16, 4, tuning=create_xla_tuning()
    )
    trainer.train(tf.data.Dataset.from_tensors(tf.ones(20_001)).repeat(), 1)
    # Each weight is a mean of 16 samples. Repeated samples would raise the standard deviation.
    means, stddev = -model.get_weights()[0], 0.5 if layer_class is keras.layers.Dropout else 0.2
    assert trainer.choices.jit_compile
    assert means.mean() == pytest.approx(1, abs=0.005)
    assert means.std() == pytest.approx(stddev / 4, rel=0.02)


@pytest.mark.parametrize("layer_class", [keras.layers.Conv2D, keras.layers.Conv2DTranspose])
def test_a_zero_background_keeps_relu_inactive(layer_class):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        stack = layer_class(96, 3, activation="relu"), keras.layers.GlobalAveragePooling2D()
        model = keras.Sequential([keras.Input([9, 9, 96]), *stack, keras.layers.Dense(1)])
        return model, keras.optimizers.SGD(1.0)

    images = np.zeros([4, 9, 9, 96], "float32")
    images[:, 3, 5] = np.random.default_rng(0).normal(size=(4, 96))
    check_xla_update(create_model_and_optimizer, images, 2, lanes=1)
