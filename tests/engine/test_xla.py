"""Execution under XLA: lanes, deferred matmuls, unequal lengths and index checks."""

import types
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.markers import on
from tests.reference import assert_all_close, compute_scalar_loss
from tests.xla_helpers import check_xla_update, create_xla_tuning
from tfga.accumulation.buffer_keys import GradientKey
from tfga.autotune import benchmark
from tfga.engine import deferred_matmul
from tfga.engine.compiled_loop import CompiledLoop


@pytest.mark.parametrize("lanes", [1, pytest.param(2, marks=on(1, 2))])
def test_deferred_matmuls_match_the_full_batch_update(strategy, lanes):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        inputs, shared = keras.Input([40]), keras.layers.Dense(48, "tanh")
        hidden = shared(shared(keras.layers.Dense(48, "tanh")(inputs)))
        return keras.Model(inputs, keras.layers.Dense(1)(hidden)), keras.optimizers.SGD(0.5)

    # More rounds than are stacked at once, an odd one, and a short last batch.
    inputs = np.random.default_rng(0).normal(size=(700, 40)).astype("float32")
    with strategy.scope():
        model, optimizer = create_model_and_optimizer()
    trainer = tfga.Trainer(
        model, optimizer, compute_scalar_loss, 301, 4, tuning=create_xla_tuning(lanes=lanes)
    )
    add_products = deferred_matmul.add_stacked_products
    with mock.patch.object(deferred_matmul, "add_stacked_products", wraps=add_products) as spy:
        trainer.train(tf.data.Dataset.from_tensor_slices(inputs))
    expected = create_model_and_optimizer()
    for batch in reference.split_into_batches(inputs, 301):
        reference.apply_full_batch_update(*expected, compute_scalar_loss, batch)
    assert_all_close(model, expected[0])
    assert trainer.choices.lanes == lanes
    assert list(spy.call_args.args[1]) == [GradientKey("main", 0)]


@on(1, 2)
def test_unequal_lengths_match_the_full_batch_update(strategy):
    def loss_fn(model, batch, training):
        loss_sum, weight = reference.compute_tagging_loss(model, batch, training)
        size, width = tf.unstack(tf.shape(batch["words"]))
        rounded = tf.cast(size * tf.cast(width % 16 == 0, tf.int32), tf.float32)
        return loss_sum, weight, {"rounded": tfga.Ratio(rounded, size)}

    examples = reference.create_sentences(70, max_length=40)
    with strategy.scope():
        model, optimizer = reference.build_tagger(), reference.create_full_optimizer()
    trainer = tfga.Trainer(model, optimizer, loss_fn, 35, 4, tuning=create_xla_tuning(lanes=2))
    assert 0.5 < trainer.train(reference.create_dataset(examples))["rounded"] < 1
    assert_all_close(model, reference.train_tagger(reference.split_into_batches(examples, 35))[0])


@pytest.mark.parametrize(("xla_cost", "later_load"), [(0.5, 5.0), (2.0, 0.2)])
def test_a_change_of_load_while_compiling_does_not_affect_the_benchmark(
    monkeypatch, xla_cost, later_load
):
    clock, run = types.SimpleNamespace(now=0.0, load=1.0), CompiledLoop.__call__

    def run_and_advance_clock(loop, plan):
        clock.load = later_load if loop.xla_executor else clock.load
        clock.now += 1e-3 * plan.step_count * clock.load * (xla_cost if loop.xla_executor else 1)
        return run(loop, plan)

    monkeypatch.setattr(CompiledLoop, "__call__", run_and_advance_clock)
    monkeypatch.setattr(benchmark, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    trainer = tfga.Trainer(model, keras.optimizers.SGD(), compute_scalar_loss, 16, 2)
    trainer.train(tf.data.Dataset.from_tensors(tf.ones(3)).repeat(), 1)
    assert trainer.choices.jit_compile is (xla_cost < 1)


def test_each_lane_samples_independent_masks_and_a_resumed_run_the_same(tmp_path):
    def train(updates, model_dir):
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input([200]), keras.layers.Dropout(0.5), dense])
        optimizer, model_dir = keras.optimizers.SGD(1.0), tmp_path / model_dir
        trainer = tfga.Trainer(
            model,
            optimizer,
            compute_scalar_loss,
            4,
            2,
            None,
            model_dir,
            tuning=create_xla_tuning(lanes=2),
        )
        trainer.train(tf.data.Dataset.from_tensors(tf.ones(200)).repeat(), updates)
        return model

    # Each weight counts the examples that kept it. Lanes with one mask would give even counts.
    assert set(train(1, "resumed").get_weights()[0].ravel() * -2) == {0, 1, 2, 3, 4}
    assert_all_close(train(3, "resumed"), train(3, "uninterrupted"))


