"""Evaluating the validation set, and keeping the best model."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from tfga.checkpoint.export import export_model
from tfga.checkpoint.state import RunHistory
from tfga.trainer.callbacks.base import Callback
from tfga.trainer.evaluator import Evaluator
from tfga.trainer.options import Validation
from tfga.trainer.run import Run


class ValidationCallback(Callback):
    """Passes each result to the `on_evaluation` of `listeners`."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        validation: Validation,
        stop_request: threading.Event,
        listeners: Sequence[Callback],
        has_epochs: bool,
    ) -> None:
        self._run, self._evaluator, self._validation = run, evaluator, validation
        self._stop_request, self._listeners = stop_request, listeners
        self.interval, self._exports_best = validation.every, validation.every or has_epochs

    def on_pause(self) -> None:
        if self.interval and self._run.state.position.update % self.interval == 0:
            self._evaluate_once()

    def on_train_end(self) -> None:
        self._evaluate_once()

    def _evaluate_once(self) -> None:
        run, validation = self._run, self._validation
        history, update = run.state.history, run.state.position.update
        if history.last_evaluated_update >= update or run.is_inside_window:
            return
        results = self._evaluator.evaluate_dataset(validation.dataset, True, self._stop_request)
        history.last_record |= {f"eval_{name}": value for name, value in results.items()}
        history.last_evaluated_update = update
        score = float(np.mean(results[validation.monitor]))
        score *= 1 if validation.mode == "min" else -1
        if score < (math.inf if history.best_score is None else history.best_score):
            history.best_score, history.evaluations_since_best = score, 0
            if run.model_dir and run.store and self._exports_best:
                export_model(run.spec.cluster, run.store, run.model_dir.directory, "best.keras")
        else:
            history.evaluations_since_best += 1
        for listener in self._listeners:
            listener.on_evaluation(results)


def reset_outdated_score(
    history: RunHistory, validation: Validation, digest: tuple[float, ...]
) -> None:
    """Forgets the best score if it is of another metric or of other examples."""
    goal, previous = f"{validation.mode} {validation.monitor}", history.validation_digest or digest
    is_same = len(previous) == len(digest) and np.allclose(previous, digest, rtol=1e-9, atol=0)
    if goal != history.goal or not is_same:
        history.best_score = None
        history.evaluations_since_best = history.last_evaluated_update = 0
    history.goal, history.validation_digest = goal, digest
