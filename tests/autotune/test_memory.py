"""Choosing the micro-batch by memory, and running out of it."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import distributed, on, requires_keras_3
from tests.reference import assert_all_close, compute_scalar_loss, create_scalars


def create_oom_loss(trigger_value, max_size):
    """Exhausts memory in a micro-batch that exceeds `max_size` and contains `trigger_value`."""

    def loss_fn(model, batch, training):
        loss_sum, size = compute_scalar_loss(model, batch, training)
        exceeds_limit = tf.reduce_any(batch == trigger_value) & (size > max_size)
        return loss_sum + tf.reduce_sum(
            tf.random.normal([tf.cast(exceeds_limit, tf.int64) * 2**44])
        ), size

    return loss_fn


@pytest.mark.parametrize("batch_size", [pytest.param(16, marks=on(1, 2, "workers")), 5000])
def test_out_of_memory_retries_the_window_in_smaller_micro_batches(strategy, caplog, batch_size):
    with strategy.scope():
        model, optimizer = reference.build_scalar_model(), keras.optimizers.SGD(1.0)
    tuning = NO_XLA
    trainer = tfga.Trainer(
        model, optimizer, create_oom_loss(9, batch_size // 4), batch_size, tuning=tuning
    )
    values = np.arange(2 * batch_size) % 8
    values[-3] = 9  # Late in the second window.
    assert trainer.train(create_scalars(*values))["examples"] == 2 * batch_size
    assert trainer.choices.micro_batch_size <= batch_size // 4
    assert_all_close(model, [-values.sum() / batch_size])
    assert "Out of memory" in caplog.text or strategy.cluster_resolver.task_id


def test_out_of_memory_with_a_given_size_suggests_a_fix():
    trainer = tfga.Trainer(
        reference.build_scalar_model(),
        keras.optimizers.SGD(),
        create_oom_loss(5, 2),
        8,
        4,
        tuning=NO_XLA,
    )
    with pytest.raises(tfga.RunError, match="Lower micro_batch_size"):
        trainer.train(create_scalars(*range(8)))
    with pytest.raises(tfga.RunError, match="Make a new `Trainer`"):
        trainer.train(create_scalars(*range(8)))


MEMORY_BUDGET_SCRIPT = """
import json, resource, keras, numpy as np, psutil, tensorflow as tf, tfga
from tests import reference

def create_model_and_optimizer():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    # Its result depends on the micro-batch as far as tfga knows, so it gets the largest that fits.
    wide = layers.Dropout(1e-12), layers.Dense(2000, "tanh"), layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input([500, 1]), *wide]), keras.optimizers.SGD(1e-3)

def get_peak_mb():
    return int(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1]) >> 10

x = np.random.default_rng(0).random((256, 500, 1), np.float32)
budget = (psutil.Process().memory_info().rss >> 20) + 600
tuning = tfga.Tuning(memory_budget_mb=budget)
model, optimizer = create_model_and_optimizer()
trainer = tfga.Trainer(model, optimizer, reference.compute_scalar_loss, 256, tuning=tuning)
trainer.train(tf.data.Dataset.from_tensor_slices(x))
accumulated_peak_mb = get_peak_mb()
expected = create_model_and_optimizer()
reference.apply_full_batch_update(*expected, reference.compute_scalar_loss, x)
reference.assert_all_close(trainer.model, expected[0])
print(json.dumps([trainer.choices.micro_batch_size, accumulated_peak_mb, budget, get_peak_mb()]))
"""


@distributed
def test_a_chosen_micro_batch_stays_within_a_budget_that_the_batch_exceeds(network):
    size, accumulated_peak_mb, budget, full_batch_peak_mb = json.loads(
        network.start("-c", MEMORY_BUDGET_SCRIPT).wait_for_exit().splitlines()[-1]
    )
    assert size >= 4
    assert accumulated_peak_mb <= budget < full_batch_peak_mb


RECOMPUTATION_SCRIPT = """
import resource, sys, keras, numpy as np, psutil, tensorflow as tf, tfga
from tests import reference

