"""Building, training and evaluating the task that a gin config describes."""

import argparse
import contextlib
import dataclasses
import json
import logging
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tfga import api
from tfga.arguments import validate_integer
from tfga.checkpoint.manager import list_checkpoints
from tfga.cli import gin_config, gin_record, gin_registry, migration
from tfga.cli.gin_errors import translate_config_errors
from tfga.cli.prediction_record import check_labels_are_unchanged, write_prediction_record
from tfga.cli.strategy import (
    create_strategy,
    describe_devices,
    handle_worker_failure,
    select_precision,
)
from tfga.cli.tf_config import TFConfig
from tfga.distribute.cluster import Cluster
from tfga.errors import FAILED, InputError
from tfga.storage.directory import Directory
from tfga.storage.selection import download_if_url, open_directory

log = logging.getLogger("tfga")


@gin.configurable("Runtime", module="tfga")
@dataclasses.dataclass(frozen=True)
class Runtime:
    """Process-wide settings, applied before any model is built.

    Attributes:
        precision: "float32", "mixed_bfloat16", "mixed_float16", or "auto" for the second on GPUs
            that have it and otherwise the first.
        strategy: "one_device", "mirrored" or "multi_worker". If None, the environment selects it.
        deterministic: whether to enable TensorFlow's op determinism.
        worker_wait_seconds: the timeout for all workers to start.
        communication: between workers, "nccl", "ring", or "auto" for NCCL on GPUs.
    """

    seed: int = 0
    precision: str = "float32"
    strategy: str | None = None
    deterministic: bool = False
    worker_wait_seconds: float = 300
    communication: str = "auto"


@gin.configurable("Task", module="tfga")
@dataclasses.dataclass(frozen=True)
class Task:
    """What to train. It is built inside the strategy's scope.

    Attributes:
        optimizer: with `loss_fn`, by default that of a compiled model.
        epochs: if set, `updates` is ignored.
        initial_weights: the path or URL of a `.keras` or `.weights.h5` file to start from.
        finish: called on the chief with the trained model and `model_dir`. For a URL, that is a
            local copy of its top-level files, from which new and modified files are uploaded.
        on_data_change: as in `Trainer.train`.
        export: writes further files of the trained model, as in `Trainer.export_files`.
        prediction: the settings of `tfga.predict`, from a shipped corpus.
    """

    model: Any
    dataset: Any
    optimizer: Any = None
    loss_fn: Any = None
    updates: int | None = None
    epochs: int | None = None
    callbacks: Sequence[Any] = ()
    validation: api.Validation | None = None
    initial_weights: str | None = None
    finish: Callable[[Any, pathlib.Path], None] | None = None
    on_data_change: str | None = None
    export: Callable[[Any, pathlib.Path], None] | None = None
    prediction: dict[str, Any] | None = None


def run_experiment(flags: argparse.Namespace, tf_config: TFConfig | None) -> int:
    """Returns the exit status."""
    gin_registry.register_configurables()
    with contextlib.ExitStack() as stack:
        gin_files = [stack.enter_context(download_if_url(file)) for file in flags.gin_file]
        gin_config.parse_config(gin_files, flags.gin_bindings, flags.gin_search_paths)
    with translate_config_errors():
        runtime = Runtime()
        keras.mixed_precision.set_global_policy(select_precision(runtime.precision))
    if flags.verify or flags.fetch_only:
        task = _build_task(runtime, tf.distribute.get_strategy())
        if flags.verify and task.loss_fn is None:
            raise InputError(
                "--verify needs Task.loss_fn. A compiled loss is checked as it starts."
            )
        return (
            FAILED if flags.verify and not api.verify(task.model, task.loss_fn, task.dataset) else 0
        )
    model_dir = open_directory(flags.model_dir)
    strategy = create_strategy(
        runtime.strategy,
        tf_config,
        flags.cpu_replicas,
        runtime.worker_wait_seconds,
        runtime.communication,
    )
    cluster = Cluster(strategy)
    log.info("Devices: %s.", describe_devices(strategy))
    with handle_worker_failure(tf_config):
        migration.preserve_earlier_defaults(model_dir)
        cluster.check_settings_are_equal(gin_record.parse_bindings(gin.config_str()))
        task = _build_task(runtime, strategy)
        if task.on_data_change is None and list_checkpoints(model_dir):
            check_labels_are_unchanged(model_dir, task.prediction)
        with translate_config_errors():
            saving, tuning = (gin.get_configurable(cls)() for cls in (api.Saving, api.Tuning))
            trainer = gin.get_configurable(api.Trainer)(
                task.model,
                task.optimizer,
                task.loss_fn,
                strategy=strategy,
                model_dir=model_dir,
                saving=saving,
                tuning=tuning,
            )
        if flags.eval_only:
            _evaluate_task(trainer, task, model_dir, cluster.is_chief)
            return 0
        with trainer.locked():
            _train_task(trainer, task, model_dir, cluster)
        log.info("Done. The model and the logs are in %s.", model_dir)
    return 0


