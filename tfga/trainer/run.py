"""`Run`: the one owner of a run's state, from loading a checkpoint to saving one."""

import dataclasses
import gc
import logging
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from tfga.accumulation.sharded_state import shard_optimizer
from tfga.autotune.autotuner import Autotuner, Workload
from tfga.checkpoint.manager import Checkpoint
from tfga.checkpoint.model_dir import ModelDir, restore_window
from tfga.checkpoint.schema import decode_state, encode_state
from tfga.checkpoint.state import RunSettings, RunState
from tfga.checkpoint.variables import VariableStore
from tfga.compat import optimizers
from tfga.compat.optimizers import Optimizer
from tfga.compat.variables import Variable
from tfga.data.plan import DataPosition
from tfga.data.reader import DatasetReader, Source
from tfga.data.stream import DataStream, PassStatus
from tfga.diagnostics.startup_log import log_configuration, log_resume
from tfga.engine.computation import Computation
from tfga.engine.model_building import build_model, get_model_settings, translate_shape_errors
from tfga.engine.spec import ExecutionConfig, TrainingSpec, XlaMode
from tfga.engine.step_budget import StepBudget
from tfga.engine.train_runner import Progress, TrainRunner, create_training_target, restart_window
from tfga.errors import InputError, RunError
from tfga.trainer.metrics_writer import MetricsWriter

log = logging.getLogger("tfga")


class _Trace(NamedTuple):
    """What is traced for one set of model, optimizer and example settings."""

    computation: Computation
    autotuner: Autotuner


