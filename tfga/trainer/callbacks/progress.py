"""What a person watching sees: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tfga.checkpoint.state import LogRecord, RunHistory, RunState
from tfga.engine.train_runner import UpdateRecord
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.callbacks.metrics_log import LogCallback

log = logging.getLogger("tfga")
_FILE_ONLY_FIELDS = {"update", "examples", "time", "memory_mb", "skipped"}


def _format_fields(record: LogRecord) -> str:
    means = {name: np.mean(value) for name, value in record.items()}
    return "  ".join(
        f"{name} {value:{'.0f' if 1e3 < value < 1e9 else '.4g'}}"
        for name, value in means.items()
        if name not in _FILE_ONLY_FIELDS
    )


class _EvaluationLineCallback(Callback):
    def __init__(self, history: RunHistory) -> None:
        self._history = history

    def on_evaluation(self, results: dict[str, float]) -> None:
        update = self._history.last_evaluated_update
        log.info("evaluation after update %d  %s", update, _format_fields(results))


class _ProgressBarCallback(Callback):
    def __init__(self, history: RunHistory, bar: tqdm) -> None:
        self._history, self._bar = history, bar

    def on_update(self, record: UpdateRecord) -> None:
        loss, rate = record.results["loss"], self._history.last_record["examples_per_second"]
        self._bar.set_postfix_str(f"loss {loss:.4f}, {rate:.0f} examples/s", refresh=False)
        self._bar.update(record.update - self._bar.n)


@contextlib.contextmanager
def open_progress_callbacks(
    state: RunState, log_every: int, total: int | None
) -> Iterator[list[Callback]]:
    """For the chief, whose run ends at update `total` if that is known."""

    def print_line(record: LogRecord) -> None:
        log.info(
            "update %d%s  %s",
            record["update"],
            f"/{total}" if total else "",
            _format_fields(record),
        )

    evaluation_line = _EvaluationLineCallback(state.history)
    if not (log.isEnabledFor(logging.INFO) and sys.stdout.isatty()):
        yield [LogCallback(state.history, log_every, print_line), evaluation_line]
        return
    layout = (
        "update {n}/{total} |{bar}| {remaining} left{postfix}" if total else "update {n}{postfix}"
    )
    bar = tqdm(
        initial=state.position.update,
        total=total,
        bar_format=layout,
        file=sys.stdout,
        dynamic_ncols=True,
    )
    with bar, logging_redirect_tqdm([log]) if log.handlers else contextlib.nullcontext():
        yield [_ProgressBarCallback(state.history, bar), evaluation_line]