def create_model_and_optimizer():
    keras.utils.set_random_seed(0)
    keras.config.set_floatx("float64")  # float32 rounds a sum over this many rows by 1e-3.
    hidden = [keras.layers.Dense(16, "tanh") for _ in range(60)]
    model = keras.Sequential([keras.Input([1 << 18, 1]), *hidden])
    model.add(keras.layers.GlobalAveragePooling1D())
    return model, keras.optimizers.SGD(1e-3)

x = np.random.default_rng(0).normal(size=(2, 1 << 18, 1))
model, optimizer = create_model_and_optimizer()
tf.function(lambda: tf.tanh(model.layers[0](x)))()  # The threads take their address space first.
soft, hard = resource.getrlimit(resource.RLIMIT_AS)
# The activations of one example take 1,920 MB.
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1600 << 20), hard))
tuning = tfga.Tuning(recompute=False) if "off" in sys.argv else tfga.Tuning()
trainer = tfga.Trainer(model, optimizer, reference.compute_scalar_loss, 2, tuning=tuning)
trainer.train(tf.data.Dataset.from_tensor_slices(x))
resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
expected = create_model_and_optimizer()
reference.apply_full_batch_update(*expected, reference.compute_scalar_loss, x)
reference.assert_all_close(model, expected[0])
"""


@distributed
def test_an_example_beyond_the_memory_cap_turns_recomputation_on(network):
    arenas = {"MALLOC_ARENA_MAX": "2"}  # Each further one would reserve address space.
    output = network.start("-c", RECOMPUTATION_SCRIPT, **arenas).wait_for_exit()
    assert "activations are recomputed" in output
    output = network.start("-c", RECOMPUTATION_SCRIPT, "off", **arenas).wait_for_exit(1)
    assert "Out of memory, even with one example at a time: its activations take" in output


def test_frozen_variables_get_no_buffers():
    model = reference.build_tagger()
    model.layers[0].trainable = False
    accumulator = tfga.GradientAccumulator(model.trainable_variables)
    assert sum(np.size(gradient) for gradient in accumulator.gradients) == model.count_params() - 72


@requires_keras_3
def test_out_of_memory_in_the_optimizer_never_applies_a_window_twice():
    failures = [2**44]

    class FailOnce(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)
            size = tf.numpy_function(
                lambda _: np.int64(failures.pop() if failures else 0), [variable], tf.int64
            )
            variable.assign_add([[tf.reduce_sum(tf.random.normal([tf.reshape(size, [])]))]])

    model, tuning = reference.build_scalar_model(), NO_XLA
    trainer = tfga.Trainer(model, FailOnce(1.0), create_oom_loss(9, 8), 8, tuning=tuning)
    with pytest.raises(tfga.RunError, match="in the optimizer's step"):
        trainer.train(create_scalars(*[1] * 8))
    assert_all_close(model, [-1], 0)


@requires_keras_3
@on(1, "workers")
def test_fit_chooses_a_size_and_retries_a_window_that_runs_out_of_memory(strategy):
    class ExhaustMemory(keras.layers.Layer):
        def call(self, x):
            return x + 0 * create_oom_loss(9, 4)(lambda x, training: x, x, True)[0]

    with strategy.scope():
        model = reference.build_scalar_model()
        model = keras.Sequential([keras.Input([1]), ExhaustMemory(), model])
        model.compile(keras.optimizers.SGD(1.0), lambda _, output: output)
    values = np.arange(32.0)[:, None] % 8
    values[-3] = 9
    tfga.prepare(model, "auto", tuning=NO_XLA).fit(values, values, 16, verbose=0, shuffle=False)
    assert_all_close(model, [-values.sum() / 16])
    assert_all_close([model.predict(values, 16, verbose=0)], [-values * values.sum() / 16], 1e-4)