def test_both_passes_of_a_coupled_loss_draw_the_same_masks_in_lanes():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([1]), keras.layers.Dropout(0.5), dense])
    coupled = tfga.CoupledLoss(
        lambda model, batch, training: model(batch, training=training),
        lambda outputs: tf.reduce_mean(outputs**2) / 2,
    )
    trainer = tfga.Trainer(
        model, keras.optimizers.SGD(1.0), coupled, 64, 4, tuning=create_xla_tuning(lanes=2)
    )
    record = trainer.train(reference.create_scalars(*[1] * 64))
    # The gradient is the mean of the two passes' products, and the loss half that of the squares.
    assert 0 < record["loss"] < 2
    assert_all_close(model, [1 - 2 * record["loss"]])
    assert trainer.choices.lanes == 2


def test_a_loss_that_depends_on_the_micro_batch_is_not_halved():
    def loss_fn(model, batch, training):
        loss_sum, size = compute_scalar_loss(model, batch, training)
        return loss_sum + tf.reduce_sum(tf.square(batch - tf.reduce_mean(batch))), size

    model, optimizer = reference.build_scalar_model(), keras.optimizers.SGD()
    trainer = tfga.Trainer(model, optimizer, loss_fn, 4, 4, tuning=create_xla_tuning(lanes=2))
    assert trainer.train(reference.create_scalars(*range(4)))["loss"] == 1.25
    assert trainer.choices.lanes == 1


@pytest.mark.parametrize(
    ("word", "label", "decorate"),
    [(reference.VOCABULARY_SIZE, 0, lambda f: f), (1, 4, lambda f: f), (1, -1, tf.function)],
)
def test_an_index_out_of_range_is_an_error_before_any_update(word, label, decorate):
    @decorate
    def loss_fn(model, batch, training):
        logits = model(batch[0], training=training)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)
        return tf.reduce_sum(losses), tf.size(losses)

    words, labels = np.ones([2, 16, 3], np.int64)
    words[-3, 1], labels[-3, 1] = word, label
    model, optimizer = reference.build_tagger(), keras.optimizers.SGD()
    trainer = tfga.Trainer(model, optimizer, loss_fn, 16, 2, tuning=create_xla_tuning())
    with pytest.raises(tf.errors.InvalidArgumentError, match="An index is out of range"):
        trainer.train(tf.data.Dataset.from_tensor_slices((words, labels)))
    assert_all_close(model, reference.build_tagger(), 0)


def test_an_index_that_xla_would_clamp_silently_disables_xla():
    def loss_fn(model, batch, training):
        outputs = tf.function(lambda words: model(words, training=training))(batch)
        return tf.reduce_sum(outputs), tf.shape(batch)[0]

    model = keras.Sequential([keras.Input([3], dtype="int64"), keras.layers.Embedding(5, 2)])
    words = tf.data.Dataset.from_tensor_slices(np.repeat([1, 5], 48).reshape(-1, 3))
    trainer = tfga.Trainer(model, keras.optimizers.SGD(), loss_fn, 16, 2)
    trainer.train(words, 1)
    assert trainer.choices.jit_compile is False
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        trainer.train(words, 2)


