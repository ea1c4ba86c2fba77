"""A run detects a change of its data, validation set, model or optimizer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tfga
from tests import reference
from tests.helpers import NO_XLA, inject_sigterm, list_checkpoints, read_metrics_log
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close, compute_scalar_loss, create_scalars

EXAMPLE_COUNT = 40


def create_trainer(
    model_dir=None, loss_fn=compute_scalar_loss, model=None, optimizer=None, batch_size=4
):
    model, optimizer = (
        model or reference.build_scalar_model(),
        optimizer or keras.optimizers.SGD(1.0),
    )
    tuning = NO_XLA
    return tfga.Trainer(model, optimizer, loss_fn, batch_size, 2, None, model_dir, tuning=tuning)


def create_counter(model_dir=None, loss_fn=compute_scalar_loss):
    """A trainer whose weight `i` is minus the number of times that it has read one-hot row `i`."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([EXAMPLE_COUNT]), dense])
    return create_trainer(model_dir, loss_fn, model, keras.optimizers.SGD(4.0))


def get_use_counts(trainer):
    return (-trainer.model.get_weights()[0].ravel()).round().tolist()


def create_rows(start=0, end=EXAMPLE_COUNT):
    return tf.data.Dataset.from_tensor_slices(tf.eye(EXAMPLE_COUNT)[start:end])


def test_each_call_is_an_epoch_and_another_dataset_starts_at_its_first_example():
    trainer, dataset = create_counter(), create_rows(0, 8)
    assert [trainer.train(dataset)["update"] for _ in range(3)] == [2, 4, 6]
    trainer.train(create_rows(8, 20), updates=8)
    trainer.train(create_rows(20, 40), updates=9)
    trainer.train(create_rows(20, 40), updates=10)  # An equal dataset continues,
    trainer.train(create_rows(8, 20), updates=11)  # and so does an earlier one.
    assert get_use_counts(trainer) == [3] * 8 + [1] * 20 + [0] * 12


def test_an_interrupted_loop_over_epochs_resumes_in_its_epoch(tmp_path, caplog):
    def run_program(loss_fn=compute_scalar_loss):
        trainer, dataset = create_counter(tmp_path, loss_fn), create_rows().shuffle(40, seed=1)
        for _ in range(3):
            trainer.train(dataset)
        return trainer

    with pytest.raises(tfga.Interrupted):
        run_program(inject_sigterm(compute_scalar_loss, 21))
    assert get_use_counts(run_program()) == [3] * EXAMPLE_COUNT
    caplog.clear()
    assert run_program().update == 30
    assert caplog.text.count("Nothing to train") == 3


def test_a_resume_on_an_unseeded_shuffle_stops_unless_restart_is_requested(tmp_path):
    tf.random.set_seed(None)
    create_counter(tmp_path).train(create_rows().shuffle(40), 5)
    trainer = create_counter(tmp_path)
    with pytest.raises(tfga.InputError, match="not seeded"):
        trainer.train(create_rows().shuffle(40), 10)
    trainer.train(create_rows().shuffle(40), on_data_change="restart")
    assert sorted(get_use_counts(trainer)) == [1] * 20 + [2] * 20


def test_a_resume_continues_under_random_augmentation_but_not_with_other_examples(tmp_path):
    def train(updates, first=0):
        def augment(index):
            return tf.random.uniform([1]), index % 3 == 0

        dataset = tf.data.Dataset.range(first, 100).map(augment)
        trainer = create_trainer(
            tmp_path, lambda model, batch, _: compute_scalar_loss(model, batch[0], _)
        )
        return trainer.train(dataset, updates)["examples"]

    tf.random.set_seed(None)
    assert [train(2), train(4)] == [8, 16]
    with pytest.raises(tfga.InputError, match="other data"):
        train(4, first=1)


def test_other_data_stops_even_after_the_earlier_data_has_ended(tmp_path):
    create_counter(tmp_path).train(create_rows(0, 8))
    with pytest.raises(tfga.InputError, match="other data"):
        create_counter(tmp_path).train(create_rows(8, 40))


