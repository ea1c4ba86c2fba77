"""Enabling XLA for a prediction once its elapsed time amortizes the compilation."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.autotune import xla_selection
from tfga.autotune.benchmark import XLA_ERRORS, measure_minimum_seconds
from tfga.compat import graphs
from tfga.compat.graph_properties import GraphProperties, inspect_graph
from tfga.compat.variables import get_byte_count, list_captured_components
from tfga.data.examples import ExampleBatch, ExampleSpec
from tfga.devices.policy import DevicePolicy
from tfga.devices.selection import get_device_policy
from tfga.diagnostics.comparison import compute_error
from tfga.distribute.cluster import Cluster
from tfga.engine.predict_loop import PredictLoop, concatenate_outputs
from tfga.engine.predict_runner import PredictRunner
from tfga.engine.spec import Tuning
from tfga.forward.stateful_ops import list_unknown_stateful_ops

_TRIAL_SECONDS, _TRIAL_COUNT = 0.1, 3
_MAX_RELATIVE_ERROR = 1e-5


def create_predict_runner(
    cluster: Cluster, spec: ExampleSpec, function: Callable[[Any], Any], tuning: Tuning
) -> PredictRunner:
    """`function` takes a micro-batch, and returns tensors with a row per example."""
    loop = PredictLoop(cluster, spec, lambda leaves: function(spec.pack_leaves(leaves)))
    return PredictRunner(cluster, spec, _PredictionTuner(loop, tuning).run_rounds)


class _PredictionTuner:
    """Each worker decides for itself, since a loop that may use XLA does not communicate."""

    def __init__(self, loop: PredictLoop, tuning: Tuning) -> None:
        self._loop, self._tuning = loop, tuning
        self._xla_loop_by_size: dict[int, PredictLoop | None] = {}
        self._elapsed_seconds, self._row_count = 0.0, 0

    def run_rounds(self, examples: ExampleBatch, table: np.ndarray, size: int) -> Any:
        full_count = table.shape[1] // size * size
        full_rounds, last_round = np.split(table, [full_count], axis=1)
        # A smaller size is that of a short batch, which is not worth another compilation.
        is_new_size = size > max(self._xla_loop_by_size, default=0)
        if full_count and is_new_size and self._should_compile():
            self._xla_loop_by_size[size] = self._try_xla(examples, full_rounds, size)
        if full_count and (xla_loop := self._xla_loop_by_size.get(size)):
            with (
                contextlib.suppress(tf.errors.ResourceExhaustedError),
                self._policy.retain_freed_memory(self._weight_bytes),
            ):
                parts = [xla_loop(examples, full_rounds, size)]
                parts += [self._loop(examples, last_round, size)] if last_round.size else []
                return concatenate_outputs(parts)
            self._xla_loop_by_size[size] = None
        started = time.perf_counter()
        outputs = self._loop(examples, table, size)
        if self._row_count:  # The first call traces.
            self._elapsed_seconds += time.perf_counter() - started
        self._row_count += table.shape[1]
        return outputs

    def _should_compile(self) -> bool:
        if self._loop.spec.is_padded or tf.config.functions_run_eagerly():
            return False
        if self._tuning.jit_compile is not None:
            return self._tuning.jit_compile
        # A single call need not inspect the graph.
        return self._elapsed_seconds > 0 and xla_selection.amortizes_compilation(
            self._graph, self._elapsed_seconds
        )

    @functools.cached_property
    def _graph(self) -> GraphProperties:
        return inspect_graph(self._loop.get_traced_round().graph)

    @functools.cached_property
    def _weights(self) -> list[tf.Variable]:
        return list_captured_components(self._loop.get_traced_round())

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(map(get_byte_count, self._weights))

    @functools.cached_property
    def _policy(self) -> DevicePolicy:
        return get_device_policy(self._weights[0])

    def _may_use_xla(self) -> bool:
        graph, tuning = self._graph, self._tuning
        written_handles = graphs.find_written_handles(self._loop.get_traced_round().graph)
        if written_handles or list_unknown_stateful_ops(graph.op_types):
            return False  # A trial would advance that state.
        if not self._weights or not self._loop.has_dense_outputs:
            return False
        if not xla_selection.supports_xla(self._policy, graph, graph.has_collective):
            return False
        return xla_selection.may_compile_inference(
            self._policy, graph, self._weight_bytes, tuning, tuning.jit_compile
        )

    def _try_xla(self, examples: ExampleBatch, table: np.ndarray, size: int) -> PredictLoop | None:
        if not self._may_use_xla():
            return None
        tuning = self._tuning
        max_lane_count = tuning.lanes or self._policy.get_max_lane_count(self._weight_bytes, 1)
        lane_count = math.gcd(size, max_lane_count)
        first_round = examples, table[:, :size], size
        xla_loop = self._create_checked_loop(lane_count, *first_round) if lane_count > 1 else None
        xla_loop = xla_loop or self._create_checked_loop(1, *first_round)
        if xla_loop is None or tuning.jit_compile:
            return xla_loop
        round_count = math.ceil(_TRIAL_SECONDS * self._row_count / self._elapsed_seconds / size)
        table = np.resize(table, (len(table), max(2, round_count) * size))
        trials = [functools.partial(x, examples, table, size) for x in (xla_loop, self._loop)]
        xla_seconds, plain_seconds = measure_minimum_seconds(trials, _TRIAL_COUNT)
        return xla_loop if xla_seconds < plain_seconds else None

    def _create_checked_loop(
        self, lane_count: int, examples: ExampleBatch, table: np.ndarray, size: int
    ) -> PredictLoop | None:
        """None if XLA cannot run it, or if an output depends on examples of another lane."""
        xla_loop = self._loop.create_xla_loop(self._policy, size, lane_count)
        try:
            actual = tf.nest.flatten(xla_loop(examples, table, size))
        except (*XLA_ERRORS, TypeError, ValueError):
            return None
        if lane_count == 1:
            return xla_loop
        expected = tf.nest.flatten(self._loop(examples, table, size))
        return xla_loop if all(map(_is_close, actual, expected)) else None


def _is_close(actual: tf.Tensor, expected: tf.Tensor) -> bool:
    return actual.shape == expected.shape and (
        compute_error([actual.numpy()], [expected.numpy()]) <= _MAX_RELATIVE_ERROR
    )
