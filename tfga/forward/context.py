"""The context of a micro-batch, in which the split does not show in any state that it touches."""

import contextlib
import enum
import functools
from collections.abc import Iterator

import tensorflow as tf

from tfga.accumulation.buffer_keys import StateKey
from tfga.accumulation.buffers import AccumulationBuffers
from tfga.accumulation.seeding import RandomState, SeedSequence
from tfga.compat import random_ops
from tfga.compat.layers import Model
from tfga.compat.variables import (
    create_replica_local_zeros,
    get_byte_count,
    get_components,
    get_device,
    get_replica_component,
    get_replica_index,
    get_variable_name,
    get_variable_strategy,
    is_summed_on_read,
)
from tfga.devices.selection import get_device_policy
from tfga.errors import InputError
from tfga.forward.batch_norm import aggregate_batch_norm_statistics


class Mode(enum.IntEnum):
    """What a traced micro-batch does at run time. Each mode includes those before it."""

    NORMAL = 0
    TRIAL = 1  # No randomness and no logging ops.
    INDEPENDENT_EXAMPLES = 2  # BatchNormalization uses its moving statistics.


class ForwardContext:
    """Replays random draws, and advances the state that a forward pass writes once per update.

    Every micro-batch of a window starts from the same state. Its change to each variable goes into
    a buffer, and the update applies the mean of those changes, or their sum.

    Attributes:
        weight_bytes: the size of the model's variables on one replica.
        state_variables: the variables that a forward pass writes, such as spectral normalization's.
        summed_state: the indices of those whose change is a sum over the examples.
    """

    def __init__(self, model: Model, strategy: tf.distribute.Strategy) -> None:
        self.model, self._strategy = model, strategy
        variables = model.trainable_variables or model.variables
        self.device = device = get_device(variables[0]) if variables else None
        self.random_state = RandomState(strategy, device)
        self._mode = create_replica_local_zeros(strategy, [], tf.int64, device)
        self.policy = get_device_policy(self._mode)
        # A lookup table may be among the variables, and has no shape.
        tensors = [variable for variable in model.variables if hasattr(variable, "shape")]
        self.weight_bytes = sum(get_byte_count(get_components(v)[0]) for v in tensors)
        self.state_variables: list[tf.Variable] = []
        self.summed_state: set[int] = set()

    def add_state_variable(self, variable: tf.Variable) -> None:
        name = get_variable_name(variable)
        is_numeric = variable.dtype.is_floating or variable.dtype.is_integer
        if not is_numeric or not variable.shape.is_fully_defined():
            raise InputError(
                f"The forward pass writes {name}, whose changes cannot be combined over "
                "micro-batches. Give it a numeric dtype and a fixed shape, or write it elsewhere."
            )
        if self._strategy.num_replicas_in_sync > 1 and not get_variable_strategy(variable):
            raise InputError(
                f"The forward pass writes {name}, which the replicas share. Create it inside "
                "`strategy.scope()`."
            )
        self.state_variables.append(variable)

    @contextlib.contextmanager
    def use_mode(self, mode: Mode) -> Iterator[None]:
        """Sets the mode of the calls that run meanwhile."""
        previous = get_replica_component(self._mode, 0).read_value()
        for component in get_components(self._mode):
            component.assign(mode.value)
        try:
            yield
        finally:
            for component in get_components(self._mode):
                component.assign(previous)

    @contextlib.contextmanager
    def trace_micro_batch(
        self, ids: tf.Tensor, buffers: AccumulationBuffers | None
    ) -> Iterator[SeedSequence]:
        """Surrounds the forward and the backward pass over the examples at positions `ids`.

        With no `buffers`, the changes of state are discarded.
        """
        replica = get_replica_index()
        mode = get_replica_component(self._mode, replica)
        components = [get_replica_component(variable, replica) for variable in self.state_variables]
        initial_values = [component.read_value() for component in components]
        first_id = -tf.reduce_max(-ids)  # A GPU has no kernel for the minimum of int64.
        with (
            self.random_state.seed_random_ops(first_id, replica) as seeds,
            random_ops.add_trial_switch(lambda: mode >= Mode.TRIAL.value),
            aggregate_batch_norm_statistics(
                self.model, buffers, lambda: mode >= Mode.INDEPENDENT_EXAMPLES.value
            ),
        ):
            yield seeds
        for index, (component, initial) in enumerate(zip(components, initial_values, strict=True)):
            if buffers is not None:
                self._record_change(buffers, index, initial, component.read_value(), tf.size(ids))
            component.assign(initial, read_value=False)

    def _record_change(
        self,
        buffers: AccumulationBuffers,
        index: int,
        initial: tf.Tensor,
        final: tf.Tensor,
        count: tf.Tensor,
    ) -> None:
        dtype = tf.float32 if initial.dtype.is_floating and initial.dtype.size <= 4 else tf.float64
        change = tf.reshape(tf.cast(final, dtype) - tf.cast(initial, dtype), [-1])
        is_summed = index in self.summed_state
        key = StateKey(index)
        # The last entry counts what the change is divided by.
        entries = tf.concat([tf.stop_gradient(change), tf.ones([1], dtype)], 0)
        buffers.add(key, entries, factor=tf.minimum(count, 1) if is_summed else count)
        buffers.set_update_hook(key, functools.partial(self._apply_change, index, is_summed))

    def _apply_change(self, index: int, is_summed: bool, sums: tf.Tensor, replica: int) -> None:
        variable = self.state_variables[index]
        change = sums[:-1] if is_summed else tf.math.divide_no_nan(sums[:-1], sums[-1])
        if is_summed_on_read(variable):
            change /= self._strategy.num_replicas_in_sync
        change = tf.where(tf.reduce_all(tf.math.is_finite(change)), change, 0)
        change = tf.round(change) if variable.dtype.is_integer else change
        component = get_replica_component(variable, replica)
        change = tf.cast(tf.reshape(change, component.shape), component.dtype)
        component.assign_add(change, read_value=False)
