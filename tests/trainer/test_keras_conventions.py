"""`Trainer` with a compiled model: epochs, callbacks, metrics and `predict`."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfga
from tests import reference
from tests.compiled_models import RecordLogs, assert_same_logs, create_sgd
from tests.helpers import NO_XLA, read_metrics_log
from tests.markers import on, requires_keras_3
from tests.reference import FEATURES, TARGETS, assert_all_close
from tfga.distribute.cluster import Cluster

pytestmark = requires_keras_3

LABELS = np.eye(4, dtype="float32")[TARGETS.argmax(1)]


def compile_classifier():
    model = reference.build_regressor()
    model.add(keras.layers.Softmax())
    model.compile(create_sgd(), "crossentropy", metrics=[keras.metrics.F1Score(name="f1")])
    return model


def create_examples():
    return tf.data.Dataset.from_tensor_slices((FEATURES, LABELS))


def create_rate_callbacks():
    """No loss can improve by this much, so the rate falls after every second epoch."""
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=9)
    return [plateau, keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)]


class InterruptAtUpdate(keras.callbacks.Callback):
    def __init__(self, update):
        super().__init__()
        self.update = update

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.update:
            raise tfga.Interrupted


@pytest.mark.parametrize("last_update", [7, 9])  # Inside the third epoch, and at its end.
def test_a_resume_keeps_the_epoch_its_order_and_its_callbacks(tmp_path, last_update):
    def train_model(recorder, update=None):
        model, dataset = compile_classifier(), create_examples().shuffle(24, seed=3)
        saving = tfga.Saving(every_updates=last_update)
        trainer = tfga.Trainer(
            model, None, None, 10, 4, model_dir=tmp_path, saving=saving, tuning=NO_XLA
        )
        callbacks = [*create_rate_callbacks(), recorder, InterruptAtUpdate(update)]
        trainer.train(dataset, epochs=5, callbacks=callbacks)
        return model

    recorder, expected_recorder = RecordLogs(), RecordLogs()
    with pytest.raises(tfga.Interrupted):
        train_model(recorder, last_update)
    model, expected = train_model(recorder), compile_classifier()
    shuffled = create_examples().shuffle(24, seed=3).batch(10)
    batches = (batch for _ in range(5) for batch in shuffled)
    callbacks = [*create_rate_callbacks(), expected_recorder]
    expected.fit(
        batches, epochs=5, steps_per_epoch=3, verbose=0, shuffle=False, callbacks=callbacks
    )
    assert_all_close(model, expected)
    assert_same_logs(recorder.epochs, expected_recorder.epochs)
    assert [line["update"] for line in read_metrics_log(tmp_path)] == list(range(1, 16))


@on(1, "workers")
def test_one_workers_callback_stops_all_and_only_the_chief_writes(strategy, tmp_path):
    cluster = Cluster(strategy)
    path = cluster.all_gather_object(str(tmp_path / "log.csv"))[0]

    class StopOnLastWorker(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            is_last = cluster.worker_index == cluster.worker_count - 1
            self.model.stop_training = is_last and self.model.optimizer.iterations.numpy() == 4

    with strategy.scope():
        model, optimizer = reference.build_regressor(), create_sgd()
    trainer = tfga.Trainer(model, optimizer, reference.compute_squared_error, 10, 3, tuning=NO_XLA)
    callbacks = [keras.callbacks.CSVLogger(path), StopOnLastWorker()]
    trainer.train(reference.create_pairs(), epochs=9, callbacks=callbacks)
    cluster.all_gather_object(None)
    with open(path) as log_file:
        assert [row["epoch"] for row in csv.DictReader(log_file)] == ["0", "1"]
    expected, expected_optimizer = reference.build_regressor(), create_sgd()
    for end in (24, 10):
        reference.train_regressor(expected, expected_optimizer, 0, end, 10)
    assert_all_close(model, expected)


def test_validation_can_monitor_a_metric_with_a_value_per_class(tmp_path):
    model = compile_classifier()
    trainer = tfga.Trainer(model, batch_size=10, model_dir=tmp_path, tuning=NO_XLA)
    validation = tfga.Validation(create_examples(), every=2, monitor="f1", mode="max")
    recorder = RecordLogs()
    trainer.train(create_examples().repeat(), 8, validation, callbacks=[recorder])
    scores = [np.mean(logs["val_f1"]) for logs in recorder.epochs]
    best = keras.models.load_model(tmp_path / "best.keras")
    assert len(scores) == 4
    assert np.mean(best.evaluate(FEATURES, LABELS, verbose=0)[1]) == pytest.approx(max(scores))
    expected = model.evaluate(FEATURES, LABELS, verbose=0, return_dict=True)
    assert_same_logs([trainer.evaluate(create_examples())], [expected])


@on(1, 2, "workers")
def test_predict_gives_each_examples_outputs_in_order(strategy):
    sentences = reference.create_sentences(17)
    with strategy.scope():
        model = reference.build_tagger()
        model.compile("sgd", "mse")
    trainer = tfga.Trainer(model, batch_size=8, micro_batch_size=2)
    outputs = trainer.predict(reference.create_dataset(sentences).map(lambda x: x["words"]))
    assert_all_close(outputs, [model(x["words"][None])[0] for x in sentences])
    words = reference.pad_examples(sentences)["words"]
    outputs = trainer.predict(tf.data.Dataset.from_tensor_slices((words, words)))
    np.testing.assert_allclose(outputs, model(words), atol=1e-5)


def test_wrong_arguments_are_rejected():
    with pytest.raises(tfga.InputError, match="Compile the model"):
        tfga.Trainer(reference.build_regressor(), batch_size=8)
    trainer = tfga.Trainer(compile_classifier(), batch_size=8, micro_batch_size=8, tuning=NO_XLA)
    with pytest.raises(tfga.InputError, match="not both"):
        trainer.train(create_examples(), 3, epochs=1)
    with pytest.raises(tfga.InputError, match="must end"):
        trainer.train(create_examples().repeat(), epochs=1)
