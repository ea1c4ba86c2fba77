"""Models and data for `fit`, and its comparison with stock Keras."""

import keras
import numpy as np

import tfga
from tests import reference
from tests.reference import assert_all_close

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(22, 3)).astype("float32"), RNG.integers(0, 2, 22)


def build_classifier():
    keras.utils.set_random_seed(1)
    hidden = keras.layers.Dense(4, "tanh", kernel_regularizer="l2")
    return keras.Sequential([keras.Input([3]), hidden, keras.layers.Dense(2, "softmax")])


def compare_with_full_batch(
    strategy, build_model, create_optimizer, x, y, *, compile, steps=3, size=4, **fit_options
):
    """Fits in windows of `steps` x `size` with `prepare`, and in full batches with stock Keras."""
    fit_options = {"epochs": 2, "shuffle": False, "verbose": 0} | fit_options
    with strategy.scope():
        model = build_model()
        optimizer = (
            tfga.AccumulationOptimizer(create_optimizer(), steps) if steps else create_optimizer()
        )
        model.compile(optimizer, **compile)
    history = tfga.prepare(model).fit(x, y, batch_size=size, **fit_options).history
    expected = build_model()
    expected.compile(
        create_optimizer(), **compile | {"jit_compile": False, "steps_per_execution": 1}
    )
    if isinstance(expected.optimizer, keras.optimizers.ScheduleFreeAdamW):
        # Built inside stock `fit`, it loses its copy of the initial weights.
        expected.optimizer.build(expected.trainable_variables)
    expected_history = expected.fit(x, y, batch_size=(steps or 1) * size, **fit_options).history
    assert_all_close(model, expected)
    return model, expected, history, expected_history


CROSS_ENTROPY = {"loss": "sparse_categorical_crossentropy"}


def fit_scalars(strategy, optimizer, *gradients, prepare=False, model=None, **fit_options):
    """Fits one weight on one example per replica and batch."""
    with strategy.scope():
        if model is None:
            model = reference.build_scalar_model()
            model.compile(optimizer(), loss=lambda _, output: output)
    x = np.float32(gradients).reshape(-1, 1)
    model = tfga.prepare(model) if prepare else model
    model.fit(
        x, x, batch_size=strategy.num_replicas_in_sync, shuffle=False, verbose=0, **fit_options
    )
    return model


def create_sgd_factory(steps, rate=1.0, **options):
    return lambda: tfga.AccumulationOptimizer(keras.optimizers.SGD(rate, **options), steps)
