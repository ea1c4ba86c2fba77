"""`prepare(model, micro_batch_size)`: every input and call of Keras, at the user's batch size."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers

import tfga
from tests.compiled_models import (
    COUNT,
    RecordShapes,
    assert_matches_stock_fit,
    assert_same_logs,
    create_sgd,
)
from tests.fit.helpers import X, Y, build_classifier
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close

pytestmark = requires_keras_3


def compile_classifier(**options):
    model = build_classifier()
    model.compile(create_sgd(), "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def compare_calls(strategy, build_model, call, size=3):
    """Runs `call` on a prepared model and on a stock one, and returns the two results."""
    with strategy.scope():
        model = tfga.prepare(build_model(), size)
    keras.utils.set_random_seed(2)
    actual, expected_model = call(model), build_model()
    keras.utils.set_random_seed(2)
    expected = call(expected_model)
    assert_all_close(model, expected_model)
    return actual, expected


class Slices(keras.utils.PyDataset if hasattr(keras.utils, "PyDataset") else object):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


def generate_batches():
    for start in range(100):
        yield X[start % 9 : 9 + start % 13], Y[start % 9 : 9 + start % 13]


def create_batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)


FIT_ARGUMENTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "shuffle": True, "validation_split": 0.2},
    "class_weight": lambda: {"x": create_batches(), "class_weight": {0: 1, 1: 3}},
    "unknown length": lambda: {"x": create_batches().filter(lambda *_: True)},
    "endless": lambda: {"x": create_batches().repeat(), "steps_per_epoch": 7},
    "generator": lambda: {"x": generate_batches(), "steps_per_epoch": 9},
    "PyDataset": lambda: {"x": Slices(), "validation_data": Slices(), "validation_steps": 2},
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=on(1, 2) if name == "arrays" else ()) for name in FIT_ARGUMENTS],
)
def test_each_kind_of_input_gives_the_stock_history(strategy, name):
    def fit_model(model):
        return model.fit(**{"epochs": 3, "verbose": 0, "shuffle": False} | FIT_ARGUMENTS[name]())

    actual, expected = compare_calls(strategy, compile_classifier, fit_model)
    assert_same_logs([actual.history], [expected.history])


@hypothesis.settings(max_examples=4)
@hypothesis.given(st.integers(1, 9), st.integers(1, 22), st.integers(1, 3))
def test_any_split_gives_the_stock_weights(size, batch_size, steps_per_execution):
    actual, expected = compare_calls(
        tf.distribute.get_strategy(),
        lambda: compile_classifier(steps_per_execution=steps_per_execution),
        lambda model: model.fit(X, Y, batch_size, 2, verbose=0, shuffle=False).history,
        size,
    )
    assert_same_logs([actual], [expected])


class RecordCalls(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.logs = [], []

    def record_call(self, name, batch, logs):
        self.calls.append((name, batch))
        self.logs.append({"bias": self.model.get_weights()[-1], **logs})

    def on_train_batch_begin(self, batch, logs=None):
        self.record_call("begin", batch, logs)

    def on_train_batch_end(self, batch, logs=None):
        self.record_call("end", batch, logs)

    def on_test_batch_end(self, batch, logs=None):
        self.record_call("test", batch, logs)


@on(1, 2, "workers")
def test_batch_hooks_see_each_batch_with_its_weights_and_logs(strategy):
    def fit_model(model):
        recorder = RecordCalls()
        model.fit(X, Y, 7, 2, 0, [recorder], validation_data=(X, Y), shuffle=False)
        return recorder

    actual, expected = compare_calls(strategy, compile_classifier, fit_model)
    assert actual.calls == expected.calls
    assert_same_logs(actual.logs, expected.logs)


@on(1, 2, "workers")
def test_no_call_passes_more_than_the_micro_batch(strategy):
    def build_model():
        keras.utils.set_random_seed(1)
        convolution = layers.Conv2D(2, 1)  # It fails on a replica that has no example.
        model = keras.Sequential([keras.Input([3]), RecordShapes(), layers.Reshape([3, 1, 1])])
        for layer in (convolution, layers.Flatten(), layers.Dense(1)):
            model.add(layer)
        model.compile(create_sgd(), "mse")
        return model

    def make_calls(model):
        results = [
            model.fit(X, Y, 21, verbose=0, shuffle=False).history["loss"],
            model.evaluate(X, Y, 21, verbose=0),
            model.predict(X, 21, verbose=0),
            model.train_on_batch(X, Y),
            model.test_on_batch(X, Y),
            model.predict_on_batch(X),
        ]
        return results, model.layers[0].get_extremes()[0]

    (actual, size), (expected, _) = compare_calls(strategy, build_model, make_calls)
    assert size == 3
    assert_all_close(actual, expected)


class ModelOfComposites(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.last = layers.Dense(2), layers.Dense(1)

    def call(self, inputs):
        assert isinstance(inputs["sparse"], tf.SparseTensor)
        means = tf.reduce_mean(inputs["ragged"], 1)[:, None]
        return self.last(self.dense(inputs["sparse"]) * means)


@on(1, 2)
def test_sparse_and_ragged_inputs_stay_as_they_are(strategy):
    ragged = tf.ragged.constant([row[: 1 + index % 3] for index, row in enumerate(X.tolist())])
    inputs = {"sparse": tf.sparse.from_dense(X * (X > 0)), "ragged": ragged}
    dataset = tf.data.Dataset.from_tensor_slices((inputs, Y)).batch(7)

    def build_model():
        keras.utils.set_random_seed(1)
        model = ModelOfComposites()
        model(next(iter(dataset))[0])
        model.compile(create_sgd(), "mse")
        return model

    compare_calls(strategy, build_model, lambda model: model.fit(dataset, verbose=0, shuffle=False))


def get_maximum(x):
    return tf.reduce_max(x, 1)


LENGTHS = np.random.default_rng(0).integers(1, 9, COUNT)
IS_TOKEN = np.arange(12) < LENGTHS[:, None]
TOKENS = np.where(IS_TOKEN, np.random.default_rng(0).integers(2, 9, IS_TOKEN.shape), 0)
# By name: whether the embedding masks, the layers after it, the data, and whether to trim.
PADDED_TASKS = {
    "masked": (True, lambda: [layers.GRU(3)], (TOKENS, LENGTHS % 3), True),
    "weighted": (False, list, (TOKENS + ~IS_TOKEN, TOKENS % 3, IS_TOKEN * 1.0), True),
    "maximum": (False, lambda: [layers.Lambda(get_maximum)], (TOKENS, LENGTHS % 3), False),
    "unmasked": (False, lambda: [layers.GlobalAveragePooling1D()], (TOKENS, LENGTHS % 3), False),
    "flattened": (False, lambda: [layers.Flatten()], (TOKENS, LENGTHS % 3), False),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=on(1, 2, "workers") if x == "weighted" else ()) for x in PADDED_TASKS],
)
def test_padding_is_trimmed_only_where_it_does_not_matter(strategy, name):
    masks, create_layers, data, is_trimmed = PADDED_TASKS[name]

    def build_model():
        embedding = layers.Embedding(9, 4, mask_zero=masks)
        model = keras.Sequential([keras.Input([12], dtype="int64"), embedding, RecordShapes()])
        for layer in (*create_layers(), layers.Dense(3, "softmax")):
            model.add(layer)
        model.compile(
            create_sgd(), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"]
        )
        return model

    model = assert_matches_stock_fit(strategy, "fit", build_model, data)
    model.layers[1].clear_shapes()
    model.fit(*data[:2], sample_weight=data[2] if len(data) > 2 else None, verbose=0, batch_size=10)
    assert (model.layers[1].get_extremes()[2] < 12) == is_trimmed


@pytest.mark.parametrize("call", ["fit", "train_on_batch"])
def test_a_window_of_batches_of_different_lengths_weighs_each_position_equally(call):
    batches = [(X[4 * n : 4 * n + 4, :length, None],) * 2 for n, length in enumerate([3, 1, 2])]

    def build_model(optimizer):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input([None, 1]), layers.Dense(1)])
        model.compile(optimizer, "mse")
        return model

    model = tfga.prepare(build_model(tfga.AccumulationOptimizer(create_sgd(), 3)))
    if call == "fit":
        model.fit((batch for batch in batches), verbose=0, shuffle=False)
    for batch in batches if call == "train_on_batch" else ():
        model.train_on_batch(*batch)
    positions = np.concatenate([x.reshape(-1, 1, 1) for x, _ in batches])
    expected = build_model(create_sgd())
    expected.train_on_batch(positions, positions)
    assert_all_close(model, expected)


def test_a_stateful_layer_stops_a_window_of_several_batches():
    model = keras.Sequential([keras.Input([3, 1], batch_size=2), layers.GRU(1, stateful=True)])
    model.compile(tfga.AccumulationOptimizer("sgd", 2), "mse")
    with pytest.raises(tfga.InputError, match="stateful RNN"):
        tfga.prepare(model).fit(X[..., None], Y, 2, verbose=0)


@on(1, 2)
def test_predict_keeps_several_rows_per_example(strategy):
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([3]), layers.Lambda(lambda x: tf.reshape(x, [-1, 1]))]
        )
    np.testing.assert_array_equal(tfga.prepare(model, 2).predict(X, 7, 0), X.reshape(-1, 1))


def test_a_batch_that_fails_part_way_leaves_nothing_for_the_next_call():
    def fit_twice(model):
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.fit(X, np.append(Y[:-1], 7), 22, verbose=0, shuffle=False)
        return model.fit(X, Y, 22, verbose=0, shuffle=False).history

    actual, expected = compare_calls(tf.distribute.get_strategy(), compile_classifier, fit_twice)
    assert_same_logs([actual], [expected])


def test_a_saved_model_holds_nothing_of_tfga(tmp_path):
    model = tfga.prepare(compile_classifier(), 3)
    model.fit(X, Y, 8, verbose=0)
    model.save(tmp_path / "model.keras")
    assert b"tfga" not in (tmp_path / "model.keras").read_bytes()
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for trained in (model, loaded):
        trained.fit(X, Y, 8, verbose=0, shuffle=False)
    assert_all_close(model, loaded)


def test_an_accumulating_model_that_is_loaded_must_be_prepared_again(tmp_path):
    model = build_classifier()
    model.compile(tfga.AccumulationOptimizer("sgd", 2), "sparse_categorical_crossentropy")
    tfga.prepare(model).fit(X, Y, 8, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    with pytest.raises(tfga.InputError, match=r"tfga\.prepare"):
        loaded.fit(X, Y, 8, verbose=0)
    for trained in (model, tfga.prepare(loaded)):
        trained.fit(X, Y, 8, verbose=0, shuffle=False)
    assert_all_close(model, loaded)


@on(2, "workers")
def test_a_dataset_that_the_user_distributes_gives_the_full_batch(strategy):
    def get_shard(context):
        dataset = tf.data.Dataset.from_tensor_slices((X[:21], Y[:21]))
        return dataset.shard(context.num_input_pipelines, context.input_pipeline_id).batch(5)

    with strategy.scope():
        model = tfga.prepare(compile_classifier(), 2, tuning=NO_XLA)
    dataset = strategy.distribute_datasets_from_function(get_shard)
    history = model.fit(dataset, epochs=2, verbose=0, shuffle=False).history
    expected = compile_classifier()
    assert_same_logs([history], [expected.fit(X[:21], Y[:21], 10, 2, 0, shuffle=False).history])
    assert_all_close(model, expected)


@pytest.mark.parametrize("size", [0, 2.5, "big"])
def test_a_bad_micro_batch_size_is_rejected(size):
    with pytest.raises(tfga.InputError, match="micro_batch_size"):
        tfga.prepare(build_classifier(), size)
