"""Saving at intervals, at the end, and after a signal."""

import logging
import math

from tfga.errors import Interrupted
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.options import Saving
from tfga.trainer.run import Run

log = logging.getLogger("tfga")


class CheckpointCallback(Callback):
    def __init__(self, run: Run, saving: Saving) -> None:
        self._run, self._seconds = run, saving.every_seconds or math.inf
        self.interval = saving.every_updates if run.model_dir else None

    def on_pause(self) -> None:
        run, update = self._run, self._run.state.position.update
        is_multiple = self.interval and update and update % self.interval == 0
        is_overdue = run.step_budget.elapsed_seconds - run.last_save_seconds >= self._seconds
        if is_overdue or (is_multiple and not run.is_inside_window):
            run.save_checkpoint()

    def on_train_end(self) -> None:
        self._run.save_checkpoint()

    def on_abort(self, error: BaseException) -> None:
        run = self._run
        run.save_checkpoint()
        if isinstance(error, Interrupted) and run.spec.cluster.is_chief:
            saved = ", and saved. Run the same command again to resume" if run.model_dir else ""
            log.warning("Stopped after update %d%s.", run.state.position.update, saved)