class Run:
    """The state, the data stream and the variables of a run, and the runner that advances them.

    Attributes:
        store: None until a call has built the model and the optimizer.
        later_epoch_count: the passes over the data that will follow this one.
    """

    def __init__(self, spec: TrainingSpec, model_dir: ModelDir | None) -> None:
        self.spec, self.model_dir = spec, model_dir
        self.store: VariableStore | None = None
        self.later_epoch_count = 0
        self._start_from(None)

    def _start_from(self, checkpoint: Checkpoint | None) -> None:
        self.state = decode_state(checkpoint.state) if checkpoint else RunState()
        self.stream = DataStream(self.spec.cluster, self.state.data)
        # The variables wait until the model is built, and the buffers until tuning is over.
        self._pending_variables = self._pending_buffers = checkpoint
        self._has_skipped_call, self._is_resumed = False, checkpoint is not None
        self._trace: _Trace | None = None
        self._trace_key: Hashable = None
        self._runner: TrainRunner | None = None
        self._saved_progress = self._get_progress()
        self.metrics_writer: MetricsWriter | None = None
        self.step_budget = StepBudget(self.spec.cluster)
        self.last_save_seconds = 0.0

    def _get_progress(self) -> Hashable:
        return self.state.position, self.state.history.last_evaluated_update

    def load_checkpoint(self) -> bool:
        """Replaces the state with the newest checkpoint's. Returns whether there is one."""
        if self.model_dir is None:
            return False
        is_saved = (
            self._runner
            and self._runner.is_consistent
            and self._get_progress() == self._saved_progress
        )
        is_current = not self.model_dir.has_unknown_checkpoints() and is_saved
        checkpoint = self.model_dir.load_checkpoint()
        if is_current:  # Only the variables can differ, so the data stream goes on.
            self._pending_variables = checkpoint
        elif checkpoint:
            self._start_from(checkpoint)
        return checkpoint is not None

    def _get_store(self, optimizer: Optimizer, extra_variables: list[Variable]) -> VariableStore:
        if self.store is None or self.store.optimizer is not optimizer:
            if self.spec.tuning.shard_optimizer:
                shard_optimizer(optimizer, self.spec.cluster.strategy)
            return VariableStore(self.spec.cluster, self.spec.model, optimizer, extra_variables)
        self.store.extra_variables = extra_variables
        return self.store

    def restore_variables(self, optimizer: Optimizer, extra_variables: list[Variable]) -> None:
        """Builds the optimizer, and assigns the values of a checkpoint that was loaded."""
        store = self._get_store(optimizer, extra_variables)
        if self._pending_variables:
            store.restore_variables(self._pending_variables)
        store.build_optimizer()
        self.store, self._pending_variables = store, None

    def _skip_call(self, optimizer: Optimizer, reader: DatasetReader) -> None:
        """Restores the variables, and leaves them pending for the first call that has work.

        What the program does to them between completed calls is in the checkpoint already.
        """
        checkpoint = self._pending_variables
        if checkpoint is None or self._has_skipped_call:
            return
        extra_variables = Computation(self.spec, reader.spec, training=True).extra_variables
        store = self._get_store(optimizer, extra_variables)
        if store.has_saved_shapes(checkpoint):
            store.restore_variables(checkpoint)
            self.store, self._has_skipped_call = store, True
        else:  # The program may add variables before its next call.
            log.warning("The model does not fit %s yet, so it was not restored.", checkpoint.path)

    def prepare_call(
        self, optimizer: Optimizer, dataset: Source, updates: int | None, on_data_change: str | None
    ) -> bool:
        """Resumes, traces and tunes, as far as an earlier call of `train` has not.

        Returns False if the run has already completed this call.
        """
        if self.model_dir and self.model_dir.has_unknown_checkpoints():
            self.load_checkpoint()
        if self._runner and not self._runner.is_consistent:
            raise RunError(
                "Training failed part-way through a step. Make a new `Trainer` to go on."
            )
        position = self.state.position
        batch_size = self.spec.get_batch_size(position.update)
        reader, status = self.stream.open_dataset(
            dataset, position, updates, batch_size, on_data_change
        )
        if status is PassStatus.STARTED and position.is_inside_window:
            self._discard_partial_window()
        build_model(self.spec, reader)
        if status is PassStatus.COMPLETED:
            with translate_shape_errors(reader):
                self._skip_call(optimizer, reader)
            return False
        self._prepare_runner(optimizer, reader, updates)
        return True

    def update_trace(self, updates: int | None) -> None:
        """Traces again if a setting has changed since `prepare_call`."""
        if not self.is_inside_window:
            self._prepare_runner(self.optimizer, self.reader, updates)

    def _prepare_runner(
        self, optimizer: Optimizer, reader: DatasetReader, updates: int | None
    ) -> None:
        with translate_shape_errors(reader):
            changes = self._update_settings(reader)
            if self._trace_key != self._get_trace_key(optimizer, reader):
                self._create_trace(optimizer, reader)
            if self._runner is None:
                self._create_runner(reader, updates, changes)
            else:
                self._update_runner(self._runner, reader, updates)
        self._trace_key = self._get_trace_key(optimizer, reader)  # Tracing may set attributes.

    @property
    def reader(self) -> DatasetReader:
        assert self._runner
        return self._runner.reader

    @property
    def optimizer(self) -> Optimizer:
        return self.computation.target.optimizer

    def take_resumed_flag(self) -> bool:
        """True once after a checkpoint was loaded."""
        is_resumed, self._is_resumed = self._is_resumed, False
        return is_resumed

    def _discard_partial_window(self) -> None:
        """Its examples were those of another dataset."""
        position = self.state.position
        self.state.position = DataPosition(
            position.update, position.next_example, position.next_example
        )
        if self._runner:
            self.computation.target.buffers.reset()

    def _get_window_size(self, position: DataPosition) -> int:
        """The size of the partial window or, if there is none, of the last."""
        update = position.update if position.is_inside_window else max(0, position.update - 1)
        return self.spec.get_batch_size(update)

    def _update_settings(self, reader: DatasetReader) -> list[str]:
        """Moves to the settings of this process. Returns what changed, or rejects the change."""
        previous, position, cluster = self.state.settings, self.state.position, self.spec.cluster
        current = RunSettings(
            self._get_window_size(position),
            self.spec.micro_batch_size,
            cluster.replica_count,
            cluster.worker_count if reader.is_sharded else 1,
        )
        if (
            self._pending_buffers
            and position.is_inside_window
            and previous.batch_size != current.batch_size
        ):
            raise InputError(
                f"The run stopped inside a batch of {previous.batch_size}, so batch_size cannot "
                f"become {current.batch_size} yet. Finish update {position.update + 1} with the "
                "old size first."
            )
        self.state.settings = current
        before, now = encode_state(previous), encode_state(current)
        return [f"{key}: {before[key]} -> {now[key]}" for key in now if before[key] != now[key]]

    def _get_trace_key(self, optimizer: Optimizer, reader: DatasetReader) -> Any:
        """Everything that a trace takes as a constant, and a user can change between calls."""
        model = self.spec.model
        return (
            reader.spec.structure,
            [id(variable) for variable in model.trainable_variables],
            get_model_settings(self.spec),
            id(optimizer),
            optimizers.get_settings(optimizer),
        )

    def _create_trace(self, optimizer: Optimizer, reader: DatasetReader) -> None:
        if self._trace:
            self._trace = self._trace_key = self._runner = None
            gc.collect()  # Graphs are cyclic, and these hold a copy of the weights.
        computation = Computation(self.spec, reader.spec, training=True)
        self.restore_variables(optimizer, computation.extra_variables)
        computation.targets = [create_training_target(computation, optimizer)]
        self._trace = _Trace(computation, Autotuner(computation, self.state.choices))

    @property
    def computation(self) -> Computation:
        assert self._trace
        return self._trace.computation

    def _estimate_workload(self, reader: DatasetReader, updates: int | None) -> Workload:
        position = self.state.position
        last_update = max(position.update, (updates or 0) - 1)
        batch_size = max(map(self.spec.get_batch_size, (position.update, last_update)))
        end = min(math.inf if updates is None else updates * batch_size, reader.end or math.inf)
        end += self.later_epoch_count and self.later_epoch_count * (end - reader.origin)
        end = min(self.spec.cluster.all_gather_object(end))
        # Where more calls may follow, the work so far hints at how much is to come.
        is_final = updates is None or self.model_dir is not None
        example_count = end - position.next_example if is_final else end
        return Workload(batch_size, reader.chunk_size, example_count, is_final)

    def _create_runner(
        self, reader: DatasetReader, updates: int | None, changes: list[str]
    ) -> None:
        assert self._trace and self.store
        (computation, autotuner), checkpoint = self._trace, self._pending_buffers
        config = autotuner.select_config(reader.sample, self._estimate_workload(reader, updates))
        if self.state.position.is_inside_window:
            if checkpoint and self.store.has_same_trainable_variables(checkpoint):
                restore_window(checkpoint, computation.target.buffers)
            else:
                self.state.position = restart_window(self.spec.cluster, reader, self.state.position)
        self._start_runner(config, reader)
        self._pending_buffers = None
        if self.spec.cluster.is_chief:
            batch_size = self.spec.get_batch_size(self.state.position.update)
            log_configuration(self.spec, config, autotuner.check_result, batch_size)
            if checkpoint:
                log_resume(checkpoint.path, self.state.position, changes)

    def _update_runner(
        self, runner: TrainRunner, reader: DatasetReader, updates: int | None
    ) -> None:
        assert self._trace
        config = runner.config
        if config.xla_mode is XlaMode.POSTPONED and not self.state.position.is_inside_window:
            workload = self._estimate_workload(reader, updates)
            config = self._trace.autotuner.measure_xla(config, reader.sample, workload)
        if config != runner.config or reader is not runner.reader:
            self._start_runner(config, reader)

    def _start_runner(self, config: ExecutionConfig, reader: DatasetReader) -> None:
        self._runner = TrainRunner(self.computation, config, reader, self.state.position)
        self.state.choices = config.get_choices()

    @property
    def is_inside_window(self) -> bool:
        return bool(self._runner and self._runner.planner.is_inside_window)

    def has_more_steps(self, max_updates: int) -> bool:
        assert self._runner
        return self._runner.has_more_steps(max_updates)

    def run_steps(self, max_updates: int) -> Progress:
        """Makes one call into TensorFlow."""
        assert self._runner
        progress = self._runner.run_steps(self.step_budget.remaining_steps, max_updates)
        self.state.position = self._runner.planner.position
        self.state.choices = self._runner.config.get_choices()
        return progress

    def upload_logs(self) -> None:
        if self.metrics_writer:
            self.metrics_writer.upload_logs()

    def save_checkpoint(self) -> None:
        """Saves, if there is a `model_dir` and anything has changed."""
        assert self._runner and self.store
        self.state.position = position = self._runner.planner.gather_exact_position()
        if self.model_dir:  # First, because a resumed run does not log the saved updates again.
            self.spec.cluster.run_on_chief(self.upload_logs)
        if self.model_dir and self._get_progress() != self._saved_progress:
            if self.computation.has_first_pass:  # Its results are not saved.
                position = position.restart_window()
            self.stream.record_position(position)
            settings = dataclasses.replace(
                self.state.settings, batch_size=self._get_window_size(position)
            )
            state = dataclasses.replace(self.state, position=position, settings=settings)
            self.model_dir.save_checkpoint(state, self.store, self.computation.target.buffers)
        self._saved_progress = self._get_progress()
        self.last_save_seconds = self.step_budget.elapsed_seconds