@on("workers")
def test_workers_that_shuffle_differently_are_stopped_despite_a_constant_leaf(strategy):
    dataset = create_scalars(*range(100)).shuffle(100, seed=strategy.cluster_resolver.task_id)
    with strategy.scope():
        trainer = create_trainer(
            None, lambda model, batch, _: compute_scalar_loss(model, batch[0], _)
        )
    with pytest.raises(tfga.InputError, match="read different examples"):
        trainer.train(dataset.map(lambda row: (row, tf.ones(3))))


@requires_keras_3
@on("workers")
def test_fit_stops_where_workers_would_shuffle_differently(strategy):
    with strategy.scope():
        model = reference.build_scalar_model()
        model.compile(tfga.AccumulationOptimizer("sgd", 2), "mse")
    tf.random.set_seed(None)
    with pytest.raises(tfga.InputError, match="shuffle the data differently"):
        tfga.prepare(model).fit(np.ones((8, 1)), np.ones((8, 1)), 2, verbose=0)


@pytest.mark.parametrize(
    ("create_options", "message"),
    [
        (lambda: {"optimizer": keras.optimizers.Adamax()}, "Adamax where it was saved with Adam"),
        (lambda: {"model": reference.build_scalar_model(activation="tanh")}, "activation=tanh"),
    ],
)
def test_a_checkpoint_of_another_model_or_optimizer_stops(tmp_path, create_options, message):
    create_trainer(tmp_path, optimizer=keras.optimizers.Adam()).train(create_scalars(*range(8)), 1)
    trainer = create_trainer(tmp_path, **{"optimizer": keras.optimizers.Adam()} | create_options())
    with pytest.raises(tfga.InputError, match=message):
        trainer.train(create_scalars(*range(8)))
    assert_all_close(trainer.model, [0], 0)


@requires_keras_3
def test_a_multi_optimizer_takes_a_new_learning_rate_on_resuming(tmp_path):
    for updates, rate in ((1, 1.0), (2, 0.25)):
        inner = keras.optimizers.SGD(rate)
        optimizer = keras.optimizers.MultiOptimizer(lambda _, inner=inner: inner)
        trainer = create_trainer(tmp_path, optimizer=optimizer)
        trainer.train(create_scalars(*[1] * 8), updates)
    assert_all_close(trainer.model, [-1.25], 0)


def test_evaluate_keeps_the_models_weights_and_update_reads_the_checkpoint(tmp_path):
    create_trainer(tmp_path).train(create_scalars(*[1] * 8))
    trainer = create_trainer(tmp_path)
    trainer.model.set_weights([np.float32([[7]])])
    assert trainer.evaluate(create_scalars(1))["loss"] == 7
    assert_all_close(trainer.model, [7], 0)


def test_update_counts_the_checkpoints_updates_before_train(tmp_path):
    create_trainer(tmp_path).train(create_scalars(*[1] * 8))
    assert create_trainer(tmp_path).update == 2


def test_the_best_score_resets_with_another_validation_set(tmp_path):
    for updates, value in ((2, 100), (8, 1)):  # The loss is `-update * value`.
        trainer, validation = (
            create_trainer(tmp_path),
            tfga.Validation(create_scalars(value), 1, patience=2),
        )
        trainer.train(create_scalars(1).repeat(), updates, validation)
    assert_all_close(keras.models.load_model(tmp_path / "best.keras"), [-8], 0)


def test_early_stopping_resets_with_another_mode(tmp_path):
    for mode in ("max", "min"):
        trainer = create_trainer(tmp_path)
        trainer.train(
            create_scalars(1).repeat(),
            6,
            tfga.Validation(create_scalars(1), 1, mode=mode, patience=1),
        )
    assert trainer.update == 6


def test_an_io_error_is_not_treated_as_corruption(tmp_path):
    create_trainer(tmp_path).train(create_scalars(*range(16)), 1)
    unreadable = tmp_path / "checkpoints/update-000000002-000000000.npz"
    unreadable.symlink_to("/proc/self/mem")  # Reading its start gives EIO.
    with pytest.raises(tfga.RunError, match="Input/output error"):
        create_trainer(tmp_path).train(create_scalars(*range(16)))
    assert list_checkpoints(tmp_path)[-1] == unreadable


