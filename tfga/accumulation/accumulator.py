"""`GradientAccumulator`, for custom loops."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfga.accumulation import sharded_state
from tfga.accumulation.buffer_keys import PRIMARY_TERM, GradientCountsKey, GradientKey
from tfga.accumulation.buffers import AccumulationBuffers, Gradient, GradientTerm, get_dense_shape
from tfga.accumulation.serialization import CHECKPOINT_ROOT, create_checkpoint_node
from tfga.accumulation.sharded_update import create_updater
from tfga.accumulation.update import INVALID_WEIGHT, OptimizerUpdater
from tfga.arguments import is_bfloat16, validate_boolean
from tfga.compat import graphs, optimizers
from tfga.compat.keras2 import keras_adapter
from tfga.compat.optimizers import Optimizer
from tfga.compat.tracking import UntrackedReference
from tfga.compat.variables import Variable, get_device, get_variable_strategy
from tfga.distribute.tracing import is_merge_call_error
from tfga.errors import InputError


class GradientAccumulator(tf.Module):
    """Sums gradients on each replica, and applies them as those of the full batch.

    >>> import keras
    >>> w = tf.Variable(0.0)
    >>> accumulator = GradientAccumulator([w])
    >>> accumulator([tf.constant(4.0)], weight=1)
    >>> accumulator([tf.constant(0.0)], weight=3)
    >>> accumulator.apply(keras.optimizers.SGD(1.0))
    >>> float(w)
    -1.0

    Args:
        variables: what the gradients are for. If left out, pass them to `apply`.
        buffer_dtype: "bfloat16" halves the sums' memory, and rounds them without bias.
        wire_dtype: "bfloat16" halves the all-reduce, and rounds what is sent.
        shard_optimizer: whether each replica keeps and steps only a part of the optimizer's state.
    """

    def __init__(
        self,
        variables: Iterable[Variable] | None = None,
        *,
        buffer_dtype: str | None = None,
        wire_dtype: str | None = None,
        shard_optimizer: bool = False,
    ) -> None:
        super().__init__(name="accumulator")
        variables = None if variables is None else list(variables)
        if variables == []:
            raise ValueError("There are no variables to train. Build the model first.")
        strategy = get_variable_strategy(variables[0]) if variables else None
        device = get_device(variables[0]) if variables else None
        self._buffers = AccumulationBuffers(
            strategy or tf.distribute.get_strategy(), buffer_dtype, device
        )
        self._buffers.create_gradient_buffers(variables or (), PRIMARY_TERM)
        setattr(self, CHECKPOINT_ROOT, create_checkpoint_node(self._buffers))
        is_bfloat16("wire_dtype", wire_dtype)
        self._wire_dtype = wire_dtype
        self._shards_optimizer = validate_boolean("shard_optimizer", shard_optimizer)
        self._variables = UntrackedReference(variables)
        self._updater: OptimizerUpdater | None = None
        self._gradient_patterns: set[tuple[bool, ...]] = set()
        self._is_applied_under_xla = False
        self._traced_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def _get_variable_count(self) -> int | None:
        """The first call or a restore tells it, if the variables were not given."""
        if (counts := self._buffers.variables.get(GradientCountsKey())) is not None:
            return counts.shape[0]
        return None if self._variables.value is None else len(self._variables.value)

    @property
    def step(self) -> tf.Tensor:
        """The number of calls since the last reset."""
        return self._buffers.get_micro_batch_count()

    @property
    def gradients(self) -> list[tf.Tensor | None]:
        """This replica's plain sums, with None for a variable that never had a gradient."""
        buffers, count = self._buffers, self._get_variable_count()
        if count is None:
            raise ValueError("There are no gradients yet. Call the accumulator first.")
        indices = buffers.indices_with_gradients or set(range(count))
        if buffers.indices_with_gradients and tf.executing_eagerly():
            # A restored window may have gradients for others.
            indices = {*indices, *tf.where(buffers.get(GradientCountsKey()) > 0)[:, 0].numpy()}
        keys = [GradientKey(PRIMARY_TERM, index) for index in range(count)]
        return [
            buffers.get(key).read_value()
            if key in buffers.variables and key.index in indices
            else None
            for key in keys
        ]

    @tf.autograph.experimental.do_not_convert
    def __call__(self, gradients: Iterable[Gradient], weight: Any = None) -> None:
        """Adds one micro-batch's gradients, with no communication.

        Args:
            gradients: one per variable; dense, sparse or None.
            weight: the examples or tokens that the loss was summed over. Without it the gradients'
                sum over replicas is a batch's gradient, and each call counts equally.
        """
        self._buffers.check_replica_context("accumulate gradients")
        gradients = [
            value
            if value is None or isinstance(value, tf.IndexedSlices)
            else tf.convert_to_tensor(value)
            for value in gradients
        ]
        self._check_shapes(gradients)
        self._gradient_patterns.add(tuple(gradient is None for gradient in gradients))
        self._check_gradient_patterns()
        if weight is not None:
            weight = _validate_weight(weight, self._buffers.policy.allows_host_sync)
        self._buffers.add_term(GradientTerm(PRIMARY_TERM, gradients, weight))
        self._buffers.increment_micro_batch_count()
        if not tf.executing_eagerly():
            self._traced_graphs.add(tf.compat.v1.get_default_graph())

    @tf.autograph.experimental.do_not_convert
    def apply(self, optimizer: Optimizer, variables: Iterable[Variable] | None = None) -> None:
        """All-reduces once, divides by the total weight, steps the optimizer once, and resets."""
        self._buffers.check_replica_context("apply gradients")
        variables = self._variables.value if variables is None else list(variables)
        if variables is None:
            raise ValueError("Pass the variables, to `GradientAccumulator` or to `apply`.")
        self._check_shapes(variables)
        self._check_loss_scale(optimizer)
        if self._updater is None or not self._updater.is_for(optimizer, variables):
            if self._shards_optimizer:
                sharded_state.shard_optimizer(optimizer, self._buffers.strategy)
            self._updater = create_updater(self._buffers, optimizer, variables, self._wire_dtype)
        if graphs.is_inside_xla():
            self._is_applied_under_xla = True
            self._check_gradient_patterns()
        try:
            self._updater.apply()
        except RuntimeError as error:
            if not is_merge_call_error(error):
                raise
            raise InputError(
                "Replicas cannot all-reduce inside their own `tf.cond` or `tf.function`. Call "
                "`apply` in a `strategy.run` of its own and decide outside it, or use "
                "`tfga.AccumulationOptimizer`, which applies every `accumulate_steps` calls."
            ) from error

    @tf.autograph.experimental.do_not_convert
    def reset(self) -> None:
        """Discards the partial window."""
        self._buffers.reset()

    def _check_gradient_patterns(self) -> None:
        """Under XLA, the variables that `apply` steps are fixed when it is traced."""
        if self._is_applied_under_xla and len(self._gradient_patterns) > 1:
            raise InputError(
                "Different calls pass None for different variables, but `apply` under "
                "`jit_compile=True` always steps the same ones. Call `apply` outside XLA, where it "
                "compiles its own step."
            )

    def _check_shapes(self, values: list[Any]) -> None:
        if (count := self._get_variable_count()) not in (None, len(values)):
            raise ValueError(
                f"Expected {count} gradients, one per variable, but got {len(values)}. "
                "Pass None for a variable that has no gradient."
            )
        if all(value is None for value in values):
            raise ValueError("No variable has a gradient. Compute the loss inside the tape.")
        for index, value in enumerate(values):
            if value is None:
                continue
            shape = get_dense_shape(value)
            total = self._buffers.variables.get(GradientKey(PRIMARY_TERM, index))
            if total is None and not shape.is_fully_defined():
                raise ValueError(
                    f"The shape of gradient {index} is unknown. "
                    "Pass the variables to `GradientAccumulator`."
                )
            if total is not None and not total.shape.is_compatible_with(shape):
                raise ValueError(
                    f"Gradient {index} has shape {shape}, but its variable has {total.shape}. "
                    "Keep gradients and variables in the same order."
                )

    def _check_loss_scale(self, optimizer: Optimizer) -> None:
        """Unbuilt, Keras traces its first scale as a constant, but later divides by others."""
        is_affected = keras_adapter.traces_initial_loss_scale and optimizers.scales_loss(optimizer)
        if not is_affected or optimizer.built:
            return
        # Building the optimizer makes `tf.function` trace the current function again.
        current = (
            None
            if tf.executing_eagerly()
            else graphs.get_outermost_graph(tf.compat.v1.get_default_graph())
        )
        for graph in self._traced_graphs:
            if graphs.get_outermost_graph(graph) is not current and graphs.multiplies_by(
                graph, optimizer.initial_scale
            ):
                raise ValueError(
                    "`scale_loss` was traced before the optimizer was built, so the loss scale "
                    "would never change. Call `optimizer.build(variables)` before the first step."
                )


def _validate_weight(weight: Any, allows_host_sync: bool) -> tf.Tensor:
    """One that cannot be checked now becomes NaN if it is negative, which the update reports."""
    weight = tf.convert_to_tensor(weight, dtype_hint=tf.float64)
    if weight.shape.rank not in (0, None):
        raise ValueError(f"`weight` must be a scalar, not of shape {weight.shape}. Pass its sum.")
    if (static_weight := tf.get_static_value(weight)) is not None:
        if not static_weight >= 0:
            raise ValueError(f"{INVALID_WEIGHT} Got: {static_weight}")
        return weight
    weight = tf.cast(weight, tf.float64)
    if allows_host_sync and not graphs.is_inside_xla():
        tf.raw_ops.Assert(condition=weight >= 0, data=[f"{INVALID_WEIGHT} Got:", weight])
    return tf.where(weight < 0, tf.constant(math.nan, tf.float64), weight)
