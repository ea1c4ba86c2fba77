"""Saving a model that accumulates, and Keras's callbacks."""

import contextlib
import pathlib

import keras
import numpy as np
import pytest

import tfga
from tests import reference
from tests.compiled_models import assert_same_logs
from tests.fit.helpers import (
    CROSS_ENTROPY,
    X,
    Y,
    build_classifier,
    compare_with_full_batch,
    create_sgd_factory,
    fit_scalars,
)
from tests.markers import on, requires_keras_3
from tests.reference import assert_all_close
from tfga.distribute.cluster import Cluster

pytestmark = requires_keras_3


@on("workers")
def test_workers_share_the_paths_of_their_callbacks(strategy, tmp_path):
    directory = pathlib.Path(Cluster(strategy).all_gather_object(str(tmp_path))[0])
    with strategy.scope():
        model = build_classifier()
        model.compile(tfga.AccumulationOptimizer("adam", 2), **CROSS_ENTROPY)
    callbacks = [
        keras.callbacks.ModelCheckpoint(directory / "model.keras"),
        keras.callbacks.CSVLogger(directory / "log.csv", append=True),
        keras.callbacks.BackupAndRestore(str(directory / "backup"), delete_checkpoint=False),
    ]
    tfga.prepare(model).fit(X, Y, 4, 3, 0, callbacks, shuffle=False)
    assert_all_close(keras.models.load_model(directory / "model.keras"), model)
    assert len((directory / "log.csv").read_text().splitlines()) == 1 + 3
    assert sorted(path.name for path in directory.glob("backup*")) == ["backup", "backup-worker-1"]
    assert callbacks[0].filepath == str(directory / "model.keras")


@on(1, 2)
def test_a_saved_model_holds_its_partial_window(strategy, tmp_path):
    def create_data(*gradients):
        x = np.repeat(np.float32(gradients), strategy.num_replicas_in_sync)[:, None]
        return x, np.ones_like(x) * -1e3

    class SaveMidWindow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.save(tmp_path / "model.keras")

    with strategy.scope():
        model = reference.build_scalar_model()
        model.compile(create_sgd_factory(4)(), loss="mae")
    size = strategy.num_replicas_in_sync
    tfga.prepare(model).fit(
        *create_data(1, 2), size, shuffle=False, verbose=0, callbacks=[SaveMidWindow()]
    )
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_all_close(loaded, [0], 0)
    x = np.float32([[3], [6], [10]])
    tfga.prepare(loaded).fit(x, x * -1e3, 1, shuffle=False, verbose=0)
    assert_all_close(loaded, [-(3 * size + 9) / (2 * size + 2) - 10], 1e-6)


def test_callbacks_work_as_with_an_unwrapped_optimizer(strategy, tmp_path):
    *_, history, expected_history = compare_with_full_batch(
        strategy,
        build_classifier,
        lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5),
        X,
        Y,
        compile=CROSS_ENTROPY,
        epochs=3,
        validation_data=(X, Y),
        callbacks=[
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            keras.callbacks.SwapEMAWeights(),
            keras.callbacks.BackupAndRestore(tmp_path / "backup"),
            keras.callbacks.ModelCheckpoint(tmp_path / "best.keras"),
        ],
    )
    for name in ("val_loss", "learning_rate"):
        assert history[name] == pytest.approx(expected_history[name], abs=1e-5)


def test_backup_and_restore_resumes_inside_a_window(strategy, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    backup = keras.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit_scalars(strategy, create_sgd_factory(4), 1, 2, epochs=2, callbacks=[backup, Crash()])
    assert_all_close(
        fit_scalars(strategy, create_sgd_factory(4), 3, 6, epochs=2, callbacks=[backup]), [-3], 0
    )


@on(1, "workers")
def test_rate_stopping_backup_and_checkpoint_callbacks_give_the_stock_run(strategy, tmp_path):
    cluster = Cluster(strategy)
    directory = pathlib.Path(cluster.all_gather_object(str(tmp_path))[0])

    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    def fit_model(name, is_prepared, *callbacks):
        with strategy.scope() if is_prepared else contextlib.nullcontext():
            model = build_classifier()
            model.compile(keras.optimizers.SGD(0.1, momentum=0.5), **CROSS_ENTROPY)
        callbacks = [
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9),
            keras.callbacks.EarlyStopping(patience=2, min_delta=9),
            keras.callbacks.ModelCheckpoint(directory / f"{name}.keras", save_best_only=True),
            keras.callbacks.BackupAndRestore(directory / name),
            *callbacks,
        ]
        model = tfga.prepare(model, 3) if is_prepared else model
        model.fit(X, Y, 7, 9, 0, callbacks, validation_data=(X, Y), shuffle=False)
        return model

    models, stock_name = [], f"stock{cluster.worker_index}"
    for name, is_prepared in [("prepared", True), (stock_name, False)]:
        with pytest.raises(KeyboardInterrupt):
            fit_model(name, is_prepared, Crash())
        models.append(fit_model(name, is_prepared))
    assert models[0].history.epoch == [2, 3, 4]
    assert_same_logs(*([model.history.history] for model in models))
    assert_all_close(*models)
    assert_all_close(
        *(keras.models.load_model(directory / f"{x}.keras") for x in ("prepared", stock_name))
    )


@on("workers")
def test_one_workers_callback_stops_all(strategy):
    def stop_second_worker(batch, logs):
        model.stop_training = Cluster(strategy).worker_index == 1

    with strategy.scope():
        model = build_classifier()
        model.compile("sgd", **CROSS_ENTROPY)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop_second_worker)
    tfga.prepare(model, 2).fit(X, Y, 8, 3, 0, [callback], shuffle=False)
    assert model.optimizer.iterations.numpy() == 1
