"""The statistics of BatchNormalization over micro-batches and replicas."""

import keras
import numpy as np
import pytest

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.paired_views import DATASET, VIEWS, build_normalized_model, compute_squared_outputs
from tests.reference import assert_all_close


def train_on_full_batches(size):
    model, optimizer = build_normalized_model(), keras.optimizers.SGD(0.05)
    for batch in reference.split_into_batches(VIEWS, size):
        reference.apply_full_batch_update(model, optimizer, compute_squared_outputs, batch)
    return model


@requires_keras_3
@on(1, 2, "workers")
@pytest.mark.parametrize("interface", ["trainer", "fit"])
def test_moving_statistics_are_aggregated_over_the_window(strategy, interface, caplog):
    with strategy.scope():
        model, optimizer = build_normalized_model(), keras.optimizers.SGD(0.05)
        model.compile(tfga.AccumulationOptimizer(keras.optimizers.SGD(0.05), 2), "mse")
    if interface == "trainer":  # The last batch is one example, which leaves a replica empty.
        tfga.Trainer(model, optimizer, compute_squared_outputs, 22, 4, tuning=NO_XLA).train(DATASET)
    else:
        tfga.prepare(model).fit(VIEWS, np.zeros((23, 2, 1)), 11, shuffle=False, verbose=0)
    expected = train_on_full_batches(22)
    for layer in (0, 3):
        assert_all_close(model.layers[layer].weights[2:], expected.layers[layer].weights[2:])
    assert_all_close(model, model, 0)  # All replicas agree, and nothing is NaN.
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    if strategy.cluster_resolver is None:
        assert caplog.text.count("normalises each micro-batch") == 1


@requires_keras_3
@on(2, "workers")
def test_synchronized_batch_normalization_spans_the_replicas(strategy):
    with strategy.scope():
        model, optimizer = build_normalized_model(synchronized=True), keras.optimizers.SGD(0.05)
    tfga.Trainer(model, optimizer, compute_squared_outputs, 11, 6).train(DATASET)
    assert_all_close(model, train_on_full_batches(11))
