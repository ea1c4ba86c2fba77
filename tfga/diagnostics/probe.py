"""Running chosen micro-batches through a compiled loop, and reading what they accumulate."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.accumulation.buffer_keys import CheckValuesKey, GradientKey, MetricKey, StateKey
from tfga.accumulation.numerics import widen_bfloat16
from tfga.data.examples import ExampleBatch
from tfga.data.plan import create_trial_plan
from tfga.engine.computation import Computation, LossPass
from tfga.engine.spec import XlaConfig
from tfga.objectives.terms import Reduction

_MAX_COPIED_ELEMENTS = 1 << 16  # A larger buffer is projected, so that none is held twice.


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What some micro-batches accumulated. Each field is a sum over them."""

    example_count: int
    loss: float  # As the objective returned it.
    weight: float
    added_losses: np.ndarray
    weighted_added_losses: np.ndarray  # Each times its micro-batch's weight.
    metrics: dict[str, np.ndarray]
    state_changes: list[np.ndarray]
    gradients: dict[GradientKey, np.ndarray]


def pad_uniformly(examples: ExampleBatch, rows: Sequence[int]) -> ExampleBatch:
    """`examples`, with each padded as it would be in one micro-batch of `rows`."""
    shapes = [np.broadcast_to(x.numpy()[rows].max(0), x.shape) for x in examples.shapes]
    return ExampleBatch(examples.leaves, list(map(tf.constant, shapes)))


class Probe:
    """Runs rows of `examples` on every replica, and leaves the buffers empty.

    Args:
        uses_gradients: whether to run the backward pass too.
        xla: selects the loop that training will use. Its ops outside XLA run the rows.
    """

    def __init__(
        self,
        computation: Computation,
        examples: ExampleBatch,
        uses_gradients: bool,
        xla: XlaConfig | None = None,
    ) -> None:
        self.computation, self.examples = computation, examples
        self._uses_gradients, self._xla = uses_gradients, xla if uses_gradients else None
        self._cache: dict[str, Measurement] = {}

    def get_pass(self) -> LossPass:
        return self.computation.backward if self._uses_gradients else self.computation.forward

    def set_reductions(self, reductions: dict[int, Reduction], summed_state: set[int]) -> None:
        self.computation.set_reductions(reductions, summed_state)
        self._cache.clear()

    def measure_together(self, rows: list[int]) -> Measurement:
        return self.measure_cached([rows])

    def measure_separately(self, rows: list[int], is_padded: bool = False) -> Measurement:
        """With `is_padded`, each example is padded as it is among all `rows`."""
        return self.measure_cached([[row] for row in rows], rows if is_padded else None)

    def measure_cached(self, micro_batches: list[list[int]], pad_like: Any = None) -> Measurement:
        pad_like = pad_like if self.computation.example_spec.is_padded else None
        key = repr((micro_batches, pad_like))
        # Workers have different rows, but must make the same passes if those communicate.
        if key not in self._cache or self.get_pass().function.communicates:
            self._cache[key] = self.measure_rows(micro_batches, pad_like)
        return self._cache[key]

    def measure_rows(self, micro_batches: list[list[int]], pad_like: Any = None) -> Measurement:
        computation, traced = self.computation, self.get_pass()
        examples = self.examples if pad_like is None else pad_uniformly(self.examples, pad_like)
        ids, buffers = np.concatenate(micro_batches), traced.function.buffers
        plan = create_trial_plan(
            examples, micro_batches, ids, computation.spec.cluster.local_replica_count
        )
        try:
            computation.run_plan(traced.get_loop(self._xla), plan)
            loss, weight, *added = _read_values(buffers.get(CheckValuesKey(), 0))
            state_count = len(computation.context.state_variables)
            return Measurement(
                len(ids),
                loss,
                weight,
                np.array(added[: len(added) // 2]),
                np.array(added[len(added) // 2 :]),
                {
                    name: _read_values(buffers.get(MetricKey(name), 0))
                    for name in traced.accumulator.checked_metrics
                },
                [
                    _read_values(buffers.get(StateKey(index), 0)[:-1])
                    for index in range(state_count)
                ],
                {
                    key: _read_values(buffers.get(key, 0))
                    for key in buffers.variables
                    if isinstance(key, GradientKey)
                },
            )
        finally:
            for used in (buffers, *traced.function.other_buffers):
                used.reset()


def _read_values(buffer: tf.Variable | tf.Tensor) -> np.ndarray:
    """A copy of a small buffer, or a fixed random projection of a large one."""
    value = widen_bfloat16(tf.convert_to_tensor(buffer))
    size = value.shape.num_elements()
    if size > _MAX_COPIED_ELEMENTS:
        width = value.shape[-1] if value.shape.rank > 1 else math.isqrt(size)
        flat = tf.reshape(value, [-1])
        matrix = tf.reshape(flat[: size - size % width] if size % width else flat, [-1, width])
        signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
        value = tf.linalg.matvec(matrix, tf.constant(signs, value.dtype))
    return value.numpy().astype(np.float64)
