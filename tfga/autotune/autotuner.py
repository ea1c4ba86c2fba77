"""`Autotuner`: from a computation and some examples to a complete `ExecutionConfig`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from tfga.autotune import xla_selection
from tfga.autotune.benchmark import BenchmarkRunner
from tfga.autotune.micro_batch_size import (
    check_activations_fit,
    fits_one_example,
    search_micro_batch_size,
)
from tfga.autotune.xla_selection import XlaRule
from tfga.compat import layers
from tfga.data.examples import ExampleBatch
from tfga.diagnostics.findings import CheckResult
from tfga.diagnostics.split_check import check_before_running
from tfga.engine.computation import Computation
from tfga.engine.spec import Choices, ExecutionConfig, XlaConfig, XlaMode


class Workload(NamedTuple):
    """How much training is expected.

    Attributes:
        is_final: whether no more than `example_count` examples will come.
    """

    max_batch_size: int
    max_segment_size: int
    example_count: float
    is_final: bool


class Autotuner:
    """Selects a configuration for training. Its trials need empty buffers, and leave them so.

    Args:
        previous: what an earlier part of the run selected.

    Attributes:
        check_result: of the start-up check, once a configuration has been selected.
    """

    check_result: CheckResult

    def __init__(self, computation: Computation, previous: Choices) -> None:
        self._computation, self._spec, self._previous = computation, computation.spec, previous
        self._seconds_per_round: float | None = None

    @contextlib.contextmanager
    def _run_benchmark(self, sample: ExampleBatch) -> Iterator[BenchmarkRunner]:
        with self._computation.run_trials():
            yield BenchmarkRunner(self._computation, self._computation.backward, sample)
        for target in self._computation.targets:
            target.buffers.reset()

    def select_config(self, sample: ExampleBatch, workload: Workload) -> ExecutionConfig:
        """Selects the micro-batch size, runs the start-up check within it, and decides on XLA."""
        return self._computation.retry_with_caching(lambda: self._select_config(sample, workload))

    def _select_config(self, sample: ExampleBatch, workload: Workload) -> ExecutionConfig:
        spec = self._spec
        size, max_safe_length = self._select_size(sample, workload)
        limit = (
            size if spec.has_batch_schedule else spec.get_per_replica_size(workload.max_batch_size)
        )
        config = ExecutionConfig(min(size, limit), max_safe_length)
        round_size = config.micro_batch_size * spec.cluster.replica_count
        round_count = min(
            workload.max_batch_size // round_size, max(1, workload.max_segment_size // round_size)
        )
        config = dataclasses.replace(config, max_round_count=round_count)
        rule = XlaRule.AVOID
        if round_count:
            rule = xla_selection.select_by_rules(self._computation, sample, self._previous)
        # Before the check, so that it can use the loop that will train and compile no other.
        if rule is XlaRule.USE:
            config = self._enable_xla(config, sample, allows_lanes=True)
        self.check_result = check_before_running(
            self._computation, sample, size, True, config.get_xla_config()
        )
        config = dataclasses.replace(config, unpadded_axes=self.check_result.unpadded_axes)
        if config.lane_count > 1 and not self.check_result.is_additive:
            config = self._enable_xla(config, sample, allows_lanes=False)
        return self.measure_xla(config, sample, workload) if rule is XlaRule.MEASURE else config

    def _select_size(self, sample: ExampleBatch, workload: Workload) -> tuple[int, float]:
        spec, previous = self._spec, self._previous
        if spec.micro_batch_size:
            return spec.micro_batch_size, math.inf
        if self._computation.may_start_recomputing:
            with self._run_benchmark(sample) as runner:
                if not fits_one_example(self._computation, runner):
                    self._computation.start_recomputing()
        elif spec.tuning.recompute is False:
            with self._run_benchmark(sample) as runner:
                check_activations_fit(self._computation, runner)
        max_size = spec.get_per_replica_size(workload.max_batch_size)
        maximizes_throughput = (
            xla_selection.may_select_by_time(self._computation)
            and not previous.micro_batch_size
            and not layers.list_batch_norms(spec.model)
        )
        with self._run_benchmark(sample) as runner:
            size, max_safe_length = search_micro_batch_size(
                self._computation,
                runner,
                min(max_size, previous.micro_batch_size or max_size),
                maximizes_throughput,
            )
        return size, previous.safe_length or max_safe_length

    def _enable_xla(
        self, config: ExecutionConfig, sample: ExampleBatch, allows_lanes: bool
    ) -> ExecutionConfig:
        """`config` with XLA and its lanes, or without if XLA cannot run it."""
        xla = XlaConfig(config.micro_batch_size, config.max_round_count, lane_count=1)
        if allows_lanes:
            computation = self._computation
            count = xla_selection.select_lane_count(
                computation, computation.backward, xla, self._previous
            )
            xla = xla._replace(lane_count=count)
        with self._run_benchmark(sample) as runner:
            if not runner.can_run(xla):
                return _set_xla_mode(config, XlaMode.DISABLED)
        return dataclasses.replace(config, xla_mode=XlaMode.ENABLED, lane_count=xla.lane_count)

    def measure_xla(
        self, config: ExecutionConfig, sample: ExampleBatch, workload: Workload
    ) -> ExecutionConfig:
        """Decides on XLA by timing it, or postpones that while the run is too short."""
        size = config.micro_batch_size
        if self._seconds_per_round is None:
            with self._run_benchmark(sample) as runner:
                (self._seconds_per_round,) = runner.measure_seconds_per_round(
                    size, config.max_round_count, [None]
                )
        round_count = workload.example_count / (size * self._spec.cluster.replica_count)
        run_seconds = self._seconds_per_round * round_count
        function = self._computation.backward.function
        if not xla_selection.amortizes_compilation(
            function.graph, run_seconds, function.spec.is_padded, workload.is_final
        ):
            return _set_xla_mode(config, XlaMode.POSTPONED)
        candidate = self._enable_xla(config, sample, self.check_result.is_additive)
        if xla := candidate.get_xla_config():
            with self._run_benchmark(sample) as runner:
                if xla_selection.is_faster_with_xla(self._computation, runner, xla):
                    return candidate
        return _set_xla_mode(config, XlaMode.DISABLED)


def _set_xla_mode(config: ExecutionConfig, mode: XlaMode) -> ExecutionConfig:
    return dataclasses.replace(config, xla_mode=mode, lane_count=1)
