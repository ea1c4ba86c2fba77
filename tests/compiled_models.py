"""Training a compiled model through `fit` or `Trainer`, beside stock `fit` on full batches."""

import collections

import keras
import numpy as np
import tensorflow as tf

import tfga
from tests.helpers import NO_XLA
from tests.reference import assert_all_close

INTERFACES = ["fit", "trainer"]
COUNT, BATCH_SIZE, MICRO_BATCH_SIZE = 21, 10, 3  # The last batch is one example.


def create_sgd():
    return keras.optimizers.SGD(0.1, momentum=0.5)


class RecordLogs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.epochs = []

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(dict(logs))


def train_compiled(interface, model, data, callbacks=(), tuning=NO_XLA, validates=True):
    """Two epochs on the tuple of arrays `data`. Returns each epoch's logs."""
    recorder = RecordLogs()
    callbacks = [*callbacks, recorder]
    if interface == "trainer":
        dataset = tf.data.Dataset.from_tensor_slices(data)
        trainer = tfga.Trainer(model, None, None, BATCH_SIZE, MICRO_BATCH_SIZE, tuning=tuning)
        validation = tfga.Validation(dataset) if validates else None
        trainer.train(dataset, validation=validation, epochs=2, callbacks=callbacks)
        return recorder.epochs
    if interface == "fit":
        tfga.prepare(model, MICRO_BATCH_SIZE, tuning=tuning)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    options = {"sample_weight": sample_weight, "validation_data": data if validates else None}
    model.fit(x, y, BATCH_SIZE, 2, 0, callbacks, shuffle=False, **options)
    return recorder.epochs


def assert_matches_stock_fit(strategy, interface, build_model, data, **options):
    """`build_model` returns a compiled model. Returns the one that tfga has trained."""
    keras.utils.set_random_seed(1)
    expected = build_model()
    expected_logs = train_compiled("stock", expected, data, **options)
    keras.utils.set_random_seed(1)
    with strategy.scope():
        model = build_model()
    logs = train_compiled(interface, model, data, **options)
    assert_all_close(model, expected)
    assert_same_logs(logs, expected_logs)
    return model


def assert_same_logs(actual, expected):
    for logs, expected_logs in zip(actual, expected, strict=True):
        assert logs.keys() == expected_logs.keys()
        for name, value in expected_logs.items():
            np.testing.assert_allclose(logs[name], value, rtol=1e-5, atol=1e-5, err_msg=name)


class RecordShapes(keras.layers.Layer):
    """Records the largest batch, and the shortest and the longest second axis, that it has run."""

    def __init__(self):
        super().__init__()
        self.supports_masking, self._shapes = True, collections.deque()

    def clear_shapes(self):
        self._shapes.clear()

    def get_extremes(self):
        sizes, lengths = zip(*self._shapes, strict=True)
        return max(sizes), min(lengths), max(lengths)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, inputs):
        def record_shape(shape):
            self._shapes.append(tuple(shape[:2].tolist()))
            return True

        with tf.control_dependencies(
            [tf.numpy_function(record_shape, [tf.shape(inputs)], tf.bool)]
        ):
            return tf.identity(inputs)
