"""The outer loop: calls into TensorFlow, with the callbacks between them."""

import logging
import math
import sys
import time
from collections.abc import Sequence

import psutil

from tfga.checkpoint.state import LogRecord, RunHistory
from tfga.engine.memory_recovery import OUT_OF_MEMORY_NOTE
from tfga.engine.train_runner import UpdateRecord
from tfga.errors import DataError, Interrupted
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.run import Run

log = logging.getLogger("tfga")

_DATA_ENDED = "The data ended after update %d of %d. For more epochs, `.repeat()` it."
_THROUGHPUT_SECONDS = 10


class _ThroughputMeter:
    """Examples per second of training, as a moving average."""

    def __init__(self) -> None:
        self._example_count = self._seconds = 0.0

    def update_rate(self, example_count: float, seconds: float) -> float:
        decay = math.exp(-seconds / _THROUGHPUT_SECONDS)
        self._example_count = self._example_count * decay + example_count
        self._seconds = self._seconds * decay + seconds
        return self._example_count / self._seconds


class Controller:
    """Trains until update `updates`, the end of the data or a stop request."""

    def __init__(self, run: Run, callbacks: Sequence[Callback], updates: int | None) -> None:
        self._run, self._callbacks, self._updates = run, callbacks, updates
        self._is_chief = run.spec.cluster.is_chief
        self._throughput = _ThroughputMeter()
        self._started = 0.0

    def run_training(self) -> None:
        run = self._run
        try:
            self._run_until_done()
            for callback in self._callbacks:
                callback.on_train_end()
            run.step_budget.synchronize_stop_request()
        except (DataError, Interrupted) as error:
            # After a data error other workers may be ahead, and could not join a collective.
            if isinstance(error, Interrupted) or run.spec.cluster.worker_count == 1:
                for callback in self._callbacks:
                    callback.on_abort(error)
            raise

    def _run_until_done(self) -> None:
        run = self._run
        run.stream.is_pass_complete = False
        while True:
            for callback in self._callbacks:
                callback.on_pause()
            max_updates = self._get_max_updates()
            if max_updates <= 0 or any(callback.should_stop() for callback in self._callbacks):
                return
            self._started = time.perf_counter()
            if not run.has_more_steps(max_updates):
                break
            for callback in self._callbacks:
                callback.on_steps_begin()
            self._run_steps(max_updates)
        run.stream.is_pass_complete = self._updates is None
        if self._is_chief and self._updates is not None:
            log.warning(_DATA_ENDED, run.state.position.update, self._updates)

    def _get_max_updates(self) -> int:
        """The updates until the end, or until a callback's interval needs a pause."""
        update = self._run.state.position.update
        intervals = filter(None, (callback.interval for callback in self._callbacks))
        remaining = sys.maxsize if self._updates is None else self._updates - update
        return min([remaining, *(interval - update % interval for interval in intervals)])

    def _run_steps(self, max_updates: int) -> None:
        run = self._run
        progress = run.run_steps(max_updates)
        if progress.ran_out_of_memory and self._is_chief:
            log.warning(OUT_OF_MEMORY_NOTE, run.state.choices.micro_batch_size)
        rate = self._throughput.update_rate(
            progress.example_count, time.perf_counter() - self._started
        )
        system_fields = {"examples_per_second": rate, "time": time.time()}
        if run.model_dir and progress.records:
            system_fields["memory_mb"] = psutil.Process().memory_info().rss >> 20
        for record in progress.records:
            _add_to_history(run.state.history, record, system_fields)
            for callback in self._callbacks:
                callback.on_update(record)
        run.step_budget.consume_steps(progress.step_count)


def _add_to_history(history: RunHistory, record: UpdateRecord, system_fields: LogRecord) -> None:
    if math.isfinite(record.gradient_norm):
        history.consecutive_skipped_count = 0
    else:
        history.skipped_count += 1
        history.consecutive_skipped_count += 1
    history.last_record = {
        "update": record.update,
        **record.results,
        "examples": record.example_count,
        "gradient_norm": record.gradient_norm,
        **({} if record.learning_rate is None else {"learning_rate": record.learning_rate}),
        **system_fields,
        "skipped": history.skipped_count,
    }
