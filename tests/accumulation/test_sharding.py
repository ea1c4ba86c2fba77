"""`shard_optimizer=True`: the same update, from a part of the state on each replica."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.markers import on, requires_keras_3
from tests.reference import (
    FEATURES,
    TARGETS,
    assert_all_close,
    build_regressor,
    compute_squared_error,
    create_pairs,
)
from tfga.compat.devices import Communication
from tfga.devices.cpu import policy

pytestmark = requires_keras_3
optimizers = keras.optimizers
SHARDED = tfga.Tuning(shard_optimizer=True, jit_compile=False)
BUILT_IN_NAMES = """Adadelta Adafactor Adagrad Adam Adamax AdamW Ftrl Lamb Lion Muon Nadam RMSprop
    ScheduleFreeAdamW SGD""".split()  # noqa: SIM905


def get_state(optimizer):
    return [variable.numpy() for variable in optimizer.variables]


def count_stored_elements(optimizer):
    """By local replica, in the variables that are not scalars."""
    slots = [variable.value.values for variable in optimizer.variables if variable.shape.rank]
    return np.sum([[component.numpy().size for component in slot] for slot in slots], 0)


def create_accumulator_step(strategy, model, optimizer):
    """Each replica takes a part of 12 examples, from a given row on."""
    with strategy.scope():
        accumulator = tfga.GradientAccumulator(model.trainable_variables, shard_optimizer=True)

    def accumulate_and_apply(first):
        context = tf.distribute.get_replica_context()
        rows = first + tf.range(context.replica_id_in_sync_group, 12, context.num_replicas_in_sync)
        with tf.GradientTape() as tape:
            batch = tf.gather(FEATURES, rows), tf.gather(TARGETS, rows)
            loss_sum, weight = compute_squared_error(model, batch, True)
        accumulator(tape.gradient(loss_sum, model.trainable_variables), weight)
        accumulator.apply(optimizer)

    return lambda first: strategy.run(accumulate_and_apply, (first,))


def check_accumulator(strategy, create_optimizer, wrap=tf.function):
    with strategy.scope():
        model, optimizer = build_regressor(), create_optimizer()
    step = wrap(create_accumulator_step(strategy, model, optimizer))
    for first in (0, 12, 0):
        step(tf.constant(first))
    expected, expected_optimizer = build_regressor(), create_optimizer()
    reference.train_regressor(expected, expected_optimizer, 0, 36, 12)
    assert_all_close(model, expected)
    assert_all_close(get_state(optimizer), get_state(expected_optimizer))
    return model, optimizer


@on(2)
@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_every_built_in_optimizer_with_clipping_and_ema(strategy, name):
    options = {"global_clipnorm": 0.1, "use_ema": True, "ema_momentum": 0.5, "weight_decay": 0.1}
    check_accumulator(strategy, lambda: getattr(optimizers, name)(0.02, **options))


def create_multi_optimizer():
    by_name = optimizers.OptimizerMap(optimizers.SGD(0.1, 0.5, global_clipnorm=0.1))
    by_name[".*kernel"] = optimizers.Lamb(0.02, global_clipnorm=0.1)
    return optimizers.MultiOptimizer(by_name)


class CenteredMomentum(optimizers.SGD):
    """It combines the gradients of different variables."""

    def apply_gradients(self, pairs):
        gradients, variables = zip(*pairs, strict=True)
        mean = tf.add_n([tf.reduce_mean(gradient) for gradient in gradients])
        return super().apply_gradients(zip([g - mean for g in gradients], variables, strict=True))


@on(2, "workers")
@pytest.mark.parametrize(
    "create_optimizer",
    [
        create_multi_optimizer,
        lambda: CenteredMomentum(0.1, 0.9),
        lambda: optimizers.Adam(0.02, use_ema=True, ema_overwrite_frequency=2, clipnorm=0.1),
    ],
)
def test_other_optimizers(strategy, create_optimizer):
    check_accumulator(strategy, create_optimizer)


@on(2, "workers")
@pytest.mark.parametrize("route", ["eager", "nccl", "small messages"])
def test_other_routes(strategy, monkeypatch, route):
    if route == "nccl":  # On a CPU, TensorFlow then runs its ring all-reduce.
        monkeypatch.setattr(policy.CpuPolicy, "select_communication", lambda *_: Communication.NCCL)
    if route == "small messages":
        monkeypatch.setattr(policy.CpuPolicy, "message_bytes", 12)
    wrap = (lambda step: step) if route == "eager" else tf.function
    check_accumulator(strategy, lambda: optimizers.Adam(0.02, global_clipnorm=0.1), wrap)


@on(2, "workers")
def test_each_replica_stores_its_part_even_while_the_state_is_created(strategy):
    peaks = []

    class ObservedAdam(optimizers.Adam):
        def add_variable(self, *args, **kwargs):
            if any(variable.shape.rank for variable in self.variables):
                peaks.append(count_stored_elements(self).max())
            return super().add_variable(*args, **kwargs)

    model, optimizer = check_accumulator(
        strategy,
        lambda: ObservedAdam(0.02) if tf.distribute.has_strategy() else optimizers.Adam(0.02),
    )
    assert set(count_stored_elements(optimizer)) == {model.count_params()}
    assert 0 < max(peaks) <= model.count_params()
    with pytest.raises(tfga.InputError, match="only tfga can step it"):
        optimizer.assign_add(optimizer.variables[-1], 1.0)


@on(2)
def test_state_that_several_variables_share_is_rejected(strategy):
    class SharedSum(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.total = self.add_variable((), name="total")

        def update_step(self, gradient, variable, learning_rate):
            self.assign_add(self.total, tf.reduce_sum(gradient))

    with pytest.raises(tfga.InputError, match=r"total .* cannot be sharded"):
        check_accumulator(strategy, SharedSum)


@on(2, "workers")
def test_overflow_in_one_shard_skips_the_step_on_all_replicas(strategy):
    with strategy.scope():
        variables = [keras.Variable(np.zeros(size, "float32")) for size in (3, 2)]
        optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(1.0, 0.5), initial_scale=8.0)
        accumulator = tfga.GradientAccumulator(variables, shard_optimizer=True)

    def accumulate_and_apply(value):
        accumulator([tf.fill([3], 8.0), tf.fill([2], value)], 1)
        accumulator.apply(optimizer)

    step = tf.function(lambda value: strategy.run(accumulate_and_apply, (value,)))
    for value in (np.inf, 4.0):
        step(tf.constant(value))
    assert_all_close([*variables, optimizer.dynamic_scale], [[-2] * 3, [-1] * 2, 4], 0)


@on(2)
def test_replicas_agree_when_only_a_norm_overflows(strategy):
    with strategy.scope():
        variables = [keras.Variable(np.zeros(size, "float32")) for size in (3, 2)]
        optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(1.0), initial_scale=8.0)
        accumulator = tfga.GradientAccumulator(variables, shard_optimizer=True)

    def accumulate_and_apply():
        accumulator([tf.ones([3]), tf.fill([2], 1e30)], 1)
        accumulator.apply(optimizer)

    tf.function(lambda: strategy.run(accumulate_and_apply))()
    assert_all_close([*variables, optimizer.dynamic_scale], [[0] * 3, [0] * 2, 4], 0)


@on(2)
def test_optimizer_that_the_user_builds_after_prepare_is_sharded(strategy):
    with strategy.scope():
        model = build_regressor()
        model.compile(optimizers.Adam(), "mse")
        tfga.prepare(model, tuning=SHARDED).optimizer.build(model.trainable_variables)
    model.fit(FEATURES, TARGETS, 12, verbose=0)
    assert set(count_stored_elements(model.optimizer)) == {model.count_params()}


@on(2, "workers")
def test_export_has_the_averages_of_a_frozen_layer_and_fails_on_all_workers(strategy, tmp_path):
    with strategy.scope():
        model, optimizer = build_regressor(), reference.create_full_optimizer()
        model.compile(optimizer, "mse")
    expected, expected_optimizer = build_regressor(), reference.create_full_optimizer()
    trainer = tfga.Trainer(model, batch_size=12, micro_batch_size=3, tuning=SHARDED)
    for is_trainable in (True, False):
        model.layers[0].trainable = expected.layers[0].trainable = is_trainable
        trainer.train(create_pairs())
        reference.train_regressor(expected, expected_optimizer, 0, 24, 12)
    (tmp_path / "file").touch()
    with pytest.raises((tfga.InputError, tfga.RunError), match="file"):
        trainer.export(tmp_path / "file" / "model.keras")
    trainer.export(path := tmp_path / "model.keras")
    expected_optimizer.finalize_variable_values(expected.weights)
    if not strategy.cluster_resolver or strategy.cluster_resolver.task_id == 0:
        assert_all_close(keras.saving.load_model(path), expected)


@on(2, "workers")
def test_object_checkpoint_has_the_whole_state(strategy, tmp_path):
    _, optimizer = check_accumulator(strategy, lambda: optimizers.Adam(0.02))
    checkpoint = tf.train.Checkpoint(state=optimizer.variables)
    path, state = checkpoint.write(tmp_path / "state"), get_state(optimizer)
    unsharded = optimizers.Adam()
    unsharded.build(build_regressor().trainable_variables)
    tf.train.Checkpoint(state=unsharded.variables).read(path).assert_consumed()
    optimizer.set_weights([np.zeros_like(value) for value in state])
    checkpoint.read(path)
    assert_all_close([*get_state(unsharded), *get_state(optimizer)], 2 * state, 0)


@on(2, "workers")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_fit_saves_loads_and_swaps_averages_as_stock_fit_does(strategy, tmp_path, is_wrapped):
    def create_model(is_wrapped=False):
        model, optimizer = build_regressor(), reference.create_full_optimizer()
        model.compile(tfga.AccumulationOptimizer(optimizer, 2) if is_wrapped else optimizer, "mse")
        return model

    def fit_epoch(model, batch_size):
        options = {"validation_data": (FEATURES, TARGETS), "shuffle": False, "verbose": 0}
        callbacks = [keras.callbacks.SwapEMAWeights()]
        return model.fit(FEATURES, TARGETS, batch_size, callbacks=callbacks, **options).history

    expected, batch_size = create_model(), 6 if is_wrapped else 12
    with strategy.scope():
        model = create_model(is_wrapped)
    for _ in range(2):
        history = fit_epoch(tfga.prepare(model, 2, tuning=SHARDED), batch_size)
        assert history["val_loss"] == pytest.approx(fit_epoch(expected, 12)["val_loss"], abs=1e-5)
        assert count_stored_elements(model.optimizer).max() == 3 * model.count_params() / 2
        model.save(tmp_path / "model.keras")
        with strategy.scope():
            model = keras.saving.load_model(tmp_path / "model.keras")
    assert_all_close(model, expected)


@on(1, 2, 3, "workers")
def test_trainer_keeps_the_state_when_a_layer_is_unfrozen(strategy):
    with strategy.scope():
        model, optimizer = build_regressor(), optimizers.SGD(0.1, 0.9)
    expected, expected_optimizer = build_regressor(), optimizers.SGD(0.1, 0.9)
    expected_optimizer.build(expected.trainable_variables)
    trainer = tfga.Trainer(model, optimizer, compute_squared_error, 12, 2, tuning=SHARDED)
    for is_trainable in (False, True):
        model.layers[0].trainable = expected.layers[0].trainable = is_trainable
        trainer.train(create_pairs())
        reference.train_regressor(expected, expected_optimizer, 0, 24, 12)
    assert_all_close(model, expected)
