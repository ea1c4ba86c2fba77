"""The buffers that each replica accumulates into between two updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.accumulation.buffer_keys import (
    BufferKey,
    GradientCountsKey,
    GradientKey,
    LossKey,
    MetricKey,
    WeightKey,
)
from tfga.accumulation.numerics import (
    add_scaled_in_place,
    add_with_stochastic_rounding,
    widen_dtype,
)
from tfga.arguments import is_bfloat16
from tfga.compat import graphs
from tfga.compat.devices import Communication, get_requested_communication
from tfga.compat.variables import (
    Variable,
    create_replica_local_zeros,
    get_byte_count,
    get_components,
    get_device,
    get_replica_component,
    get_replica_index,
    get_variable_name,
    unwrap_variable,
)
from tfga.devices.policy import InPlaceUpdate
from tfga.devices.selection import get_device_policy
from tfga.distribute.collectives import Channel, Transfer, all_reduce_in_place
from tfga.distribute.tracing import trace_on_device
from tfga.errors import InputError

Gradient = Any  # A tensor, `tf.IndexedSlices` or None.

MIN_COMPILED_CLEAR_BYTES = 4 << 20


class GradientTerm(NamedTuple):
    """A micro-batch's part of one term: `gradients * factor` are of a sum over `weight` items.

    With no `weight`, they are one replica's share of a batch that counts as 1.
    """

    name: str
    gradients: Sequence[Gradient]
    weight: tf.Tensor | None = None
    factor: tf.Tensor | None = None


class WindowTotals(NamedTuple):
    """Pairs of a total and a count: of the loss by term, and of each metric by name."""

    losses: dict[str, Any]
    metrics: dict[str, Any]


class AccumulationBuffers:
    """Sums by `BufferKey`, with a component per replica. Each is created on first use.

    Gradients and their weights make the update. The other kinds share their all-reduce and their
    checkpoints.

    Attributes:
        trained_variables: what the gradients are for, once that is known.
        indices_with_gradients: the variables that any trace or call has given a gradient.
        generation: how often the buffers were discarded.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, buffer_dtype: Any = None, device: str | None = None
    ) -> None:
        self.variables: dict[BufferKey, tf.Variable] = {}
        self.trained_variables: Sequence[Variable] = ()
        self.indices_with_gradients: set[int] = set()
        self.generation = 0
        self.uses_stochastic_rounding = is_bfloat16("buffer_dtype", buffer_dtype)
        self._device = device
        self._update_hooks: dict[BufferKey, Callable[[tf.Tensor, int], None]] = {}
        self._sparse_keys: set[BufferKey] = set()
        self._get_clear_function = functools.cache(self._trace_clear_function)
        self._bind_strategy(strategy)

    def _bind_strategy(self, strategy: tf.distribute.Strategy) -> None:
        mirrored = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
        if strategy.num_replicas_in_sync > 1 and not isinstance(strategy, mirrored):
            raise InputError(
                "tfga runs under MirroredStrategy and MultiWorkerMirroredStrategy, "
                f"not {type(strategy).__name__}."
            )
        self.strategy, self._is_single_replica = strategy, strategy.num_replicas_in_sync == 1
        self.micro_batch_count = create_replica_local_zeros(
            strategy, [], tf.int64, self._device, tf.VariableAggregation.ONLY_FIRST_REPLICA
        )
        self.policy = get_device_policy(self.micro_batch_count)

    def check_replica_context(self, action: str) -> None:
        """Checks that the caller is a replica. Unused buffers join the caller's strategy."""
        strategy = tf.distribute.get_strategy()
        if tf.distribute.in_cross_replica_context() or (
            self.strategy.num_replicas_in_sync > 1 and not tf.distribute.has_strategy()
        ):
            raise RuntimeError(
                f"Cannot {action} in cross-replica context or outside the strategy. "
                "Do it in a function that you pass to `strategy.run`."
            )
        self.join_strategy(strategy, action)

    def join_strategy(self, strategy: tf.distribute.Strategy, action: str) -> None:
        if strategy is not self.strategy and strategy.num_replicas_in_sync > 1:
            if self.variables:
                raise RuntimeError(
                    f"Cannot {action} under a strategy that the accumulator was not made for. "
                    "Create it and the model inside that `strategy.scope()`."
                )
            self._bind_strategy(strategy)

    def get_or_create(
        self, key: BufferKey, shape: Any, dtype: tf.DType, device: str | None = None
    ) -> tf.Variable:
        """The calling replica's component of a buffer."""
        if key not in self.variables:
            if self.uses_stochastic_rounding and isinstance(key, GradientKey):
                dtype = tf.bfloat16
            elif dtype in (tf.float16, tf.bfloat16):
                dtype = tf.float32
            self.variables[key] = create_replica_local_zeros(
                self.strategy, shape, dtype, device or self._device
            )
        return self.get(key)

    def create_gradient_buffers(self, variables: Sequence[Variable], term: str) -> None:
        for index, variable in enumerate(variables):
            self._create_gradient_buffer(GradientKey(term, index), variable)

    def _create_gradient_buffer(self, key: GradientKey, variable: Variable) -> None:
        if getattr(variable, "overwrite_with_gradient", False):
            raise InputError(
                f"{get_variable_name(variable)} is overwritten by its gradient (float8 training), "
                "so its gradients cannot be summed."
            )
        if key not in self.variables:
            dtype = unwrap_variable(variable).dtype
            self.get_or_create(key, variable.shape, dtype, get_device(variable))

    def discard(self) -> None:
        """Forgets every buffer, for a trace that uses others."""
        self.variables.clear()
        self.indices_with_gradients.clear()
        self._update_hooks.clear()
        self._sparse_keys.clear()
        self._get_clear_function.cache_clear()
        self.generation += 1

    def get(self, key: BufferKey, replica: int | None = None) -> tf.Variable:
        return get_replica_component(self.variables[key], replica)

    def list_keys(self) -> list[BufferKey]:
        """In an order that all workers share."""
        return sorted(self.variables, key=lambda key: key.stored_name)

    def list_terms(self) -> list[str]:
        return sorted({key.term for key in self.variables if isinstance(key, GradientKey)})

    @property
    def byte_count(self) -> int:
        """The size of one replica's buffers."""
        return sum(map(get_byte_count, self.variables.values()))

    @property
    def sparse_byte_count(self) -> int:
        """The size of the buffers that have been traced with sparse updates."""
        return sum(get_byte_count(self.variables[key]) for key in self._sparse_keys)

    def get_in_place_update(self) -> InPlaceUpdate | None:
        sizes = list(map(get_byte_count, self.variables.values()))
        # Without XLA, a buffer with sparse updates is copied whenever it is used whole.
        dense_bytes = sum(sizes) - self.sparse_byte_count
        update = self.policy.get_in_place_update(max(sizes, default=0), dense_bytes)
        return None if graphs.is_inside_xla() else update

    def get_micro_batch_count(self) -> tf.Tensor:
        return get_replica_component(self.micro_batch_count).read_value()

    def increment_micro_batch_count(self) -> None:
        get_replica_component(self.micro_batch_count).assign_add(1, read_value=False)

    def is_empty(self) -> tf.Tensor:
        """Whether the calling replica has added no gradient since the last update."""
        return tf.reduce_all(self.get(GradientCountsKey()) == 0)

    def add(self, key: BufferKey, value: Any, factor: tf.Tensor | None = None) -> None:
        """Adds `value * factor` in place."""
        is_sparse = isinstance(value, tf.IndexedSlices)
        total = self.get_or_create(key, get_dense_shape(value), value.dtype)
        dtype = widen_dtype(total.dtype)
        amount = tf.cast(value.values if is_sparse else value, dtype)
        if factor is not None:
            factor = tf.cast(factor, dtype)
            if not is_sparse and total.dtype == dtype and self._is_single_replica:
                add_scaled_in_place(total, amount, factor)
                return
            # A replica with no examples has a factor of 0, and may have NaN.
            amount = tf.math.multiply_no_nan(amount, factor)
        if is_sparse:
            amount = tf.IndexedSlices(amount, value.indices)
            self._sparse_keys.add(key)
        if total.dtype == tf.bfloat16:
            add_with_stochastic_rounding(total, amount, self.get_micro_batch_count())
        elif is_sparse:
            total.scatter_add(amount)
        else:
            total.assign_add(amount, read_value=False)

    def add_term(self, term: GradientTerm) -> None:
        gradients = {
            i: gradient for i, gradient in enumerate(term.gradients) if gradient is not None
        }
        for index, gradient in gradients.items():
            key = GradientKey(term.name, index)
            if self.trained_variables:  # Out of a nested function, a sparse gradient has no shape.
                self._create_gradient_buffer(key, self.trained_variables[index])
            self.add(key, gradient, term.factor)
        self.indices_with_gradients.update(gradients)
        has_gradient = [float(gradient is not None) for gradient in term.gradients]
        self.add(GradientCountsKey(), tf.constant(has_gradient))
        is_float64 = any(gradient.dtype == tf.float64 for gradient in gradients.values())
        # Shares are counted as integers, as adding up thirds would drift.
        share_count, weight = (1.0, 0.0) if term.weight is None else (0.0, term.weight)
        weight = tf.cast(weight, tf.float64 if is_float64 else tf.float32)
        self.add(WeightKey(term.name), tf.stack([weight, share_count]))

    def get_term_weights(self, replica: int) -> dict[str, tf.Tensor]:
        """The total weight of each term, once reduced."""
        weights = {}
        for term in self.list_terms():
            weight, share_count = tf.unstack(self.get(WeightKey(term), replica))
            weights[term] = weight + share_count / self.strategy.num_replicas_in_sync
        return weights

    def read_totals(self) -> WindowTotals:
        return WindowTotals(
            {k.term: self.get(k).read_value() for k in self.variables if isinstance(k, LossKey)},
            {k.name: self.get(k).read_value() for k in self.variables if isinstance(k, MetricKey)},
        )

    def set_update_hook(self, key: BufferKey, hook: Callable[[tf.Tensor, int], None]) -> None:
        """Has each update call `hook(reduced buffer, replica)`."""
        self._update_hooks[key] = hook

    def run_update_hooks(self, replica: int) -> None:
        for key, hook in self._update_hooks.items():
            hook(self.get(key, replica).value(), replica)

    def get_channel(self) -> Channel:
        communication = self.policy.select_communication(get_requested_communication(self.strategy))
        return Channel(communication, self.policy.message_bytes)

    def create_transfers(self, sends_bfloat16: bool) -> dict[BufferKey, Transfer]:
        """For the calling replica."""
        # TensorFlow's NCCL has no bfloat16.
        sends_bfloat16 &= self.get_channel().communication is not Communication.NCCL

        def get_dtype(key: BufferKey) -> tf.DType:
            is_narrow = sends_bfloat16 and isinstance(key, GradientKey)
            return tf.bfloat16 if is_narrow else widen_dtype(self.variables[key].dtype)

        return {key: Transfer(self.get(key), get_dtype(key)) for key in self.list_keys()}

    def all_reduce(self, sends_bfloat16: bool = False) -> None:
        """Replaces each of the calling replica's buffers with its sum over all replicas."""
        if not self._is_single_replica:
            transfers = self.create_transfers(sends_bfloat16)
            all_reduce_in_place(list(transfers.values()), self.get_channel())

    def multiply(
        self, key: BufferKey, replica: int, factor: tf.Tensor, in_place: InPlaceUpdate | None
    ) -> None:
        """Multiplies a buffer. Anything times 0 is 0."""
        buffer = self.get(key, replica)
        if in_place and isinstance(key, GradientKey) and self.trained_variables:
            variable = get_replica_component(self.trained_variables[key.index], replica)
            in_place.multiply(buffer, factor, variable)
        else:
            product = tf.math.multiply_no_nan(buffer.value(), tf.cast(factor, buffer.dtype))
            buffer.assign(product, read_value=False)

    def reset(self) -> None:
        """Clears the calling replica's buffers or, from outside a replica, those of all."""
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        for replica, count in enumerate(get_components(self.micro_batch_count)):
            if not is_replica or replica == get_replica_index():
                with tf.device(count.device):
                    self.clear(replica)

    def clear(self, replica: int) -> None:
        """Zeroes one replica's buffers.

        XLA does so in place. In one function with the step, it would first copy every buffer.
        """
        if self.byte_count < MIN_COMPILED_CLEAR_BYTES:
            self._assign_zeros(replica)
            return
        # Stochastic rounding has loaded XLA anyway.
        avoids_xla = bool(self.get_in_place_update()) and not self.uses_stochastic_rounding
        self._get_clear_function(replica, avoids_xla, len(self.variables))()

    def _assign_zeros(self, replica: int) -> None:
        for variable in (*self.variables.values(), self.micro_batch_count):
            component = get_replica_component(variable, replica)
            component.assign(tf.zeros_like(component), read_value=False)

    def _multiply_by_zero(self, replica: int) -> None:
        # A constant 0 would be folded into a constant of each buffer's size.
        zero = get_replica_component(self.micro_batch_count, replica).assign(0).value()
        in_place = self.get_in_place_update()
        for key in self.variables:
            self.multiply(key, replica, zero, in_place)

    def _trace_clear_function(
        self, replica: int, avoids_xla: bool, _buffer_count: int
    ) -> Callable[[], None]:
        device = get_replica_component(self.micro_batch_count, replica).device
        clear = self._multiply_by_zero if avoids_xla else self._assign_zeros
        return trace_on_device(lambda: clear(replica), device, is_sequential=avoids_xla)


def get_dense_shape(gradient: Gradient) -> tf.TensorShape:
    """The shape of the variable that a gradient is for, as far as it is known."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient.shape
    dense = None if gradient.dense_shape is None else tf.get_static_value(gradient.dense_shape)
    return tf.TensorShape([None]).concatenate(gradient.values.shape[1:]).merge_with(dense)
