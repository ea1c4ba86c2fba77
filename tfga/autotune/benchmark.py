"""Timed trials on copies of one example, which change no weight, random state or position."""

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfga.data.examples import ExampleBatch
from tfga.data.plan import ExecutionPlan, create_trial_plan
from tfga.engine.computation import Computation, TracedPass
from tfga.engine.spec import XlaConfig
from tfga.objectives.recomputation import estimate_saved_bytes

_TURN_SECONDS, _MAX_TURN_COUNT = 0.15, 6
XLA_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.ResourceExhaustedError,
)


def measure_minimum_seconds(
    actions: Sequence[Callable[[], object]], turn_count: int
) -> list[float]:
    """For each action. They alternate, so that a change of load slows them alike.

    Noise only adds, so the minimum counts.
    """
    seconds = [math.inf] * len(actions)
    for _ in range(turn_count):
        for index, action in enumerate(actions):
            started = time.perf_counter()
            action()
            seconds[index] = min(seconds[index], time.perf_counter() - started)
    return seconds


class BenchmarkRunner:
    """Runs the longest example of `sample` through the loops of a traced pass.

    Attributes:
        length: that example's length, or None for a fixed shape.
    """

    def __init__(self, computation: Computation, traced: TracedPass, sample: ExampleBatch) -> None:
        self._computation, self._traced, self._sample = computation, traced, sample
        self._cluster = computation.spec.cluster
        shapes = computation.example_spec.measure_shapes(sample)
        self._row = int(shapes.lengths.argmax()) if shapes else 0
        self.length = max(1, int(shapes.lengths.max())) if shapes else None

    @property
    def communicates(self) -> bool:
        """Whether other replicas wait for this one during a trial."""
        return self._traced.function.communicates

    def estimate_activation_bytes(self) -> int:
        """What the backward pass needs of one example's forward pass."""
        function = self._traced.function
        leaves = function.spec.gather_micro_batch(self._sample, [self._row])
        return estimate_saved_bytes(function.traced_graph, [leaf.shape for leaf in leaves])

    def _create_plan(self, size: int, round_count: int) -> ExecutionPlan:
        return create_trial_plan(
            self._sample,
            [[self._row] * size] * round_count,
            np.zeros(size * round_count, int),
            self._cluster.local_replica_count,
            self.length or 1,
        )

    def _create_trial(
        self, size: int, round_count: int, xla: XlaConfig | None
    ) -> Callable[[], object]:
        loop, plan = self._traced.get_loop(xla), self._create_plan(size, round_count)
        return functools.partial(self._computation.run_plan, loop, plan)

    def measure_seconds(self, size: int, xla: XlaConfig | None = None) -> float:
        """For one round."""
        return measure_minimum_seconds([self._create_trial(size, 1, xla)], turn_count=1)[0]

    def _prepare_loop_while_compiling(self, xla: XlaConfig) -> None:
        """Tracing and optimizing the loop take one core, about as long as XLA takes to compile."""
        run_block = self._traced.get_xla_executor(xla).create_block_call(self._sample, self._row)
        examples, (trial,) = self._create_plan(1, 1)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(run_block)  # The trial that follows reports any error of it.
            self._traced.get_loop(xla)(ExecutionPlan(examples, [trial._replace(end_round=0)]))

    def can_run(self, xla: XlaConfig) -> bool:
        """Whether XLA can run the pass, on all workers."""
        try:
            if self.length is None:
                self._prepare_loop_while_compiling(xla)
            self.measure_seconds(xla.micro_batch_size, xla=xla)
        except XLA_ERRORS:
            return self._cluster.is_true_on_all(False)
        return self._cluster.is_true_on_all(True)

    def measure_seconds_per_round(
        self, size: int, max_round_count: int, candidates: Sequence[XlaConfig | None]
    ) -> list[float]:
        """For each candidate, on the slowest worker."""

        def measure_minimum(round_count: int, turn_count: int) -> np.ndarray:
            trials = [self._create_trial(size, round_count, xla) for xla in candidates]
            local_seconds = measure_minimum_seconds(trials, turn_count)
            return np.max(self._cluster.all_gather_object(local_seconds), axis=0)

        count, seconds = 1, measure_minimum(1, turn_count=2)
        # Several rounds a call, as in training. A call's fixed cost hides how many fit a turn.
        while count < max_round_count and seconds.max() < _TURN_SECONDS / 2:
            count = min(max_round_count, math.ceil(count * _TURN_SECONDS / seconds.max()))
            seconds = measure_minimum(count, turn_count=1)
        if turn_count := min(_MAX_TURN_COUNT, int(3 * _TURN_SECONDS / seconds.max())):
            seconds = np.minimum(seconds, measure_minimum(count, turn_count))
        return (seconds / count).tolist()
