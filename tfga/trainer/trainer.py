"""`Trainer`: the public interface of the compiled loop."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfga.accumulation.update import check_no_nested_accumulation
from tfga.arguments import validate_integer
from tfga.checkpoint.export import WriteFiles, export_files, export_model
from tfga.checkpoint.model_dir import ModelDir
from tfga.checkpoint.schema import decode_state
from tfga.checkpoint.state import LogRecord
from tfga.checkpoint.variables import VariableStore
from tfga.compat import layers, optimizers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.layers import Model
from tfga.compat.optimizers import Optimizer
from tfga.compat.patching import patch_attribute
from tfga.data.reader import Source
from tfga.data.schedules import BatchSize
from tfga.data.stream import DATA_CHANGE_POLICIES
from tfga.distribute.cluster import Cluster
from tfga.engine.keras_callbacks import has_batch_hooks, list_callbacks
from tfga.engine.spec import Choices, TrainingSpec, Tuning
from tfga.errors import InputError
from tfga.forward.model_state import get_model_strategy
from tfga.objectives.base import LossFn
from tfga.objectives.compiled.objective import CompiledStep
from tfga.objectives.metrics import Results
from tfga.storage.directory import Directory
from tfga.storage.selection import open_directory, open_parent_directory
from tfga.trainer.evaluator import Evaluator
from tfga.trainer.options import Saving, Validation
from tfga.trainer.predictor import Predictor
from tfga.trainer.run import Run
from tfga.trainer.train_call import TrainCall, TrainRequest

log = logging.getLogger("tfga")


class Trainer:
    """Trains with batches of `batch_size`, however few examples fit in memory at once.

    >>> import keras
    >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    >>> def loss_fn(model, batch, training):
    ...     return tf.reduce_sum(model(batch, training=training)), tf.shape(batch)[0]
    >>> trainer = Trainer(model, keras.optimizers.SGD(1.0), loss_fn, 3, micro_batch_size=2)
    >>> _ = trainer.train(tf.data.Dataset.from_tensor_slices([[1.0], [2.0], [6.0]]))
    >>> model.get_weights()[0].item()
    -3.0

    Args:
        model: made inside `strategy.scope()`, like `optimizer`.
        optimizer: by default, the one that the model was compiled with.
        loss_fn: `(model, batch, training)` -> `(loss_sum, weight)`, optionally with a dict of
            metrics, each a sum or a `Ratio`. Or a `CoupledLoss`. By default, the model's compiled
            loss and metrics, on examples `x`, `(x, y)` or `(x, y, sample_weight)`.
        batch_size: the examples behind one update, or a function of the update count.
        micro_batch_size: the most examples that pass through one replica at once. Left out, tfga
            chooses.
        strategy: by default, the one that the model was made under.
        model_dir: the directory for checkpoints and logs, as a path or an `s3://` or `gs://` URL.
            A run in it is resumed.
        log_every: the updates between log lines.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer = None,
        loss_fn: LossFn | None = None,
        batch_size: BatchSize | None = None,
        micro_batch_size: int | None = None,
        strategy: tf.distribute.Strategy | None = None,
        model_dir: str | os.PathLike[str] | Directory | None = None,
        *,
        log_every: int = 1,
        saving: Saving | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        cluster = Cluster(strategy or get_model_strategy(model))
        optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if loss_fn is None:
            keras_adapter.check_fit_is_supported("A `Trainer` without `loss_fn`")
        if optimizer is None or (loss_fn is None and not getattr(model, "compiled", False)):
            raise InputError("Compile the model, or give `Trainer` an `optimizer` and a `loss_fn`.")
        if batch_size is None:
            raise InputError("`Trainer` needs `batch_size`, the examples behind one update.")
        self._spec = TrainingSpec(
            cluster,
            model,
            CompiledStep() if loss_fn is None else loss_fn,
            batch_size,
            micro_batch_size,
            tuning or Tuning(),
        )
        self._saving, self._log_every = saving or Saving(), validate_integer("log_every", log_every)
        check_no_nested_accumulation(optimizer)
        if any(layer.compute_dtype == "float16" for layer in layers.list_layers(model)):
            with cluster.strategy.scope():
                optimizer = optimizers.add_loss_scaling(optimizer)
        self.model, self.optimizer = model, optimizer
        self._model_dir = None
        if model_dir is not None:
            self._model_dir = ModelDir(open_directory(model_dir), cluster, self._saving.keep)
        self._run = Run(self._spec, self._model_dir)
        self._evaluator, self._predictor = Evaluator(self._run), Predictor(self._spec)

    @property
    def update(self) -> int:
        """The updates made so far, skipped ones included, with those of a run in `model_dir`."""
        if self._run.store is None and self._model_dir:
            checkpoint = self._model_dir.checkpoints.find_latest_locally()
            return decode_state(checkpoint.state).position.update if checkpoint else 0
        return self._run.state.position.update

    @property
    def choices(self) -> Choices:
        """The micro-batch size, the compiler and the lanes in use."""
        return self._run.state.choices

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs out of `model_dir`, as `train` does, for longer than one call."""
        return self._model_dir.hold_lock() if self._model_dir else contextlib.nullcontext()

    def train(
        self,
        dataset: Source,
        updates: int | None = None,
        validation: Validation | None = None,
        on_start: Callable[[], dict[str, str] | None] | None = None,
        *,
        epochs: int | None = None,
        callbacks: Sequence[Any] = (),
        on_data_change: str | None = None,
    ) -> LogRecord:
        """Trains until the update count reaches `updates` or the data ends.

        Update `i` takes the next `batch_size` examples after those of update `i - 1`, so a later
        call or process goes on where this one stops. A later call with another dataset starts at
        its first example, and so does each further call without `updates`: it is one more epoch.

        Args:
            dataset: single examples: a dataset, a `Seekable`, or a function of `InputContext` that
                gives each worker its own.
            on_start: called on the chief once all checks have passed. It may return texts, by
                name, for TensorBoard.
            epochs: in place of `updates`, the passes over the data. Each ends with its short batch,
                an evaluation and a checkpoint.
            callbacks: Keras's. A batch is an update. Without `epochs`, an epoch lasts until the
                next evaluation.
            on_data_change: where a resumed run finds other examples than it was saved with,
                "restart" reads the dataset from its first example, and "continue" from the saved
                position. By default the run stops.

        Returns:
            The last update's line of `metrics.jsonl`.

        Raises:
            Interrupted: after SIGTERM or Ctrl-C on any worker, once the run is saved.
        """
        updates = None if updates is None else validate_integer("updates", updates, minimum=0)
        if on_data_change not in DATA_CHANGE_POLICIES:
            raise InputError(
                f"on_data_change must be 'restart' or 'continue', not {on_data_change!r}."
            )
        if epochs is not None and updates is not None:
            raise InputError("Pass `updates` or `epochs`, not both.")
        epochs = None if epochs is None else validate_integer("epochs", epochs, minimum=0)
        request = TrainRequest(updates, epochs, validation, list_callbacks(callbacks), on_start)
        with self.locked(), self._expose_optimizer(bool(request.callbacks)):
            self._check_workers_agree(request)
            call = TrainCall(self._run, self._evaluator, request, self._saving, self._log_every)
            call.run_epochs(self.optimizer, dataset, on_data_change)
        return dict(self._run.state.history.last_record)

    def _expose_optimizer(self, has_callbacks: bool) -> contextlib.AbstractContextManager[None]:
        """Callbacks and `train_step` look for it in the model."""
        if not has_callbacks and not self._spec.is_compiled:
            return contextlib.nullcontext()
        return patch_attribute(self.model, "optimizer", self.optimizer)

    def evaluate(
        self, dataset: Source, averaged: bool = False, *, from_checkpoint: bool = False
    ) -> Results:
        """The loss and the metrics over every example, once.

        Args:
            averaged: whether to use the optimizer's moving averages of the weights, if it has any.
            from_checkpoint: whether to load the newest checkpoint in `model_dir` into the model
                first. Otherwise the model is evaluated as it is.
        """
        if from_checkpoint and not self._run.load_checkpoint():
            raise InputError("`from_checkpoint` needs a model_dir that has a checkpoint.")
        is_unused = self._run.store is None and not from_checkpoint
        if is_unused and self._model_dir and self._model_dir.checkpoints.list_names():
            log.warning(
                "Evaluating the model's own weights. For the run in %s, pass from_checkpoint=True.",
                self._model_dir.directory,
            )
        optimizer = self.optimizer if from_checkpoint else None
        return self._evaluator.evaluate_dataset(dataset, averaged, restored_optimizer=optimizer)

    def predict(self, dataset: Source, averaged: bool = False) -> Any:
        """The model's outputs for every example, in their order, on every worker.

        Each output is an array or, if its shape differs between examples, a list of arrays.

        Args:
            dataset: the model's inputs, or tuples that start with them.
            averaged: as for `evaluate`.
        """
        spec, store = self._spec, self._run.store
        size = spec.micro_batch_size or self.choices.micro_batch_size
        size = size or spec.get_per_replica_size(spec.get_batch_size(0))
        with store.use_averages() if averaged and store else contextlib.nullcontext():
            return self._predictor.predict_dataset(dataset, size)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Saves a `.keras` file at a path or URL, with averaged weights if there are any."""
        store, (directory, name) = self._get_trained_store(), open_parent_directory(path)
        export_model(self._spec.cluster, store, self._get_locked_directory(directory), name)

    def export_files(
        self, directory: str | os.PathLike[str] | Directory, write_files: WriteFiles
    ) -> None:
        """Saves the model in a format of your own, with averaged weights if there are any.

        Args:
            directory: a path or URL. Each file appears there only once it is complete.
            write_files: takes the model and an empty local directory to write into.
        """
        store, target = (
            self._get_trained_store(),
            self._get_locked_directory(open_directory(directory)),
        )
        export_files(self._spec.cluster, store, target, write_files)

    def _get_trained_store(self) -> VariableStore:
        if self._run.store is None:
            raise InputError("There is nothing to export yet. Call `train` first.")
        return self._run.store

    def _get_locked_directory(self, directory: Directory) -> Directory:
        """For `model_dir` itself, returns the object that holds the lock and checks it."""
        if self._model_dir and directory.location == self._model_dir.directory.location:
            return self._model_dir.directory
        return directory

    def _check_workers_agree(self, request: TrainRequest) -> None:
        spec, validation = self._spec, request.validation
        settings = {
            "batch_size": spec.get_batch_size(0),
            "micro_batch_size": spec.micro_batch_size,
            "updates": request.updates,
            "epochs": request.epochs,
            "callbacks": [bool(request.callbacks), has_batch_hooks(request.callbacks, "train")],
            "tuning": repr(spec.tuning),
            "saving": repr(self._model_dir and self._saving),
            "log_every": self._log_every,
            "validation": validation and [validation.every, validation.patience],
        }
        spec.cluster.check_settings_are_equal(settings)
