"""The update of a model that is large for a CPU: in-place ops without XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on
from tests.reference import IS_KERAS_3, assert_all_close, compute_tagging_loss
from tfga.accumulation import buffers
from tfga.devices.cpu import policy as cpu_policy

pytestmark = pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2's update runs under XLA")


@pytest.fixture
def set_large_model_threshold(monkeypatch):
    """Lowers the threshold, and returns a list that gets each in-place update that is selected."""
    updates, get_update = [], cpu_policy.CpuPolicy.get_in_place_update

    def record_update(*args):
        updates.append(get_update(*args))
        return updates[-1]

    def set_threshold(size):
        monkeypatch.setattr(cpu_policy, "LARGE_MODEL_BYTES", size)
        monkeypatch.setattr(buffers, "MIN_COMPILED_CLEAR_BYTES", 0)
        monkeypatch.setattr(cpu_policy.CpuPolicy, "get_in_place_update", record_update)
        return updates

    return set_threshold


def build_deep_tagger():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "tanh") for width in (7, 8, 9)]
    embedding = keras.layers.Embedding(reference.VOCABULARY_SIZE, 6)
    inputs = keras.Input([None], dtype="int64")
    return keras.Sequential([inputs, embedding, *hidden, keras.layers.Dense(4)])


def create_adam():
    return keras.optimizers.Adam(0.05, 0.8, 0.95, epsilon=1e-3)


@pytest.mark.parametrize(
    "create_optimizer",
    [
        create_adam,
        pytest.param(reference.create_full_optimizer, marks=on(1, 2, "workers")),
        lambda: keras.optimizers.Adam(0.05, epsilon=1e-3, amsgrad=True, clipnorm=0.1),
    ],
)
def test_the_trainer_matches_the_full_batch_update(
    strategy, set_large_model_threshold, create_optimizer
):
    in_place_updates = set_large_model_threshold(300)
    examples = reference.create_sentences(40)
    with strategy.scope():
        model, optimizer = build_deep_tagger(), create_optimizer()
    trainer = tfga.Trainer(model, optimizer, compute_tagging_loss, 11, 3, tuning=NO_XLA)
    trainer.train(reference.create_dataset(examples))
    expected = build_deep_tagger(), create_optimizer()
    for batch in reference.split_into_batches(examples, 11):
        reference.apply_full_batch_update(
            *expected, compute_tagging_loss, reference.pad_examples(batch)
        )
    assert in_place_updates[-1]
    assert_all_close(model, expected[0])
    assert_all_close(optimizer.variables, expected[1].variables)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_matches_the_full_batch_update(set_large_model_threshold, jit_compile):
    set_large_model_threshold(300)
    batch = reference.pad_examples(reference.create_sentences(24))
    models = build_deep_tagger(), build_deep_tagger()
    optimizers = tfga.AccumulationOptimizer(create_adam(), 4), create_adam()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    models[0].compile(optimizers[0], loss, jit_compile=jit_compile)
    models[0].fit(batch["words"], batch["labels"], 2, shuffle=False, verbose=0)
    for start in range(0, 24, 8):
        full_batch = {name: value[start : start + 8] for name, value in batch.items()}
        reference.apply_full_batch_update(
            models[1],
            optimizers[1],
            lambda m, b, _: (loss(b["labels"], m(b["words"])), 1),
            full_batch,
        )
    assert_all_close(*models)


def test_a_reset_removes_even_infinite_buffer_values(set_large_model_threshold):
    set_large_model_threshold(40)
    variables = [keras.Variable(tf.fill([size], 3.0)) for size in (8, 9)]
    accumulator, optimizer = tfga.GradientAccumulator(variables), create_adam()
    accumulator([tf.fill([8], np.inf), tf.ones(9)])
    tf.function(lambda: accumulator.apply(optimizer))()
    assert_all_close(accumulator.gradients, [np.zeros(8), np.zeros(9)], 0)
    assert_all_close(variables[1:], [np.full(9, 3 - 0.05 * 0.2 / (0.2 + 1e-3 * 0.2 / 0.05**0.5))])


@pytest.mark.parametrize(
    ("buffer_dtype", "options", "temporaries"),
    [
        (None, {}, 0),
        (None, {"global_clipnorm": 1.0, "weight_decay": 0.1, "use_ema": True}, 2),
        ("bfloat16", {"clipnorm": 1.0}, 2),
        ("bfloat16", {"global_clipnorm": 1.0, "weight_decay": 0.1}, 2),
    ],
)
def test_the_update_holds_the_temporaries_of_one_variable_at_a_time(
    set_large_model_threshold, buffer_dtype, options, temporaries
):
    memory, size = tf.config.experimental, 1 << 20
    try:
        memory.get_memory_info("CPU:0")
    except ValueError:
        pytest.skip("only oneDNN's allocator keeps statistics")
    set_large_model_threshold(2 * size)
    variables = [keras.Variable(tf.ones(size // 4)) for _ in range(16)]
    accumulator = tfga.GradientAccumulator(variables, buffer_dtype=buffer_dtype)
    optimizer = keras.optimizers.Adam(**options)
    apply = tf.function(lambda: accumulator.apply(optimizer))
    for _ in range(2):
        accumulator([tf.ones(size // 4)] * 16)
        memory.reset_memory_stats("CPU:0")
        apply()
    memory_info = memory.get_memory_info("CPU:0")
    # The pool may give a tensor up to twice its size.
    assert memory_info["peak"] - memory_info["current"] < (2 * temporaries + 0.5) * size
