"""Candidates whose update is to save or restore a model with its Adam state."""

import functools
import tempfile

import tensorflow as tf

from benchmark.candidates import Job, Train, create_trainer


def _create_trainer_actions(job: Job, directory: str):
    trainer = create_trainer(job, model_dir=directory, jit_compile=False)
    trainer.train(job.dataset, 1)
    run = trainer._run  # The public interface saves and restores only while it trains.

    def save_checkpoint() -> None:
        with trainer.locked():
            run.model_dir.save_checkpoint(run.state, run.store, run.computation.target.buffers)

    return save_checkpoint, lambda: run.store.restore_variables(run.model_dir.load_checkpoint())


def _create_keras_actions(job: Job, directory: str):
    """As in `BackupAndRestore`."""
    model, path = job.model, f"{directory}/model.weights.h5"
    model.compile(job.create_adam())
    model.optimizer.build(model.trainable_variables)
    return lambda: model.save_weights(path), lambda: model.load_weights(path)


def _create_tensorflow_actions(job: Job, directory: str):
    optimizer, path = job.create_adam(), f"{directory}/checkpoint"
    optimizer.build(job.model.trainable_variables)
    checkpoint = tf.train.Checkpoint(model=job.model, optimizer=optimizer)
    return lambda: checkpoint.write(path), lambda: checkpoint.read(path).assert_consumed()


def _create_loop(create_actions, restores: bool, job: Job) -> Train:
    save, restore = create_actions(job, tempfile.mkdtemp())  # The benchmark removes it.
    save()

    def repeat_action(count: int) -> None:
        for _ in range(count):
            restore() if restores else save()

    return repeat_action


FACTORY_BY_NAME = {
    f"{prefix}-{action}": functools.partial(_create_loop, create_actions, action == "restore")
    for prefix, create_actions in {
        "trainer": _create_trainer_actions,
        "keras": _create_keras_actions,
        "tensorflow": _create_tensorflow_actions,
    }.items()
    for action in ("save", "restore")
}
