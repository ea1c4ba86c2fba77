"""Tuning an evaluation: its micro-batch size, and XLA once the elapsed time amortizes it."""

import contextlib
import dataclasses
import math
import time
from typing import Any

from tfga.autotune import xla_selection
from tfga.autotune.benchmark import BenchmarkRunner
from tfga.autotune.micro_batch_size import search_micro_batch_size
from tfga.data.examples import ExampleBatch
from tfga.data.plan import ExecutionPlan
from tfga.diagnostics.findings import CheckResult
from tfga.diagnostics.split_check import check_before_running
from tfga.engine.computation import Computation
from tfga.engine.spec import Choices, ExecutionConfig, XlaConfig


class EvaluationTuner:
    """Selects how a computation's forward pass runs, and runs its plans that way.

    The number of evaluations is unknown, so their elapsed time decides when XLA is tried.

    Args:
        jit_compile: whether the user has asked for XLA, or against it.
    """

    def __init__(self, computation: Computation, jit_compile: bool | None) -> None:
        self._computation, self._jit_compile = computation, jit_compile
        self._check_result: CheckResult | None = None
        self._size: int | None = None
        self._xla_by_size: dict[int | None, XlaConfig | None] = {}
        self._elapsed_seconds, self._is_inside_window = 0.0, False

    def select_config(self, sample: ExampleBatch, trained: Choices) -> ExecutionConfig:
        """Selects the micro-batch size. The first time, it runs the start-up check within that."""
        computation = self._computation

        def select_checked_config() -> ExecutionConfig:
            config = _select_size(computation, sample, trained)
            self._sample, self._size = sample, config.micro_batch_size
            self._check_result = self._check_result or check_before_running(
                computation, sample, config.micro_batch_size, False
            )
            return dataclasses.replace(config, unpadded_axes=self._check_result.unpadded_axes)

        return computation.retry_with_caching(select_checked_config)

    def run_plan(self, plan: ExecutionPlan) -> list[Any]:
        """Returns the totals of each window that it completes."""
        is_undecided = self._size not in self._xla_by_size
        if is_undecided and not self._is_inside_window:  # Trials need empty buffers.
            self._decide_on_xla(plan)
        loop = self._computation.forward.get_loop(self._xla_by_size.get(self._size))
        started = time.perf_counter()
        reports = loop(plan)
        self._elapsed_seconds += time.perf_counter() - started
        self._is_inside_window = not plan.slices[-1].applies_update
        return reports

    def _decide_on_xla(self, plan: ExecutionPlan) -> None:
        """Postpones the decision until enough time has elapsed and `plan` has full rounds."""
        computation, function = self._computation, self._computation.forward.function
        if not self._may_use_xla():
            self._xla_by_size[self._size] = None
            return
        is_amortized = self._jit_compile or xla_selection.amortizes_compilation(
            function.graph, self._elapsed_seconds
        )
        round_count = int(plan.slices[0].segment.rounds.xla_lengths.all(axis=1).sum())
        counts = computation.spec.cluster.all_gather_object(round_count if is_amortized else 0)
        if min(counts):
            assert self._size
            self._xla_by_size[self._size] = None
            with contextlib.suppress(TypeError, ValueError):  # From tracing with a static size.
                self._xla_by_size[self._size] = self._try_xla(XlaConfig(self._size, min(counts), 1))
            function.buffers.reset()

    def _may_use_xla(self) -> bool:
        computation, function = self._computation, self._computation.forward.function
        if function.spec.is_padded or computation.has_first_pass:
            return False
        if not xla_selection.supports_xla(
            computation.policy, function.graph, function.communicates
        ):
            return False
        return xla_selection.may_compile_inference(
            computation.policy,
            function.graph,
            computation.context.weight_bytes,
            computation.spec.tuning,
            self._jit_compile,
        )

    def _try_xla(self, xla: XlaConfig) -> XlaConfig | None:
        computation, forward = self._computation, self._computation.forward
        if self._check_result and self._check_result.is_additive:
            count = xla_selection.select_lane_count(computation, forward, xla, Choices())
            xla = xla._replace(lane_count=count)
        with computation.run_trials():
            runner = BenchmarkRunner(computation, forward, self._sample)
            is_selected = runner.can_run(xla) and (
                self._jit_compile or xla_selection.is_faster_with_xla(computation, runner, xla)
            )
        return xla if is_selected else None


def _select_size(
    computation: Computation, sample: ExampleBatch, trained: Choices
) -> ExecutionConfig:
    """The micro-batch size that was set, else that of training, else the largest that fits."""
    spec = computation.spec
    if spec.micro_batch_size:
        return ExecutionConfig(spec.micro_batch_size)
    if trained.micro_batch_size:
        return ExecutionConfig(trained.micro_batch_size, trained.safe_length or math.inf)
    with computation.run_trials():
        runner = BenchmarkRunner(computation, computation.forward, sample)
        max_size = spec.get_per_replica_size(spec.get_batch_size(0))
        config = ExecutionConfig(*search_micro_batch_size(computation, runner, max_size, False))
    computation.forward.function.buffers.reset()
    return config
