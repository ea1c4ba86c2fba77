"""Checkpoints, logs and validation, through `Trainer`."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfga
from tests import reference
from tests.helpers import NO_XLA, inject_sigterm, list_checkpoints, read_metrics_log
from tests.markers import requires_keras_3
from tests.reference import assert_all_close, compute_scalar_loss, create_scalars


def create_scalar_trainer(
    model_dir, batch_size=2, loss_fn=compute_scalar_loss, optimizer=None, **options
):
    optimizer = optimizer or keras.optimizers.SGD(1.0)
    model = options.pop("model", None) or reference.build_scalar_model()
    return tfga.Trainer(
        model, optimizer, loss_fn, batch_size, 1, None, model_dir, tuning=NO_XLA, **options
    )


class NestedLayersModel(keras.Model):
    """Holds layers in a list and a dict, which TensorFlow's object checkpoints omit."""

    def __init__(self, dropout=0.3):
        super().__init__()
        layers = keras.layers
        self.stack = [layers.Embedding(reference.VOCABULARY_SIZE, 4), layers.Dropout(dropout)]
        self.named = {"norm": layers.BatchNormalization(momentum=0.5), "out": layers.Dense(4)}

    def call(self, x, training=False):
        for layer in [*self.stack, *self.named.values()]:
            x = layer(x, training=training)
        return x


@pytest.mark.parametrize(
    "build_model",
    [lambda: reference.build_tagger(0.3), pytest.param(NestedLayersModel, marks=requires_keras_3)],
)
def test_a_run_stopped_inside_a_window_matches_an_uninterrupted_one(tmp_path, build_model):
    def run_training(model_dir, stop=None, seed=1):
        keras.utils.set_random_seed(1)
        model = build_model()
        model(np.ones((1, 1), "int64"))
        model.set_weights([weight * seed for weight in model.get_weights()])
        optimizer = keras.mixed_precision.LossScaleOptimizer(
            reference.create_full_optimizer(), dynamic_growth_steps=2
        )
        trainer = tfga.Trainer(
            model,
            optimizer,
            inject_sigterm(reference.compute_tagging_loss, stop),
            40,
            2,
            None,
            model_dir,
        )
        trainer.train(
            reference.create_dataset(reference.create_sentences(50)).shuffle(50, seed=1).repeat(), 4
        )
        return [*model.weights, *reference.get_optimizer_variables(optimizer)]

    uninterrupted = run_training(tmp_path / "a")
    with pytest.raises(tfga.Interrupted) as stop:
        run_training(tmp_path / "b", stop=1)
    assert stop.value.code == 75
    assert any(
        "window/" in name
        for name in zipfile.ZipFile(list_checkpoints(tmp_path / "b")[0]).namelist()
    )
    assert_all_close(run_training(tmp_path / "b", seed=2), uninterrupted, 1e-6)
    losses = [[line["loss"] for line in read_metrics_log(tmp_path / name)] for name in "ab"]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert not any(
        "window/" in name
        for name in zipfile.ZipFile(list_checkpoints(tmp_path / "b")[-1]).namelist()
    )


def test_a_partial_window_keeps_its_batch_size_but_not_its_split(tmp_path, caplog):
    dataset = create_scalars(1, 2, 3, 6, 10, 20)
    with pytest.raises(tfga.Interrupted):
        create_scalar_trainer(tmp_path, 4, inject_sigterm(compute_scalar_loss, 1)).train(dataset)
    with pytest.raises(tfga.InputError, match="inside a batch of 4"):
        create_scalar_trainer(tmp_path, 3).train(dataset)
    trainer = tfga.Trainer(
        reference.build_scalar_model(),
        keras.optimizers.SGD(1.0),
        compute_scalar_loss,
        4,
        2,
        model_dir=tmp_path,
    )
    trainer.train(dataset, 1)
    assert_all_close(trainer.model, [-3], 0)
    assert "micro_batch_size: 1 -> 2" in caplog.text


def test_other_shapes_are_rejected_and_a_new_learning_rate_is_applied(tmp_path):
    create_scalar_trainer(tmp_path).train(create_scalars(1, 3, 4, 4), 1)
    wider = keras.Sequential([keras.Input([1]), keras.layers.Dense(2, use_bias=False)])
    with pytest.raises(
        tfga.InputError, match=r"has shape \(1, 2\), but was saved with shape \(1, 1\)"
    ):
        create_scalar_trainer(tmp_path, model=wider).train(create_scalars(1, 3, 4, 4))
    trainer = create_scalar_trainer(tmp_path, optimizer=keras.optimizers.SGD(0.5))
    trainer.train(create_scalars(1, 3, 4, 4))
    assert_all_close(trainer.model, [-4], 0)


