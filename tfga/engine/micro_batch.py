"""A function of one micro-batch, traced once per replica for all sizes and lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfga.accumulation.buffers import AccumulationBuffers
from tfga.compat import graphs
from tfga.compat.graph_properties import inspect_graph
from tfga.compat.variables import (
    get_components,
    get_distributed_variable,
    get_replica_index,
    list_captured_components,
)
from tfga.data.examples import ExampleSpec
from tfga.distribute.cluster import Cluster
from tfga.distribute.tracing import is_merge_call_error, trace_per_replica
from tfga.forward.context import ForwardContext
from tfga.forward.stateful_ops import check_stateful_ops


class MicroBatchFunction:
    """Traces `function(batch, ids)`, which adds to `buffers`. `ids` are positions in the run.

    Attributes:
        communicates: whether every replica must run it, even with no examples, as for synchronized
            BatchNormalization.
    """

    def __init__(
        self,
        cluster: Cluster,
        spec: ExampleSpec,
        context: ForwardContext,
        buffers: AccumulationBuffers,
        function: Callable[[Any, tf.Tensor], Any],
        other_buffers: Sequence[AccumulationBuffers] = (),
    ) -> None:
        self.cluster, self.spec, self.context, self.buffers = cluster, spec, context, buffers
        self._function, self.other_buffers = function, other_buffers
        traced = self._trace_replicas()
        # Only a trace shows what a forward pass writes, and the next must read that beforehand.
        while written := self._find_new_state_variables(traced):
            for variable in written:
                context.add_state_variable(variable)
            traced = self._trace_replicas()
        self.traced_graph, self.graph = traced.graph, inspect_graph(traced.graph)
        check_stateful_ops(self.graph.op_types)
        self.communicates = not self._traced_by_replica or self.graph.has_collective

    def _trace_replicas(self) -> Any:
        specs = self.spec.leaf_specs, tf.TensorSpec([None], tf.int64)
        self._traced_by_replica: list[Any] = []
        try:
            self._traced_by_replica = trace_per_replica(
                self.cluster, self._trace_without_xla, *specs
            )
            return self._traced_by_replica[0]
        except RuntimeError as error:
            if not is_merge_call_error(error):
                raise
        # It communicates, which under MirroredStrategy no nested function can.
        inline = tf.function(
            lambda *args: self.cluster.run_on_replicas(lambda: self.call_inline(*args)),
            autograph=False,
        )
        return inline.get_concrete_function(*specs)

    def _trace_without_xla(self, leaves: list[tf.Tensor], ids: tf.Tensor) -> None:
        self.call_inline(leaves, ids)
        graphs.rewrite_ops(self.buffers.policy.rewrite_op_without_xla)

    def _find_new_state_variables(self, traced: Any) -> list[tf.Variable]:
        context, buffers = self.context, self.buffers
        known = [
            *buffers.variables.values(),
            *(variable for other in self.other_buffers for variable in other.variables.values()),
            buffers.micro_batch_count,
            context.random_state.counters,
            *context.state_variables,
        ]
        known_handles = {id(c.handle) for variable in known for c in get_components(variable)}
        new_handles = graphs.find_written_handles(traced.graph).keys() - known_handles
        variables = [
            get_distributed_variable(component)
            for component in list_captured_components(traced)
            if id(component.handle) in new_handles
        ]
        return list({id(variable): variable for variable in variables}.values())

    def call_inline(self, leaves: list[tf.Tensor], ids: tf.Tensor) -> None:
        """Traces it anew, into the current graph."""
        self._function(self.spec.pack_leaves(leaves), ids)

    def __call__(self, leaves: list[tf.Tensor], ids: tf.Tensor) -> None:
        if self.communicates:
            self.call_inline(leaves, ids)
        else:
            self._traced_by_replica[get_replica_index()](leaves, ids)
