"""The batches of `fit` on the engine, grouped into each optimizer's windows."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.accumulation.buffer_keys import MetricKey
from tfga.accumulation.buffers import WindowTotals
from tfga.accumulation.update import UpdateReport
from tfga.autotune.autotuner import Autotuner, Workload
from tfga.compat.variables import get_components
from tfga.data.examples import ExampleBatch
from tfga.data.plan import ExecutionPlan, SegmentSlice, create_complete_plan
from tfga.diagnostics.startup_log import log_configuration
from tfga.engine.memory_recovery import (
    OUT_OF_MEMORY_NOTE,
    halve_micro_batch_size,
    run_training_plan,
)
from tfga.engine.spec import Choices, XlaMode
from tfga.fit.batch_iterator import MAX_READ_EXAMPLES, Step
from tfga.fit.optimizer_window import OptimizerWindow, find_wrapper
from tfga.fit.step_runner import StepRunner, Window
from tfga.objectives.compiled.gradients import list_optimizers

log = logging.getLogger("tfga")

_POSITIONS_PER_UPDATE = 1_000_003  # More than a batch has, and coprime to the range of seeds.


class FitRunner(StepRunner):
    """The first optimizer's update is part of the compiled loop. Any other's runs between calls.

    Attributes:
        expected_batch_count: the batches that are known to come, for deciding on XLA.
    """

    training = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.expected_batch_count = self._completed_batch_count = 0
        self._windows: list[OptimizerWindow] = []
        self._waiting: list[Step] = []  # A first pass needs all batches of its window.
        self._open_steps: list[Step] = []  # Of the partial window, if later shapes are unknown.

    def get_settings(self) -> Any:
        windows = self._windows
        settings = [(window.get_settings(), window.get_buffer_version()) for window in windows]
        return self.layer_settings, [x.next_length > 1 for x in windows], settings

    def get_window_length(self) -> int:
        wrappers = filter(None, map(find_wrapper, list_optimizers(self.model)))
        # One that had a longer window before may still hold a part of it.
        lengths = [
            max(x.accumulate_steps, 2) for x in wrappers if not x.window_length.is_always_one
        ]
        return max(lengths, default=1)

    def is_inside_window(self) -> bool:
        return bool(self._waiting) or any(window.batch_count for window in self._windows)

    def restart_window(self) -> None:
        if len(self._windows) == 1 and 0 < len(self._open_steps) == self._windows[0].batch_count:
            steps = self._open_steps
            self.discard_window()
            self._waiting = steps

    def _estimate_workload(self) -> Workload:
        batch_size, length = self._batch_size, self._windows[0].next_length
        # Where more calls may follow, the work so far hints at how much is to come.
        batch_count = self._completed_batch_count + max(0, self.expected_batch_count)
        return Workload(batch_size * length, MAX_READ_EXAMPLES, batch_size * batch_count, True)

    def select_config(self, sample: ExampleBatch, untrimmed: ExampleBatch | None) -> bool:
        computation, self._windows, self._sample = self.computation, [], sample
        for index, application in enumerate(self.objective.applications):
            self._windows.append(OptimizerWindow(computation, index, application))
        computation.targets = [window.target for window in self._windows]
        requested = Choices(jit_compile=self.options.get_jit_compile(self.model))
        self._autotuner = Autotuner(computation, requested)
        with contextlib.ExitStack() as stack:
            for window in self._windows:
                stack.enter_context(window.set_buffers_aside())
            if not self.is_trimming_exact(sample, untrimmed):
                return False
            workload = self._estimate_workload()
            self.config = self._autotuner.select_config(sample, workload)
            computation.backward.get_loop(self.config.get_xla_config())  # It creates buffers.
        if self.cluster.is_chief:
            check = self._autotuner.check_result
            log_configuration(computation.spec, self.config, check, workload.max_batch_size)
        return True

    def start_epoch(self) -> None:
        """Makes random draws follow the update count, which a restored model has too."""
        if self._windows:
            self.set_position(self._windows[0].get_update_count() * _POSITIONS_PER_UPDATE)

    def run_steps(self, steps: Sequence[Step]) -> dict[str, Any]:
        (first, *others), reports = self._windows, list[UpdateReport]()
        if not self._completed_batch_count:
            self.start_epoch()
        if self.config.xla_mode is XlaMode.POSTPONED and not self.is_inside_window():
            workload = self._estimate_workload()
            self.config = self._autotuner.measure_xla(self.config, self._sample, workload)
        self._completed_batch_count += len(steps)
        self.expected_batch_count -= len(steps)
        steps, self._waiting = [*self._waiting, *steps], []
        needs_whole_windows = self.computation.has_first_pass
        while steps:
            if needs_whole_windows and len(steps) < first.get_remaining_count():
                self._waiting = list(steps)
                break
            count = min([len(steps), *(window.get_remaining_count() for window in others)])
            if needs_whole_windows or self.options.micro_batch_size == "auto":
                count = min(count, first.get_remaining_count())
            reports += self._run_windows(steps[:count])
            steps = steps[count:]
        if self.options.micro_batch_size == "auto":
            self.options.trained = self.config.get_choices()
        partial = self._read_partial_totals() if self._waiting or first.batch_count else None
        return self.publish_metrics([report.totals for report in reports], partial)

    def discard_window(self) -> None:
        self._waiting, self._open_steps = [], []
        for window in self._windows:
            window.target.buffers.reset()

    def flush_windows(self) -> None:
        """Applies each partial window at its true size."""
        waiting, self._waiting = self._waiting, []
        reports = self._run_windows(waiting) if waiting else []
        for index, window in enumerate(self._windows):
            if window.batch_count:
                report = tf.nest.map_structure(np.asarray, window.apply_update())
                reports += [report] if index == 0 else []
        self._open_steps = []
        if reports:
            self.publish_metrics([report.totals for report in reports])

    def _run_windows(self, steps: Sequence[Step]) -> list[UpdateReport]:
        first, *others = self._windows
        open_count, length, windows = first.batch_count, first.get_remaining_count(), []
        later_counts = [(x.batch_count + len(steps), x.get_remaining_count()) for x in others]
        may_retry = self.options.micro_batch_size == "auto" and not open_count and not others
        start = 0
        while start < len(steps):
            windows.append(Window(steps[start : start + length], start + length <= len(steps)))
            start, length = start + length, first.next_length
        reports = self._run_with_retries(windows[0]) if may_retry else self._run_once(windows)
        if not windows[-1].is_complete:
            first.set_batch_count(len(windows[-1].steps) + (open_count if len(windows) == 1 else 0))
        if self.element_spec is None:
            known = [*self._open_steps, *steps]
            self._open_steps = known[max(0, len(known) - first.batch_count) :]
        for window, (batch_count, remaining_count) in zip(others, later_counts, strict=True):
            window.set_batch_count(batch_count)
            if len(steps) >= remaining_count:
                window.apply_update()
        return reports

    def _run_once(self, windows: Sequence[Window]) -> list[UpdateReport]:
        examples, segments = self.create_segments(windows)
        plan = create_complete_plan(examples, [x for window in segments for x in window])
        return run_training_plan(self.computation, self.config, plan, segments[0], False) or []

    def _run_with_retries(self, window: Window) -> list[UpdateReport]:
        while True:
            examples, (segments,) = self.create_segments([window._replace(is_complete=False)])
            plan = create_complete_plan(examples, segments)
            if run_training_plan(self.computation, self.config, plan, segments, True) is not None:
                break
            batch_size = sum(segment.example_count for segment in segments)
            self.config = halve_micro_batch_size(self.computation, self.config, batch_size)
            if self.cluster.is_chief:
                log.warning(OUT_OF_MEMORY_NOTE, self.config.micro_batch_size)
        if not window.is_complete:
            return []
        update = ExecutionPlan(examples, [SegmentSlice(segments[-1], 0, 0, True)])
        return run_training_plan(self.computation, self.config, update, [], False) or []

    def _read_partial_totals(self) -> WindowTotals:
        """Those of this worker's replicas, since nothing is sent between updates."""
        sums = {
            key.name: np.sum([component.numpy() for component in get_components(variable)], 0)
            for key, variable in self._windows[0].target.buffers.variables.items()
            if isinstance(key, MetricKey)
        }
        return WindowTotals({}, sums)
