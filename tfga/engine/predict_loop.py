"""Running a function on rounds of micro-batches, and collecting its outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.compat import graphs
from tfga.data.examples import ExampleBatch, ExampleSpec
from tfga.data.partitioning import ceil_divide
from tfga.devices.policy import DevicePolicy
from tfga.distribute.cluster import Cluster
from tfga.engine import xla_checks


class PredictLoop:
    """Runs a table of example indices that has one row per replica.

    Args:
        function: takes the leaves of a micro-batch, and returns tensors with a row per example.
        lane_count: the loops that run side by side, each on an equal part of a row and with that
            fraction of the micro-batch size.
    """

    def __init__(
        self,
        cluster: Cluster,
        spec: ExampleSpec,
        function: Callable[[Any], Any],
        lane_count: int = 1,
    ) -> None:
        self._cluster, self.spec, self._function = cluster, spec, function
        self._lane_count = lane_count
        signature = spec.leaf_specs, spec.shape_specs, tf.TensorSpec([None, None], tf.int32)
        self._run_round = tf.function(self._trace_round, signature, autograph=False)
        loop_signature = *signature, tf.TensorSpec([], tf.int32)
        self._run_loop = tf.function(self._trace_loop, loop_signature, autograph=False)

    def _trace_round(self, leaves: Any, shapes: Any, rows: tf.Tensor) -> Any:
        def run_micro_batch() -> Any:
            local_rows = rows[tf.distribute.get_replica_context().replica_id_in_sync_group]
            gathered = self.spec.gather_micro_batch(ExampleBatch(leaves, shapes), local_rows)
            return self._function(gathered)

        strategy = self._cluster.strategy
        return strategy.experimental_local_results(strategy.run(run_micro_batch))

    def get_traced_round(self) -> Any:
        return self._run_round.get_concrete_function()

    @functools.cached_property
    def has_dense_outputs(self) -> bool:
        """Whether each is a tensor with rows, which a loop in the graph can collect."""
        outputs = tf.nest.flatten(self.get_traced_round().structured_outputs)
        return all(isinstance(output, tf.Tensor) and output.shape.rank for output in outputs)

    def _trace_loop(self, leaves: Any, shapes: Any, table: tf.Tensor, size: tf.Tensor) -> Any:
        """All rounds in one call, since a call costs as much as a small micro-batch."""
        lane_tables, lane_size = tf.split(table, self._lane_count, 1), size // self._lane_count
        return concatenate_outputs(
            [self._trace_lane(leaves, shapes, part, lane_size) for part in lane_tables]
        )

    def _trace_lane(self, leaves: Any, shapes: Any, table: tf.Tensor, size: tf.Tensor) -> Any:
        structure = self.get_traced_round().structured_outputs
        round_count = ceil_divide(tf.shape(table)[1], size)

        def create_array(output: tf.Tensor) -> tf.TensorArray:
            shape = tf.TensorShape([None]).concatenate(output.shape[1:])
            return tf.TensorArray(output.dtype, round_count, infer_shape=False, element_shape=shape)

        def run_round(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[Any, Any]:
            outputs = self._run_round(leaves, shapes, table[:, index * size : (index + 1) * size])
            pairs = zip(arrays, tf.nest.flatten(outputs), strict=True)
            return index + 1, [array.write(index, output) for array, output in pairs]

        initial = 0, list(map(create_array, tf.nest.flatten(structure)))
        _, arrays = tf.while_loop(
            lambda index, _: index < round_count, run_round, initial, parallel_iterations=1
        )
        return tf.nest.pack_sequence_as(structure, [array.concat() for array in arrays])

    def __call__(self, examples: ExampleBatch, table: np.ndarray, size: int) -> Any:
        """Each local replica's outputs for its row of `table`."""
        has_several_calls = table.shape[1] > size or self._lane_count > 1
        if has_several_calls and not tf.config.functions_run_eagerly() and self.has_dense_outputs:
            return self._run_loop(examples.leaves, examples.shapes, table, np.int32(size))
        return concatenate_outputs(
            [
                self._run_round(examples.leaves, examples.shapes, table[:, start : start + size])
                for start in range(0, table.shape[1], size)
            ]
        )

    def create_xla_loop(self, policy: DevicePolicy, size: int, lane_count: int) -> "PredictLoop":
        """Returns an XLA-compiled loop for micro-batches of exactly `size` examples."""
        lane_size, messages = size // lane_count, list[str]()

        @tf.function(jit_compile=True, autograph=False)
        def run_compiled(leaves: list[tf.Tensor]) -> tuple[Any, tf.Tensor]:
            outputs = self._function(xla_checks.forbid_constant_inputs(leaves))
            messages[:], failures = xla_checks.collect_checks(policy)
            graphs.rewrite_ops(lambda op: policy.rewrite_op(op, lane_count))
            return outputs, failures

        def run_micro_batch(leaves: list[tf.Tensor]) -> Any:
            outputs, failures = run_compiled(
                [tf.ensure_shape(leaf, [lane_size, *leaf.shape[1:]]) for leaf in leaves]
            )
            xla_checks.raise_on_failure(messages, failures)
            return outputs

        return PredictLoop(self._cluster, self.spec, run_micro_batch, lane_count)


def concatenate_outputs(parts: Sequence[Any]) -> Any:
    def concatenate_leaves(*leaves: Any) -> Any:
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves))
        return None if leaves[0] is None else tf.concat(leaves, 0)

    return parts[0] if len(parts) == 1 else tf.nest.map_structure(concatenate_leaves, *parts)
