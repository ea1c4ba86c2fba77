"""`Tuning(recompute=True)` changes no update."""

import keras
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.markers import distributed, on, requires_keras_3
from tests.reference import assert_all_close, compute_squared_error, create_pairs
from tfga.engine.micro_batch import MicroBatchFunction
from tfga.objectives.recomputation import estimate_saved_bytes

pytestmark = requires_keras_3
layers = keras.layers


def build_residual_model(create_extra_layer=layers.Identity, depth=5):
    keras.utils.set_random_seed(1)
    inputs = x = keras.Input([4])
    skipped = layers.Dense(4)(inputs)
    for _ in range(depth):
        hidden = create_extra_layer()(layers.Dense(16, "gelu")(x))
        x = x + layers.Dense(4, kernel_regularizer="l2")(hidden)
    return keras.Model(inputs, x + skipped)


@pytest.fixture
def saved_byte_counts(monkeypatch):
    """For each trace, what the backward pass takes from the forward pass."""
    counts, initialize = [], MicroBatchFunction.__init__

    def record_count(function, *args):
        initialize(function, *args)
        counts.append(estimate_saved_bytes(function.traced_graph, [tf.TensorShape([1000, 4])] * 2))

    monkeypatch.setattr(MicroBatchFunction, "__init__", record_count)
    return counts


@pytest.mark.parametrize(
    "interface",
    [
        pytest.param("trainer", marks=on(1, 2, 3, "workers")),
        pytest.param("trainer-xla", marks=distributed),
        pytest.param("fit", marks=on(1, 2)),
    ],
)
def test_update_matches_the_full_batch(strategy, interface):
    tuning = tfga.Tuning(recompute=True, jit_compile=interface == "trainer-xla")
    with strategy.scope():
        model, optimizer = build_residual_model(), keras.optimizers.SGD(0.1, 0.9)
        model.compile(optimizer, "mse")
    if interface == "fit":
        tfga.prepare(model, 2, tuning=tuning).fit(create_pairs().batch(12), verbose=0)
    else:
        tfga.Trainer(model, optimizer, compute_squared_error, 12, 2, tuning=tuning).train(
            create_pairs()
        )
    expected = build_residual_model()
    reference.train_regressor(expected, keras.optimizers.SGD(0.1, 0.9), 0, 24, 12)
    assert_all_close(model, expected)


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=distributed)])
def test_masks_and_moving_statistics_are_those_without_it(saved_byte_counts, jit_compile):
    def create_extra_layer():
        return keras.Sequential([layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)])

    models = []
    for recompute in (False, True):
        models.append(model := build_residual_model(create_extra_layer))
        tuning = tfga.Tuning(recompute=recompute, jit_compile=jit_compile)
        optimizer = keras.optimizers.SGD(0.01)
        tfga.Trainer(model, optimizer, compute_squared_error, 12, 6, tuning=tuning).train(
            create_pairs()
        )
    assert_all_close(*models)
    assert saved_byte_counts[-1] < 0.4 * saved_byte_counts[0]


@distributed
def test_loops_and_several_terms():
    def build_model():
        keras.utils.set_random_seed(1)
        hidden = [layers.Dense(8, "tanh", activity_regularizer="l2") for _ in range(4)]
        recurrent = [layers.RepeatVector(3), layers.GRU(8, use_cudnn=False)]
        return keras.Sequential(
            [keras.Input([4]), *hidden[:2], *recurrent, *hidden[2:], layers.Dense(4)]
        )

    model, expected = build_model(), build_model()
    tuning = tfga.Tuning(recompute=True, jit_compile=False)
    optimizer = keras.optimizers.SGD(0.1)
    tfga.Trainer(model, optimizer, compute_squared_error, 12, 5, tuning=tuning).train(
        create_pairs()
    )
    reference.train_regressor(expected, keras.optimizers.SGD(0.1), 0, 24, 12)
    assert_all_close(model, expected)


def test_value_must_be_a_boolean():
    with pytest.raises(tfga.InputError, match="recompute must be True or False"):
        tfga.Tuning(recompute="yes")
