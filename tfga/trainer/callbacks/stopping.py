"""Ending a run that no longer improves, or whose gradients are no longer finite."""

import logging

from tfga.engine.train_runner import UpdateRecord
from tfga.errors import RunError
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.run import Run

log = logging.getLogger("tfga")

# A dynamic loss scale needs a skip for each halving before it can be blamed.
_MAX_SKIPS, _MAX_SKIPS_WITH_LOSS_SCALING = 10, 30


class EarlyStoppingCallback(Callback):
    def __init__(self, run: Run, patience: int) -> None:
        self._run, self._patience = run, patience

    def should_stop(self) -> bool:
        return self._run.state.history.evaluations_since_best >= self._patience

    def on_train_end(self) -> None:
        if self.should_stop() and self._run.spec.cluster.is_chief:
            count = self._run.state.history.evaluations_since_best
            log.info("Stopped early: the last %d evaluations were no better.", count)


class NonFiniteCallback(Callback):
    def __init__(self, run: Run, scales_loss: bool) -> None:
        self._run = run
        self._max_skips = _MAX_SKIPS_WITH_LOSS_SCALING if scales_loss else _MAX_SKIPS

    def on_update(self, record: UpdateRecord) -> None:
        count = self._run.state.history.consecutive_skipped_count
        if count and self._run.spec.cluster.is_chief:
            log.warning("Update %d was skipped: its gradients are not finite.", record.update)
        if count >= self._max_skips:
            raise RunError(
                f"The gradients of the last {count} updates were not finite, so training stops. "
                "Check the data, the loss and the learning rate."
            )
