"""Running rounds of full-size micro-batches under XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.compat import graphs
from tfga.compat.variables import clone_variable, get_replica_component, get_replica_index
from tfga.data.examples import ExampleBatch
from tfga.data.partitioning import ceil_divide
from tfga.distribute.tracing import trace_per_replica
from tfga.engine import deferred_matmul, xla_checks
from tfga.engine.micro_batch import MicroBatchFunction
from tfga.engine.replica_inputs import ReplicaInputs
from tfga.engine.spec import XlaConfig
from tfga.engine.weight_casts import WeightCasts

_MAX_BLOCK_SIZE = 64


class _XlaOutputs(NamedTuple):
    """What a micro-batch leaves to ops outside XLA."""

    deferred: list[deferred_matmul.Factors]
    failures: tf.Tensor  # Whether each check failed.


class XlaExecutor:
    """Runs rounds in blocks, each one call into XLA, and in lanes that run side by side.

    A lane takes an equal part of every micro-batch.
    """

    def __init__(self, function: MicroBatchFunction, config: XlaConfig) -> None:
        self._function, self._buffers = function, function.buffers
        self._lane_count, self._has_several_rounds = config.lane_count, config.max_round_count > 1
        self._weight_casts: dict[int, WeightCasts] = {}
        self._lane_size = config.micro_batch_size // config.lane_count
        # The micro-batches of a block must have equal shapes.
        can_loop = (
            self._buffers.policy.allows_xla_loop(function.graph) and not function.spec.is_padded
        )
        self._block_size = min(config.max_round_count, _MAX_BLOCK_SIZE) if can_loop else 1
        leaf_specs = [
            tf.TensorSpec([self._lane_size, *spec.shape[1:]], spec.dtype)
            for spec in function.spec.leaf_specs
        ]
        id_spec = tf.TensorSpec([self._lane_size], tf.int64)
        # The gradient of a loop, as in an LSTM, compiles only if it was traced for XLA.
        self._traced_by_replica = trace_per_replica(
            function.cluster, self._trace_micro_batch, leaf_specs, id_spec, jit_compile=True
        )
        self._block_size = max(1, int(min(self._block_size, self._gradients.get_max_stack_size())))
        self._lane_variables: list[tf.Variable] = []
        self._compiled_by_replica = [
            tf.function(
                functools.partial(self._run_block, traced), jit_compile=True, autograph=False
            )
            for traced in self._traced_by_replica
        ]

    @property
    def memory_bound_bytes(self) -> int:
        return self._gradients.memory_bound_bytes

    def create_block_call(self, examples: ExampleBatch, row: int) -> Callable[[], Any]:
        """A call of the first replica's block on copies of a row, which has XLA compile it."""
        rows = tf.fill([self._block_size, self._lane_size], tf.constant(row, tf.int64))
        stacked = [tf.gather(leaf, rows) for leaf in examples.leaves]
        arguments = stacked, tf.zeros_like(rows), tf.constant(1, tf.int64)
        # Inside another function, as in the loop, since an eager call would be compiled apart.
        call = tf.function(lambda *args: self._compiled_by_replica[0](*args), autograph=False)
        return functools.partial(call.get_concrete_function(*arguments), *arguments)

    def __call__(self, inputs: ReplicaInputs, offsets: tf.Tensor, lengths: tf.Tensor) -> None:
        """Runs on one replica. `offsets` and `lengths` are by round."""
        if casts := self._weight_casts.get(get_replica_index()):
            casts.refresh_copies()
        first, *others = [
            (inputs, offsets + lane * self._lane_size, lengths) for lane in range(self._lane_count)
        ]
        run_lane = tf.function(self._run_lane, autograph=False).get_concrete_function(*first)
        buffers = [self._buffers.get(key) for key in self._buffers.list_keys()]
        written = [*buffers, get_replica_component(self._function.context.random_state.counters)]
        # Before the first lane writes them, or the others would wait for it to read their shapes.
        zeros = [tf.zeros_like(variable) for variable in written] if others else []
        run_lane(*first)
        for arguments in others:
            # With variables of its own to write, a lane need not wait for the first.
            clones = [clone_variable(variable) for variable in written]
            self._lane_variables += clones  # A graph does not keep its variables alive.
            for clone, zero in zip(clones, zeros, strict=True):
                clone.assign(zero, read_value=False)
            graphs.call_with_variables(run_lane, arguments, zip(written, clones, strict=True))
            for buffer, clone in zip(buffers, clones, strict=False):
                buffer.assign_add(clone, read_value=False)

    def _trace_micro_batch(self, leaves: list[tf.Tensor], ids: tf.Tensor) -> _XlaOutputs:
        policy = self._buffers.policy
        # Which micro-batches are stacked depends on timing, and so would the rounding.
        defers = (
            policy.defers_matmuls and self._block_size > 1 and not graphs.is_determinism_enabled()
        )
        with deferred_matmul.capture_gradients(self._buffers, defers) as self._gradients:
            self._function.call_inline(leaves, ids)
        # As consumers, these identities get the rewritten tensors too.
        deferred = tf.nest.map_structure(tf.identity, list(self._gradients.deferred.values()))
        self._check_messages, failures = xla_checks.collect_checks(policy)
        outputs = _XlaOutputs(deferred, failures)
        parallel_count = self._function.cluster.local_replica_count * self._lane_count
        graphs.rewrite_ops(lambda op: policy.rewrite_op(op, parallel_count))
        if self._has_several_rounds:
            casts = self._weight_casts[get_replica_index()] = WeightCasts(policy)
            graphs.rewrite_ops(casts.find_replacement)
        return outputs

    def _run_lane(self, inputs: ReplicaInputs, offsets: tf.Tensor, lengths: tf.Tensor) -> None:
        round_count, block_size = tf.size(offsets), self._block_size
        block_count = ceil_divide(round_count, block_size)
        run_compiled = self._compiled_by_replica[get_replica_index()]
        # These tables reach the device before the loop, which then transfers nothing.
        first_rounds = tf.range(block_count) * block_size
        counts = tf.cast(tf.minimum(block_size, round_count - first_rounds), tf.int64)
        # Repeating the last round keeps the shapes fixed. The repeats are not run.
        rounds = tf.minimum(first_rounds[:, None] + tf.range(block_size), round_count - 1)
        indices = tf.gather(offsets, rounds)[..., None] + tf.range(self._lane_size)
        indices = tf.ensure_shape(indices, [None, block_size, self._lane_size])
        rows, ids = tf.gather(inputs.rows, indices), tf.gather(inputs.ids, indices)

        def run_block(index: tf.Tensor, has_failed: tf.Tensor) -> tuple[Any, Any]:
            length = lengths[index * block_size]
            stacked = self._function.spec.gather_at_length(inputs.leaves, rows[index], length)
            was_empty = self._buffers.is_empty() if self._gradients.deferred else None
            outputs = run_compiled(stacked, ids[index], counts[index])
            if outputs.deferred:
                factors = dict(zip(self._gradients.deferred, outputs.deferred, strict=True))
                deferred_matmul.add_stacked_products(self._buffers, factors, was_empty)
            if self._check_messages:
                has_failed |= tf.reduce_any(outputs.failures, 0)
            return index + 1, has_failed

        initial = 0, tf.zeros([len(self._check_messages) + 1], tf.bool)
        _, has_failed = tf.while_loop(
            lambda index, _: index < block_count, run_block, initial, parallel_iterations=1
        )
        xla_checks.raise_on_failure(self._check_messages, has_failed)

    def _run_block(
        self, traced: Any, stacked: list[tf.Tensor], ids: tf.Tensor, count: tf.Tensor
    ) -> _XlaOutputs:
        """Runs `count` micro-batches, and stacks their outputs."""
        stacked = xla_checks.forbid_constant_inputs(self._function.spec.restore_dtypes(stacked))
        count = tf.cast(count, tf.int32)

        def run_micro_batch(index: Any, stacks: Any) -> tuple[Any, Any]:
            return index + 1, tf.nest.map_structure(
                lambda stack, value: tf.tensor_scatter_nd_update(stack, [[index]], value[None]),
                stacks,
                traced([leaf[index] for leaf in stacked], ids[index]),
            )

        stacks = tf.nest.map_structure(
            lambda output: tf.zeros([self._block_size, *output.shape], output.dtype),
            traced.structured_outputs,
        )
        if self._block_size == 1:
            return run_micro_batch(0, stacks)[1]
        return tf.while_loop(lambda index, _: index < count, run_micro_batch, (0, stacks))[1]
