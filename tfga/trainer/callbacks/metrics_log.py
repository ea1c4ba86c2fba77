"""Logging every `log_every`th update, the last one, and each evaluation."""

from collections.abc import Callable

from tfga.checkpoint.state import LogRecord, RunHistory
from tfga.engine.train_runner import UpdateRecord
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.metrics_writer import MetricsWriter


class LogCallback(Callback):
    """Passes those records to `write_record`."""

    def __init__(
        self, history: RunHistory, log_every: int, write_record: Callable[[LogRecord], None]
    ) -> None:
        self._history, self._log_every, self._write_record = history, log_every, write_record

    def on_update(self, record: UpdateRecord) -> None:
        if record.update % self._log_every == 0:
            self._write_record(self._history.last_record)

    def on_train_end(self) -> None:
        if self._history.last_record.get("update", 0) % self._log_every:
            self._write_record(self._history.last_record)


class MetricsFileCallback(LogCallback):
    def __init__(self, history: RunHistory, log_every: int, writer: MetricsWriter) -> None:
        super().__init__(history, log_every, writer.write_record)

    def on_evaluation(self, results: dict[str, float]) -> None:
        self._write_record(self._history.last_record)