@pytest.mark.parametrize("length", [8, None])
@pytest.mark.parametrize("recurrent", [False, True])
def test_attention_and_recurrence_under_xla_match_the_full_batch_update(length, recurrent):
    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        inputs = keras.Input([length, 6])
        if recurrent:
            mixed = keras.layers.LSTM(4, return_sequences=True)(keras.layers.Dense(3)(inputs))
        else:
            mixed = keras.layers.MultiHeadAttention(2, 3)(inputs, inputs, use_causal_mask=True)
        outputs = keras.layers.Dense(1)(keras.layers.Dense(5, "tanh")(mixed))
        return keras.Model(inputs, outputs), keras.optimizers.SGD(0.1)

    inputs = np.random.default_rng(0).normal(size=(8, 16 if length is None else 8, 6))
    check_xla_update(
        create_model_and_optimizer, inputs.astype("float32"), 4, tf.TensorSpec([length, 6])
    )


@pytest.mark.parametrize(
    ("shape", "kernel", "transpose_options"),
    [
        ((5, 3), (3, 7), {}),
        ((2, 20, 9), (9, 2), {}),
        ((5, 3), (7, 3), {"transpose_b": True}),
        ((3, 5), (3, 7), {"transpose_a": True}),
        ((2, 5, 3), (2, 3, 7), {}),
    ],
)
def test_a_kernel_shared_by_a_batch_gets_its_full_gradient(shape, kernel, transpose_options):
    class Product(keras.layers.Layer):
        def build(self, _):
            self.kernel = self.add_weight(shape=kernel, name="kernel")

        def call(self, inputs):
            return tf.tanh(tf.matmul(inputs, self.kernel, **transpose_options))

    def create_model_and_optimizer():
        keras.utils.set_random_seed(0)
        stack = Product(), keras.layers.Flatten(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input(shape), *stack]), keras.optimizers.SGD(1.0)

    inputs = np.random.default_rng(0).normal(size=(8, *shape)).astype("float32")
    check_xla_update(create_model_and_optimizer, inputs, 4)


def assert_label_is_a_class(log_probabilities, labels):
    tf.debugging.assert_less(labels, tf.constant(3, labels.dtype), "Bad label.")
    return log_probabilities * tf.one_hot(labels, 3)


def gather_label(log_probabilities, labels):
    return tf.gather_nd(
        log_probabilities, tf.stack([tf.range(tf.size(labels, tf.int64)), labels], 1)
    )


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (assert_label_is_a_class, "Bad label"),
        (tf.function(assert_label_is_a_class), "Bad label"),
        (gather_label, "out of range in op `GatherNd"),
    ],
)
def test_a_check_that_xla_would_drop_raises_before_any_update(select, message):
    def loss_fn(model, batch, training):
        log_probabilities = tf.nn.log_softmax(model(batch[0], training=training)[:, :3])
        return -tf.reduce_sum(select(log_probabilities, batch[1])), tf.size(batch[1])

    labels, model = np.where(np.arange(24) == 21, 7, 1), reference.build_regressor()
    trainer = tfga.Trainer(
        model, keras.optimizers.SGD(), loss_fn, 24, 4, tuning=create_xla_tuning()
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        trainer.train(tf.data.Dataset.from_tensor_slices((reference.FEATURES, labels)))
    assert_all_close(model, reference.build_regressor(), 0)


@pytest.mark.parametrize(
    ("create_convolution", "expected"),
    [
        (lambda: keras.layers.Conv2D(2, 3, strides=2), True),
        (lambda: keras.layers.DepthwiseConv2D(3), False),
        (lambda: keras.layers.Conv2DTranspose(2, 3), False),
    ],
    ids=["plain", "depthwise", "transposed"],
)
def test_dropout_excludes_xla_only_beside_a_special_convolution(create_convolution, expected):
    first_layers = keras.Input([5, 5, 2]), keras.layers.Conv2D(2, 1), keras.layers.Dropout(0.1)
    model = keras.Sequential([*first_layers, create_convolution()])
    trainer = tfga.Trainer(model, keras.optimizers.SGD(), compute_scalar_loss, 2, 1)
    trainer.train(tf.data.Dataset.from_tensor_slices(np.ones((2, 5, 5, 2), np.float32)))
    assert trainer.choices.jit_compile is expected