def _build_task(runtime: Runtime, strategy: tf.distribute.Strategy) -> Task:
    keras.utils.set_random_seed(validate_integer("The seed", runtime.seed, minimum=0))
    if runtime.deterministic:
        tf.config.experimental.enable_op_determinism()
    with translate_config_errors(), strategy.scope():
        task = Task()  # type: ignore[call-arg]
        for name in ("model", "optimizer"):
            value = getattr(task, name)
            is_object = hasattr(value, "variables") and not isinstance(value, type)
            if not is_object and (name == "model" or value is not None):
                raise InputError(
                    f"Task.{name} must be an object, as in @name(), with the brackets."
                )
        if task.updates is not None:
            validate_integer("The number of updates", task.updates)
        if task.initial_weights:
            with download_if_url(str(task.initial_weights)) as path:
                task.model.load_weights(path)
    return task


def _train_task(trainer: api.Trainer, task: Task, model_dir: Directory, cluster: Cluster) -> None:
    def record_prediction() -> None:
        write_prediction_record(model_dir, task.prediction, trainer.choices.micro_batch_size)

    def record_settings() -> dict[str, str]:
        record_prediction()  # `best.keras` can be used long before the run ends.
        return gin_record.record_config(model_dir)

    trainer.train(
        task.dataset,
        task.updates if task.epochs is None else None,
        task.validation,
        record_settings,
        epochs=task.epochs,
        callbacks=task.callbacks,
        on_data_change=task.on_data_change,
    )
    # If the run was complete already, `model_dir` still has the labels that the model learned.
    cluster.run_on_chief(lambda: check_labels_are_unchanged(model_dir, task.prediction))
    trainer.export(model_dir.get_location("model.keras"))
    if task.export:
        trainer.export_files(model_dir, task.export)
    cluster.run_on_chief(record_prediction)  # A completed run does not start again.
    cluster.run_on_chief(lambda: _finish_task(task, model_dir))


def _finish_task(task: Task, model_dir: Directory) -> None:
    if task.finish:
        working_copy = model_dir.create_working_copy(model_dir.list_files())
        with working_copy.edit_files():
            task.finish(task.model, working_copy.path)
        working_copy.upload_changes()


def _evaluate_task(trainer: api.Trainer, task: Task, model_dir: Directory, is_chief: bool) -> None:
    if task.validation is None:
        raise InputError("--eval_only needs Task.validation.")
    has_checkpoint = bool(list_checkpoints(model_dir))
    if not task.initial_weights and not has_checkpoint:
        raise InputError(f"There is no checkpoint in {model_dir} to evaluate.")
    # `initial_weights` overrides the checkpoint only if it differs from the recorded value.
    recorded = gin_record.read_recorded_value(model_dir, "Task.initial_weights")
    has_new_initial_weights = bool(task.initial_weights) and repr(task.initial_weights) != recorded
    from_checkpoint = has_checkpoint and not has_new_initial_weights
    results = trainer.evaluate(task.validation.dataset, True, from_checkpoint=from_checkpoint)
    if is_chief:
        print(json.dumps({"update": trainer.update if from_checkpoint else 0, **results}))
