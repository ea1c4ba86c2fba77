"""Optimizer subclasses, settings that change between calls, devices and argument values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfga
from tests import reference
from tests.helpers import NO_XLA
from tests.markers import on, requires_keras_3
from tests.reference import (
    FEATURES,
    TARGETS,
    assert_all_close,
    build_regressor,
    compute_squared_error,
    create_pairs,
    train_regressor,
)

pytestmark = requires_keras_3
INTERFACES = ["trainer", "fit", "accumulator"]


def train_through(interface, strategy, model, optimizer):
    """Two updates of 12 examples, in micro-batches."""
    if interface == "trainer":
        trainer = tfga.Trainer(model, optimizer, compute_squared_error, 12, 4, tuning=NO_XLA)
        trainer.train(create_pairs())
    elif interface == "fit":
        with strategy.scope():
            model.compile(tfga.AccumulationOptimizer(optimizer, 3), "mse")
        tfga.prepare(model).fit(FEATURES, TARGETS, 4, shuffle=False, verbose=0)
    else:
        accumulator = tfga.GradientAccumulator(model.trainable_variables)

        def accumulate_and_apply(batch):
            for rows in (slice(2), slice(2, None)):
                with tf.GradientTape() as tape:
                    loss, count = compute_squared_error(model, [x[rows] for x in batch], True)
                accumulator(tape.gradient(loss, model.trainable_variables), count)
            accumulator.apply(optimizer)

        run_update = tf.function(lambda batch: strategy.run(accumulate_and_apply, [batch]))
        for batch in strategy.experimental_distribute_dataset(create_pairs().batch(12)):
            run_update(batch)


class SignSGD(keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients((tf.sign(g) / 2, v) for g, v in grads_and_vars)


@pytest.mark.parametrize("interface", INTERFACES)
def test_an_apply_gradients_override_receives_the_full_gradient(strategy, interface):
    model, expected = build_regressor(), build_regressor()
    train_through(interface, strategy, model, SignSGD(0.1))
    train_regressor(expected, SignSGD(0.1), 0, 24, 12)
    assert_all_close(model, expected)


@on(2)
def test_an_override_in_an_unwrapped_optimizer_runs_once_on_replicas(strategy):
    with strategy.scope():
        model = build_regressor()
        model.compile(SignSGD(0.1), "mse")
    tfga.prepare(model).fit(FEATURES, TARGETS, 12, shuffle=False, verbose=0)
    expected = build_regressor()
    train_regressor(expected, SignSGD(0.1), 0, 24, 12)
    assert_all_close(model, expected)


class NoisySGD(keras.optimizers.SGD):
    def __init__(self):
        super().__init__(1.0)
        self.generator = keras.random.SeedGenerator(3)

    def update_step(self, gradient, variable, learning_rate):
        shape = variable.shape
        noise = tf.random.normal(shape) + keras.random.normal(shape, seed=self.generator)
        super().update_step(gradient + noise + keras.random.normal(shape), variable, learning_rate)


@on(2, "workers")
def test_an_optimizer_that_draws_noise_keeps_the_replicas_identical(strategy):
    with strategy.scope():
        variable, optimizer = tf.Variable(tf.zeros(3000)), NoisySGD()
        accumulator = tfga.GradientAccumulator([variable])

    def run_update():
        accumulator([tf.zeros(3000)], 1)
        accumulator.apply(optimizer)

    tf.function(lambda: strategy.run(run_update))()
    strategy.run(run_update)
    values = strategy.gather(strategy.run(lambda: tf.identity(variable)[None]), 0).numpy()
    np.testing.assert_allclose(values[0], values[1], atol=1e-5)
    assert values.std() == pytest.approx(6**0.5, rel=0.05)  # Six independent draws.


def create_adam():
    return keras.optimizers.AdamW(0.05, 0.1, epsilon=1e-3, use_ema=True, ema_momentum=0.5)


def create_reference(first_is_trainable=True):
    """A full-batch model whose optimizer knows every variable from the start."""
    model, optimizer = build_regressor(), create_adam()
    optimizer.build(model.trainable_variables)
    model.layers[0].trainable = first_is_trainable
    return model, optimizer


@on(1, 2)
def test_unfreezing_a_layer_keeps_the_optimizers_state(strategy, tmp_path):
    with strategy.scope():
        model, optimizer = build_regressor(), create_adam()
    model.layers[0].trainable = False
    trainer = tfga.Trainer(model, optimizer, compute_squared_error, 6, 2, tuning=NO_XLA)
    expected, expected_optimizer = create_reference(first_is_trainable=False)
    for updates in (2, 4):
        trainer.train(create_pairs(), updates)
        train_regressor(expected, expected_optimizer, 6 * updates - 12, 6 * updates, 6)
        model.layers[0].trainable = expected.layers[0].trainable = True
    assert_all_close(model, expected)
    assert_all_close(optimizer.variables, expected_optimizer.variables)


def test_fit_takes_changed_settings_at_the_next_window():
    model, optimizer = (
        build_regressor(),
        tfga.AccumulationOptimizer(keras.optimizers.Adam(0.05, epsilon=1e-3), 1),
    )
    model.layers[0].trainable = False
    model.compile(optimizer, "mse")

    def change_settings(epoch, logs):
        optimizer.accumulate_steps = (1, 3, 2)[epoch]
        optimizer.beta_1 = (0.9, 0.9, 0.5)[epoch]
        model.layers[0].trainable = epoch > 0

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=change_settings)
    tfga.prepare(model).fit(FEATURES, TARGETS, 4, 3, 0, [callback], shuffle=False)
    expected, adam = build_regressor(), keras.optimizers.Adam(0.05, epsilon=1e-3)
    adam.build(expected.trainable_variables)
    for epoch, (batch_size, adam.beta_1) in enumerate([(4, 0.9), (12, 0.9), (8, 0.5)]):
        expected.layers[0].trainable = epoch > 0
        train_regressor(expected, adam, 0, 24, batch_size)
    assert_all_close(model, expected)


@on(1, 2)
def test_accumulate_steps_changes_after_tracing_from_the_next_window_on(strategy):
    with strategy.scope():
        variable, optimizer = tf.Variable(0.0), tfga.AccumulationOptimizer("sgd", 3)
    apply = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(())], [variable])))
    update_counts = []
    for _ in range(7):
        apply()
        optimizer.accumulate_steps = 2
        update_counts.append(int(optimizer.iterations.numpy()))
    assert update_counts == [0, 0, 1, 1, 2, 2, 3]


def test_accumulate_steps_cannot_leave_1_once_traced_without_buffers():
    variable, optimizer = tf.Variable(0.0), tfga.AccumulationOptimizer("sgd", 1)
    tf.function(lambda: optimizer.apply([tf.ones(())], [variable]))()
    with pytest.raises(tfga.InputError, match="from 1 to 2"):
        optimizer.accumulate_steps = 2


ACTIONS = st.sampled_from(["train", "restore", "evaluate", "freeze", "set_decay", "set_rate"])


@settings(max_examples=3)
@given(st.permutations(ACTIONS.elements).filter(lambda order: order[0] != "train"), st.data())
def test_any_sequence_of_calls_matches_a_full_batch_loop(tmp_path_factory, actions, data):
    """Each action is followed by a call of `train`, which saves."""
    model_dir, (expected, optimizer) = tmp_path_factory.mktemp("run"), create_reference()
    dataset = create_pairs().repeat()

    def create_trainer():
        model, adam = build_regressor(), create_adam()
        model.layers[0].trainable = expected.layers[0].trainable
        adam.weight_decay = optimizer.weight_decay
        sizes = 5, data.draw(st.integers(2, 4))
        return tfga.Trainer(
            model, adam, compute_squared_error, *sizes, None, model_dir, tuning=NO_XLA
        )

    trainer = create_trainer()
    for action in ["train", *actions]:
        if action == "restore":
            trainer = create_trainer()
        elif action == "evaluate":
            loss_sum, count = compute_squared_error(expected, (FEATURES, TARGETS), False)
            loss = trainer.evaluate(create_pairs())["loss"]
            assert loss == pytest.approx(float(loss_sum) / int(count), abs=1e-5)
        elif action == "freeze":
            trainer.model.layers[0].trainable = expected.layers[0].trainable = False
        elif action == "set_decay":
            trainer.optimizer.weight_decay = optimizer.weight_decay = 0.5
        elif action == "set_rate":
            trainer.optimizer.learning_rate = optimizer.learning_rate = 0.02
        first = int(optimizer.iterations.numpy())
        last = first + data.draw(st.integers(1, 3))
        trainer.train(dataset, trainer.update + last - first)
        train_regressor(expected, optimizer, 5 * first, 5 * last, 5)
        assert_all_close(trainer.model, expected)


@on(2)
def test_an_optimizer_that_is_built_inside_a_custom_step_trains_on_replicas(strategy):
    class Wrapper(keras.Model):
        def call(self, inputs):
            return self.body(inputs)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(
                    keras.losses.mean_squared_error(data[1], self(data[0]))
                )
            variables = self.body.trainable_variables
            self.body_optimizer.apply(tape.gradient(loss, variables), variables)
            return {"body_loss": loss}

    with strategy.scope():
        model = Wrapper()
        model.body = build_regressor()
        model.body_optimizer = tfga.AccumulationOptimizer(keras.optimizers.SGD(0.1, 0.9), 3)
        model.compile(optimizer=None)
    tfga.prepare(model).fit(FEATURES, TARGETS, 4, shuffle=False, verbose=0)
    expected = build_regressor()
    train_regressor(expected, keras.optimizers.SGD(0.1, 0.9), 0, 24, 12)
    assert_all_close(model.body, expected)


@on(2)
def test_apply_in_a_condition_on_replicas_suggests_a_fix(strategy):
    with strategy.scope():
        optimizer, accumulator = (
            keras.optimizers.SGD(),
            tfga.GradientAccumulator([tf.Variable(0.0)]),
        )

    def run_step():
        accumulator([1.0], weight=1)
        tf.cond(accumulator.step >= 2, lambda: accumulator.apply(optimizer), lambda: None)

    with pytest.raises(tfga.InputError, match="AccumulationOptimizer"):
        tf.function(lambda: strategy.run(run_step), autograph=False)()


def test_apply_under_xla_stops_if_the_variables_with_gradients_change():
    variables, optimizer = [tf.Variable(0.0), tf.Variable(0.0)], keras.optimizers.SGD()
    optimizer.build(variables)
    accumulator = tfga.GradientAccumulator(variables)
    accumulator([1.0, None])
    tf.function(lambda: accumulator.apply(optimizer), jit_compile=True)()
    with pytest.raises(tfga.InputError, match="outside XLA"):
        accumulator([None, 1.0])


@on(2)
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_model_on_another_device_trains(interface):
    with tf.device("CPU:1"):
        model = build_regressor()
    train_through(interface, tf.distribute.get_strategy(), model, keras.optimizers.SGD(0.1, 0.9))
    expected = build_regressor()
    train_regressor(expected, keras.optimizers.SGD(0.1, 0.9), 0, 24, 12)
    assert_all_close(model, expected)


@on(2)
def test_a_convolution_with_synchronized_statistics_trains_with_an_empty_replica(strategy):
    def build_model():
        layers = keras.layers
        return build_regressor(
            lambda: layers.Reshape([2, 2, 1]),
            lambda: layers.Conv2D(2, 2, padding="same"),
            lambda: layers.BatchNormalization(synchronized=True),
            layers.Flatten,
        )

    with strategy.scope():
        model, optimizer = build_model(), keras.optimizers.SGD(0.1)
    tfga.Trainer(model, optimizer, compute_squared_error, 8, 4).train(create_pairs().take(9))
    expected = build_model()
    train_regressor(expected, keras.optimizers.SGD(0.1), 0, 9, 8)
    assert_all_close(model, expected)


def test_argument_values_are_normalized(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tuning, size = tfga.Tuning("auto", micro_batch_tokens=np.int32(9)), np.int64(2)
    model, saving = reference.build_scalar_model(), tfga.Saving(np.int64(1), keep=np.int64(2))
    trainer = tfga.Trainer(
        model,
        keras.optimizers.SGD(1.0),
        reference.compute_scalar_loss,
        size,
        size,
        None,
        "~/run",
        saving=saving,
        tuning=tuning,
    )
    trainer.train(reference.create_scalars(1, 3, 5, 7), np.int64(1))
    trainer.export("~/model.keras")
    assert_all_close(model, [-2], 0)
    assert tuning.jit_compile is None
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["model.keras", "run"]
    with pytest.raises(tfga.InputError, match="jit_compile must be True or False"):
        tfga.Tuning(jit_compile="false")


@pytest.mark.parametrize("name", ["eval_loss", "memory_mb", "examples_per_second"])
def test_a_metric_cannot_take_the_name_of_a_logged_field(name):
    def compute_loss(model, batch, training):
        return *reference.compute_scalar_loss(model, batch, training), {name: tf.reduce_sum(batch)}

    trainer = tfga.Trainer(
        reference.build_scalar_model(), keras.optimizers.SGD(), compute_loss, 2, 2
    )
    with pytest.raises(tfga.InputError, match="another name"):
        trainer.train(reference.create_scalars(1, 2))
