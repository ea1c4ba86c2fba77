"""One call of `Trainer.train`: its epochs, and the callbacks of each."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfga.compat import optimizers
from tfga.compat.optimizers import Optimizer
from tfga.data.reader import Source, select_epoch
from tfga.errors import InputError, RunError
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.callbacks.checkpointing import CheckpointCallback
from tfga.trainer.callbacks.keras_adapter import KerasCallbackAdapter
from tfga.trainer.callbacks.metrics_log import MetricsFileCallback
from tfga.trainer.callbacks.progress import open_progress_callbacks
from tfga.trainer.callbacks.stopping import EarlyStoppingCallback, NonFiniteCallback
from tfga.trainer.callbacks.validation import ValidationCallback, reset_outdated_score
from tfga.trainer.controller import Controller
from tfga.trainer.evaluator import Evaluator
from tfga.trainer.metrics_writer import MetricsWriter
from tfga.trainer.options import Saving, Validation
from tfga.trainer.preemption import capture_stop_signals
from tfga.trainer.run import Run

log = logging.getLogger("tfga")

_ALREADY_TRAINED = "Nothing to train: by update %d, the run has already completed this call."


class TrainRequest(NamedTuple):
    """Arguments of `Trainer.train`."""

    updates: int | None
    epochs: int | None
    validation: Validation | None
    callbacks: Sequence[Any]
    on_start: Callable[[], dict[str, str] | None] | None


class TrainCall:
    """Each epoch is a pass of the data stream, so a resumed run skips those it has completed."""

    def __init__(
        self, run: Run, evaluator: Evaluator, request: TrainRequest, saving: Saving, log_every: int
    ) -> None:
        self._run, self._evaluator, self._request = run, evaluator, request
        self._saving, self._log_every = saving, log_every
        self._keras_adapter: KerasCallbackAdapter | None = None

    def run_epochs(self, optimizer: Optimizer, dataset: Source, on_data_change: str | None) -> None:
        run, (updates, epochs, *_) = self._run, self._request
        epoch_count, first_update = 1 if epochs is None else epochs, None
        with contextlib.ExitStack() as stack:
            for epoch in range(epoch_count):
                run.later_epoch_count = epoch_count - epoch - 1
                source = dataset if epochs is None else select_epoch(dataset, epoch)
                if not run.prepare_call(optimizer, source, updates, on_data_change):
                    continue
                if first_update is None:
                    first_update, stop_request = run.state.position.update, self._start_call(stack)
                if self._keras_adapter and epochs is not None:
                    self._keras_adapter.epoch_index = epoch
                with self._open_callbacks(stop_request) as callbacks:
                    Controller(run, callbacks, updates).run_training()
                    if not run.stream.is_pass_complete or any(x.should_stop() for x in callbacks):
                        break
                on_data_change = None  # It concerns the checkpoint's epoch alone.
        update = run.state.position.update
        is_idle = first_update is None or (updates is None and first_update == update)
        if is_idle and epoch_count and run.spec.cluster.is_chief:
            log.warning(_ALREADY_TRAINED, update)

    def _start_call(self, stack: contextlib.ExitStack) -> threading.Event:
        """Makes the last checks, starts the logs and the callbacks, and captures signals."""
        run, (updates, epochs, validation, callbacks, _) = self._run, self._request
        if epochs is not None and run.spec.cluster.is_true_on_any(run.reader.is_infinite):
            raise InputError("With `epochs`, the dataset must end. Remove its `.repeat()`.")
        if validation:
            digest = self._evaluator.check_validation(validation)
            reset_outdated_score(run.state.history, validation, digest)
        run.spec.cluster.run_on_chief(self._start_logging)
        stack.callback(self._upload_remaining_logs)
        if callbacks:
            self._keras_adapter = KerasCallbackAdapter(
                run, callbacks, epochs, lambda: run.update_trace(updates)
            )
            stack.enter_context(self._keras_adapter.run_training())
        return stack.enter_context(capture_stop_signals())

    def _start_logging(self) -> None:
        run, on_start = self._run, self._request.on_start
        texts = on_start() if on_start else None
        if run.model_dir:
            update = run.state.position.update
            if run.metrics_writer is None:
                run.metrics_writer = MetricsWriter(run.model_dir.directory, update)
            for name, text in (texts or {}).items():
                run.metrics_writer.write_text(name, text, update)

    def _upload_remaining_logs(self) -> None:
        """Only a failed call has any. They help to diagnose its error, and must not replace it."""
        with contextlib.suppress(RunError):
            self._run.upload_logs()

    @contextlib.contextmanager
    def _open_callbacks(self, stop_request: threading.Event) -> Iterator[list[Callback]]:
        """The callbacks of one epoch, in the order that they run in."""
        run, callbacks = self._run, list[Callback]()
        updates, epochs, validation, *_ = self._request
        with contextlib.ExitStack() as stack:
            run.step_budget.start_timing(stop_request)
            if run.spec.cluster.is_chief:
                callbacks += stack.enter_context(
                    open_progress_callbacks(run.state, self._log_every, updates)
                )
            if run.metrics_writer:
                callbacks.append(
                    MetricsFileCallback(run.state.history, self._log_every, run.metrics_writer)
                )
            callbacks.append(NonFiniteCallback(run, optimizers.scales_loss(run.optimizer)))
            if validation:
                callbacks.append(
                    ValidationCallback(
                        run, self._evaluator, validation, stop_request, callbacks, bool(epochs)
                    )
                )
            if validation and validation.patience:
                callbacks.append(EarlyStoppingCallback(run, validation.patience))
            if self._keras_adapter:
                callbacks.append(self._keras_adapter)
            yield [*callbacks, CheckpointCallback(run, self._saving)]