def test_a_corrupt_log_resumes_and_a_running_tensorboard_shows_each_step_once(tmp_path):
    create_trainer(tmp_path).train(create_scalars(*range(40)), 3)
    server = EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    first, *others = (tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_bytes(b"".join([first, b"\n\0\0\0", *others, b"\0" * 9]))
    create_trainer(tmp_path).train(create_scalars(*range(40)), 5)
    assert [line["update"] for line in read_metrics_log(tmp_path)] == [1, 2, 3, 4, 5]
    assert [event.step for event in server.Reload().Tensors("loss")] == [1, 2, 3, 4, 5]


def test_an_idle_trainer_resumes_from_a_later_runs_checkpoint(tmp_path):
    idle, dataset = create_trainer(tmp_path), create_scalars(1).repeat()
    idle.train(dataset, 2)
    create_trainer(tmp_path).train(dataset, 6)
    idle.train(dataset, 4)
    assert len(read_metrics_log(tmp_path)) == 6
    idle.train(dataset, 7)
    assert_all_close(idle.model, [-7], 0)


def test_the_next_run_removes_the_partial_files_of_a_killed_export(tmp_path):
    (tmp_path / ".partial-model.kerasx1y2/model").mkdir(parents=True)
    (tmp_path / ".partial-model.kerasx1y2/model/model.weights.h5").write_bytes(b"weights")
    (tmp_path / ".partial-best.keras").write_bytes(b"weights")
    create_trainer(tmp_path).train(create_scalars(1))
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_layer_frozen_inside_a_window_applies_to_that_whole_window(tmp_path):
    def create_regressor_trainer(loss_fn):
        model, optimizer = reference.build_regressor(), keras.optimizers.SGD(0.1, 0.9)
        return create_trainer(tmp_path, loss_fn, model, optimizer, batch_size=12)

    with pytest.raises(tfga.Interrupted):
        create_regressor_trainer(inject_sigterm(reference.compute_squared_error, 1)).train(
            reference.create_pairs()
        )
    trainer, expected = (
        create_regressor_trainer(reference.compute_squared_error),
        reference.build_regressor(),
    )
    trainer.model.layers[0].trainable = expected.layers[0].trainable = False
    trainer.train(reference.create_pairs())
    reference.train_regressor(expected, keras.optimizers.SGD(0.1, 0.9), 0, 24, 12)
    assert_all_close(trainer.model, expected)


@requires_keras_3
def test_what_a_program_does_between_completed_calls_counts_once(tmp_path):
    def run_program(stage_count):
        trainer = create_trainer(tmp_path)
        for stage in range(1, stage_count + 1):
            trainer.train(create_scalars(1).repeat(), stage)
            trainer.optimizer.learning_rate = trainer.optimizer.learning_rate / 2
        return trainer

    run_program(3)
    assert_all_close(run_program(4).model, [-1.875], 0)


@requires_keras_3
def test_variables_that_are_added_between_calls_are_saved(tmp_path):
    def run_program(updates, model_dir):
        model, dataset = reference.build_regressor(), reference.create_pairs().repeat()
        optimizer = keras.optimizers.SGD(0.1, 0.9)
        trainer = create_trainer(model_dir, reference.compute_squared_error, model, optimizer)
        trainer.train(dataset, 1)
        model.layers[0].enable_lora(2)
        trainer.train(dataset, updates)
        return model

    run_program(3, tmp_path)
    assert_all_close(run_program(5, tmp_path), run_program(5, None))


def test_a_stage_that_ended_early_is_skipped_and_evaluating_keeps_the_position(tmp_path):
    def run_program(updates):
        trainer, dataset = create_counter(tmp_path), create_rows(8).shuffle(32, seed=1)
        trainer.train(create_rows(0, 8), 100)
        trainer.train(dataset, 4)
        trainer.evaluate(create_rows(), from_checkpoint=trainer.update == 4)
        trainer.train(dataset, updates)
        return trainer

    run_program(6)
    assert get_use_counts(run_program(10)) == [1] * EXAMPLE_COUNT


@on("workers")
def test_shards_of_a_batch_that_does_not_divide_plan_alike(strategy):
    with strategy.scope():
        trainer = create_trainer(batch_size=5)
    trainer.train(lambda _: create_scalars(1).repeat(), 130)
    assert_all_close(trainer.model, [-130], 1e-3)
