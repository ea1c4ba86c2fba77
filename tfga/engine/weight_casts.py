"""Casting the weights once per window under mixed precision, instead of in each micro-batch."""

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.variables import run_outside_graph_and_strategy
from tfga.devices.policy import DevicePolicy
from tfga.distribute.tracing import trace_on_device


class WeightCasts:
    """Half-precision copies of the variables that the graph being traced casts and never writes.

    Create it after the gradients, which then still go to the variables themselves.
    """

    def __init__(self, policy: DevicePolicy) -> None:
        self._casts = graphs.find_variable_casts(tf.compat.v1.get_default_graph())
        sources = {self._get_key(op): op for op in self._casts}
        byte_count = sum(2 * op.outputs[0].shape.num_elements() for op in sources.values())
        if not sources or not policy.caches_casts(byte_count):
            self._casts, sources = {}, {}
        self._sources = sources
        self._copies = {key: self._create_copy(op) for key, op in sources.items()}

    def _get_key(self, op: tf.Operation) -> tuple[int, tf.DType]:
        return id(self._casts[op]), op.outputs[0].dtype

    def _create_copy(self, op: tf.Operation) -> tf.Variable:
        def create_variable() -> tf.Variable:
            with tf.device(self._casts[op].device):
                zeros = tf.zeros(op.outputs[0].shape, op.outputs[0].dtype)
                return tf.Variable(zeros, trainable=False, name="cast")

        return run_outside_graph_and_strategy(create_variable)

    def find_replacement(self, op: tf.Operation) -> tf.Tensor | None:
        return self._copies[self._get_key(op)].value() if op in self._casts else None

    def refresh_copies(self) -> None:
        """Traces the casts. They must run before the micro-batches that follow any update."""

        def assign_copies() -> None:
            for key, op in self._sources.items():
                value = tf.raw_ops.ReadVariableOp(
                    resource=self._casts[op], dtype=op.inputs[0].dtype
                )
                self._copies[key].assign(tf.cast(value, op.outputs[0].dtype), read_value=False)

        if self._copies:
            trace_on_device(assign_copies, next(iter(self._copies.values())).device, False)()