def test_a_schedule_resumes_and_a_seekable_dataset_is_not_read_again(tmp_path):
    starts = []
    dataset = tfga.Seekable(
        lambda start: starts.append(start) or create_scalars(*range(start, 100))
    )
    for updates in (2, 4):
        trainer = create_scalar_trainer(tmp_path, tfga.batch_warmup(1, 3, updates=2))
        trainer.train(dataset, updates)
    assert starts == [0, 3]
    assert_all_close(trainer.model, [-(0 + 1.5 + 4 + 7)], 0)


def test_a_corrupt_checkpoint_is_skipped_and_each_update_is_logged_once(tmp_path, caplog):
    def train(updates):
        trainer = create_scalar_trainer(tmp_path, saving=tfga.Saving(every_updates=2, keep=3))
        trainer.train(create_scalars(*range(100)), updates)
        return trainer.model

    train(8)
    _, flipped, truncated = list_checkpoints(tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:-50])
    data = bytearray(flipped.read_bytes())
    data[data.index(b"NUMPY") + 128] ^= 1
    flipped.write_bytes(data)
    assert_all_close(train(9), [-sum(range(18)) / 2], 0)
    assert caplog.text.count("is corrupt") == 2
    assert [line["update"] for line in read_metrics_log(tmp_path)] == list(range(1, 10))
    events = EventAccumulator(str(tmp_path), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 10))
    assert {"learning_rate", "gradient_norm", "examples_per_second", "skipped", "memory_mb"} < {
        *events.Tags()["scalars"]
    }
    for path in list_checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(tfga.InputError, match="Every checkpoint"):
        train(10)


def test_the_time_interval_triggers_a_checkpoint_inside_a_window(tmp_path):
    create_scalar_trainer(tmp_path, 40, saving=tfga.Saving(every_seconds=1e-6, keep=9)).train(
        create_scalars(*range(40))
    )
    assert list_checkpoints(tmp_path)[0].name == "update-000000000-000000001.npz"


def test_non_finite_weights_are_never_saved(tmp_path):
    trainer = create_scalar_trainer(
        tmp_path, 1, optimizer=keras.optimizers.SGD(1e30), saving=tfga.Saving(1)
    )
    with pytest.raises(tfga.RunError, match="not finite, so nothing was saved"):
        trainer.train(create_scalars(1, 1e18))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        "update-000000001-000000000.npz"
    ]


def test_a_locked_model_dir_is_rejected(tmp_path):
    with create_scalar_trainer(tmp_path).locked(), pytest.raises(tfga.InputError, match="in use"):
        create_scalar_trainer(tmp_path).train(create_scalars(1))


def test_validation_keeps_the_best_averaged_model_and_stops_early(tmp_path):
    def compute_distance(model, batch, training):
        loss_sum, size = compute_scalar_loss(model, batch, training)
        return loss_sum if training else tf.abs(loss_sum + 2.0 * tf.cast(size, tf.float32)), size

    def create_trainer():
        optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
        return create_scalar_trainer(tmp_path, 1, compute_distance, optimizer, log_every=2)

    validation = tfga.Validation(create_scalars(1), every=1, patience=2)
    trainer = create_trainer()
    trainer.train(create_scalars(*[1] * 20), validation=validation)
    losses = [line["eval_loss"] for line in read_metrics_log(tmp_path)]
    assert np.argmin(losses) == len(losses) - 3 == 2
    assert_all_close(trainer.model, [-5], 0)
    best = keras.models.load_model(tmp_path / "best.keras")
    assert abs(best.get_weights()[0].item() + 2) == pytest.approx(min(losses))
    assert create_trainer().train(create_scalars(*[1] * 20), validation=validation)["update"] == 5
    assert (
        create_trainer().evaluate(create_scalars(1), True, from_checkpoint=True)["loss"]
        == losses[-1]
    )
    assert create_trainer().evaluate(create_scalars(1), from_checkpoint=True)["loss"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": create_scalars(1).repeat()}, "never ends"),
        ({"monitor": "val_loss"}, "'val_loss'"),
    ],
)
def test_a_bad_validation_is_rejected_before_training(tmp_path, options, message):
    trainer, validation = create_scalar_trainer(tmp_path), {"dataset": create_scalars(1)} | options
    with pytest.raises(tfga.InputError, match=message):
        trainer.train(create_scalars(1, 2), validation=tfga.Validation(**validation))
    assert trainer.update == 0


def test_a_bad_row_saves_the_run_and_an_early_end_is_logged(tmp_path, caplog):
    def create_rows(last):
        texts = tf.data.Dataset.from_tensor_slices([["1"]] * 299 + [[last]])
        return texts.map(tf.strings.to_number)

    with pytest.raises(tfga.InputError, match=r"Cannot read the dataset.*oops"):
        create_scalar_trainer(tmp_path).train(create_rows("oops"), 200)
    assert list_checkpoints(tmp_path)[-1].name.startswith("update-000000128")
    resumed = create_scalar_trainer(tmp_path)
    resumed.train(create_rows("1"), 200)
    assert_all_close(resumed.model, [-150])
    assert "The data ended after update 150 of 200" in caplog.text
