"""What a prepared model has in place of Keras's `train_function` and its two siblings."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfga.autotune.prediction import create_predict_runner
from tfga.compat import layers
from tfga.data.batches import Batch, BatchSpec, create_batch, merge_specs
from tfga.distribute.cluster import Cluster
from tfga.engine.predict_loop import concatenate_outputs
from tfga.engine.predict_runner import PredictRunner
from tfga.engine.step_budget import StepBudget
from tfga.fit.batch_iterator import BatchIterator, Step
from tfga.fit.step_runner import REJECTION_ERRORS, FitOptions, StepRunner

log = logging.getLogger("tfga")


class StepFunction:
    """Runs several batches in one call of the engine, and reports them as Keras asks for each.

    A batch that need not be split goes to Keras's own function if the engine cannot take it.

    Attributes:
        may_run_ahead: False while a callback must see the model after each batch.
    """

    def __init__(self, runner: StepRunner, create_stock_function: Callable[[], Any]) -> None:
        self.runner, self._get_stock_function = runner, functools.cache(create_stock_function)
        self._budget = StepBudget(runner.cluster)
        self._prefers_stock = runner.model.run_eagerly
        self._logs: dict[str, Any] = {}
        self.may_run_ahead = False

    def __call__(self, iterator: Any) -> dict[str, Any]:
        runner, count = self.runner, self.runner.model.steps_per_execution
        if not isinstance(iterator, BatchIterator):  # As from `train_on_batch`.
            iterator = BatchIterator(runner.cluster, iterator)
            runner.layer_settings = layers.get_settings(runner.model)
        if iterator.ahead_count < count:
            runner.is_sharded = iterator.is_distributed and runner.cluster.worker_count > 1
            runner.element_spec = iterator.element_spec
            max_count = self._budget.remaining_steps if self.may_run_ahead else 0
            self._budget.start_timing(None)
            steps = iterator.read_steps(count - iterator.ahead_count, max_count)
            if steps:
                self._logs = self._run_steps(steps)
                iterator.ahead_count += len(steps)
            elif not iterator.ahead_count:
                raise StopIteration
            if self.may_run_ahead and steps:
                self._budget.finish_call(len(steps))
        iterator.ahead_count = max(0, iterator.ahead_count - count)
        return self._logs

    def _must_split(self, steps: Sequence[Step]) -> bool:
        runner = self.runner
        return (
            runner.cluster.replica_count > 1
            or runner.get_window_length() > 1
            or any((step[0].size or 0) > runner.options.max_size for step in steps)
        )

    def _run_steps(self, steps: Sequence[Step]) -> dict[str, Any]:
        if not self._prefers_stock or self._must_split(steps):
            if self._prefers_stock and self.runner.model.run_eagerly:
                log.warning("run_eagerly is ignored, since a batch that is split must be traced.")
            try:
                self.runner.update_trace(steps)
                self._prefers_stock = False
            except REJECTION_ERRORS as error:
                if self._must_split(steps):
                    raise
                log.info("Keras's own step runs each batch whole, since: %s", error)
                self._prefers_stock = True
        if not self._prefers_stock:
            try:
                return self.runner.run_steps(steps)
            except BaseException:
                self.runner.discard_window()
                raise
        return [self._get_stock_function()(iter([step[0].data])) for step in steps][-1]


class PredictFunction:
    """Takes a list of batches, as Keras's does."""

    def __init__(
        self,
        model: keras.Model,
        cluster: Cluster,
        options: FitOptions,
        create_stock_function: Callable[[], Any],
    ) -> None:
        self._model, self._cluster, self._options = model, cluster, options
        self._get_stock_function = functools.cache(create_stock_function)
        self._runner: PredictRunner | None = None
        self._specs: Any = None
        self._max_size = options.max_size  # It falls when memory runs out.

    def __call__(self, batches: list[Any]) -> Any:
        return concatenate_outputs([self._predict_batch(data) for data in batches])

    def _predict_batch(self, data: Any) -> Any:
        leaves = tf.nest.flatten(data)
        if any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves):
            return self._get_stock_function()([data])
        batch, is_automatic = create_batch(data), self._options.micro_batch_size == "auto"
        fits = (batch.size or 0) <= self._max_size and not is_automatic
        if fits and self._cluster.replica_count == 1:
            return self._get_stock_function()([data])
        runner, rows = self._get_runner(batch), np.arange(batch.example_count)
        assert isinstance(runner.spec, BatchSpec)
        size = int(
            min(self._max_size, self._options.trained.micro_batch_size or math.inf, len(rows))
        )
        examples = runner.spec.stack_examples([batch])
        outputs, fitting_size = runner.predict_rows(examples, rows, size, is_automatic)
        self._max_size = fitting_size if fitting_size < size else self._max_size
        return outputs

    def _get_runner(self, batch: Batch) -> PredictRunner:
        specs = merge_specs([batch], self._specs)
        if self._runner is None or specs != self._specs:
            step, tuning = self._model.predict_step, self._options.tuning
            if self._model.jit_compile:  # As Keras compiles it, for every shape.
                step = tf.function(step, jit_compile=True)
                tuning = dataclasses.replace(tuning, jit_compile=False)
            self._runner = create_predict_runner(self._cluster, BatchSpec(specs), step, tuning)
            self._specs = specs
        return self._runner
