"""`accumulate_steps` as a tensor, so that it can change after tracing."""

from typing import Any

import tensorflow as tf

from tfga.accumulation.buffers import AccumulationBuffers
from tfga.arguments import validate_integer
from tfga.compat.variables import (
    create_replica_local_zeros,
    get_components,
    get_device,
    get_replica_component,
    run_outside_graph_and_strategy,
)
from tfga.errors import InputError


class WindowLength:
    """The number of batches in a window. A new value applies from the next window on.

    Attributes:
        is_always_one: whether it has always been 1, so that nothing need be summed.
        is_traced_as_one: whether a trace relies on that.
        is_retraced_on_change: whether `prepare` will stop using such a trace.
    """

    def __init__(self, buffers: AccumulationBuffers, length: Any) -> None:
        self._buffers = buffers
        self.requested = validate_integer("accumulate_steps", length)
        self.is_always_one = self.requested == 1
        self.is_traced_as_one = self.is_retraced_on_change = False
        self._variables: list[tf.Variable] = []

    def request_length(self, length: Any) -> None:
        length = validate_integer("accumulate_steps", length)
        if length > 1 and self.is_traced_as_one and not self.is_retraced_on_change:
            raise InputError(
                f"Cannot change accumulate_steps from 1 to {length}: the training step was traced "
                "without buffers. Use `tfga.prepare(model)`, or a new `AccumulationOptimizer`."
            )
        self.requested = length
        self.is_always_one &= length == 1
        for component in get_components(self._variables[0]) if self._variables else ():
            component.assign(length)

    def latch_length(self) -> tf.Tensor:
        """The length of the current window, which its first batch fixes."""
        if not self._variables:
            # Not before, since a window that was created outside a strategy may still join one.
            device = get_device(self._buffers.micro_batch_count)
            self._variables = [
                create_replica_local_zeros(self._buffers.strategy, [], tf.int64, device)
                for _ in range(2)
            ]
            run_outside_graph_and_strategy(lambda: self.request_length(self.requested))
        requested, current = (get_replica_component(x) for x in self._variables)
        is_first = (self._buffers.get_micro_batch_count() == 0) | (
            current == 0
        )  # The latter after loading.
        return tf.convert_to_tensor(current.assign(tf.where(is_first, requested, current)))
