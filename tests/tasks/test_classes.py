"""The classifiers' metrics."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests.helpers import NO_XLA
from tests.markers import on
from tfga.tasks.classes import class_loss


@on(1, 2)
def test_macro_f1_is_that_of_the_whole_dataset(strategy):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 41, p=[0.6, 0.25, 0.1, 0.05])
    # The fifth class is only predicted, and the sixth never occurs.
    logits = np.float32(rng.normal(size=(41, 6)) + np.eye(6)[labels] - [0, 0, 0, 0, 0, 99])
    predicted, scores = logits.argmax(1), []
    for index in np.union1d(labels, predicted):
        true_positive_count = np.sum((predicted == index) & (labels == index))
        error_count = np.sum((predicted == index) != (labels == index))
        scores.append(true_positive_count / (true_positive_count + error_count / 2))
    with strategy.scope():
        identity = keras.layers.Dense(6, kernel_initializer="identity")
        model, optimizer = keras.Sequential([keras.Input([6]), identity]), keras.optimizers.SGD()
    trainer = tfga.Trainer(model, optimizer, class_loss, 41, 3, tuning=NO_XLA)
    dataset = tf.data.Dataset.from_tensor_slices((logits, labels))
    assert len(scores) == 5
    for results in (trainer.evaluate(dataset), trainer.train(dataset)):
        assert results["macro_f1"] == pytest.approx(np.mean(scores))
        assert results["accuracy"] == pytest.approx(np.mean(predicted == labels))
