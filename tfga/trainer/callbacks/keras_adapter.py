"""Running Keras's callbacks from the outer loop."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfga.accumulation.buffers import WindowTotals
from tfga.compat import optimizers
from tfga.compat.optimizer_shards import swap_averages_by_assignment
from tfga.engine.keras_callbacks import has_batch_hooks, redirect_paths
from tfga.engine.train_runner import UpdateRecord
from tfga.forward.model_state import restore_variables_on_exit
from tfga.objectives.metrics import Results, add_totals
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.run import Run

# What `ReduceLROnPlateau`, `EarlyStopping` and `ModelCheckpoint` remember between epochs.
_SAVED_ATTRIBUTES = ("best", "best_epoch", "cooldown_counter", "wait")


class KerasCallbackAdapter(Callback):
    """A batch is an update. Without `epochs`, an epoch lasts until the next evaluation.

    Args:
        update_trace: makes what the callbacks have changed in the model take effect.
    """

    def __init__(
        self,
        run: Run,
        callbacks: Sequence[Any],
        epochs: int | None,
        update_trace: Callable[[], Any],
    ) -> None:
        self._run, self._model, self._update_trace = run, run.spec.model, update_trace
        self._user_callbacks, self._epochs = callbacks, epochs
        self.interval = 1 if has_batch_hooks(callbacks, "train") else None
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            add_history=True,
            model=self._model,
            verbose=0,
            epochs=epochs,
            steps=None,
        )
        self._is_inside_epoch = self._is_inside_batch = False
        self._logs: Results = {}
        self.epoch_index = 0

    @contextlib.contextmanager
    def run_training(self) -> Iterator[None]:
        """Surrounds all epochs of a call of `train`."""
        run, progress = self._run, self._run.state.history.epoch
        self._model.stop_training = False
        if run.spec.tuning.shard_optimizer:
            swap_averages_by_assignment(self._user_callbacks)
        with redirect_paths(self._user_callbacks, run.spec.cluster.worker_index):
            self._callbacks.on_train_begin()
            if run.take_resumed_flag():
                self.epoch_index = progress.index
                for callback, saved in zip(self._user_callbacks, progress.callbacks, strict=False):
                    # The weights that go with such a callback's best value are not saved.
                    keeps_weights = getattr(callback, "restore_best_weights", False)
                    if saved["class"] == type(callback).__name__ and not keeps_weights:
                        vars(callback).update(saved["attributes"])
            yield
            self._callbacks.on_train_end(self._logs)

    def on_steps_begin(self) -> None:
        if not self._is_inside_epoch:
            self._begin_epoch()
            self._update_trace()
        if self.interval and not self._is_inside_batch:
            self._is_inside_batch = True
            self._callbacks.on_train_batch_begin(self._run.state.history.epoch.update_count)

    def _begin_epoch(self) -> None:
        run, progress = self._run, self._run.state.history.epoch
        # A resumed epoch has had its change of the learning rate already.
        rates = optimizers.get_learning_rate_variables(run.optimizer) if progress.is_open else []
        with restore_variables_on_exit(rate for rate in rates if rate is not None):
            self._callbacks.on_epoch_begin(self.epoch_index)
        if not progress.is_open:
            progress.is_open, progress.update_count, progress.totals = True, 0, []
        progress.index, self._is_inside_epoch = self.epoch_index, True

    def _get_totals(self) -> WindowTotals:
        return WindowTotals(*self._run.state.history.epoch.totals or ({}, {}))

    def _compute_logs(self) -> Results:
        results = self._run.computation.objective.compute_results(
            [add_totals([self._get_totals()])]
        )
        return _convert_lists(results[0])

    def on_update(self, record: UpdateRecord) -> None:
        progress = self._run.state.history.epoch
        totals = add_totals([self._get_totals(), record.totals])
        progress.totals = [{name: x.tolist() for name, x in sums.items()} for sums in totals]
        progress.update_count += 1
        if self.interval:
            self._is_inside_batch = False
            self._callbacks.on_train_batch_end(progress.update_count - 1, self._compute_logs())

    def should_stop(self) -> bool:
        self._model.stop_training = self._run.spec.cluster.is_true_on_any(self._model.stop_training)
        return self._model.stop_training

    def on_evaluation(self, results: Results) -> None:
        if self._epochs is None:
            self.on_train_end()

    def on_train_end(self) -> None:
        history = self._run.state.history
        progress = history.epoch
        if not (progress.is_open and progress.update_count):
            return
        if not self._is_inside_epoch:
            self._begin_epoch()
        evaluated = {name: x for name, x in history.last_record.items() if name.startswith("eval_")}
        self._logs = self._compute_logs()
        self._logs |= _convert_lists(
            {"val_" + k.removeprefix("eval_"): x for k, x in evaluated.items()}
        )
        self._callbacks.on_epoch_end(self.epoch_index, self._logs)
        self.epoch_index += 1
        progress.index, progress.is_open, self._is_inside_epoch = self.epoch_index, False, False
        progress.callbacks = list(map(_describe_callback, self._user_callbacks))


def _convert_lists(results: Results) -> Results:
    return {name: np.array(x) if isinstance(x, list) else x for name, x in results.items()}


def _describe_callback(callback: Any) -> dict[str, Any]:
    attributes = {
        name: np.asarray(value).item()
        for name, value in vars(callback).items()
        if name in _SAVED_ATTRIBUTES and isinstance(value, numbers.Real)
    }
    return {"class": type(callback).__name__, "attributes": attributes}
